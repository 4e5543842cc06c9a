"""Rank 0's side of tensor parallelism: it starts the other ranks, leads them and watches them."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from itertools import chain
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from msgspec.structs import replace

from kvrelay.core.config import Role, WorkerConfig
from kvrelay.core.errors import KVRelayError
from kvrelay.node.ranks import Gather, RankSockets, join_ranks

_EXIT_SECONDS = 5


class RankDied(KVRelayError):
    def __str__(self) -> str:
        return f"tensor-parallel rank {self.args[0]} died"


class Briefing(NamedTuple):
    """A follower's first message."""

    config: WorkerConfig
    threads: int
    rendezvous: str
    sides: tuple[Role, ...]


class Peers(NamedTuple):
    """One rank's dealings with the others. Each call waits for all, and raises if one fails."""

    briefing: Briefing
    rank: int
    gather: Gather
    cleanup: contextlib.ExitStack  # leaves what the rank has joined

    def least(self, value: int) -> int:
        return int(min(self.gather(value)))

    def join_group(self, device: torch.device) -> None:
        """Collectives have no authentication, so nothing listens beyond the ranks' host."""
        if (ranks := self.briefing.config.tensor_parallel_size) == 1:
            return
        self.least(0)  # a rank that could not load would never come to the rendezvous
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            init_method=f"file://{self.briefing.rendezvous}",
            rank=self.rank,
            world_size=ranks,
            device_id=device if on_gpu else None,
        )
        self.cleanup.callback(dist.destroy_process_group)

    def join_node(self) -> RankSockets:
        """The ranks share a host, so they meet on loopback."""
        local = replace(self.briefing.config, hostname="127.0.0.1", advertised_hostname=None)
        sockets = join_ranks(self.rank, self.gather, local, self.briefing.sides)
        for sock in chain(*sockets.values()):
            self.cleanup.callback(sock.close)
        return sockets


class Followers:
    """The ranks above 0, of which there may be none."""

    def __init__(self, config: WorkerConfig, threads: int, sides: tuple[Role, ...]) -> None:
        self._lines: list[Connection[Any, Any]] = []
        self._stopping = False
        briefing = Briefing(config, threads, "", sides)
        if config.tensor_parallel_size > 1:
            self._folder = tempfile.TemporaryDirectory(prefix="kvrelay-")
            briefing = briefing._replace(rendezvous=f"{self._folder.name}/ranks")
            self._launch(config.tensor_parallel_size - 1)
            self.send(briefing)
        self.peers = Peers(briefing, 0, self._gather, contextlib.ExitStack())

    def __bool__(self) -> bool:
        return bool(self._lines)

    def _gather(self, value: object) -> list[Any]:
        self.send(values := [value, *self.receive()])
        return values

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
        for line in self._lines:
            with contextlib.suppress(OSError):
                line.send(None)
        try:
            self.peers.cleanup.close()
            self._launcher.wait(grace)
        except subprocess.TimeoutExpired:
            self.kill()
        for line in self._lines:
            line.close()
        self._folder.cleanup()  # last: a rank that leaves its group writes there, and waits for it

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
                self._lines.append(line)
                descriptors.append(theirs.enter_context(their_line).fileno())
            self._launcher = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.follower", *map(str, descriptors)],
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


def wait_for_hangup(lines: Sequence["Connection[Any, Any]"]) -> int:
    """The index of the first line whose other end closes. Nothing is read."""
    descriptors = [line.fileno() for line in lines]
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLRDHUP)
    return descriptors.index(poll.poll()[0][0])
