"""The operator's routes. With `num_workers`, whichever process is asked answers for them all."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterable
from itertools import chain
from typing import TypeVar

import msgspec
from aiohttp import web
from msgspec.structs import asdict
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from kvrelay import __version__
from kvrelay.coordinator.fleet.members import Member
from kvrelay.coordinator.observe import overview
from kvrelay.coordinator.observe.cluster_info import (
    ClusterDetails,
    ClusterInfo,
    Routing,
    WorkerDetails,
    WorkerInfo,
)
from kvrelay.coordinator.observe.outcomes import Outcomes
from kvrelay.coordinator.observe.tenants import TenantReport, merged_reports
from kvrelay.coordinator.observe.timelines import Timeline, newest, newest_of_each_cause
from kvrelay.coordinator.relay.relay import Relay
from kvrelay.core.config import ROLES, ClusterConfig, Role, cluster_secret
from kvrelay.core.errors import KVRelayError
from kvrelay.core.stats import LiveTransfers, WorkerStats
from kvrelay.http.client import Client
from kvrelay.http.errors import ErrorDetail
from kvrelay.http.server import METRICS_TYPE, HttpServer, json_response, read_body

T = TypeVar("T")

_PATIENCE_SECONDS = 2


class Reports:
    def __init__(
        self,
        config: ClusterConfig,
        server: HttpServer,
        relay: Relay,
        processes: list[Client],
    ) -> None:
        """`processes` reaches each process behind the port, this one too; it is empty if alone."""
        self._config = config
        self._server = server
        self._relay = relay
        self._processes = processes
        server.route("GET", "/cluster_info", self._cluster_info, "operator")
        server.route("GET", "/perf_metrics", self._perf_metrics, "operator")
        server.route("GET", "/outcomes", self._get_outcomes, "operator")
        server.route("GET", "/failures", self._failures, "operator")
        server.route("GET", "/tenants", self._tenants, "operator")
        server.route("GET", "/metrics", self._metrics, "operator")
        server.route("GET", "/scrape_targets", self._scrape_targets, "operator")
        for method in "GET", "POST", "DELETE":
            server.route(
                method, "/faults", self._faults, "cluster" if cluster_secret() else "operator"
            )

    async def _cluster_info(self, http: web.Request) -> web.Response:
        relay, config = self._relay, self._config
        members = list(relay.fleet.members.values())
        info = ClusterInfo(
            version=__version__,
            model=config.served_model_name or config.model,
            schedule_style=config.schedule_style,
            roles=config.roles,
            why_whole=relay.fleet.pairing().why_whole,
            max_retries=config.max_retries,
            tls=bool(config.tls),
            problem=relay.problem,
            etcd_reachable=relay.fleet.discovery.etcd_reachable,
            discovery_problems=relay.fleet.discovery.problems,
            wanted_workers={role: relay.fleet.demand.wanted(role) for role in ROLES},
            routing={role: self._describe_routing(role) for role in ROLES},
            workers=[self._describe(member) for member in members],
        )
        if not _flag(http, "details"):
            return json_response(info)
        asking, outcomes = asyncio.gather(*map(_with_details, members, info.workers)), None
        with contextlib.suppress(KVRelayError):  # one of the processes does not answer
            outcomes = await self._outcomes(http)
        workers, fields = await asking, asdict(info)
        fields["workers"] = workers
        details = ClusterDetails(
            **fields,
            time=time.time(),
            last_minute=outcomes,
            state="serving",
            links=overview.links(workers),
            warnings=[],
        )
        details.state = "stopping" if relay.stopping else overview.state(details)
        details.warnings += overview.warnings(details)
        return json_response(details)

    async def _get_outcomes(self, http: web.Request) -> web.Response:
        return json_response(await self._outcomes(http))

    async def _outcomes(self, http: web.Request) -> Outcomes:
        if replies := await self._ask_all(http, "/outcomes"):
            return Outcomes.merged(msgspec.json.decode(reply, type=Outcomes) for reply in replies)
        return self._relay.timelines.last_minute.read(time.time())

    async def _failures(self, http: web.Request) -> web.Response:
        counts = self._relay.timelines.failure_counts
        if replies := await self._ask_all(http):
            counts = sum((Counter(msgspec.json.decode(reply)) for reply in replies), Counter())
        return json_response(dict(sorted(counts.items())))

    async def _tenants(self, http: web.Request) -> web.Response:
        if self._config.tenants and (replies := await self._ask_all(http)):
            parts = (msgspec.json.decode(reply, type=dict[str, TenantReport]) for reply in replies)
            return json_response(merged_reports(parts))
        return json_response(self._relay.metrics.tenants.reports())

    def _describe_routing(self, role: Role) -> Routing:
        relay, by_cache = self._relay, role in self._relay.picker.cache_aware
        live = (m for m in relay.fleet.members.values() if m.role == role and m.state != "down")
        problem = relay.tokens.problem if by_cache else None
        return Routing(
            policy="flexible" if relay.picker.flexible else relay.picker.routers[role].policy,
            degraded=by_cache and bool(problem or any(m.index.degraded for m in live)),
            problem=problem,
            pulls=role == "ctx" and relay.picker.pulls_prefixes,
            always_pulls=role == "ctx" and relay.dialect.config.always_pulls,
        )

    def _describe(self, member: Member) -> WorkerInfo:
        return WorkerInfo(
            url=member.url,
            admin_url=member.admin_url,
            engine=self._config.section(member.role).engine,
            role=member.role,
            roles=member.roles,
            state=member.state,
            problem=member.why_down or self._relay.fleet.pairing().unpaired.get(member),
            epoch=member.epoch,
            indexed_blocks=len(member.index),
            index_lag=member.index.lag,
            degraded=member.index.degraded,
            load=member.status.load,
            work=member.status.work,
            max_batch_size=member.status.max_batch_size,
            max_num_tokens=member.status.max_num_tokens,
            protocol=member.status.protocol,
            model=member.status.model,
            models=list(member.models),
            weights=member.status.weights,
            adapters=member.status.adapters,
            layout=member.status.layout,
        )

    async def _perf_metrics(self, http: web.Request) -> web.Response:
        kept, failed, running = self._relay.timelines, _flag(http, "failed"), _flag(http, "running")
        timelines = kept.running if running else kept.failed if failed else kept.recent
        if replies := await self._ask_all(http):
            pages = (msgspec.json.decode(reply, type=list[Timeline]) for reply in replies)
            timelines = chain.from_iterable(pages)
        if (wanted := http.query.get("request_id")) is not None:
            timelines = (timeline for timeline in timelines if timeline.request_id == wanted)
        if not running:
            select = newest_of_each_cause if failed else newest
            timelines = select(timelines, self._config.perf_metrics_max_requests)
        return json_response([each if replies else each.report() for each in timelines])

    async def _metrics(self, http: web.Request) -> web.Response:
        if replies := await self._ask_all(http):
            body = generate_latest(_Merged(replies))
            return web.Response(body=body, headers={"Content-Type": METRICS_TYPE})
        return await self._server.metrics(http)

    async def _scrape_targets(self, http: web.Request) -> web.Response:
        """The workers' ports that serve `/metrics`, for Prometheus's HTTP service discovery."""
        groups = [
            {
                "targets": sorted({member.url, member.admin_url or member.url}),
                "labels": {"role": member.role, "worker": member.url},
            }
            for member in self._relay.fleet.members.values()
        ]
        return json_response(groups)

    async def _faults(self, http: web.Request) -> web.Response:
        if self._config.enable_fault_injection and (replies := await self._ask_all(http)):
            first, *others = (msgspec.json.decode(reply)["rules"] for reply in replies)
            for rule, *copies in zip(first, *others, strict=False):
                rule["fired"] += sum(copy["fired"] for copy in copies)
            return json_response({"rules": first})
        return await self._server.fault_rules(http)

    async def _ask_all(self, http: web.Request, path: str = "") -> list[bytes]:
        """Each process's own answer; none if this one is alone, or is the one being asked."""
        if not self._processes or _flag(http, "own"):
            return []
        path = f"{path}?own=1" if path else str(http.rel_url.update_query(own=1))
        body = await read_body(http, self._config.max_body_bytes)
        replies = await asyncio.gather(
            *(
                client.fetch(http.method, path, _PATIENCE_SECONDS, body)
                for client in self._processes
            )
        )
        for status, reply in replies:
            if status != 200:
                raise msgspec.json.decode(reply, type=dict[str, ErrorDetail])["error"].as_error(
                    status
                )
        return [reply for _, reply in replies]


class _Merged(Collector):
    """Several processes' metrics, told apart by a `process` label."""

    def __init__(self, pages: list[bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for process, page in enumerate(self._pages):
            for family in text_string_to_metric_families(page.decode()):
                for sample in family.samples:
                    sample.labels["process"] = str(process)
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return merged.values()


async def _with_details(member: Member, info: WorkerInfo) -> WorkerDetails:
    async def fetch(path: str, kind: type[T]) -> T | None:
        if member.state != "down" and member.admin_url:
            with contextlib.suppress(KVRelayError, msgspec.DecodeError):
                status, body = await member.admin.fetch("GET", path, _PATIENCE_SECONDS)
                return msgspec.json.decode(body, type=kind) if status == 200 else None
        return None

    stats, transfers = await asyncio.gather(
        fetch("/stats", WorkerStats), fetch("/transfers", LiveTransfers)
    )
    return WorkerDetails(**asdict(info), stats=stats, transfers=transfers)


def _flag(http: web.Request, name: str) -> bool:
    return http.query.get(name, "0").lower() not in ("0", "false")
