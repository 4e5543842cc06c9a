"""Runs one contestant in a pair of fresh processes: each brings its own build of UCX."""

import importlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from multiprocessing.connection import Connection, wait

from kvrelay.bench.transfer.case import Case, Timing
from kvrelay.core.errors import KVRelayError


def measure(
    contestant: str, cases: list[Case], device: str, repeats: int, environment: dict[str, str]
) -> Iterator[Timing]:
    """Yields a timing for each case. `contestant` names a module of this package."""
    context = multiprocessing.get_context("spawn")
    results, report = context.Pipe(duplex=False)
    settings = contestant, cases, device, repeats, environment, report
    processes = [
        context.Process(target=_side, args=(*settings, peer, is_source), daemon=True)
        for peer, is_source in zip(context.Pipe(), (True, False), strict=True)
    ]
    for process in processes:
        process.start()
    try:
        for _ in cases:
            if results not in wait([results, *(process.sentinel for process in processes)]):
                raise KVRelayError(f"a process of the benchmark ({contestant}) died")
            if isinstance(result := results.recv(), KVRelayError):
                raise result
            yield result
    finally:
        for process in processes:
            process.kill()
            process.join()


def _side(
    contestant: str,
    cases: list[Case],
    device: str,
    repeats: int,
    environment: dict[str, str],
    report: Connection,
    peer: Connection,
    is_source: bool,
) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    os.environ.update(environment)

    import torch

    from kvrelay.bench.transfer.workload import BenchMemory

    os.dup2(2, 1)  # the peers' libraries log to standard output, where the result goes
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    torch.set_num_threads(1)
    try:
        memory = BenchMemory(cases, device, is_source=is_source)
        run = importlib.import_module(f"kvrelay.bench.transfer.{contestant}").run
        for case in cases:
            with _busy_interpreter() if is_source and case.sender == "busy" else nullcontext():
                timing = run(memory, case, repeats, peer)
            if timing:
                report.send(timing)
    except (KVRelayError, torch.OutOfMemoryError) as error:
        report.send(KVRelayError(str(error)))
    signal.pause()  # until it is killed: the other side may still be using this one's memory


@contextmanager
def _busy_interpreter() -> Iterator[None]:
    """As under an engine's Python, any other thread waits 5 ms each time that it wants the GIL."""
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    threading.Thread(target=spin, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
