// Asks the coordinator each second, with the viewer's key if it wants one.

import { find, html, show } from "./dom.js";
import { drawMap } from "./map.js";
import { drawPools } from "./pools.js";
import { drawFailures, drawFigures, drawRequests } from "./requests.js";

const PATHS = ["cluster_info?details=1", "perf_metrics", "perf_metrics?failed=1"];
const REFRESH_MS = 1000;
const PATIENCE_MS = 10_000;
const KEY = "kvrelay-key"; // in the session's storage, so that it ends with the tab

class Refused extends Error {}

let paused = false;

async function read(path) {
  const key = sessionStorage.getItem(KEY);
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, {
    headers,
    cache: "no-store",
    signal: AbortSignal.timeout(PATIENCE_MS),
  });
  if (reply.status === 401) throw new Refused();
  if (!reply.ok) throw new Error(`status ${reply.status}`);
  return reply.json();
}

async function follow() {
  let replies;
  try {
    replies = !paused && (await Promise.all(PATHS.map(read)));
  } catch (error) {
    if (error instanceof Refused) return askForKey();
    announce("bad", "no answer", [`The coordinator does not answer (${error.message}).`]);
    find("main").className = "stale";
  }
  setTimeout(follow, REFRESH_MS);
  if (replies && !paused) draw(...replies);
}

function draw(info, recent, failed) {
  const { model, schedule_style, routing, version, problem, warnings } = info;
  const policies = Object.entries(routing).map(([role, { policy }]) => `${role} by ${policy}`);
  show("#about", [model, schedule_style, ...policies, version].join(" · "));
  if (problem) announce("bad", "not serving", [...new Set([problem, ...warnings])]);
  else announce(warnings.length ? "warn" : "good", "serving", warnings);
  drawFigures(info, recent);
  drawMap(info);
  drawPools(info);
  drawRequests(recent);
  drawFailures(failed);
  Object.assign(find("main"), { hidden: false, className: "" });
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

find("#pause").addEventListener("click", () => {
  paused = !paused;
  show("#pause", paused ? "Resume" : "Pause");
  find("#state").className = "pill";
  show("#state", paused ? "paused" : "connecting");
});

follow();
