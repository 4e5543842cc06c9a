"""What a sender and a receiver say on their control connection. KV bytes never travel here.

The receiver numbers each of its claims, and the sender's answers carry that number. So an answer to
an earlier use of a ticket cannot be taken for the answer to a later one.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from kvrelay.core.layout import KVLayout
from kvrelay.core.ticket import PROTOCOL_VERSION, Id

MAX_PAYLOAD_BYTES = 512 << 10
MAX_DIGEST_BYTES = 64 << 10
MAX_GRANTED_BLOCKS = 2 << 20

Number = Annotated[int, Meta(ge=0, lt=2**53)]
Positive = Annotated[int, Meta(gt=0, lt=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Name = Annotated[str, Meta(max_length=64)]
Word = tuple[Number, Positive]  # a place in the sender's lease table, and what stands there
Backend = Literal["UCX", "DEFAULT", "NIXL"]  # a link uses NIXL never, for RDMA alone, or first
S = TypeVar("S", bound=Struct)


class ProtocolError(Exception):
    """The peer said something that it must not. That ends its connection, and nothing else."""


class Message(Struct, array_like=True, tag=True, frozen=True):
    pass


class Terms(Struct, array_like=True, frozen=True):
    """How one side lets KV move. A link keeps to both sides' terms."""

    backend: Backend
    staging_bytes: Positive
    allow_tcp: bool
    allow_mapped_reads: bool
    verify: bool

    def __and__(self, other: "Terms") -> "Terms":
        return Terms(
            min(self.backend, other.backend, key=get_args(Backend).index),
            min(self.staging_bytes, other.staging_bytes),
            self.allow_tcp and other.allow_tcp,
            self.allow_mapped_reads and other.allow_mapped_reads,
            self.verify or other.verify,
        )


class Hello(Message, frozen=True):
    """The first message each way."""

    version: int
    epoch: Id
    proof: str  # of the cluster secret
    model: str
    layout: KVLayout
    ranks: Annotated[int, Meta(gt=0, le=1024)]
    timeout_ms: Positive
    terms: Terms


class Reject(Message, frozen=True):
    """Why the connection is about to close."""

    reason: str


class Ping(Message, frozen=True):
    pass


# From the receiver.


class AboutClaim(Message, frozen=True):
    claim: Number
    transfer_id: Id


class Renew(AboutClaim, frozen=True):
    """The claim is alive. The first one introduces it, and asks for the grant."""


class Pull(AboutClaim, frozen=True):
    """The receiver has its blocks. If it also has the grant, it is reading already."""

    digest: bytes
    num_tokens: Positive


class Return(AboutClaim, frozen=True):
    """The answer to a Recall: the grant was not used, and will not be."""


class Arrived(AboutClaim, frozen=True):
    """All that an unfinished grant allowed has been read. It is progress, and renews the lease."""

    ready_tokens: Number  # that grant's
    nbytes: Number


class Done(AboutClaim, frozen=True):
    """The receiver has its blocks, and has proven that the lease outlived the read."""

    nbytes: Number
    seconds: Seconds
    hidden_seconds: Seconds
    transport: Name
    mapped: bool


class Release(AboutClaim, frozen=True):
    timed_out: bool


# From the sender.


class Welcome(Message, frozen=True):
    """Where the sender's memory can be read."""

    ranks: list[bytes]
    lease_table: bytes


class Grant(Message, frozen=True):
    """Leave to read a lease's blocks. At most one claim has it at a time."""

    claim: Number
    word: Word
    digest: bytes
    num_tokens: Positive
    ready_tokens: Number
    tables: list[tuple[bytes, Number]]  # for each group: its blocks as int32, and its first token
    payload: bytes | None  # None until prefill has finished; another Grant then follows


class Progress(Message, frozen=True):
    """Prefill goes on."""

    claim: Number


class Recall(Message, frozen=True):
    """Give the grant back, unless it is in use."""

    claim: Number


class Refuse(Message, frozen=True):
    claim: Number
    reason: str
    timed_out: bool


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


to_sender = parser(Hello, Reject, Ping, Renew, Pull, Return, Arrived, Done, Release)
to_receiver = parser(Hello, Reject, Ping, Welcome, Grant, Progress, Recall, Refuse)
