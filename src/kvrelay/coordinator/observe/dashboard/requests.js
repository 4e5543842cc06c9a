// The latest requests, or those that are searched for, each with its timeline.

import { empty, html, pill, show, table } from "./dom.js";
import { NONE, address, count, duration, percent, route, whole } from "./format.js";
import { search } from "./search.js";

const MOST_REQUESTS = 8;
const MOST_FOUND = 50;
// Each stage's colour, and its lane: above for what comes before the hand-off.
const STAGES = {
  "coordinator queue": "queue upper",
  routing: "routing upper",
  pull: "transfer upper",
  "ctx queue": "queue upper",
  prefill: "prefill upper",
  "on ctx": "other upper",
  "gen queue": "queue lower",
  "hand-off": "hand-off lower",
  transfer: "transfer lower",
  "on gen": "other lower",
  decode: "decode lower",
};
const OUTCOMES = {
  running: ["", "running"],
  cancelled: ["", "cancelled"],
  overloaded: ["warn", "refused"],
  invalid_request: ["", "invalid"],
  invalid_api_key: ["", "invalid"],
  not_found: ["", "invalid"],
  request_too_large: ["", "invalid"],
};

/** `running` is null until it has been read. */
export function drawRequests({ recent, failed, running }, wanted) {
  const found = wanted ? search([...(running ?? []), ...failed, ...recent], wanted) : [];
  const shown = wanted ? found.slice(0, MOST_FOUND) : recent.slice(-MOST_REQUESTS).reverse();
  show("#matches", others(found.length - 1));
  if (!shown.length) {
    const absent = `No id has this in it, among the last ${recent.length}, the failures and those still running.`;
    return show("#requests", empty(!wanted ? "No requests yet." : running ? absent : "Searching…"));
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
    tokens(request),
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

export function id({ request_id, choice, tenant }) {
  const whose = tenant ? html("span", { class: "muted" }, ` (${tenant})`) : "";
  return html("bdi", {}, request_id || NONE, choice ? ` #${choice}` : "", whose);
}

export function outcome({ outcome, attempts }) {
  if (outcome === "ok")
    return attempts > 1 ? pill("warn", count(attempts, "attempt")) : pill("good", "ok");
  return pill(...(OUTCOMES[outcome] ?? ["bad", "failed"]));
}

/** Some engines count a stream's output only for a client that asks. */
function tokens({ usage, prompt_tokens }) {
  if (usage) return `${usage.prompt_tokens} + ${usage.completion_tokens}`;
  if (!prompt_tokens) return NONE;
  return `${prompt_tokens.reused + prompt_tokens.pulled + prompt_tokens.computed} + ?`;
}

function timeline(request, scale) {
  const bar = (kind, start, ms) =>
    html("i", { class: kind, style: { left: percent(start / scale), width: percent(ms / scale) } });
  const bars = [bar("whole", 0, request.total_ms)];
  let start = 0;
  for (const { name, ms, failed } of request.stages) {
    bars.push(bar(failed ? "lost" : STAGES[name], start, ms));
    start += ms;
  }
  const times = request.stages.map(({ name, ms }) => html("span", {}, `${name} ${duration(ms)}`));
  return html(
    "div",
    {},
    html("div", { class: "timeline" }, ...bars),
    html("div", { class: "stages" }, ...times),
    html("div", { class: "sources" }, sources(request)),
    request.placement ? html("div", { class: "sources" }, request.placement) : "",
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
