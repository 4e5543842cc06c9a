"""What the side port of a vLLM server's connector tells a coordinator."""

from msgspec import Struct

from kvrelay.core.events import WorkerStatus
from kvrelay.core.handoff import Timings
from kvrelay.http.errors import ErrorDetail


class Publisher(Struct, frozen=True):
    """vLLM's ZMQ sockets, as its --kv-events-config names them."""

    endpoint: str
    replay_endpoint: str | None
    tokens_per_block: int
    group: int = 0  # the cache group whose events tell which prefixes the server has


class EngineStatus(Struct, frozen=True):
    """`GET /status`."""

    epoch: str
    status: WorkerStatus
    publisher: Publisher | None
    shares_tickets: bool = False  # the connector knows `shared` in kv_transfer_params
    takes_adapters: bool = True  # so its list of models can change
    has_both_roles: bool = False  # so the coordinator's file says which it has
    max_legs: int | None = None  # for which it has descriptors
    pauses: int = 0  # so far, which tells of one that has come and gone between two polls


class Outcome(Struct, frozen=True):
    """`GET /transfers/{id}`: how a load ended, which vLLM's own reply leaves out."""

    timings: Timings | None = None
    error: ErrorDetail | None = None
