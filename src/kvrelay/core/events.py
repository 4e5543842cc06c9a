"""The messages of a worker's `GET /events` stream. They name blocks by key and hold no tokens."""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

from kvrelay.core.config import Role
from kvrelay.core.costs import WorkReport
from kvrelay.core.hashing import HASH_VERSION
from kvrelay.core.layout import KVLayout, Positive

HEARTBEAT_SECONDS = 0.25

WorkerState = Literal["serving", "paused", "draining", "unhealthy"]


class Tier(IntEnum):
    DEVICE = 0
    HOST = 1


class Stored(Struct, frozen=True, tag="stored", array_like=True):
    """These blocks are now in `tier`, whether they are new or have moved."""

    keys: list[int]
    tier: Tier = Tier.DEVICE


class Removed(Struct, frozen=True, tag="removed", array_like=True):
    keys: list[int]


class Cleared(Struct, frozen=True, tag="cleared", array_like=True):
    pass


Event = Stored | Removed | Cleared


class Load(Struct, frozen=True):
    requests: int = 0  # running and queued
    tokens: int = 0  # of a prefill leg, those still to compute; of any other request, all


class WorkerStatus(Struct, frozen=True, kw_only=True):
    serial: int = 0  # rises with each, since they reach a coordinator by two routes
    role: Role
    has_both_roles: bool = False  # so the coordinator's file says which it has
    state: WorkerState = "serving"
    pauses: int = 0  # so far, which tells of one that has come and gone
    load: Load = Load()
    work: WorkReport = WorkReport()
    max_seq_len: int = 0
    max_num_tokens: int = 0  # in one step
    # What it has room for. The defaults are for a worker that does not say.
    max_batch_size: int = 1024
    max_queue_size: int = 1024
    bounds_queue: bool = True  # if not, the coordinator's file may lower `max_queue_size`
    waiting: int = 0  # of the load's requests, those that have no blocks yet
    pool_tokens: int = 0
    free_tokens: int = 0  # that its pool surely has room for, if it tells
    lends_prefixes: bool = False
    borrows_prefixes: bool = False
    takes_adapters: bool = False  # so its list of models can change
    # A ctx and a gen can be paired only if these agree.
    protocol: int = 0
    model: str = ""
    layout: KVLayout | None = None
    token_bytes: int = 0  # of KV, on all ranks together
    settings: dict[str, str] = {}  # those that shape KV, unless `model` covers them
    # These must agree too, but they can change while it runs.
    weights: str = ""
    adapters: dict[str, str] = {}  # by name


class Snapshot(Struct, frozen=True, kw_only=True, tag="snapshot"):
    """The whole cache, as the events numbered below `next_id` left it."""

    epoch: str = ""
    next_id: int = 0
    hash_version: int = HASH_VERSION
    tokens_per_block: Positive
    reuse: bool = True
    window: Positive | None = None  # set if no layer attends to the whole prefix
    device: list[int] = []
    host: list[int] = []


class Update(Struct, frozen=True, kw_only=True, tag="update"):
    """The events just below `next_id`. With none it is a heartbeat, which still reveals a gap."""

    epoch: str
    next_id: int
    status: WorkerStatus
    events: list[Event] = []


Message = Snapshot | Update
