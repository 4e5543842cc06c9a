"""Programs that fork, drop a sender or end while KV moves. Each runs as a process of its own."""

import asyncio
import atexit
import contextlib
import gc
import json
import os
import signal
import socket
import sys
import threading
import time

import psutil
import pytest
import torch
import uvloop

from kvrelay.testing import wait_until
from kvrelay.transfer import (
    BlockingReceiver,
    BlockingSender,
    BlockTable,
    Pool,
    Receiver,
    Sender,
    TransceiverConfig,
)

BLOCKS, TOKENS = 16, 32
TABLES = [BlockTable(range(BLOCKS))]
PROMPT = {"num_tokens": BLOCKS * TOKENS, "digest": b"", "free": list}


def pool(device="cpu"):
    return Pool(torch.zeros(BLOCKS, 2, 2, 8, TOKENS, 256, device=device))


def blocking_pair(device="cpu", **settings):
    config = TransceiverConfig(**settings)
    return [kind(pool(device), config=config) for kind in (BlockingSender, BlockingReceiver)]


def begin(sender, receiver):
    claim = receiver.claim(sender.offer(TABLES, **PROMPT).ticket)
    claim.pull(TABLES, **PROMPT)
    return claim


def keep_busy(sender, receiver):
    def hand_off_for_ever():
        with contextlib.suppress(Exception):
            while True:
                begin(sender, receiver).promise.result()

    begin(sender, receiver).promise.result()
    threading.Thread(target=hand_off_for_ever, daemon=True).start()


def in_a_child(work):
    """It ends as a program does, with its finalizers and exit handlers."""
    if not (child := os.fork()):
        signal.alarm(30)
        work()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0


def held():
    gc.collect()
    return psutil.Process().num_fds(), threading.active_count()


# Forks.


def a_child_tries_its_parents_calls(**settings):
    sender, receiver = blocking_pair(**settings)
    begin(sender, receiver).promise.result()
    lease = sender.offer(TABLES, **PROMPT)
    (claim := receiver.claim(lease.ticket)).connected()

    def child():
        calls = (
            lambda: begin(sender, receiver),
            claim.connected,
            lease.release,
            lease.promise.result,
        )
        for call in calls:
            with pytest.raises(RuntimeError, match="forked"):
                call()
        sender.shutdown()
        del claim._transfer

    in_a_child(child)
    claim.pull(TABLES, **PROMPT)
    assert claim.promise.result().nbytes == lease.promise.result().nbytes
    assert sender.stats.failed == receiver.stats.failed == 0


def a_child_keeps_no_port_or_connection():
    sender, receiver = blocking_pair(allow_mapped_reads=False)
    keep_busy(sender, receiver)
    assert len(psutil.Process().net_connections()) >= 6

    def child():
        assert not psutil.Process().net_connections()
        assert not [
            part for part in psutil.Process().memory_maps() if "kvrelay-leases" in part.path
        ]
        its_own = blocking_pair()
        begin(*its_own).promise.result()

    in_a_child(child)
    assert sender.stats.failed == receiver.stats.failed == 0


def a_child_of_an_event_loop_leaves_its_parents_leases_alone():
    async def main():
        sides = [await Sender.start(pool()), await Receiver.start(pool())]
        claim = sides[1].claim(sides[0].offer(TABLES, **PROMPT).ticket)
        await claim.connected()
        if not (child := os.fork()):
            try:
                with pytest.raises(RuntimeError, match="forked"):
                    sides[0].offer(TABLES, **PROMPT)
                asyncio.run(sides[0].shutdown())
                sides.clear()
                assert not psutil.Process().net_connections()
            finally:
                os._exit(sys.exception() is not None)
        assert os.waitpid(child, 0)[1] == 0
        claim.pull(TABLES, **PROMPT)
        await claim.promise
        await asyncio.gather(*(side.shutdown() for side in sides))

    asyncio.run(main())


# Garbage.


def nothing_is_left(drop):
    drop()  # libraries keep a little after their first use
    wait_until(lambda: held()[1] == 1, "the threads to end", 20)
    before = held()
    for _ in range(2):
        drop()
    wait_until(lambda: held() == before, "the threads and descriptors to go", 20)


def blocking_ones_are_collected():
    def drop():
        sides = blocking_pair(allow_mapped_reads=False)
        begin(*sides).connected()

    nothing_is_left(drop)


async def start_and_begin():
    sides = await Sender.start(pool()), await Receiver.start(pool())
    await begin(*sides).connected()
    return sides


def they_are_collected_as_their_loop_ends():
    async def main():
        await start_and_begin()

    nothing_is_left(lambda: (asyncio.run(main()), uvloop.run(main())))


def they_are_collected_while_their_loop_stands_still():
    def drop():
        for make in asyncio.new_event_loop, uvloop.new_event_loop:
            with contextlib.closing(make()) as loop:
                loop.run_until_complete(start_and_begin())
                gc.collect()

    nothing_is_left(drop)


def a_start_is_cancelled():
    async def main():
        for steps in range(1, 12):
            near, far = socket.socketpair()
            halves = Pool(torch.zeros(4, 1, 2, 1, 4, 8), heads=[2])
            starting = asyncio.create_task(Sender.start(halves, ranks=[near]))
            await asyncio.to_thread(time.sleep, 0.001)
            for _ in range(steps):
                await asyncio.sleep(0)
            if not starting.cancel():
                await starting.result().shutdown()
            await asyncio.wait([starting])
            far.close()

    nothing_is_left(lambda: asyncio.run(main()))


# Endings.


def it_returns_in_mid_transfer(**settings):
    keep_busy(*blocking_pair(**settings))


def it_outlives_its_event_loop():
    globals()["kept"] = asyncio.run(start_and_begin())


def an_exit_handler_shuts_down():
    sides = blocking_pair(allow_mapped_reads=False)
    keep_busy(*sides)
    for side in sides:
        atexit.register(side.shutdown)


def a_thread_outlives_the_main_thread():
    def work():
        threading.main_thread().join()
        sender, receiver = blocking_pair()
        with sender, receiver:
            begin(sender, receiver).promise.result()

    threading.Thread(target=work).start()


def serve():
    """Runs each program that is asked for in a fork, which spares it the import of torch."""
    torch.set_num_threads(1)
    gc.freeze()
    while line := sys.stdin.readline():
        name, environment, settings = json.loads(line)
        if not (child := os.fork()):
            signal.alarm(60)
            os.environ.update(environment)
            globals()[name](**settings)
            return
        print("exit code", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
