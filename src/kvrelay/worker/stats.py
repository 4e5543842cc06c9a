"""The answer to `GET /stats`."""

from typing import Any

from msgspec import Struct, to_builtins

from kvrelay.cache import BlockCounts
from kvrelay.core.config import Role
from kvrelay.engine.scheduler import Scheduler, TokenCounts
from kvrelay.worker.transceivers import Transceivers


class SequenceCounts(Struct, frozen=True):
    waiting: int
    receiving: int
    running: int


class Stats(Struct, frozen=True, kw_only=True):
    role: Role
    epoch: str
    state: str
    blocks: BlockCounts
    stuck_blocks: int  # of those that are held
    transfers: dict[str, int]
    failed_transfers: list[dict[str, Any]]
    links: list[dict[str, Any]]
    loan_links: list[dict[str, Any]]  # a ctx's to its lenders, and a gen's to its borrowers
    tokens: TokenCounts
    sequences: SequenceCounts
    preemptions: int


def take_stats(role: Role, state: str, scheduler: Scheduler, sides: Transceivers) -> Stats:
    queues = scheduler.waiting, scheduler.receiving, scheduler.running
    return Stats(
        role=role,
        epoch=sides.for_handoffs.epoch,
        state=state,
        blocks=scheduler.blocks.counts(),
        stuck_blocks=sides.stuck,
        transfers=to_builtins(sides.stats),
        failed_transfers=sides.failures(),
        links=sides.for_handoffs.links(),
        loan_links=sides.for_loans.links() if sides.for_loans else [],
        tokens=scheduler.tokens,
        sequences=SequenceCounts(*map(len, queues)),
        preemptions=scheduler.preemptions,
    )
