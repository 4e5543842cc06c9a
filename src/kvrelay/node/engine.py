"""What an engine tells its node."""

from dataclasses import dataclass, field
from functools import cached_property
from hashlib import sha256
from typing import Protocol

from msgspec import UNSET, UnsetType

from kvrelay.core.config import ROLES, Role, WorkerConfig
from kvrelay.core.events import Load, Snapshot
from kvrelay.node.weights import Adapter, Weights, digest


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What the worker can do. They are fixed at start-up."""

    config: WorkerConfig
    roles: tuple[Role, ...]  # with both, the coordinator's file says which it is given
    lends: bool = False  # cached prefixes
    borrows: bool = False
    takes_adapters: bool = False
    max_seq_len: int = 0
    max_batch_size: int = 1
    max_num_tokens: int = 0  # in one step
    max_legs: int = 1  # that it can have open at once
    bounds_queue: bool = True  # if not, the coordinator's file says how many legs may wait

    @property
    def sides(self) -> tuple[Role, ...]:
        """Of a transfer. A sender's goes by "ctx", and a receiver's by "gen"."""
        for_loans = {"ctx": self.lends, "gen": self.borrows}
        return tuple(side for side in ROLES if side in self.roles or for_loans[side])


@dataclass(frozen=True)
class Identity:
    """All that decides what KV the worker computes."""

    model: str  # its architecture, what the bytes of its cache mean, and whatever cannot change
    settings: dict[str, str] = field(default_factory=dict)  # those that `model` does not cover
    weights: Weights | None = None  # if they can change while it runs

    def digest_of(self, prompt_digest: bytes, adapter: Adapter | None) -> bytes:
        """Of a lease, which is then read only by a worker that would have computed the same KV."""
        version = self.weights and self.weights.version_with(adapter)
        return sha256(prompt_digest + f"{version} under {self._settings_digest}".encode()).digest()

    @cached_property
    def _settings_digest(self) -> str:
        return digest(sorted(self.settings.items()))


@dataclass(frozen=True, kw_only=True)
class Activity:
    """What the engine is doing. It is read after every step, so it must be cheap."""

    load: Load = field(default_factory=Load)
    waiting: int = 0  # of the load's requests, those that have no blocks yet
    pool_tokens: int = 0
    free_tokens: int = 0  # that its pool surely has room for, if it tells
    open_requests: int = 0  # a drain waits for these
    is_paused: bool = False
    stalled_for: float = 0  # seconds in which it has had work and made no progress
    failure: str | None = None


@dataclass(frozen=True)
class EngineCounts:
    """The engine's part of `GET /stats`."""

    blocks: dict[str, int]
    tokens: dict[str, int]
    sequences: dict[str, int] | UnsetType = UNSET
    preemptions: int | UnsetType = UNSET
    is_blocked: bool = False  # all its work waits for blocks that transfers hold

    @property
    def cache_is_empty(self) -> bool:
        return self.blocks["free"] == self.blocks["total"]


class NodeEngine(Protocol):
    """The node calls these on its event loop."""

    def activity(self) -> Activity: ...

    def counts(self) -> EngineCounts: ...

    def cached(self) -> Snapshot:
        """The keys of the whole cache. The engine gives each change to `Node.events`."""
