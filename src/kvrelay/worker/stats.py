"""The answer to `GET /stats`."""

from typing import Any

from msgspec import Struct, to_builtins

from kvrelay.cache import BlockCounts
from kvrelay.core.config import Role
from kvrelay.engine.scheduler import Scheduler, TokenCounts
from kvrelay.transfer import Receiver, Sender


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
    tokens: TokenCounts
    sequences: SequenceCounts
    preemptions: int


def take_stats(role: Role, state: str, scheduler: Scheduler, side: Sender | Receiver) -> Stats:
    queues = scheduler.waiting, scheduler.receiving, scheduler.running
    return Stats(
        role=role,
        epoch=side.epoch,
        state=state,
        blocks=scheduler.blocks.counts(),
        stuck_blocks=stuck_blocks(side),
        transfers=to_builtins(side.stats),
        failed_transfers=side.failures(),
        links=side.links(),
        tokens=scheduler.tokens,
        sequences=SequenceCounts(*map(len, queues)),
        preemptions=scheduler.preemptions,
    )


def stuck_blocks(side: Sender | Receiver) -> int:
    """Only a receiver's blocks can be written from outside."""
    return side.stuck if isinstance(side, Receiver) else 0
