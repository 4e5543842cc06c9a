export const NONE = "–";

export const number = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const whole = (value) => value?.toLocaleString("en") ?? NONE;
export const count = (value, noun) => `${whole(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (share) => `${100 * share}%`;
export const rate = (gbps) => (gbps < 1 ? `${number(1000 * gbps)} MB/s` : `${number(gbps)} GB/s`);
export const clock = (seconds) => new Date(1000 * seconds).toLocaleTimeString("en-GB");

export function duration(ms) {
  if (ms == null) return NONE;
  return ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`;
}

/** A worker that can pair with no other gets no requests, whatever it says of itself. */
export const stateOf = ({ state, problem }) => (state === "serving" && problem ? "unpaired" : state);

export const route = ({ ctx, gen }) => (ctx || gen ? `${address(ctx)} → ${address(gen)}` : NONE);

/** On a cluster of one host, the port alone tells workers apart. */
export const address = (url) => url?.replace(/^(127\.0\.0\.1|localhost):/, ":") ?? NONE;
