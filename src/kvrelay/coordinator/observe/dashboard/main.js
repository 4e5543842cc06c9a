// Asks the coordinator each second, with the viewer's key if it wants one.

import { find, html, show } from "./dom.js";
import { drawFailures } from "./failures.js";
import { drawFigures } from "./figures.js";
import { drawMap } from "./map.js";
import { drawPools } from "./pools.js";
import { drawRequests } from "./requests.js";
import { drawTenants } from "./tenants.js";

const PATHS = ["cluster_info?details=1", "perf_metrics", "perf_metrics?failed=1", "failures", "tenants"];
const REFRESH_MS = 1000;
const SILENCE_MS = 2500; // after this long without a reply, the page is no longer the present
const PATIENCE_MS = 10_000;
const KEY = "kvrelay-key"; // in the session's storage, so that it ends with the tab

class Refused extends Error {}

let paused = false;
let heardAt = Date.now();
let drawn = null; // the replies that are on the page, and when they came
let running = null; // there can be thousands, so they are read only during a search

async function read(path) {
  const key = sessionStorage.getItem(KEY);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, {
    headers,
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  heardAt = Date.now();
  if (reply.status === 401) throw new Refused();
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

const wanted = () => find("#search").value.trim();

async function readRunning() {
  running = wanted() ? await read("perf_metrics?running=1") : null;
}

async function follow() {
  let replies;
  try {
    // Those that run come first, or one that ends in between would be in neither list.
    if (!paused) await readRunning();
    replies = !paused && (await Promise.all(PATHS.map(read)));
  } catch (error) {
    if (error instanceof Refused) return askForKey();
    if (!paused) lose();
  }
  setTimeout(follow, REFRESH_MS);
  if (replies && !paused) draw(...replies);
}

function draw(info, recent, failed, causes, tenants) {
  const { model, schedule_style, routing, version, state, problem, warnings } = info;
  drawn = { info, recent, failed, causes, at: Date.now() };
  const policies = Object.entries(routing).map(([role, { policy }]) => `${role} by ${policy}`);
  show("#about", [model, schedule_style, ...policies, version].join(" · "));
  const kind = state !== "serving" ? "bad" : warnings.length ? "warn" : "good";
  announce(kind, state, [...new Set([problem, ...warnings])].filter(Boolean));
  drawFigures(info, recent);
  drawMap(info);
  drawPools(info);
  drawTenants(tenants);
  drawLists();
  Object.assign(find("main"), { hidden: false, className: "" });
}

function drawLists() {
  drawRequests({ ...drawn, running }, wanted());
  drawFailures(drawn.info, drawn.failed, drawn.causes, wanted());
}

/** It has a timer of its own, because a frozen coordinator keeps `follow` waiting. */
function watchTheClock() {
  const locked = !find("#login").hidden;
  const seconds = drawn && !locked ? Math.floor((Date.now() - drawn.at) / 1000) : 0;
  show("#age", seconds > 1 ? `data from ${seconds} s ago` : "");
  if (paused || locked) heardAt = Date.now();
  if (Date.now() - heardAt > SILENCE_MS) lose();
}

function lose() {
  announce("bad", "no answer", ["The coordinator does not answer. What is shown is out of date."]);
  find("main").className = "stale";
}

function announce(kind, state, warnings = []) {
  find("#state").className = `pill ${kind}`;
  find("#warnings").className = kind;
  show("#state", state);
  show("#warnings", ...warnings.map((warning) => html("li", {}, warning)));
}

function askForKey() {
  show("#refusal", sessionStorage.getItem(KEY) ? "That key was refused." : "");
  sessionStorage.removeItem(KEY);
  announce("", "locked");
  find("main").hidden = true;
  find("#login").hidden = false;
  find("#key").focus();
}

find("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem(KEY, find("#key").value.trim());
  event.target.reset();
  event.target.hidden = true;
  follow();
});

find("#search").addEventListener("input", () => {
  drawLists();
  if (!running) readRunning().then(drawLists, lose);
});

find("#pause").addEventListener("click", () => {
  paused = !paused;
  show("#pause", paused ? "Resume" : "Pause");
  find("#state").className = "pill";
  show("#state", paused ? "paused" : "connecting");
});

setInterval(watchTheClock, REFRESH_MS / 4);
follow();
