"""Rank 0's side of tensor parallelism: it starts the other ranks, leads them and watches them."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from kvrelay.builtin.cache.pool import KVPool
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import KVRelayError
from kvrelay.core.layout import KVLayout

ServeRank = Callable[[KVPool, KVLayout, socket.socket, int], None]

_EXIT_SECONDS = 5


class RankDied(KVRelayError):
    def __str__(self) -> str:
        return f"tensor-parallel rank {self.args[0]} died"


class Orders(NamedTuple):
    """A follower's first message."""

    config: WorkerConfig
    threads: int
    rendezvous: str
    serve_rank: ServeRank | None


class Followers:
    """The ranks above 0, of which there may be none."""

    def __init__(self, config: WorkerConfig, threads: int, serve_rank: ServeRank | None) -> None:
        self.sockets: list[socket.socket] = []  # for the transfer layer
        self._lines: list[Connection[Any, Any]] = []
        self._stopping = False
        self._cleanup = contextlib.ExitStack()
        if config.tensor_parallel_size > 1:
            folder = self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvrelay-"))
            self._rendezvous = f"{folder}/ranks"
            self._launch(config.tensor_parallel_size - 1)
            self.send(Orders(config, threads, self._rendezvous, serve_rank))

    def __bool__(self) -> bool:
        return bool(self._lines)

    def connect(self, device: torch.device) -> None:
        if self:
            self.least(0)  # a rank that could not load would never come to the rendezvous
            join_group(self._rendezvous, 0, len(self._lines) + 1, device)
            self._cleanup.callback(dist.destroy_process_group)

    def least(self, value: int) -> int:
        value = min([value, *self.receive()])
        self.send(value)
        return value

    def send(self, message: object) -> None:
        for rank, line in enumerate(self._lines, 1):
            try:
                line.send(message)
            except OSError:
                raise RankDied(rank) from None

    def receive(self) -> list[Any]:
        """One answer from each rank, as they come. An error that one reports is raised."""
        waiting, answers = list(self._lines), []
        while waiting:
            line: Any = wait(waiting)[0]
            waiting.remove(line)
            try:
                answers.append(line.recv())
            except (EOFError, OSError):
                raise RankDied(self._lines.index(line) + 1) from None
            if isinstance(answers[-1], KVRelayError):
                raise answers[-1]
        return answers

    def watch(self, on_death: Callable[[KVRelayError], None]) -> None:
        def report() -> None:
            dead = wait_for_hangup(lines)
            if not self._stopping:
                on_death(RankDied(dead + 1))

        if lines := list(self._lines):
            threading.Thread(target=report, name="rank-watcher", daemon=True).start()

    def shutdown(self, grace: float = _EXIT_SECONDS) -> None:
        """Ask the ranks to exit, and kill those that have not after `grace` seconds."""
        if self._stopping or not self:
            return
        self._stopping = True
        for sock in self.sockets:
            sock.close()
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.send(None)
        try:
            self._cleanup.close()
            self._launcher.wait(grace)
        except subprocess.TimeoutExpired:
            self.kill()
        for line in self._lines:
            line.close()

    def kill(self) -> None:
        if self._launcher.poll() is None:
            os.killpg(self._launcher.pid, signal.SIGKILL)
            self._launcher.wait()

    def _launch(self, count: int) -> None:
        """Start one process, which imports torch and transformers once and then forks the ranks."""
        with contextlib.ExitStack() as theirs:
            descriptors = []
            for _ in range(count):
                line, their_line = Pipe()
                sock, their_sock = socket.socketpair()
                self._lines.append(line)
                self.sockets.append(sock)
                descriptors.append(theirs.enter_context(their_line).fileno())
                descriptors.append(theirs.enter_context(their_sock).fileno())
            self._launcher = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "kvrelay.builtin.model.follower",
                    *map(str, descriptors),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=0,
                env=os.environ
                | {
                    "PYTHONPATH": os.pathsep.join(sys.path),
                    # Otherwise an import that asks for a GPU starts CUDA, which no fork survives.
                    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
                    "OPENBLAS_NUM_THREADS": "1",  # or NumPy starts threads before the fork
                },
            )


def join_group(rendezvous: str, rank: int, ranks: int, device: torch.device) -> None:
    """Ranks share a host, and collectives have no authentication: nothing listens beyond it."""
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    on_gpu = device.type == "cuda"
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=f"file://{rendezvous}",
        rank=rank,
        world_size=ranks,
        device_id=device if on_gpu else None,
    )


def wait_for_hangup(lines: Sequence["Connection[Any, Any]"]) -> int:
    """The index of the first line whose other end closes. Nothing is read."""
    descriptors = [line.fileno() for line in lines]
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLRDHUP)
    return descriptors.index(poll.poll()[0][0])
