"""The program of the ranks above 0. Its arguments are a descriptor for each of them."""

import contextlib
import logging
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from transformers.utils.logging import disable_progress_bar

from kvrelay.builtin.cache.pool import transfer_pool
from kvrelay.builtin.model.rank import ModelRank
from kvrelay.builtin.model.ranks import Peers, wait_for_hangup
from kvrelay.core.errors import KVRelayError
from kvrelay.node.ranks import follow_rank_0

log = logging.getLogger("kvrelay.builtin.model.follower")


def follow(index: int, line: "Connection[Any, Any]") -> None:
    def ask(report: object) -> Any:
        line.send(report)
        return line.recv()

    def gather(value: object) -> list[Any]:
        values: list[Any] | None = ask(value)
        if values is None:
            os._exit(0)  # the start was called off
        return values

    threading.Thread(target=_exit_with_leader, args=[line], daemon=True).start()
    peers = Peers(line.recv(), index, gather, contextlib.ExitStack())
    try:
        rank = ModelRank(peers)
        sockets = peers.join_node()
    except KVRelayError as error:
        line.send(error)
        return
    transfers = follow_rank_0(peers.briefing.config, transfer_pool(rank.pool), sockets)
    transfers.add_done_callback(lambda _: (error := transfers.exception()) and _die(error))
    while (batch := ask("done")) is not None:
        with rank.working():
            rank.step(batch)
    transfers.result()
    rank.shutdown()
    peers.cleanup.close()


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
