// What went wrong, as the coordinator saw it and as the workers did.

import { empty, html, pill, show, table } from "./dom.js";
import { address, clock, route } from "./format.js";
import { id, outcome } from "./requests.js";

const MOST_OF_A_CAUSE = 5; // so that a flood of one cause hides no other

export function drawFailures(info, failed, wanted) {
  const all = [...failed.flatMap(ofRequest), ...info.workers.flatMap((w) => ofWorker(w, info.time))]
    .filter(({ request }) => request.request_id.includes(wanted))
    .sort(newestFirst);
  const causes = Object.entries(Object.groupBy(all, (failure) => failure.code));
  show("#causes", ...causes.map(([code, { length }]) => pill("", `${code} ${length}`)));
  if (!all.length) return show("#failures", empty(wanted ? "None for this id." : "None."));
  const columns = { time: "muted", request: "id", where: "muted", cause: "grow", outcome: "" };
  const rows = causes
    .flatMap(([, failures]) => failures.slice(0, MOST_OF_A_CAUSE))
    .sort(newestFirst)
    .map(({ at, request, where, code, message, ending }) => [
      clock(at),
      id(request),
      where,
      html("span", { class: "cause" }, html("code", { class: "bad" }, code), " ", message),
      ending,
    ]);
  show("#failures", table(columns, rows));
}

const newestFirst = (a, b) => b.at - a.at;

function ofRequest(request) {
  return request.failures.map((failure) => ({
    ...failure,
    request,
    at: request.started + failure.at_ms / 1000,
    where: route(failure),
    ending: outcome(request),
  }));
}

/** A lease that times out after its client has left is known to its worker alone. */
function ofWorker({ role, url, stats }, now) {
  return (stats?.failed_transfers ?? []).map((failure) => ({
    ...failure,
    request: failure,
    at: now - failure.age_ms / 1000,
    where: `${role} ${address(url)}`,
    ending: pill("", "worker's report"),
  }));
}
