"""What a receiving rank asks of a sending rank, on the sockets between the two."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from kvrelay.core.layout import Addressing
from kvrelay.transfer.transport import tcp

Count = Annotated[int, Meta(ge=0, lt=2**31)]
Positive = Annotated[int, Meta(gt=0, lt=2**31)]


class SenderRank(Struct, array_like=True, frozen=True):
    """A sending rank, as it describes itself. This opens none of its memory."""

    port: tcp.Address
    host_id: str
    device: str  # "cpu" or "cuda"
    groups: list[Addressing]  # the pool's, and then its sample
    seed: bytes  # of the pattern in the sample
    transports: list[str]  # those that its environment allows
    rdma: list[str]  # those of them that reach an adapter of its host
    words: int  # the address of its lease table; only rank 0 has one


class Selection(Struct, array_like=True, frozen=True):
    """KV to gather, as `kernels.copy.gathering` takes it."""

    group: Annotated[int, Meta(ge=-1, lt=2**31)]  # -1 is the sample
    first_layer: Count
    layers: Positive
    first_head: Count
    heads: Positive
    blocks: bytes  # int32
    count: Positive
    tokens_per_block: Positive
    skip: Annotated[int, Meta(gt=-(2**30), lt=2**30)]


class Request(Struct, array_like=True, tag=True, frozen=True):
    pass


class Expose(Request, frozen=True):
    """Let this transport read, in place of any before it. The answer is an `Exposed`."""

    transport: str
    pool: bool
    slot_bytes: Annotated[int, Meta(ge=0)]  # of each half of this socket's staging slot


class Exposed(Struct, array_like=True, frozen=True):
    descriptor: bytes
    slot: int  # its address


class Pack(Request, frozen=True):
    """Have the slot's `half` ready, and begin to fill the other during its one-sided read."""

    half: Literal[0, 1]
    now: Selection | None  # None if it was the last Pack's `following`
    following: Selection | None


class Stream(Request, frozen=True):
    """Gather each of these in turn, and send it on this socket."""

    selections: list[Selection]


class Checksum(Request, frozen=True):
    selection: Selection


encode = msgspec.msgpack.encode
decode = msgspec.msgpack.Decoder(Expose | Pack | Stream | Checksum).decode
