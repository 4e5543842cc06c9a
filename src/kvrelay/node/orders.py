"""What an engine that has no event loop tells its node to do, and what it hears back."""

from dataclasses import dataclass, field

from kvrelay.core.ticket import Ticket
from kvrelay.node.weights import Adapter

Blocks = tuple[list[int], ...]  # a request's, for each of the engine's cache groups


@dataclass
class Order:
    key: str  # the engine's id of the request


@dataclass(kw_only=True)
class AboutKV(Order):
    """It names KV, which only the node can do in full, since it knows the weights."""

    num_tokens: int
    digest: bytes  # of the prompt
    adapter: Adapter | None = None


@dataclass
class Offer(AboutKV):
    """Prefill begins. The lease must exist before its ticket can reach a decoder."""

    request_id: str
    transfer_id: str


@dataclass
class Announce(Order):
    """What `GET /tickets/{id}` or `GET /loans/{id}` is to answer."""

    transfer_id: str
    answer: object


@dataclass
class Advance(Order):
    """Prefill goes on, and a decoder that is waiting may read what it has computed."""

    blocks: Blocks | None  # None if that is no more than before
    ready_tokens: int


@dataclass
class Finish(Order):
    """All is written, and the engine keeps these blocks until it hears that they are sent."""

    blocks: Blocks
    payload: bytes = b""  # for the decoder's engine, such as the first token


@dataclass
class Expect(Order):
    """A request has joined the decoder's queue."""

    request_id: str
    ticket: Ticket | None  # None if it came without a valid one


@dataclass
class Decline(Order):
    """The engine has refused the request that had this ticket, or it has another prompt here."""

    request_id: str
    ticket: Ticket


@dataclass
class Fetch(AboutKV):
    """The engine keeps these blocks, whatever becomes of the request, until they are loaded."""

    blocks: Blocks
    start: int
    patience_ms: int | None = None  # after which the load is given up


@dataclass
class Abandon(Order):
    """The request no longer wants its transfer."""


@dataclass
class Results:
    """The requests whose blocks are the engine's again."""

    sent: set[str] = field(default_factory=set)
    loaded: set[str] = field(default_factory=set)  # whether or not that has succeeded
    failed: set[str] = field(default_factory=set)  # of the loaded
    payloads: dict[str, bytes] = field(default_factory=dict)  # of the others
