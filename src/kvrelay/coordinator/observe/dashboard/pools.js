// Each worker's blocks by state, since the page was opened.

import { html, show, svg } from "./dom.js";
import { address, whole } from "./format.js";

const STATES = ["held", "active", "cached"]; // from the bottom; the rest is free
const SHORTEST_SECONDS = 30;
const LONGEST_SECONDS = 300;
const GAP_SECONDS = 10; // without a reading for this long, nothing is drawn
const THINNEST = 0.07; // of a chart's height, for a state with any block at all

const readings = [];

export function drawPools({ workers }) {
  const now = Date.now() / 1000;
  readings.push({ at: now, pools: new Map(workers.map((w) => [w.url, w.stats?.blocks])) });
  while (readings[0].at < now - LONGEST_SECONDS) readings.shift();
  const seconds = Math.max(SHORTEST_SECONDS, now - readings[0].at);
  show("#window", `last ${Math.round(seconds)} s`);
  show("#pools", ...workers.flatMap((worker) => row(worker, now - seconds, seconds)));
}

function row({ role, url, stats }, start, seconds) {
  const frame = { viewBox: `0 0 ${seconds} 1`, preserveAspectRatio: "none", role: "img" };
  const blocks = stats?.blocks;
  const tally = (state) => `${whole(blocks?.[state])} ${state}`;
  const counts = [...STATES, "free"].map(tally).join(", ");
  return [
    html(
      "span",
      { class: "name", title: url },
      html("span", { class: "muted" }, `${role} `),
      address(url),
    ),
    svg("svg", frame, svg("title", {}, counts), ...stretches(url, start).flatMap(areas)),
    html(
      "span",
      { class: "figure", title: counts },
      html("b", { class: blocks?.held ? "warn" : "" }, tally("held")),
      html("small", {}, tally("active")),
      html("small", {}, `of ${whole(blocks?.total)}`),
    ),
  ];
}

/** The runs of readings in which the worker answered. */
function stretches(url, start) {
  const runs = [];
  let previous = -Infinity;
  for (const { at, pools } of readings) {
    const blocks = pools.get(url);
    if (blocks?.total && at - previous > GAP_SECONDS) runs.push([]);
    if (blocks?.total) runs.at(-1).push({ x: at - start, blocks });
    previous = blocks?.total ? at : -Infinity;
  }
  return runs;
}

/** The tallest first, each painted over by the next. */
function areas(run) {
  const area = (state, share) => {
    const edge = run.map(({ x, blocks }) => `${x},${1 - share(blocks)}`).join(" ");
    return svg("polygon", { class: state, points: `${run[0].x},1 ${edge} ${run.at(-1).x},1` });
  };
  const band = (blocks, state) => blocks[state] && Math.max(THINNEST, blocks[state] / blocks.total);
  const upTo = (top) => (blocks) =>
    STATES.slice(0, top + 1).reduce((sum, state) => Math.min(1, sum + band(blocks, state)), 0);
  return [area("free", () => 1), ...STATES.map((state, at) => area(state, upTo(at))).reverse()];
}
