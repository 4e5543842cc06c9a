"""The states of a request in the connector's scheduler, and the blocks that each keeps."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from kvrelay.core.handoff import Loan
from kvrelay.core.ticket import Ticket
from kvrelay.core.transfer_params import TransferParams, read_params
from kvrelay.integrations.vllm.scheduler.prompts import VllmRequest, digest_of
from kvrelay.integrations.vllm.step import NULL_BLOCK
from kvrelay.node.orders import Abandon, Blocks, Order


class Phase(Enum):
    LOCAL = "it has no transfer, and vLLM treats it like any other"
    FOLLOWING = "it waits for a sibling's load of the same prompt"
    EXPECTED = "it has claimed a ticket, and has no blocks yet"
    LOADING = "its blocks are being written"
    DRAINING = "vLLM has ended it, but its blocks can still be written"
    OFFERED = "it is being prefilled under a lease"
    STREAMING = "the same, and a decoder reads each chunk as it is written"
    QUOTED = "it asks for a loan and is never scheduled; what is cached has been offered"
    UNWRITTEN = "its loan's blocks are kept, but a step in flight may be writing them"
    LENT = "vLLM has ended it, and keeps its blocks until the lease ends"
    GONE = "all its blocks are vLLM's again"


TRANSITIONS = {
    Phase.LOCAL: {
        Phase.FOLLOWING,
        Phase.EXPECTED,
        Phase.OFFERED,
        Phase.STREAMING,
        Phase.QUOTED,
        Phase.GONE,
    },
    Phase.FOLLOWING: {Phase.LOCAL, Phase.GONE},
    Phase.EXPECTED: {Phase.LOADING, Phase.LOCAL},
    Phase.LOADING: {Phase.LOCAL, Phase.DRAINING},
    Phase.DRAINING: {Phase.GONE},
    Phase.OFFERED: {Phase.LENT, Phase.LOCAL},
    Phase.STREAMING: {Phase.LENT, Phase.LOCAL},
    Phase.QUOTED: {Phase.UNWRITTEN, Phase.LOCAL},
    Phase.UNWRITTEN: {Phase.LENT},
    Phase.LENT: {Phase.GONE},
}
# In these vLLM has yet to answer it, so it counts as load.
OPEN = (Phase.LOCAL, Phase.FOLLOWING, Phase.EXPECTED, Phase.LOADING, Phase.OFFERED, Phase.STREAMING)


@dataclass
class Tracked:
    request: VllmRequest
    params: TransferParams
    phase: Phase = Phase.LOCAL
    held: Blocks = ()  # in LOADING, DRAINING, UNWRITTEN and LENT
    cached_tokens: int = 0
    given: list[int] = field(default_factory=list)  # its next output. Until then it must not run
    # To load.
    ticket: Ticket | None = None
    sibling: str | None = None  # the one that it follows
    loan: Loan | None = None  # of a prefix, to pull before the prefill
    pulling: int | None = None  # the tokens of it that were to be loaded
    pulling_since: float = 0
    # To hand off.
    to_lend: bytes | None = None  # the digest of its whole prompt, before it `stops_short`
    reply: TransferParams | None = None  # for its lease, or for a sibling's
    ready_tokens: int = 0
    awaited_step: int = 0  # until that has returned, its cached blocks may be unwritten
    # To lend a prefix, of `cached_tokens`.
    deadline: float = 0  # if nobody has hung up by then, vLLM serves the request and so ends it
    hit: Any = None  # vLLM's blocks

    @property
    def key(self) -> str:
        return str(self.request.request_id)

    @property
    def request_id(self) -> str:
        """The client's. vLLM's own has a prefix and a random end."""
        return (self.params.get("request_id") or self.key)[:256]

    @property
    def confirmation(self) -> TransferParams | None:
        """For the reply, unless the request is aborted."""
        return {"finish_confirmed": True} if self.params.get("confirm_finish") else None

    @cached_property
    def digest(self) -> bytes:
        return digest_of(self.request)

    @cached_property
    def load_digest(self) -> bytes:
        return digest_of(self.request, self.loan.num_tokens) if self.loan else self.digest


class Requests:
    """Each one from its arrival until it is GONE, and the orders for the next step to carry."""

    def __init__(self) -> None:
        self.orders: list[Order] = []
        self.by_key: dict[str, Tracked] = {}
        self._by_phase: dict[Phase, dict[str, Tracked]] = {phase: {} for phase in TRANSITIONS}
        self._holders = Counter[int]()  # by block, since prompts share them

    def add(self, request: VllmRequest) -> Tracked:
        tracked = Tracked(request, read_params(request.kv_transfer_params))
        self.by_key[tracked.key] = self._by_phase[Phase.LOCAL][tracked.key] = tracked
        return tracked

    def those(self, *phases: Phase) -> Iterator[Tracked]:
        """They may change phase meanwhile."""
        for phase in phases:
            yield from list(self._by_phase[phase].values())

    def count(self, *phases: Phase) -> int:
        return sum(len(self._by_phase[phase]) for phase in phases)

    @property
    def num_held_blocks(self) -> int:
        return len(self._holders) - (NULL_BLOCK in self._holders)

    def abandon(self, tracked: Tracked) -> None:
        """End a transfer that holds no blocks."""
        self.orders.append(Abandon(tracked.key))
        self.move(tracked, Phase.LOCAL)

    def move(self, tracked: Tracked, phase: Phase, held: Blocks = ()) -> None:
        """From now on it keeps `held` from vLLM, and no other blocks."""
        assert phase in TRANSITIONS[tracked.phase], f"from {tracked.phase.name} to {phase.name}"
        del self._by_phase[tracked.phase][tracked.key]
        if phase is Phase.GONE:
            del self.by_key[tracked.key]
        else:
            self._by_phase[phase][tracked.key] = tracked
        for group in held:
            self._holders.update(group)
        for block in (block for group in tracked.held for block in group):
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
        tracked.phase, tracked.held = phase, held
