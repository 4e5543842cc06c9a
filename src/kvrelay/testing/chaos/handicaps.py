"""Has a worker serve for a while with few file descriptors, or behind a slow link."""

import copy
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import msgspec
import psutil

from kvrelay.core.layout import KVLayout
from kvrelay.testing.chaos.outages import Outages
from kvrelay.testing.chaos.throttle import throttle
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.server import Server

_SOCKETS = 128
_BATCH = 4 * _SOCKETS  # so that its descriptors run out before its batch is full


@contextmanager
def few_descriptors(outages: Outages, worker: Server) -> Iterator[None]:
    """As if it had been started under a low `ulimit -n`."""
    process = psutil.Process(worker.pid)
    limit = _SOCKETS + process.num_fds() - len(process.net_connections("all"))

    def start() -> None:
        worker.start(max_batch_size=_BATCH)  # it reads its limit once the model has loaded
        resource.prlimit(worker.pid, resource.RLIMIT_NOFILE, (limit, limit))

    with _replaced(outages, worker, start):
        yield


@contextmanager
def slow_link(cluster: Cluster, outages: Outages, ctx: Server, tokens: int) -> Iterator[None]:
    """Each of its connections then needs a whole timeout for the KV of `tokens`, in float32."""
    layout = msgspec.convert(next(m["layout"] for m in cluster.members() if m["layout"]), KVLayout)
    nbytes = 4 * tokens * sum(group.token_elements(group.heads) for group in layout.groups)
    timeout = cluster.config.context_servers.cache_transceiver_config.timeout
    with _replaced(outages, ctx, lambda: ctx.start(env={"UCX_TLS": "tcp"})):
        throttle(ctx.pid, round(nbytes / timeout))
        yield


@contextmanager
def _replaced(outages: Outages, worker: Server, start: Callable[[], None]) -> Iterator[None]:
    """Neither handicap can be lifted from a process, so the worker is then replaced again."""
    usual = copy.deepcopy(worker.launch)
    outages.restart(worker, start)
    try:
        yield
    finally:
        worker.launch = usual
        outages.restart(worker, worker.start)
