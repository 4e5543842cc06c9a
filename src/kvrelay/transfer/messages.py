"""What a sender and a receiver say on their control connection. KV bytes never travel here.

The receiver numbers each of its claims, and the sender's answers carry that number. So an answer to
an earlier use of a ticket cannot be taken for the answer to a later one.
"""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from kvrelay.core.layout import KVLayout
from kvrelay.core.ticket import PROTOCOL_VERSION, Id

MAX_FRAME_BYTES = 1 << 20
MAX_PAYLOAD_BYTES = MAX_FRAME_BYTES // 2

Number = Annotated[int, Meta(ge=0, lt=2**53)]
Positive = Annotated[int, Meta(gt=0, lt=2**53)]
S = TypeVar("S", bound=Struct)


class ProtocolError(Exception):
    """The peer said something that it must not. That ends its connection, and nothing else."""


class Message(Struct, array_like=True, tag=True, frozen=True):
    pass


class Hello(Message, frozen=True):
    """The first message each way."""

    version: int
    epoch: Id
    proof: str  # of the cluster secret
    model: str
    layout: KVLayout
    ranks: Annotated[int, Meta(gt=0, le=1024)]
    slot_bytes: Positive
    timeout_ms: Positive
    allow_tcp: bool
    mappable: str | None  # its kind of memory, if a receiver of that kind may read it directly


class Reject(Message, frozen=True):
    """Why the connection is about to close."""

    reason: str


class Ping(Message, frozen=True):
    pass


# From the receiver.


class Attach(Message, frozen=True):
    """Send to these UCX workers, one for each rank, in place of any named before."""

    attachment: Number
    addresses: list[bytes]


class Renew(Message, frozen=True):
    claim: Number
    transfer_id: Id


class Want(Struct, array_like=True, frozen=True):
    """What the receiver lacks of one group."""

    start: Number  # the first token
    runs: list[tuple[Number, Number]]  # its long runs of adjacent blocks, as (start, stop)


class Pull(Message, frozen=True):
    claim: Number
    transfer_id: Id
    attachment: Number
    digest: bytes
    num_tokens: Positive
    wants: list[Want]
    mapped: bool = False  # the receiver will read the sender's pool itself


class Release(Message, frozen=True):
    claim: Number
    transfer_id: Id
    timed_out: bool


# From the sender.


class Expose(Message, frozen=True):
    """The sender has attached. If it is mappable, these are its ranks' pools, with UCX's keys."""

    attachment: Number
    exposures: list[bytes]


class Chunk(Message, frozen=True):
    """A send is posted. Blocks are in the receiver's size, counted from the sequence's start."""

    claim: Number
    attachment: Number
    tag: Number
    route: Number
    first: Number
    count: Positive
    origin: bytes = b""  # for a mapped read: the sender's blocks, as int32
    skip: Annotated[int, Meta(gt=-(2**30), lt=2**30)] = 0  # where in them the first token is


class Progress(Message, frozen=True):
    """Nothing to send yet, but prefill goes on."""

    claim: Number


class Commit(Message, frozen=True):
    claim: Number
    payload: bytes
    transport: Annotated[str, Meta(max_length=64)]
    hidden_seconds: Annotated[float, Meta(ge=0, le=1e9)]


class Refuse(Message, frozen=True):
    claim: Number
    reason: str
    timed_out: bool


class Reset(Message, frozen=True):
    """The sender's UCX workers are gone, and with them all that was pulled: attach anew."""

    attachment: Number
    reason: str


def parser(*kinds: type[S]) -> Callable[[Any], S]:
    """Turns a frame into one of these. A union would do, but msgspec studies it anew each time."""
    by_name = {kind.__name__: kind for kind in kinds}

    def parse(frame: Any) -> S:
        match frame:
            # Another version's Hello may have any shape after its first field.
            case ["Hello", int(version), *_] if version != PROTOCOL_VERSION:
                raise ProtocolError(f"protocol version differs: {PROTOCOL_VERSION} and {version}")
            case [str(name), *_] if name in by_name:
                try:
                    return msgspec.convert(frame, by_name[name], builtin_types=(bytes,))
                except msgspec.ValidationError as error:
                    raise ProtocolError(f"malformed {name}: {error!s:.200}") from None
        raise ProtocolError("malformed control message")

    return parse


to_sender = parser(Hello, Reject, Ping, Attach, Renew, Pull, Release)
to_receiver = parser(Hello, Reject, Ping, Expose, Chunk, Progress, Commit, Refuse, Reset)
