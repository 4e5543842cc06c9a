// What went wrong, as the coordinator saw it and as the workers did.

import { empty, html, pill, show, table } from "./dom.js";
import { address, clock, route, whole } from "./format.js";
import { id, outcome } from "./requests.js";
import { closeness } from "./search.js";

const MOST_OF_A_CAUSE = 5; // so that a flood of one cause hides no other

/** `counts` are by cause, and are not limited to the requests that the coordinator still keeps. */
export function drawFailures(info, failed, counts, wanted) {
  const reports = info.workers.flatMap((worker) => ofWorker(worker, info.time));
  const known = new Set(failed.map(({ request_id }) => request_id));
  const unseen = new Set(reports.map(({ request_id }) => request_id)).difference(known).size;
  const totals = Object.entries(counts).map(([cause, total]) => `${cause} ${whole(total)}`);
  if (unseen) totals.push(`seen by workers alone ${unseen}`);
  show("#causes", ...totals.map((total) => pill("", total)));

  // A worker's account of a failure that is listed anyway is shown only to one who searches for it.
  const told = reports.filter(({ request_id }) => wanted || !known.has(request_id));
  const rank = ({ request }) => (wanted ? closeness(request, wanted) : 1);
  const inOrder = (a, b) => rank(b) - rank(a) || b.at - a.at;
  const all = [...failed.flatMap(ofRequest), ...told].filter(rank).sort(inOrder);
  const causes = Object.entries(Object.groupBy(all, (failure) => failure.cause));
  if (!all.length) return show("#failures", empty(wanted ? "None for this id." : "None."));
  const columns = { time: "muted", request: "id", where: "muted", cause: "grow", outcome: "" };
  const rows = causes
    .flatMap(([, failures]) => failures.slice(0, MOST_OF_A_CAUSE))
    .sort(inOrder)
    .map(({ at, request, where, cause, message, ending }) => [
      clock(at),
      id(request),
      where,
      html("span", { class: "cause" }, html("code", { class: "bad" }, cause), " ", message),
      ending,
    ]);
  show("#failures", table(columns, rows));
}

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
    cause: failure.code,
    at: now - failure.age_ms / 1000,
    where: `${role} ${address(url)}`,
    ending: pill("", "worker's report"),
  }));
}
