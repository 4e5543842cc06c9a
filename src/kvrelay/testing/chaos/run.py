"""Drives a schedule through a cluster."""

import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from kvrelay.core.config import ScheduleStyle
from kvrelay.core.errors import ConfigError, KVRelayError
from kvrelay.core.ticket import new_id
from kvrelay.testing.chaos.answers import (
    ChaosCase,
    Outcome,
    attempts_of,
    judge,
    make_cases,
    make_long_case,
)
from kvrelay.testing.chaos.audit import audit, check_injection
from kvrelay.testing.chaos.obstacles import find_obstacles
from kvrelay.testing.chaos.outages import Outages
from kvrelay.testing.chaos.overload import Overload
from kvrelay.testing.chaos.report import NO_FAULT, FailedRequest, Report
from kvrelay.testing.chaos.schedule import (
    MID_STREAM,
    SIGNALLED,
    Fault,
    Schedule,
    make_schedule,
    select_kinds,
)
from kvrelay.testing.chaos.strike import Strike
from kvrelay.testing.chaos.traffic import EDGES, ChaosRequest, Messages
from kvrelay.testing.client import UNREACHABLE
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
    info = cluster.info()
    asked = select_kinds(kinds, outages=owned)
    obstacles = {kind: why for barred, why in find_obstacles(cluster, info) for kind in barred}
    if not (kinds := [kind for kind in asked if kind not in obstacles]):
        raise ConfigError(obstacles[asked[0]])
    schedule = make_schedule(seed, requests, rate, kinds)
    if min_success is None:
        min_success = 0.99 if _can_recover(cluster, kinds, info["max_retries"]) else 1 - rate
    check_injection(cluster, [fault for _, fault in schedule if fault])
    report = Report(seed, min_success, left_out={k: obstacles[k] for k in asked if k in obstacles})
    prompts = dict.fromkeys([*EDGES, *(request.messages for request, _ in schedule)])
    cases = make_cases(cluster, prompts, margin)
    long_answer = make_long_case(cluster, margin) if set(kinds) & set(MID_STREAM) else None
    retries = info["max_retries"]
    run = _ChaosRun(cluster, cases, long_answer, report, burst, patience, retries, on_progress)
    size = min(_REQUESTS_PER_AUDIT, -(-requests // max(1, len(styles))))
    for start in range(0, requests, size):
        if styles:
            cluster.use_style(styles[start * len(styles) // requests])
        run.play(schedule[start : start + size], concurrency)
        audit(cluster, report, patience)
        if report.findings:
            break
    return report


def _can_recover(cluster: Cluster, kinds: Sequence[str], retries: int) -> bool:
    """One retry outlasts a request's own fault. Outages reach other requests too."""
    if set(kinds).isdisjoint(SIGNALLED):
        return retries > 0
    return retries > 1 and min(len(cluster.ctx), len(cluster.gen)) > 1


class _ChaosRun:
    def __init__(
        self,
        cluster: Cluster,
        cases: Mapping[Messages, ChaosCase],
        long_answer: ChaosCase | None,
        report: Report,
        burst: int,
        patience: float,
        retries: int,
        on_progress: Callable[[Report], None],
    ) -> None:
        self._cluster = cluster
        self._cases = cases
        self._report = report
        self._patience = patience
        self._retries = retries
        self._on_progress = on_progress
        self._id = new_id()[:6]  # a second run must find none of the first one's blocks cached
        self._tallying = threading.Lock()
        self._answered: dict[int, threading.Event] = {}  # by request
        self._outages = Outages(cluster)
        self._overload = Overload(
            cluster.coordinator, cases.values(), long_answer, burst, patience, self._tally_extra
        )
        launch = cluster.ctx[0].launch
        timeout = launch.config.context_servers.cache_transceiver_config.timeout if launch else 1
        self._longest_fault = 2.5 * min(timeout, 2)  # so that some end before the timeout

    def play(self, schedule: Schedule, concurrency: int) -> None:
        clients = threading.Semaphore(concurrency)
        lasting: dict[str, Future[None]] = {}  # by target, the last fault that reaches all requests
        spareless = {"ctx": len(self._cluster.ctx) == 1, "gen": len(self._cluster.gen) == 1}
        sent = []
        threads = ThreadPoolExecutor(2 * concurrency + 6)
        try:
            for request, fault in schedule:
                targets = fault.targets if fault else []
                # One at a time, which leaves a role its spare. With none there is only a 503 to be
                # had, so nothing else is sent meanwhile.
                alone = any(map(spareless.get, targets))
                wait([played for other, played in lasting.items() if alone or other in targets])
                crowd = min(request.together, concurrency)
                for _ in range(crowd):  # so that none of the crowd then waits for a client
                    clients.acquire()
                if crowd > 1:
                    clients.release(crowd - 1)
                if self._report.findings:
                    break
                self._answered[request.number] = threading.Event()
                sent.append(threads.submit(self._play_one, request, fault, clients.release))
                lasting |= dict.fromkeys(targets, sent[-1])
                if alone:
                    wait([sent[-1]])
            for played in sent:
                played.result()
        finally:
            threads.shutdown(wait=False)

    def _play_one(
        self, request: ChaosRequest, fault: Fault | None, leave: Callable[[], None]
    ) -> None:
        request_id = f"chaos-{self._id}-{request.number}"
        strike = None
        if fault:
            means = self._longest_fault, self._retries, self._outages, self._overload
            strike = Strike(self._cluster, fault, request_id, *means)
        if request.follows is not None:
            self._answered[request.follows].wait()
        try:
            outcome, detail = self._ask(request, request_id, strike)
        finally:
            self._answered[request.number].set()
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
        self, request: ChaosRequest, request_id: str, strike: Strike | None
    ) -> tuple[Outcome, str]:
        """A request dies with its coordinator, so the client then sends it again, as SDKs do."""
        cases = list(self._cases.values())  # another stands in for a prompt with no clear answer
        case = self._cases.get(request.messages) or cases[request.number % len(cases)]
        salt = request.salt and f"{self._id}-{request.salt}"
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
                    strike.begin(call)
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
