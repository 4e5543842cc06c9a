"""What rank 0's state machine asks of each rank, and what a rank reports back.

A job is one transfer. Links and jobs are named by numbers that never repeat.
"""

from msgspec import Struct

from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.protocol.messages import Terms, Word, parser


class Command(Struct, array_like=True, tag=True, frozen=True):
    pass


class Listen(Command, frozen=True):
    """All that a sender's rank is ever told: let receivers read the pool."""

    terms: Terms
    beyond_loopback: bool  # is allowed: only the peers that rank 0 admits learn a rank's token


class Open(Command, frozen=True):
    link: int
    host: str  # the sender's, for ranks that listen on all its addresses
    senders: list[bytes]  # what each sending rank reported in `Listening`
    routes: list[Route]  # those that end at this rank
    terms: Terms
    progress_seconds: float  # how often a job that moves is to be reported


class Read(Command, frozen=True):
    """Exactly one `Ended` answers it."""

    link: int
    job: int
    source: int  # a rank
    group: int
    theirs: bytes  # blocks, as int32
    ours: bytes
    skip: int


class Check(Command, frozen=True):
    """Read a word of the sender's lease table."""

    link: int
    job: int
    word: Word


class Cancel(Command, frozen=True):
    """End the job's reads soon, whatever the sender does."""

    link: int
    job: int


class Close(Command, frozen=True):
    """Likewise for all the link's reads."""

    link: int


class RankReport(Struct, array_like=True, tag=True, frozen=True):
    pass


class Listening(RankReport, frozen=True):
    address: bytes


class Opening(RankReport, frozen=True):
    """A link that is not open yet makes progress."""

    link: int


class Opened(RankReport, frozen=True):
    link: int
    transports: list[str]
    mapped: bool  # all is read one-sidedly from the sender's pool itself
    shares_memory: bool  # with the sender, so its lease table is worth mapping


class Unreachable(RankReport, frozen=True):
    link: int
    reason: str


class Moving(RankReport, frozen=True):
    """A job's read makes progress, or those that it waits behind do."""

    job: int


class Ended(RankReport, frozen=True):
    """The read can no longer write."""

    job: int
    error: str | None


class Checked(RankReport, frozen=True):
    job: int
    holds: bool
    error: str | None


to_rank = parser(Listen, Open, Read, Check, Cancel, Close)
to_rank_0 = parser(Listening, Opening, Opened, Unreachable, Moving, Ended, Checked)
