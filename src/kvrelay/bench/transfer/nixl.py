"""NIXL's side of the benchmark, at its best.

Memory is registered, descriptors are prepared and the request is made before the clock starts. The
result is the better of READ and WRITE, and the passive side does nothing but drive UCX.
"""

import functools
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from nixl_cu13 import nixl_agent, nixl_agent_config

from kvrelay.bench.transfer.case import WARM_UPS, Case, Timing
from kvrelay.bench.transfer.workload import BenchMemory, blocks
from kvrelay.core.errors import KVRelayError

SLOW_SECONDS = 0.1  # a run this long is timed three times at most
VERY_SLOW_SECONDS = 2  # and this long, once


def run(memory: BenchMemory, case: Case, repeats: int, peer: Connection) -> Timing | None:
    agent, remote, their_address = _connect(memory, peer, case.threads)
    timings = []
    for operation, source_acts in ("READ", False), ("WRITE", True):
        handles = []
        if source_acts == memory.is_source:
            local = _prepare(agent, "NIXL_INIT_AGENT", memory, memory.words.data_ptr(), case)
            far = _prepare(agent, remote, memory, their_address, case)
            pairs = zip(blocks(case, source_acts), blocks(case, not source_acts), strict=True)
            handles = [agent.make_prepped_xfer(operation, local, a, far, b) for a, b in pairs]
        once = functools.partial(_once, agent, handles, peer)
        with memory.checked(case, True):
            seconds = once()
        if seconds < VERY_SLOW_SECONDS:
            slow = min(once() for _ in range(WARM_UPS - 1)) > SLOW_SECONDS
            seconds = statistics.median(once() for _ in range(min(3, repeats) if slow else repeats))
        timings.append(Timing(seconds, operation))
        for handle in handles:
            handle.release()
    return None if memory.is_source else min(timings)


@functools.cache
def _connect(memory: BenchMemory, peer: Connection, threads: int) -> tuple[Any, str, int]:
    name = "source" if memory.is_source else "target"
    agent = nixl_agent(name, nixl_agent_config(enable_prog_thread=False, num_threads=threads))
    agent.register_memory(memory.words)
    peer.send((agent.get_agent_metadata(), memory.words.data_ptr()))
    metadata, address = peer.recv()
    return agent, agent.add_remote_agent(metadata), address


def _prepare(agent: Any, owner: str, memory: BenchMemory, address: int, case: Case) -> Any:
    size = case.piece_kib * 1024
    descriptors = np.empty((case.pieces, 3), np.uint64)
    descriptors[:, 0] = address + size * np.arange(case.pieces)
    descriptors[:, 1:] = size, memory.words.device.index or 0
    return agent.prep_xfer_dlist(owner, descriptors, "VRAM" if memory.words.is_cuda else "DRAM")


def _once(agent: Any, handles: list[Any], peer: Connection) -> float:
    """Both processes call this. The one with handles moves the bytes."""
    peer.send("ready")
    peer.recv()
    if not handles:
        while not peer.poll():
            for _ in range(100):
                agent.get_new_notifs()
        return float(peer.recv())
    started = time.perf_counter()
    for handle in handles:
        agent.transfer(handle)
    for handle in handles:
        while (state := agent.check_xfer_state(handle)) == "PROC":
            pass
        if state != "DONE":
            raise KVRelayError("a NIXL transfer failed")
    seconds = time.perf_counter() - started
    peer.send(seconds)
    return seconds
