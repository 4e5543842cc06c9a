"""The limit over TCP: bare sockets that carry one contiguous buffer, with no protocol at all.

On a GPU each socket has two pinned buffers, so that one is copied while the other travels.
"""

import contextlib
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import torch

from kvrelay.bench.transfer.case import WARM_UPS, Case, Timing
from kvrelay.bench.transfer.workload import BenchMemory

PART_BYTES = 4 << 20


def run(memory: BenchMemory, case: Case, repeats: int, peer: Connection) -> Timing | None:
    case, samples = case._replace(placement="contiguous"), []
    parts = memory.pool(case).view(torch.uint8).flatten().split(PART_BYTES)
    with contextlib.ExitStack() as held, ThreadPoolExecutor(case.threads) as threads:
        streams = [
            _Stream(held.enter_context(_connect(memory, peer)), parts[index :: case.threads])
            for index in range(min(case.threads, len(parts)))
        ]
        for number in range(WARM_UPS + repeats):
            with memory.checked(case, number == 0):
                peer.send("ready")
                peer.recv()
                started = time.perf_counter()
                list(threads.map(_Stream.send if memory.is_source else _Stream.receive, streams))
                samples.append(time.perf_counter() - started)
    return None if memory.is_source else Timing(statistics.median(samples[WARM_UPS:]), "tcp")


def _connect(memory: BenchMemory, peer: Connection) -> socket.socket:
    if not memory.is_source:
        return socket.create_connection(peer.recv())
    with socket.create_server(("127.0.0.1", 0)) as listener:
        peer.send(listener.getsockname())
        return listener.accept()[0]


class _Stream:
    def __init__(self, sock: socket.socket, parts: tuple[torch.Tensor, ...]) -> None:
        self._sock, self._parts, self._buffers = sock, parts, list(parts)
        self._copies = torch.cuda.Stream() if parts[0].is_cuda else None
        if self._copies:
            pinned = torch.empty(2, PART_BYTES, dtype=torch.uint8, pin_memory=True)
            self._buffers = [pinned[index % 2, : len(part)] for index, part in enumerate(parts)]

    def send(self) -> None:
        self._start_copy(self._buffers[0], self._parts[0])
        for index, buffer in enumerate(self._buffers, 1):
            self._wait()
            if index < len(self._parts):
                self._start_copy(self._buffers[index], self._parts[index])
            self._sock.sendall(buffer.numpy().data)

    def receive(self) -> None:
        for part, buffer in zip(self._parts, self._buffers, strict=True):
            self._sock.recv_into(buffer.numpy().data, len(buffer), socket.MSG_WAITALL)
            self._wait()
            self._start_copy(part, buffer)
        self._wait()

    def _start_copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        if self._copies:
            with torch.cuda.stream(self._copies):
                target.copy_(source, non_blocking=True)

    def _wait(self) -> None:
        if self._copies:
            self._copies.synchronize()
