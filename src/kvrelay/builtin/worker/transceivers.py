"""A worker's sender and receiver: one for its hand-offs, and the other if prefixes are pulled."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from msgspec.structs import astuple

from kvrelay.builtin.model.runner import Runner
from kvrelay.builtin.worker.ranks import second_sockets, transfer_pool
from kvrelay.core.config import Role, WorkerConfig, cluster_secret
from kvrelay.core.faults import Faults
from kvrelay.core.stats import FailedTransfer, LiveTransfer
from kvrelay.transfer import Receiver, Sender
from kvrelay.transfer.lending import start_lending_sender
from kvrelay.transfer.protocol.base import Stats


@dataclass(frozen=True)
class Transceivers:
    for_handoffs: Sender | Receiver
    for_loans: Sender | Receiver | None  # a ctx borrows with it, and a gen lends

    @classmethod
    async def start(
        cls,
        role: Role,
        config: WorkerConfig,
        runner: Runner,
        faults: Faults,
        host: str,
        pulls: bool,
    ) -> "Transceivers":
        """`host` is the name that tickets carry."""
        pool = transfer_pool(runner.pool)
        ranks: Sequence[socket.socket] = runner.rank_sockets
        second_ranks = second_sockets(ranks, pulls)
        shared: dict[str, Any] = {
            "model": runner.fingerprint,
            "config": config.cache_transceiver_config,
            "host": config.hostname,
            "secret": cluster_secret(),
            "faults": faults,
        }
        listening: dict[str, Any] = shared | {
            "advertise": host,
            "allow_insecure_bind": config.allow_insecure_bind,
        }
        first: Sender | Receiver
        second: Sender | Receiver | None = None
        if role == "ctx":
            first = await Sender.start(pool, ranks=ranks, **listening)
        else:
            first = await Receiver.start(pool, ranks=ranks, **shared)
        async with AsyncExitStack() as on_error:
            on_error.push_async_callback(first.shutdown)
            if pulls and role == "ctx":
                second = await Receiver.start(pool, ranks=second_ranks, **shared)
            elif pulls:
                second = await start_lending_sender(pool, ranks=second_ranks, **listening)
            on_error.pop_all()
        return cls(first, second)

    @property
    def sender(self) -> Sender | None:
        return next((side for side in self._sides if isinstance(side, Sender)), None)

    @property
    def receiver(self) -> Receiver | None:
        return next((side for side in self._sides if isinstance(side, Receiver)), None)

    @property
    def stats(self) -> Stats:
        """Of hand-offs and loans together."""
        return Stats(*map(sum, zip(*(astuple(side.stats) for side in self._sides), strict=True)))

    @property
    def stuck(self) -> int:
        """Only a receiver's blocks can be written from outside."""
        return self.receiver.stuck if self.receiver else 0

    def transfers(self) -> list[LiveTransfer]:
        return [transfer for side in self._sides for transfer in side.transfers()]

    def failures(self) -> list[FailedTransfer]:
        return [failure for side in self._sides for failure in side.failures()]

    async def shutdown(self) -> None:
        await asyncio.gather(*(side.shutdown() for side in self._sides))

    @property
    def _sides(self) -> list[Sender | Receiver]:
        return [self.for_handoffs, self.for_loans] if self.for_loans else [self.for_handoffs]
