"""Drives a schedule through a cluster."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from kvrelay.core.config import ScheduleStyle
from kvrelay.core.errors import KVRelayError
from kvrelay.core.ticket import new_id
from kvrelay.launch.polling import UNREACHABLE
from kvrelay.testing.chaos.answers import Case, Outcome, attempts_of, judge, make_cases
from kvrelay.testing.chaos.audit import audit, check_injection
from kvrelay.testing.chaos.outages import Outages
from kvrelay.testing.chaos.overload import Overload
from kvrelay.testing.chaos.report import NO_FAULT, FailedRequest, Report
from kvrelay.testing.chaos.schedule import Request, make_prompts, make_schedule, select_kinds
from kvrelay.testing.chaos.strike import Strike
from kvrelay.testing.cluster import Cluster

# A restart wipes out the evidence of a leak, so the pools are audited all along.
_REQUESTS_PER_AUDIT = 250
_MOST_FAILURES_LISTED = 50
_EXTRA = "extra traffic"


def run_chaos(
    cluster: Cluster,
    *,
    requests: int = 300,
    seed: int = 0,
    rate: float = 0.2,
    kinds: Sequence[str] = (),
    styles: Sequence[ScheduleStyle] = (),
    concurrency: int = 16,
    burst: int = 200,
    patience: float = 60,
    margin: float = 0.02,
    min_success: float | None = None,
    on_progress: Callable[[Report], None] = lambda report: None,
) -> Report:
    """Send `requests` to a running cluster, a share `rate` of them with a fault from `kinds`.

    The coordinator is restarted with each of `styles` for an equal part of the run. A request that
    is silent for `patience` seconds has hung, and a block that is held for as long has leaked. Each
    fault of the kind `load:burst` is `burst` more requests at once.
    """
    if not (cluster.ctx and cluster.gen):
        raise KVRelayError(f"{cluster.url} needs a ctx and a gen worker")
    owned = cluster.coordinator.launch is not None
    pulls = cluster.coordinator.get("/cluster_info").ok().body["routing"]["ctx"].get("pulls", False)
    schedule = make_schedule(seed, requests, rate, select_kinds(kinds, outages=owned, pulls=pulls))
    if min_success is None:
        spares = min(len(cluster.ctx), len(cluster.gen)) > 1
        min_success = 0.99 if owned and spares and cluster.config.max_retries > 1 else 1 - rate
    check_injection(cluster, [request.fault for request in schedule if request.fault])
    report = Report(seed, min_success)
    cases = make_cases(cluster, make_prompts(seed)[-max(4, requests) :], margin)
    run = _Run(cluster, cases, report, burst, patience, on_progress)
    size = min(_REQUESTS_PER_AUDIT, -(-requests // max(1, len(styles))))
    for start in range(0, requests, size):
        if styles:
            cluster.use_style(styles[start * len(styles) // requests])
        run.play(schedule[start : start + size], concurrency)
        audit(cluster, report, patience)
        if report.findings:
            break
    return report


class _Run:
    def __init__(
        self,
        cluster: Cluster,
        cases: Sequence[Case],
        report: Report,
        burst: int,
        patience: float,
        on_progress: Callable[[Report], None],
    ) -> None:
        self._cluster = cluster
        self._cases = cases
        self._report = report
        self._patience = patience
        self._on_progress = on_progress
        self._id = new_id()[:6]  # a second run must find none of the first one's blocks cached
        self._tallying = threading.Lock()
        self._outages = Outages(cluster)
        shortest = min(cases, key=lambda case: len(case.prompt))
        self._overload = Overload(cluster.coordinator, shortest, burst, patience, self._tally_extra)
        launch = cluster.ctx[0].launch
        timeout = launch.config.context_servers.cache_transceiver_config.timeout if launch else 1
        self._longest_fault = 2.5 * min(timeout, 2)  # so that some end before the timeout

    def play(self, schedule: Sequence[Request], concurrency: int) -> None:
        clients = threading.Semaphore(concurrency)
        lasting: dict[str, Future[None]] = {}  # by target, the last fault that reaches all requests
        spareless = {"ctx": len(self._cluster.ctx) == 1, "gen": len(self._cluster.gen) == 1}
        sent = []
        threads = ThreadPoolExecutor(2 * concurrency + 6)
        try:
            for request in schedule:
                target = request.fault.target if request.fault else ""
                # One at a time, which leaves a role its spare. With none there is only a 503 to be
                # had, so nothing else is sent meanwhile.
                alone = spareless.get(target, False)
                wait([fault for other, fault in lasting.items() if alone or other == target])
                clients.acquire()
                if self._report.findings:
                    break
                sent.append(threads.submit(self._play_one, request, threads, clients.release))
                if target:
                    lasting[target] = sent[-1]
                if alone:
                    wait([sent[-1]])
            for played in sent:
                played.result()
        finally:
            threads.shutdown(wait=False)

    def _play_one(
        self, request: Request, threads: ThreadPoolExecutor, leave: Callable[[], None]
    ) -> None:
        request_id = f"chaos-{self._id}-{request.number}"
        strike = None
        if fault := request.fault:
            means = self._longest_fault, self._outages, self._overload
            strike = Strike(self._cluster, fault, request_id, *means)
        try:
            outcome, detail = self._ask(request, request_id, strike, threads)
        finally:
            leave()
        attempts = self._attempts(request_id, outcome)  # now, before a kill can erase them
        if strike and (trouble := strike.finish()):
            self._report.findings.append(f"{strike.fault.kind} for {request_id}: {trouble}")
        kind = strike.fault.kind if strike and strike.fired else NO_FAULT
        with self._tallying:
            self._report.kinds[kind].update(["requests", outcome])
            self._report.kinds[kind]["mid_transfer"] += bool(strike and strike.mid_transfer)
            self._note(FailedRequest(request_id, kind, detail, attempts), outcome)
            self._on_progress(self._report)

    def _ask(
        self, request: Request, request_id: str, strike: Strike | None, threads: ThreadPoolExecutor
    ) -> tuple[Outcome, str]:
        """A request dies with its coordinator, so the client then sends it again, as SDKs do."""
        case = self._cases[request.case % len(self._cases)]
        salt = f"{self._id}-{request.salt}"
        if strike:
            self._outages.wait_for_coordinator()
            strike.arm(lambda worker: case.send(worker, f"{request_id}-0", self._patience, salt))
        while True:
            sent_at = self._outages.wait_for_coordinator()
            try:
                call = case.send(
                    self._cluster.coordinator, request_id, self._patience, salt, request.stream
                )
                if strike:
                    strike.begin(call, threads)
                outcome, detail = judge(call, case)
            except UNREACHABLE as error:
                outcome, detail = "failed", type(error).__name__
            if outcome == "refused" and self._overload.ended_at < sent_at:
                return "failed", detail  # nothing was overloading the cluster
            if outcome != "failed" or not self._outages.coordinator_died_since(sent_at):
                return outcome, detail
            with self._tallying:
                self._report.resent += 1

    def _tally_extra(self, request_id: str, outcome: Outcome, detail: str) -> None:
        attempts = self._attempts(request_id, outcome)
        with self._tallying:
            self._report.extra.update(["requests", outcome])
            self._note(FailedRequest(request_id, _EXTRA, detail, attempts), outcome)

    def _attempts(self, request_id: str, outcome: Outcome) -> list[str]:
        is_listed = outcome == "failed" and len(self._report.failures) < _MOST_FAILURES_LISTED
        return attempts_of(self._cluster, request_id) if is_listed else []

    def _note(self, request: FailedRequest, outcome: Outcome) -> None:
        report = self._report
        if outcome == "failed":
            report.errors[request.error] += 1
            if len(report.failures) < _MOST_FAILURES_LISTED:
                report.failures.append(request)
        elif outcome in ("wrong", "hung"):
            report.findings.append(f"{outcome}: {request.id} ({request.fault}): {request.error}")
