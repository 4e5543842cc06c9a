"""What rank 0's state machine asks of each rank's mover, and what a mover reports back.

A channel is one link's UCX worker on every rank, and a job is one transfer. Each `Send` and each
`Receive` is answered by exactly one `Done`, which means that its memory is no longer touched.
"""

from msgspec import Struct


class Command(Struct, array_like=True, tag=True, frozen=True):
    channel: int


class Open(Command, frozen=True):
    peers: list[bytes]  # the UCX address of each receiving rank; none on a receiver


class Close(Command, frozen=True):
    """Destroy the UCX worker, whatever it is doing."""


class Move(Command, frozen=True):
    job: int
    tag: int
    group: int
    first_head: int
    heads: int
    blocks: bytes  # int32
    nbytes: int


class Send(Move, frozen=True):
    target: int  # rank
    count: int  # blocks in the message, of the receiver's size
    tokens_per_block: int  # the receiver's
    skip: int  # where in `blocks` the message's first token is


class Receive(Move, frozen=True):
    pass


class Drain(Command, frozen=True):
    """Throw away an announced message, so that its send completes."""

    tag: int


class Cancel(Command, frozen=True):
    """Drop the job's moves that have not begun. If it is overdue, one that has breaks the link."""

    job: int
    overdue: bool


class Report(Struct, array_like=True, tag=True, frozen=True):
    pass


class Opened(Report, frozen=True):
    channel: int
    address: bytes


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


AnyCommand = Open | Close | Send | Receive | Drain | Cancel
AnyReport = Opened | Broken | Posted | Done
