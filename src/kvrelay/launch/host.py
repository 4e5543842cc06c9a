"""Shares one host's ports, cores and GPUs among the processes of a cluster."""

import ctypes
import itertools
import os
import socket
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from kvrelay.core.config import WorkerConfig
from kvrelay.core.config.schema import DNS
from kvrelay.core.urls import reachable


def reserve_port(port: int = 0) -> socket.socket:
    """Hold a free port. A server may listen on it, but the kernel gives it to no one else."""
    with ExitStack() as on_error:
        holder = on_error.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", port))
        on_error.pop_all()
    return holder


def reserve_ports(count: int, held: ExitStack) -> int:
    """The first of that many free ports in a row, which are held until `held` is closed."""
    while True:
        first: int = held.enter_context(reserve_port()).getsockname()[1]
        with suppress(OSError, OverflowError):
            for port in range(first + 1, first + count):
                held.enter_context(reserve_port(port))
            return first


def give_ports(section: WorkerConfig, count: int, held: ExitStack, *, keep: bool) -> None:
    """Have it list that many workers on free ports, or with `keep` first those that it lists."""

    def addresses(listed: list[str], count: int) -> list[str]:
        fixed = [url for url in listed if not url.startswith(DNS)]
        kept = fixed[:count] if keep else []
        ports = (reserve_ports(section.data_parallel_size, held) for _ in range(count - len(kept)))
        return kept + [f"{reachable(section.hostname)}:{port}" for port in ports]

    section.urls = addresses(section.urls, count)
    section.admin_urls = addresses(section.admin_urls, count if section.loads_connector else 0)


def count_gpus() -> int:
    """Asks the driver, since importing torch to ask would take seconds."""
    count = ctypes.c_int(0)
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def share_host(workers: Sequence[WorkerConfig]) -> None:
    """Give each worker its device, its threads and its part of its GPU's memory, in place."""
    cores = len(os.sched_getaffinity(0))
    ranks = sum(worker.num_ranks for worker in workers)
    for worker in workers:
        worker.num_threads = worker.num_threads or max(1, cores // ranks)
    _place([worker for worker in workers if worker.device in ("auto", "cuda")])
    tenants = Counter(itertools.chain.from_iterable(map(gpus_of, workers)))
    for worker in workers:
        sharers = max((tenants[gpu] for gpu in gpus_of(worker)), default=1)
        worker.kv_cache_config.free_gpu_memory_fraction /= sharers


def _place(workers: Sequence[WorkerConfig]) -> None:
    gpus = count_gpus() if workers else 0
    first = 0
    for worker in workers:
        if gpus:
            if first + worker.num_ranks > gpus:
                first = 0
            worker.device = f"cuda:{first}"
            first += worker.num_ranks
        elif worker.device == "auto":
            worker.device = "cpu"


def gpus_of(worker: WorkerConfig) -> range:
    """The indices of the GPUs that its ranks use, once it has been given its device."""
    _, _, index = worker.device.partition(":")
    return range(int(index), int(index) + worker.num_ranks) if index else range(0)
