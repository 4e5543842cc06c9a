// The latest requests, or those that are searched for, each with its timeline.

import { empty, html, pill, show, table } from "./dom.js";
import { NONE, address, count, duration, percent, route, whole } from "./format.js";
import { search } from "./search.js";

const MOST_REQUESTS = 8;
const MOST_FOUND = 50;
// Each stage's name in `timings`, and its colour.
const CTX_STAGES = {
  coordinator_queue: "queue",
  routing: "routing",
  pull: "transfer",
  ctx_queue: "queue",
  prefill: "prefill",
};
const GEN_STAGES = { gen_queue: "queue", transfer: "transfer", decode: "decode" };
const OUTCOMES = {
  cancelled: ["", "cancelled"],
  overloaded: ["warn", "refused"],
  invalid_request: ["", "invalid"],
  invalid_api_key: ["", "invalid"],
  not_found: ["", "invalid"],
  request_too_large: ["", "invalid"],
};

export function drawRequests(recent, failed, wanted) {
  const found = wanted ? search([...failed, ...recent], wanted) : [];
  const shown = wanted ? found.slice(0, MOST_FOUND) : recent.slice(-MOST_REQUESTS).reverse();
  show("#matches", others(found.length - 1));
  if (!shown.length) {
    const absent = `No id has this in it, among the last ${recent.length} and the failures.`;
    return show("#requests", empty(wanted ? absent : "No requests yet."));
  }
  // One timeout would flatten all the others, so a longer row gets a scale of its own.
  const smooth = shown.filter(({ outcome, attempts }) => outcome === "ok" && attempts === 1);
  const usual = Math.max(0, ...smooth.map((request) => request.total_ms));
  const columns = {
    request: "id",
    "ctx → gen": "muted",
    tokens: "muted right tokens",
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

/** About the matches that follow the best one. */
function others(more) {
  if (more < 1) return "";
  const cut = more < MOST_FOUND ? "" : `, of which ${MOST_FOUND - 1} are shown`;
  return `${whole(more)} more ${more === 1 ? "matches" : "match"}${cut}`;
}

export function id({ request_id, choice }) {
  return html("bdi", {}, request_id || NONE, choice ? ` #${choice}` : "");
}

export function outcome({ outcome, attempts }) {
  if (outcome === "ok")
    return attempts > 1 ? pill("warn", count(attempts, "attempt")) : pill("good", "ok");
  return pill(...(OUTCOMES[outcome] ?? ["bad", "failed"]));
}

function timeline(request, scale) {
  const bar = ({ kind, lane, start, ms }) =>
    html("i", {
      class: `${kind} ${lane}`,
      style: { left: percent(Math.max(0, start) / scale), width: percent(ms / scale) },
    });
  const found = stages(request);
  const line = { kind: "whole", lane: "", start: 0, ms: request.total_ms };
  const times = found.map(({ name, ms }) => html("span", {}, `${name} ${duration(ms)}`));
  return html(
    "div",
    {},
    html("div", { class: "timeline" }, ...[line, ...found].map(bar)),
    html("div", { class: "stages" }, ...times),
    html("div", { class: "sources" }, sources(request)),
  );
}

/** Where the prompt's KV came from, unless all of it was computed. */
function sources({ prompt_tokens, lender, timings }) {
  if (timings.pull_error) return `the pull from ${address(lender)} failed: ${timings.pull_error}`;
  const { reused, pulled, computed } = prompt_tokens ?? {};
  if (!reused && !pulled) return "";
  const from = pulled ? ` from ${address(lender)}` : "";
  return `${reused} tokens reused, ${pulled} pulled${from}, ${computed} computed`;
}

/**
 * Only the stages' lengths are known. So ctx's are laid forward from the last attempt's start, and
 * gen's backward from the end: they overlap under generation_first, as they did in fact.
 */
function stages({ timings, failures, outcome, total_ms }) {
  const found = [];
  let start = 0;
  for (const { code, at_ms } of failures) {
    found.push({ kind: "lost", lane: "", name: code, start, ms: at_ms - start });
    start = at_ms;
  }
  if (failures.length && outcome !== "ok") return found;

  const lay = (lane, kinds) => {
    for (const [key, kind] of Object.entries(kinds)) {
      const ms = timings[`${key}_ms`];
      if (ms != null) found.push({ kind, lane, name: key.replace("_", " "), start, ms });
      start += ms ?? 0;
    }
  };
  lay("upper", CTX_STAGES);
  const onGen = Object.keys(GEN_STAGES).reduce((sum, key) => sum + (timings[`${key}_ms`] ?? 0), 0);
  start = total_ms - onGen;
  lay("lower", GEN_STAGES);
  return found;
}
