"""Drives a schedule through a cluster."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from kvrelay.core.config import ClusterConfig, ScheduleStyle, load_config
from kvrelay.core.errors import KVRelayError
from kvrelay.core.ticket import new_id
from kvrelay.launch.placement import ROLES
from kvrelay.testing.chaos.answers import Case, Outcome, judge, make_cases
from kvrelay.testing.chaos.report import NO_FAULT, Report
from kvrelay.testing.chaos.schedule import (
    OUTAGES,
    Request,
    make_prompts,
    make_schedule,
    select_kinds,
)
from kvrelay.testing.chaos.strike import Strike
from kvrelay.testing.client import UNREACHABLE
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server
from kvrelay.testing.tiny import default_model

# A restart wipes out the evidence of a leak, so the pools are audited all along.
_REQUESTS_PER_AUDIT = 250


def chaos_cluster(
    config: Path | None = None, *, ctx: int = 2, gen: int = 2, **settings: Any
) -> Cluster:
    """A cluster to run chaos on, not yet started.

    With a `config` file, what the file leaves at its default is changed to suit a short run.
    """
    if config is None:
        # 4 KiB of KV a token, so that UCX sends by rendezvous as it does for a real model.
        model = settings.pop("model", None) or default_model(num_key_value_heads=4, head_dim=64)
        cache = {"max_tokens": 4096, "tokens_per_block": 16}
        small = {"device": "cpu", "num_threads": 1, "max_num_tokens": 128, "kv_cache_config": cache}
        settings = {**small, **settings, "model": str(model)}
    loaded = load_config(config, settings)
    _suit_to_chaos(loaded)
    return Cluster(loaded, ctx=ctx, gen=gen)


def _suit_to_chaos(config: ClusterConfig) -> None:
    def unless_set(struct: Any, **values: Any) -> None:
        defaults = type(struct)()
        for key, value in values.items():
            if getattr(struct, key) == getattr(defaults, key):
                setattr(struct, key, value)

    config.enable_fault_injection = True
    unless_set(config, max_retries=2, worker_timeout_ms=2000)
    for section in map(config.section, ROLES):
        section.enable_fault_injection = section.kv_cache_config.poison_freed_blocks = True
        unless_set(section, dtype="float32")
        unless_set(section.cache_transceiver_config, kv_transfer_timeout_ms=1000)


def run_chaos(
    cluster: Cluster,
    *,
    requests: int = 300,
    seed: int = 0,
    rate: float = 0.2,
    kinds: Sequence[str] = (),
    styles: Sequence[ScheduleStyle] = (),
    concurrency: int = 16,
    patience: float = 60,
    margin: float = 0.02,
    min_success: float | None = None,
    on_progress: Callable[[Report], None] = lambda report: None,
) -> Report:
    """Send `requests` to a running cluster, a share `rate` of them with a fault from `kinds`.

    The coordinator is restarted with each of `styles` for an equal part of the run. A request that
    is silent for `patience` seconds has hung, and a block that is held for as long has leaked.
    """
    owned = cluster.coordinator.launch is not None
    schedule = make_schedule(seed, requests, rate, select_kinds(kinds, outages=owned))
    if min_success is None:
        spares = min(len(cluster.ctx), len(cluster.gen)) > 1
        min_success = 0.99 if owned and spares and cluster.config.max_retries > 1 else 1 - rate
    _check_injection(cluster)
    report = Report(seed, min_success)
    cases = make_cases(cluster, make_prompts(seed)[-max(4, requests) :], margin)
    run = _Run(cluster, cases, report, patience, on_progress)
    size = min(_REQUESTS_PER_AUDIT, -(-requests // max(1, len(styles))))
    for start in range(0, requests, size):
        if styles:
            cluster.use_style(styles[start * len(styles) // requests])
        run.play(schedule[start : start + size], concurrency)
        try:
            run.audit()
        except UNREACHABLE as error:
            report.findings.append(f"a worker does not answer /stats: {error}")
        if report.findings:
            break
    return report


def _check_injection(cluster: Cluster) -> None:
    if not (cluster.ctx and cluster.gen):
        raise KVRelayError(f"{cluster.url} needs a ctx and a gen worker")
    for server in cluster.servers:
        try:
            server.faults()
        except (*UNREACHABLE, AssertionError) as error:
            raise KVRelayError(f"cannot use {server.admin_url}/faults: {error}") from None


class _Run:
    def __init__(
        self,
        cluster: Cluster,
        cases: Sequence[Case],
        report: Report,
        patience: float,
        on_progress: Callable[[Report], None],
    ) -> None:
        self._cluster = cluster
        self._cases = cases
        self._report = report
        self._patience = patience
        self._on_progress = on_progress
        self._id = new_id()[:6]  # a second run must find none of the first one's blocks cached
        self._out: set[Server] = set()
        self._tallying = threading.Lock()
        launch = cluster.ctx[0].launch
        timeout = launch.config.context_servers.cache_transceiver_config.timeout if launch else 1
        self._longest_fault = 2.5 * min(timeout, 2)  # so that some end before the timeout

    def play(self, schedule: Sequence[Request], concurrency: int) -> None:
        clients = threading.Semaphore(concurrency)
        outages: dict[str, Future[None]] = {}
        sent = []
        threads = ThreadPoolExecutor(2 * concurrency + 2 * len(ROLES))
        try:
            for request in schedule:
                role = (
                    request.fault.place if request.fault and request.fault.kind in OUTAGES else ""
                )
                if role in outages:
                    outages[role].result()  # one at a time, which leaves the role its spare
                clients.acquire()
                if self._report.findings:
                    break
                sent.append(threads.submit(self._attempt, request, threads, clients.release))
                if role:
                    outages[role] = sent[-1]
                    if len(self._cluster.ctx if role == "ctx" else self._cluster.gen) == 1:
                        wait([sent[-1]])  # with no spare, there is only a 503 to be had
            for attempt in sent:
                attempt.result()
        finally:
            threads.shutdown(wait=False)

    def audit(self) -> None:
        cluster, findings = self._cluster, self._report.findings
        for server in cluster.servers:
            try:
                server.check_running()
            except KVRelayError as crash:
                findings.append(str(crash))
            if "Traceback (most recent call last)" in server.log():  # a retry may have hidden it
                findings.append(f"{server.name} logged an unexpected exception")
        self._report.audits += 1
        try:
            cluster.wait_clean(self._patience)
        except AssertionError as leak:
            findings.append(f"leaked: {leak}")
        for worker in (worker for worker in cluster.workers if worker.running):
            stats = worker.stats()
            blocks, links = stats["blocks"], stats.get("links", ())
            self._report.transports.update(
                str(link["transport"]) for link in links if link["bytes"]
            )
            if missing := abs(blocks["total"] - blocks["free"] - blocks["cached"]):
                self._report.leaked_blocks += missing
                findings.append(f"{worker.name} leaked {missing} blocks: {blocks}")

    def _attempt(
        self, request: Request, threads: ThreadPoolExecutor, leave: Callable[[], None]
    ) -> None:
        case = self._cases[request.case % len(self._cases)]
        request_id = f"chaos-{self._id}-{request.number}"
        strike = landing = None
        try:
            if fault := request.fault:
                strike = Strike(self._cluster, fault, request_id, self._longest_fault, self._out)
                strike.arm()
            call = self._cluster.coordinator.send(
                case.prompt,
                request_id=request_id,
                timeout=self._patience,
                max_tokens=len(case.tokens),
                cache_salt=f"{self._id}-{request.salt}",
                stream=request.stream,
            )
            landing = threads.submit(strike.land, call) if strike else None
            outcome, detail = judge(call, case)
        except UNREACHABLE as error:
            outcome, detail = "failed", type(error).__name__
        finally:
            leave()
        if strike and landing:
            strike.answered.set()
            if trouble := landing.exception():
                self._report.findings.append(f"{strike.fault.kind} for {request_id}: {trouble}")
        self._tally(request_id, strike, outcome, detail)

    def _tally(self, request_id: str, strike: Strike | None, outcome: Outcome, detail: str) -> None:
        report = self._report
        kind = strike.fault.kind if strike and strike.fired else NO_FAULT
        with self._tallying:
            report.kinds[kind].update(["requests", outcome])
            report.kinds[kind]["mid_transfer"] += bool(strike and strike.mid_transfer)
            if outcome == "failed":
                report.errors[detail] += 1
            elif outcome in ("wrong", "hung"):
                report.findings.append(f"{outcome}: {request_id} ({kind}): {detail}")
            self._on_progress(report)
