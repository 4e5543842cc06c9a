// What /perf_metrics tells: figures, timelines and failures.

import { empty, html, show, table } from "./dom.js";
import { NONE, address, clock, count, duration, percent } from "./format.js";

const MOST_REQUESTS = 8;
const MOST_FAILURES = 50;

export function drawFigures({ workers }, recent) {
  const serving = workers.filter((worker) => worker.state === "serving").length;
  const failed = recent.filter(({ outcome }) => outcome !== "ok" && outcome !== "cancelled").length;
  const retried = recent.filter(({ outcome, attempts }) => outcome === "ok" && attempts > 1).length;
  const spread = (pick) => {
    const values = recent
      .map(pick)
      .filter((ms) => ms != null)
      .sort((a, b) => a - b);
    const at = (share) => duration(values[Math.ceil(share * values.length) - 1]);
    return [at(0.5), `median; p95 ${at(0.95)}`];
  };
  const figure = (name, value, note) =>
    html(
      "div",
      {},
      html("dt", {}, name),
      html("dd", {}, html("b", {}, value), html("small", {}, note)),
    );
  show(
    "#figures",
    figure("Workers serving", serving, `of ${workers.length}`),
    figure("Time to first token", ...spread((request) => request.ttft_ms)),
    figure("KV transfer", ...spread((request) => request.timings.transfer_ms)),
    figure("Failed", failed, `of the last ${recent.length}; ${retried} saved by a retry`),
  );
}

export function drawRequests(recent) {
  const shown = recent.slice(-MOST_REQUESTS).reverse();
  if (!shown.length) return show("#requests", empty("No requests yet."));
  // One timeout would flatten all the others, so a longer row gets a scale of its own.
  const usual = Math.max(
    ...shown.map((request) => (request.failures.length ? 0 : request.total_ms)),
  );
  const columns = {
    request: "id",
    "ctx → gen": "muted",
    tokens: "muted right",
    timeline: "grow",
    total: "right",
    outcome: "",
  };
  const rows = shown.map((request) => [
    id(request),
    route(request),
    request.usage ? `${request.usage.prompt_tokens} + ${request.usage.completion_tokens}` : NONE,
    timeline(request, Math.max(usual, request.total_ms)),
    duration(request.total_ms),
    outcome(request),
  ]);
  show("#requests", table(columns, rows));
}

export function drawFailures(failed) {
  const all = failed.flatMap((request) =>
    request.failures.map((failure) => ({
      ...failure,
      request,
      at: request.started + failure.at_ms / 1000,
    })),
  );
  const causes = Object.entries(Object.groupBy(all, (failure) => failure.code));
  show(
    "#causes",
    ...causes.map(([code, { length }]) => html("span", { class: "pill" }, `${code} ${length}`)),
  );
  if (!all.length) return show("#failures", empty("None."));
  const columns = {
    time: "muted",
    request: "id",
    "ctx → gen": "muted",
    cause: "grow",
    outcome: "",
  };
  const rows = all
    .sort((a, b) => b.at - a.at)
    .slice(0, MOST_FAILURES)
    .map((failure) => [
      clock(failure.at),
      id(failure.request),
      route(failure),
      html(
        "span",
        { class: "cause" },
        html("code", { class: "bad" }, failure.code),
        " ",
        failure.message,
      ),
      outcome(failure.request),
    ]);
  show("#failures", table(columns, rows));
}

const route = ({ ctx, gen }) => `${address(ctx)} → ${address(gen)}`;

function id({ request_id, choice }) {
  return html("bdi", { class: "clip", title: request_id }, request_id, choice ? ` #${choice}` : "");
}

function outcome({ outcome, attempts }) {
  const pill = (kind, text) => html("span", { class: `pill ${kind}`, title: outcome }, text);
  if (outcome === "ok")
    return attempts > 1 ? pill("warn", count(attempts, "attempt")) : pill("good", "ok");
  return outcome === "cancelled" ? pill("", outcome) : pill("bad", "failed");
}

function timeline(request, scale) {
  const bars = stages(request).map(({ kind, lane, name, start, ms }) =>
    html("i", {
      class: `${kind} ${lane}`,
      title: `${name}: ${duration(ms)}`,
      style: { left: percent(Math.max(0, start) / scale), width: percent(ms / scale) },
    }),
  );
  return html("div", { class: "timeline" }, ...bars);
}

/**
 * Only the stages' lengths are known. So ctx's are laid forward from the last attempt's start, and
 * gen's backward from the end: they overlap under generation_first, as they did in fact.
 */
function stages({ timings, failures, outcome, total_ms }) {
  const found = [];
  const add = (kind, lane, name, start, ms) =>
    ms != null && found.push({ kind, lane, name, start, ms });
  add("whole", "", "total", 0, total_ms);
  let start = 0;
  for (const { code, at_ms } of failures) {
    add("lost", "", code, start, at_ms - start);
    start = at_ms;
  }
  if (failures.length && outcome !== "ok") return found;
  for (const [kind, name] of [
    ["routing", "routing"],
    ["queue", "ctx_queue"],
    ["prefill", "prefill"],
  ]) {
    add(kind, "upper", name.replace("_", " "), start, timings[`${name}_ms`]);
    start += timings[`${name}_ms`] ?? 0;
  }
  let end = total_ms;
  for (const [kind, name] of [
    ["decode", "decode"],
    ["transfer", "transfer"],
    ["queue", "gen_queue"],
  ]) {
    end -= timings[`${name}_ms`] ?? 0;
    add(kind, "lower", name.replace("_", " "), end, timings[`${name}_ms`]);
  }
  return found;
}
