"""The answer to `GET /cluster_info`."""

from typing import Generic, Literal, TypeVar

from msgspec import Struct

from kvrelay.coordinator.fleet.members import State
from kvrelay.coordinator.observe.outcomes import Outcomes
from kvrelay.core.config import Role
from kvrelay.core.costs import WorkReport
from kvrelay.core.events import Load
from kvrelay.core.layout import KVLayout
from kvrelay.core.stats import LiveTransfers, WorkerStats

ClusterState = Literal["serving", "failing", "not serving", "stopping"]


class Routing(Struct, omit_defaults=True):
    policy: str
    degraded: bool
    problem: str | None = None
    pulls: bool = False
    always_pulls: bool = False


class WorkerInfo(Struct, kw_only=True):
    url: str
    admin_url: str | None
    engine: str
    role: Role
    roles: tuple[Role, ...]  # those that it is given
    state: State
    problem: str | None
    epoch: str | None
    indexed_blocks: int
    index_lag: int
    degraded: str | None  # why it is not picked by its cache
    load: Load
    work: WorkReport
    max_batch_size: int
    max_num_tokens: int
    protocol: int
    model: str
    models: list[str]
    weights: str  # their version, where they can change
    adapters: dict[str, str]  # the version of each
    layout: KVLayout | None

    @property
    def name(self) -> str:
        return f"{self.role} {self.url}"


class WorkerDetails(WorkerInfo, kw_only=True):
    """With its own `/stats` and `/transfers`, for operators who do not hold its secret."""

    stats: WorkerStats | None
    transfers: LiveTransfers | None


class LinkInfo(Struct):
    ctx: str
    gen: str
    transport: str | None  # known after the first transfer
    bytes: int
    gbps: float | None
    slow: bool


W = TypeVar("W", bound=WorkerInfo)


class ClusterInfo(Struct, Generic[W], kw_only=True):
    version: str
    model: str
    schedule_style: str
    roles: str
    why_whole: str | None  # why flexible roles can split no request now
    max_retries: int
    tls: bool = False  # whether the workers speak it, which a proxy in front would hide
    problem: str | None
    etcd_reachable: bool | None
    discovery_problems: list[str]
    wanted_workers: dict[Role, int]
    routing: dict[Role, Routing]
    workers: list[W]


class ClusterDetails(ClusterInfo[WorkerDetails], kw_only=True):
    """With `?details=1`."""

    time: float
    last_minute: Outcomes | None  # None if one of its processes does not answer
    state: ClusterState
    links: list[LinkInfo]
    warnings: list[str]
