"""One sending rank, as a receiving rank reads it."""

import asyncio
import contextlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import msgspec
import numpy as np

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import TransferError
from kvrelay.transfer.data.choice import Method, bars_rdma, methods
from kvrelay.transfer.data.lane import Lane
from kvrelay.transfer.data.lanes import Lanes, Step, Work, cause_of
from kvrelay.transfer.data.mapped import MappedReader
from kvrelay.transfer.data.probe import Probe
from kvrelay.transfer.data.requests import SenderRank
from kvrelay.transfer.data.sample import Sample
from kvrelay.transfer.data.staging import GPU_CHECKSUM_BYTES, check_blocks
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.pieces import Pattern
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.protocol import commands
from kvrelay.transfer.transport import TRANSPORTS
from kvrelay.transfer.transport.interface import MIB, MappedConnection

log = logging.getLogger(__name__)

SHORTEST_STEP_BYTES = MIB
SHORTEST_COPY_BYTES = 4 * MIB  # within one host, less is not worth waking another lane for
CHUNKS_IN_A_STEP = 16  # packed ones: enough to fill a lane's pipeline
CPU_CHECKSUM_BYTES = 8 * MIB
INTERRUPT_SECONDS = 0.1  # a cancelled step that ends by itself within this keeps its lane
_WILDCARDS = "0.0.0.0", "::"


class Source:
    """Making and closing it block. The rest runs on the event loop, and reports from any thread."""

    def __init__(
        self,
        pool: Pool,
        link: commands.Open,
        rank: int,
        loop: asyncio.AbstractEventLoop,
        report: Callable[[commands.RankReport], None],
        stop: threading.Event,
        tls: TlsConfig | None,
    ) -> None:
        """`stop` ends the search for a transport."""
        sample, self._tls = Sample(pool), tls
        self._pool, self._terms, self._loop, self._report = sample.pool, link.terms, loop, report
        self._note_opening = partial(report, commands.Opening(link.link))
        self._sender = sender = msgspec.msgpack.decode(link.senders[rank], type=SenderRank)
        self._routes = {route.group: route for route in link.routes if route.source == rank}
        theirs, self._patterns = {}, {}  # by group, of its route's layers
        for group, route in self._routes.items():
            ours = pool.layers(group, route.target_layer, route.layers)
            theirs[group] = sender.groups[group].of_layers(
                route.source_layer, route.layers, ours.parts
            )
            if theirs[group].tokens_per_block == ours.tokens_per_block:
                self._patterns[group] = Pattern(theirs[group], ours.addressing, route)
        self._endpoints = itertools.cycle(
            (link.host if host in _WILDCARDS else host, port)
            for host, port in sender.port.endpoints
        )
        self._method, first = self._find_method(Probe(sample, sender, loop), stop)
        self.transport = first.connection.name
        self.is_mapped = self._method.transport.one_sided and not self._method.slot_bytes
        self.shares_memory = not self._method.transport.crosses_hosts
        connect = partial(self._connect, self._method)
        # Where torch gathers or sums, its own threads would be confined to the lane's cores too.
        apart = self.is_mapped and self.shares_memory and not link.terms.verify
        self._lanes = Lanes(
            pool.device, connect, self._method.lanes, link.progress_seconds, apart=apart
        )
        self._checksum_bytes = min(CPU_CHECKSUM_BYTES, link.terms.staging_bytes)
        if sender.device == pool.device.type == "cuda":
            self._checksum_bytes = GPU_CHECKSUM_BYTES
        self._gpu: MappedReader | None = None
        self._mapping: Lane | None = None  # that `_gpu` reads through
        if self._method.direct and isinstance(first.connection, MappedConnection):
            with contextlib.ExitStack() as on_error:
                on_error.callback(first.close)
                self._gpu = MappedReader(
                    pool, theirs, self._routes, first.connection, loop, sums=link.terms.verify
                )
                self._mapping = first
                on_error.pop_all()
        else:
            self._lanes.start(stop, first)

    def read(self, read: commands.Read) -> None:
        theirs, ours = np.frombuffer(read.theirs, np.int32), np.frombuffer(read.ours, np.int32)
        route, chunk = self._routes[read.group], Chunk(theirs, ours, read.skip)
        on_end: Callable[[str | None], None] = partial(self._on_end, read.job)
        if self._terms.verify and not self._gpu:
            on_end = partial(self._verify, read.job, route, chunk)
        try:
            check_blocks(theirs, self._sender.groups[read.group].blocks)
            if self._gpu and self._terms.verify:
                self._read_verified(self._gpu, read.job, route, chunk)
            elif self._gpu:
                self._gpu.read(read.job, read.group, chunk, on_end)
            else:
                self._submit(read.job, self._steps(route, chunk), on_end)
        except Exception as error:  # whatever it was, the blocks must come back
            on_end(cause_of(error))

    def check(self, check: commands.Check) -> None:
        (index, value), found = check.word, list[int]()

        def on_end(error: str | None) -> None:
            self._report(commands.Checked(check.job, found == [value], error))

        address = self._sender.words + 8 * index
        # It goes first: it is short, and both sides' blocks are held until it has ended.
        self._submit(
            check.job, [lambda lane: found.append(lane.read_word(address))], on_end, first=True
        )

    def cancel(self, job: int | None) -> None:
        """None stands for all jobs, before `close`."""
        if self._gpu:
            self._gpu.cancel(job)
        if self._lanes.cancel(job) and job is not None and not self._loop.is_closed():
            self._loop.call_later(INTERRUPT_SECONDS, self._lanes.interrupt, job)

    def close(self) -> None:
        self._lanes.close()
        if self._gpu:
            self._gpu.wait()
        if self._mapping:
            self._mapping.close()

    def finish(self) -> None:
        """After `close`, report what the event loop has not."""
        if self._gpu:
            self._gpu.finish()

    def _find_method(self, probe: Probe, stop: threading.Event) -> tuple[Method, Lane]:
        failures: list[tuple[str, str]] = []  # each with its transport
        between = self._pool, self._sender, self._routes, self._patterns
        for method in methods(*between, self._terms, self._tls):
            try:
                with contextlib.ExitStack() as on_error:
                    lane = on_error.enter_context(contextlib.closing(self._connect(method, stop)))
                    lane.watch(self._note_opening)
                    probe.check(method, lane)
                    on_error.pop_all()
            except (TransferError, RuntimeError) as error:  # the latter: no memory for a slot
                if stop.is_set():
                    raise
                failures.append((method.transport.name, str(error)))
            else:
                if failures:
                    way = ", packed" if method.transport.one_sided and not method.direct else ""
                    log.warning(
                        "using %s%s, because %s", lane.connection.name, way, _list(failures)
                    )
                return method, lane
        if all(TRANSPORTS[name].one_sided for name, _ in failures):
            barred = "UCX_TLS does not allow it" if self._terms.allow_tcp else "allow_tcp is false"
            failures.append(("tcp", barred))
            if bars_rdma(self._tls):
                failures.append(("RDMA", "tls.trusted_fabric is false"))
        raise TransferError(f"no transport reaches the sender: {_list(failures)}")

    def _connect(self, method: Method, stop: threading.Event) -> Lane:
        endpoint, token = next(self._endpoints), self._sender.port.token
        return Lane(self._pool, method, endpoint, token, stop, self._tls)

    def _steps(self, route: Route, chunk: Chunk) -> Iterator[Step]:
        method, nbytes = self._method, len(chunk.ours) * route.block_bytes
        share = max(-(-nbytes // method.lanes), SHORTEST_STEP_BYTES)
        if route.group in method.direct:
            share = max(share, SHORTEST_COPY_BYTES) if self.shares_memory else share
            for part in self._split(route, chunk, min(share, method.transport.read_bytes)):
                yield partial(self._read_direct, route, part)
        else:
            for part in self._split(route, chunk, min(share, CHUNKS_IN_A_STEP * method.slot_bytes)):
                chunks = list(self._split(route, part, method.slot_bytes))
                yield partial(Lane.read_packed, route=route, chunks=chunks)

    def _read_direct(self, route: Route, chunk: Chunk, lane: Lane) -> None:
        self._pool.check_unmoved()
        lane.connection.read(self._patterns[route.group].pieces(chunk))

    def _read_verified(self, gpu: MappedReader, job: int, route: Route, chunk: Chunk) -> None:
        """A transport that maps has one lane. If that is idle, the copy begins as it wakes."""
        parts = list(self._split(route, chunk, self._checksum_bytes))
        copies = [cache(partial(gpu.read_summing, route.group, part)) for part in parts]
        steps = [
            partial(Lane.compare, route=route, chunk=part, begin=copy)
            for part, copy in zip(parts, copies, strict=True)
        ]

        def on_end(error: str | None) -> None:
            if error:  # the lane may never have come to wait for that copy
                with contextlib.suppress(RuntimeError):  # after which CUDA runs no kernel
                    gpu.wait()
            self._on_end(job, error)

        if self._lanes.is_idle:
            copies[0]()
        self._submit(job, steps, on_end)

    def _verify(self, job: int, route: Route, chunk: Chunk, error: str | None) -> None:
        if error:
            self._on_end(job, error)
            return
        parts = self._split(route, chunk, self._checksum_bytes)
        steps = (partial(Lane.verify, route=route, chunk=part) for part in parts)
        try:
            self._submit(job, steps, partial(self._on_end, job))
        except Exception as raised:  # this may be a lane's thread, where nobody would hear of it
            self._on_end(job, cause_of(raised))

    def _split(self, route: Route, chunk: Chunk, nbytes: int) -> Iterator[Chunk]:
        theirs, ours = self._sender.groups[route.group], self._pool.groups[route.group]
        most_blocks = max(nbytes // route.block_bytes, 1)
        return chunk.split(most_blocks, theirs.tokens_per_block, ours.tokens_per_block)

    def _submit(
        self,
        job: int,
        steps: Iterable[Step],
        on_end: Callable[[str | None], None],
        *,
        first: bool = False,
    ) -> None:
        on_progress = partial(self._report, commands.Moving(job))
        self._lanes.submit(Work(job, steps, on_progress, on_end), first=first)

    def _on_end(self, job: int, error: str | None) -> None:
        self._report(commands.Ended(job, error))


def _list(failures: list[tuple[str, str]]) -> str:
    return "; ".join(f"{transport}: {cause}" for transport, cause in dict.fromkeys(failures))
