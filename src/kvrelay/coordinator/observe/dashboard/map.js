// The workers in two columns, and a line for each link between them.

import { empty, html, show, svg } from "./dom.js";
import { count, duration, percent, rate, stateOf } from "./format.js";

const ROW_PIXELS = 84;
const LINE_PIXELS = 18;
const MOST_LABELS = 6; // beyond this they would cover each other, and tooltips have to do

let movedBefore = new Map();

export function drawMap({ workers, links }) {
  if (!workers.length) return show("#map", empty("No worker has joined yet."));
  const [ctx, gen] = ["ctx", "gen"].map((role) => workers.filter((w) => w.role === role));
  const extras = [(worker) => worker.weights, shares].filter((extra) => workers.some(extra));
  const row = ROW_PIXELS + LINE_PIXELS * extras.length;
  const height = row * Math.max(ctx.length, gen.length);
  const level = (side, url) => (side.findIndex((w) => w.url === url) + 0.5) / side.length;
  const placed = links
    .map((link) => ({ ...link, from: level(ctx, link.ctx), to: level(gen, link.gen) }))
    .filter((link) => link.from > 0 && link.to > 0);
  const lines = svg(
    "svg",
    { viewBox: "0 0 1 1", preserveAspectRatio: "none" },
    ...placed.map(line),
  );
  const labels = placed.length <= MOST_LABELS ? placed.map(label) : [];
  const column = (side) => html("div", { class: "column" }, ...side.map(node));
  const between = html(
    "div",
    { class: "links", style: { minHeight: `${height}px` } },
    lines,
    ...labels,
  );
  show("#map", column(ctx), between, column(gen));
  movedBefore = new Map(links.map((link) => [name(link), link.bytes]));
}

const name = (link) => `${link.ctx} → ${link.gen}`;

function carriage({ transport, gbps }) {
  return [transport ?? "idle", gbps && rate(gbps)].filter(Boolean).join(" · ");
}

function line(link) {
  const busy = link.bytes > movedBefore.get(name(link));
  const d = `M0 ${link.from} C.5 ${link.from} .5 ${link.to} 1 ${link.to}`;
  const classes = `link ${link.slow ? "slow" : ""} ${busy ? "busy" : ""}`;
  return svg("path", { d, class: classes }, svg("title", {}, `${name(link)}: ${carriage(link)}`));
}

/** Off the middle, where lines cross. */
function label(link) {
  const t = link.from === link.to ? 0.5 : 0.68;
  const left = 1.5 * t * (1 - t) + t ** 3;
  const top = link.from + (link.to - link.from) * t * t * (3 - 2 * t);
  const style = { left: percent(left), top: percent(top) };
  return html("span", { class: `label ${link.slow ? "slow" : ""}`, style }, carriage(link));
}

function node(worker) {
  const state = stateOf(worker);
  return html(
    "div",
    { class: `node ${state}`, title: worker.problem ?? worker.url },
    html("b", {}, worker.url),
    html("span", { class: "muted" }, `${worker.role} · `, html("em", {}, state)),
    html("span", { class: "muted" }, activity(worker)),
    shares(worker) && html("span", { class: "muted" }, shares(worker)),
    worker.weights && html("span", { class: "muted" }, `weights ${worker.weights}`),
  );
}

/** Of the last seconds, for a worker with flexible roles. */
function shares({ roles, state, work }) {
  if (roles.length < 2 || state === "down") return "";
  const share = (value) => `${Math.round(100 * value)}%`;
  return `prefill ${share(work.prefill_share)} · decode ${share(work.decode_share)}`;
}

function activity({ roles, state, load, transfers }) {
  if (state === "down") return "out of reach";
  const leases = roles.includes("ctx") ? (transfers?.transfers ?? []) : [];
  if (!leases.length) return count(load.requests, "request");
  const oldest = Math.max(...leases.map((lease) => lease.age_ms));
  return `${count(leases.length, "lease")}, oldest ${duration(oldest)}`;
}
