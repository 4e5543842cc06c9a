"""One thread's way to a sending rank: a socket, a transport's connection, and a staging slot."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap

import msgspec
import numpy as np

from kvrelay.core.config import TlsConfig
from kvrelay.core.errors import TransferError
from kvrelay.kernels.checksum import Summer
from kvrelay.kernels.copy import Excerpt
from kvrelay.kernels.copy_cuda import Buffer
from kvrelay.transfer.data import requests
from kvrelay.transfer.data.choice import Method
from kvrelay.transfer.data.device import side_stream
from kvrelay.transfer.data.staging import Slot, our_share
from kvrelay.transfer.data.unpack import Unpack, unpacker
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.transport.interface import Connection, Pieces, Region
from kvrelay.transfer.transport.tcp import TcpConnection


class Lane:
    """Every method blocks, and once it has returned or raised, nothing of it can still write."""

    def __init__(
        self,
        pool: Pool,
        method: Method,
        endpoint: tuple[str, int],
        token: bytes,
        stop: threading.Event,
        tls: TlsConfig | None,
    ) -> None:
        self.stop, self._summer = stop, Summer(side_stream(pool.device))
        self._pool, self._transport, self._word = pool, method.transport, np.zeros(1, np.int64)
        transport, ours = method.transport, [Region.of(self._word)]
        # On one host, even a packed read may land in the pool.
        if method.direct or (pool.device.type in transport.memory and not transport.crosses_hosts):
            ours += pool.regions
        if method.slot_bytes and not transport.maps:  # then a kernel reads their slot
            self._slot = Slot(pool, transport, method.slot_bytes)
            ours.append(self._slot.region)
        with contextlib.ExitStack() as held:
            self._socket = TcpConnection(endpoint, token, stop, tls)
            held.callback(self._socket.close)
            expose = requests.Expose(transport.name, bool(method.direct), method.slot_bytes)
            answer = self._socket.ask(requests.encode(expose))
            exposed = msgspec.msgpack.decode(answer, type=requests.Exposed)
            self.connection: Connection = self._socket
            if transport.one_sided:
                self.connection = transport.connect(exposed.descriptor, ours, stop)
                held.callback(self.connection.close)
            self._held = held.pop_all()
        nbytes = method.slot_bytes
        self._halves = [Buffer(exposed.slot + half * nbytes, nbytes) for half in (0, 1)]  # theirs
        self._unpackers: dict[Route, list[Unpack]] = {}
        self._reads_host = self.connection if "cpu" in transport.memory else self._socket

    def watch(self, on_progress: Callable[[], None]) -> None:
        """From now on, call that whenever part of a long read has arrived."""
        self._socket.on_progress = on_progress

    def read_packed(self, route: Route, chunks: Sequence[Chunk]) -> None:
        """The sender gathers each chunk into its slot, while we read the one before."""
        selections = [self._theirs(route, chunk) for chunk in chunks]
        if route not in self._unpackers:
            way = self._pool, route, self._transport, self.connection
            made = (unpacker(*way, half) for half in self._halves)
            self._unpackers[route] = [unpack for unpack in made if unpack]
        if unpackers := self._unpackers[route]:
            for half, chunk in zip(self._pack(selections), chunks, strict=True):
                unpackers[half](chunk.ours)
                self._socket.on_progress()
        else:
            self._read_through_slot(route, chunks, selections)

    def read_word(self, address: int) -> int:
        self._reads_host.read(Pieces.one(address, self._word.ctypes.data, 8))
        return int(self._word[0])

    def verify(self, route: Route, chunk: Chunk) -> None:
        """Compare what is now in our pool with what is in the sender's."""
        self._pool.check_unmoved()
        paged, heads = our_share(self._pool, route)
        ours = Excerpt(paged, chunk.ours, heads, len(chunk.ours), paged.tokens_per_block)
        self.compare(route, chunk, partial(self._summer.begin, ours))

    def compare(self, route: Route, chunk: Chunk, begin: Callable[[], Callable[[], int]]) -> None:
        """The sender sums the chunk while our GPU does. `begin` gives the wait for our sum."""
        checksum = begin()
        try:
            answer = self._socket.ask(
                requests.encode(requests.Checksum(self._theirs(route, chunk)))
            )
        finally:
            ours = checksum()
        if ours != msgspec.msgpack.decode(answer):
            raise TransferError(
                "the checksums differ: the KV changed on its way, or its lease ended"
            )

    def close(self) -> None:
        self._held.close()

    def _read_through_slot(
        self, route: Route, chunks: Sequence[Chunk], selections: list[requests.Selection]
    ) -> None:
        """Each chunk lands in a half of our slot. A GPU scatters it while the next travels."""
        lengths = [len(chunk.ours) * route.block_bytes for chunk in chunks]
        if self.connection is self._socket:
            self._socket.ask(requests.encode(requests.Stream(selections)))
            buffers = [self._slot.buffer(index % 2, n) for index, n in enumerate(lengths)]
            filling: Iterator[None] = map(self._socket.receive_into, buffers)
        else:
            packed = zip(self._pack(selections), lengths, strict=True)
            filling = starmap(self._copy_half, packed)
        scatters = [
            self._slot.scattering(index % 2, route, chunk.ours)
            for index, chunk in enumerate(chunks)
        ]
        try:
            for _, scatter in zip(filling, scatters, strict=True):
                self._slot.wait()  # for the other half, which is filled next
                scatter()
                self._socket.on_progress()
        finally:
            self._slot.wait()

    def _pack(self, selections: list[requests.Selection]) -> Iterator[int]:
        """Yields the half of the sender's slot that holds each, for a one-sided read."""
        for index, following in enumerate([*selections[1:], None]):
            pack = requests.Pack(1 if index % 2 else 0, None if index else selections[0], following)
            self._socket.ask(requests.encode(pack))
            yield pack.half
        self._socket.ask(b"")  # their slot lives as long as the socket, so it outlived the reads

    def _copy_half(self, half: int, nbytes: int) -> None:
        theirs = self._halves[half]
        ours = self._slot.region.address + half * theirs.nbytes
        self.connection.read(Pieces.one(theirs.address, ours, nbytes))

    def _theirs(self, route: Route, chunk: Chunk) -> requests.Selection:
        what = route.group, route.source_layer, route.layers, route.source_head, route.heads
        size = self._pool.layout.block_size(route.group)
        return requests.Selection(*what, chunk.theirs.tobytes(), len(chunk.ours), size, chunk.skip)
