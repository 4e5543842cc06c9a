"""What rank 0's state machine asks of each rank's mover, and what a mover reports back.

A channel is one link's UCX worker on every rank, and a job is one transfer. Each `Move` is
answered by exactly one `Done`, which means that its memory is no longer touched.
"""

from msgspec import Struct

from kvrelay.transfer.messages import parser


class Command(Struct, array_like=True, tag=True, frozen=True):
    channel: int


class Open(Command, frozen=True):
    peers: list[bytes]  # the UCX address of each receiving rank; none on a receiver


class Map(Command, frozen=True):
    exposures: list[bytes]  # by sending rank; empty for one that sends this rank nothing


class Close(Command, frozen=True):
    """Destroy the UCX worker, whatever it is doing."""


class Move(Command, frozen=True):
    job: int
    tag: int


class Copy(Move, frozen=True):
    group: int
    first_head: int
    heads: int
    blocks: bytes  # int32
    nbytes: int


class Send(Copy, frozen=True):
    target: int  # rank
    count: int  # blocks in the message, of the receiver's size
    tokens_per_block: int  # the receiver's
    skip: int  # where in `blocks` the message's first token is


class Receive(Copy, frozen=True):
    pass


class Lend(Move, frozen=True):
    """A send to a receiver that has the pool mapped: it is done when the receiver says so."""


class Read(Copy, frozen=True):
    """The receive for a `Lend`."""

    source: int  # rank
    origin: bytes  # its blocks
    origin_head: int
    skip: int


class Drain(Command, frozen=True):
    """Complete an announced send without its bytes."""

    tag: int
    lender: int | None  # the rank, if it was a `Lend`


class Cancel(Command, frozen=True):
    """Drop the job's moves that have not begun. If it is overdue, one that has breaks the link."""

    job: int
    overdue: bool


class Report(Struct, array_like=True, tag=True, frozen=True):
    pass


class Opened(Report, frozen=True):
    channel: int
    address: bytes  # a sender's is its exposure, if it has one


class Mapped(Report, frozen=True):
    channel: int
    readable: bool


class Broken(Report, frozen=True):
    channel: int
    reason: str


class Posted(Report, frozen=True):
    job: int
    tag: int
    transport: str


class Done(Report, frozen=True):
    job: int
    tag: int
    ok: bool


to_mover = parser(Open, Map, Close, Send, Receive, Lend, Read, Drain, Cancel)
to_rank_0 = parser(Opened, Mapped, Broken, Posted, Done)
