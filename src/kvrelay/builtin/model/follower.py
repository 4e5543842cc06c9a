"""The program of the ranks above 0. Its arguments are a descriptor for each of them."""

import contextlib
import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from transformers.utils.logging import disable_progress_bar

from kvrelay.builtin.cache.pool import transfer_pool
from kvrelay.builtin.model.rank import ModelRank
from kvrelay.builtin.model.ranks import Briefing, join_group, wait_for_hangup
from kvrelay.core.errors import KVRelayError
from kvrelay.node.ranks import follow_rank_0

log = logging.getLogger("kvrelay.builtin.model.follower")


class LineToRank0:
    def __init__(self, line: "Connection[Any, Any]", rank: int) -> None:
        self._line, self._rank = line, rank
        self.briefing: Briefing = line.recv()

    def connect(self, device: torch.device) -> None:
        self.least(0)
        ranks = self.briefing.config.tensor_parallel_size
        join_group(self.briefing.rendezvous, self._rank, ranks, device)

    def least(self, value: int) -> int:
        return int(min(self.gather(value)))

    def gather(self, value: object) -> list[Any]:
        values: list[Any] | None = self.ask(value)
        if values is None:
            os._exit(0)  # the start was called off
        return values

    def ask(self, report: object) -> Any:
        self._line.send(report)
        return self._line.recv()


def follow(index: int, line: "Connection[Any, Any]") -> None:
    threading.Thread(target=_exit_with_leader, args=[line], daemon=True).start()
    leader = LineToRank0(line, index)
    briefing = leader.briefing
    try:
        rank = ModelRank(briefing.config, index, briefing.threads, leader)
        sockets = briefing.join_node(index, leader.gather)
    except KVRelayError as error:
        line.send(error)
        return
    transfers = follow_rank_0(briefing.config, transfer_pool(rank.pool), sockets)
    transfers.add_done_callback(lambda _: (error := transfers.exception()) and _die(error))
    while (batch := leader.ask("done")) is not None:
        with rank.working():
            rank.step(batch)
    transfers.result()
    rank.shutdown()
    dist.destroy_process_group()


def _exit_with_leader(line: "Connection[Any, Any]") -> None:
    """The main thread may not notice: a collective can wait for a dead rank for ever."""
    wait_for_hangup([line])
    os._exit(1)


def _die(error: BaseException) -> NoReturn:
    log.error("a tensor-parallel rank failed", exc_info=error)
    os._exit(1)


def main(descriptors: list[int]) -> None:
    # Rank 0 says when to stop, since it needs the others while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    disable_progress_bar()
    for index, line in enumerate(descriptors, 1):
        if os.fork() == 0:
            for later in descriptors[index:]:
                os.close(later)
            try:
                with contextlib.suppress(EOFError, ConnectionError):  # rank 0 is gone
                    follow(index, Connection(line))
            except Exception as error:
                _die(error)
            os._exit(0)
        # Only the rank may hold its line, or its death would not close it.
        os.close(line)
    for _ in descriptors:
        os.wait()
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]])
