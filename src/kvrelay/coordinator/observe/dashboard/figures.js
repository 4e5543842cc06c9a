// The row of figures at the top.

import { html, show } from "./dom.js";
import { duration, stateOf, whole } from "./format.js";

export function drawFigures({ workers, last_minute }, recent) {
  const serving = workers.filter((worker) => stateOf(worker) === "serving").length;
  const { ok, failed, refused, invalid, cancelled, retried } = last_minute ?? {};
  const spread = (pick) => {
    const values = recent
      .map(pick)
      .filter((ms) => ms != null)
      .sort((a, b) => a - b);
    const at = (share) => duration(values[Math.ceil(share * values.length) - 1]);
    return [at(0.5), `median; p95 ${at(0.95)}`];
  };
  const missing = workers.length - serving;
  show(
    "#figures",
    figure("Workers serving", `${serving} of ${workers.length}`, "", missing && "warn"),
    figure("Answered", whole(ok), `last minute; ${whole(retried)} after a retry`),
    figure("Failed", whole(failed), `last minute; ${whole(cancelled)} cancelled`, failed && "bad"),
    figure("Refused", whole(refused), `last minute; ${whole(invalid)} invalid`, refused && "warn"),
    figure("Time to first token", ...spread((request) => request.ttft_ms)),
    figure("KV transfer", ...spread((request) => request.timings.transfer_ms)),
    figure("Tokens computed", ...promptTokens(recent)),
  );
}

function promptTokens(recent) {
  const sum = (source) =>
    recent.reduce((total, { prompt_tokens }) => total + (prompt_tokens?.[source] ?? 0), 0);
  return [whole(sum("computed")), `${whole(sum("reused"))} reused, ${whole(sum("pulled"))} pulled`];
}

function figure(name, value, note, tone) {
  return html(
    "div",
    {},
    html("dt", {}, name),
    html("dd", {}, html("b", { class: tone || "" }, value), html("small", {}, note)),
  );
}
