"""What the connector's scheduler side tells its worker side, with each engine step."""

from dataclasses import dataclass, field
from typing import Any

from kvrelay.core.events import Load
from kvrelay.core.ticket import Ticket

Blocks = tuple[list[int], ...]  # a request's, for each of vLLM's cache groups
NULL_BLOCK = 0  # stands for one that vLLM has dropped, such as before a window


@dataclass
class Order:
    key: str  # vLLM's id of the request


@dataclass(kw_only=True)
class AboutKV(Order):
    """It names KV, which only the worker side can do in full, since it has the weights."""

    adapter: Any = None  # vLLM's LoRARequest
    version: str = ""  # of all besides the prompt that decides the KV. The worker side sets it


@dataclass
class Offer(AboutKV):
    """Prefill begins. The lease must exist before its ticket can reach a decoder."""

    request_id: str
    transfer_id: str
    num_tokens: int
    digest: bytes
    cached_tokens: int
    pulled_tokens: int | None = None  # of those. 0 if a pull has failed, and None if none was tried


@dataclass
class Quote(Order):
    """The answer to a request for a loan. Unless nothing is cached, its `Offer` came before."""

    transfer_id: str
    num_tokens: int


@dataclass
class Advance(Order):
    """Prefill goes on, and a decoder that is waiting may read what it has computed."""

    blocks: Blocks | None  # None if that is no more than before
    ready_tokens: int


@dataclass
class Lend(Order):
    """Prefill is over, and vLLM keeps these blocks until it hears that they are sent."""

    blocks: Blocks


@dataclass
class Expect(Order):
    """A request has joined the decoder's queue."""

    request_id: str
    ticket: Ticket | None  # None if it came without a valid one


@dataclass
class Decline(Order):
    """vLLM has refused the request that had this ticket, or it has another prompt here."""

    request_id: str
    ticket: Ticket


@dataclass
class Fetch(AboutKV):
    """vLLM keeps these blocks, whatever becomes of the request, until it hears of the outcome."""

    blocks: Blocks
    start: int
    num_tokens: int
    digest: bytes
    patience_ms: int | None = None  # after which the load is given up


@dataclass
class Abandon(Order):
    """The request no longer wants its transfer."""


@dataclass(frozen=True)
class SchedulerStats:
    """What only the scheduler knows of `/stats`."""

    blocks: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)
    load: Load = field(default_factory=Load)
    waiting: int = 0  # hand-offs that have no blocks yet
    is_paused: bool = False

    @property
    def cache_is_empty(self) -> bool:
        return self.blocks["free"] == self.blocks["total"]


@dataclass
class Step:
    number: int
    returned: int  # the latest step that every rank has answered. The orders rest on no later one
    orders: list[Order]
    stats: SchedulerStats
    is_empty: bool  # no token is computed in it
    cache_was_reset: bool  # since the step before


@dataclass
class Results:
    """The requests whose blocks are vLLM's again."""

    sent: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)  # whether or not that has succeeded
    failed: set[str] = field(default_factory=set)  # of the loaded
