"""On one host, the sender's staging slot is read straight into the pool. That saves a copy."""

from collections.abc import Callable

import numpy as np
import torch

from kvrelay.core.layout import Addressing
from kvrelay.kernels.copy_cuda import NO_BLOCKS, Buffer, Copier, Heads
from kvrelay.transfer.data.device import side_stream
from kvrelay.transfer.geometry.chunks import Blocks, Chunk
from kvrelay.transfer.geometry.pieces import Pattern
from kvrelay.transfer.geometry.routes import Route
from kvrelay.transfer.pool import Pool
from kvrelay.transfer.transport.interface import Connection, MappedConnection, Transport

Unpack = Callable[[Blocks], None]  # fills these blocks, and waits until that has ended


def unpacker(
    pool: Pool, route: Route, transport: Transport, connection: Connection, theirs: Buffer
) -> Unpack | None:
    """None if the bytes must pass through a slot of our own."""
    if isinstance(connection, MappedConnection):
        return _by_kernel(pool, route, connection, theirs)
    if transport.crosses_hosts or pool.device.type not in transport.memory:
        return None
    ours = pool.layers(route.group, route.target_layer, route.layers).addressing
    pattern = Pattern(_as_pool(theirs, ours, route), ours, route._replace(source_head=0))
    if not pattern.is_worth_reading(transport.shortest_piece):
        return None

    def unpack(blocks: Blocks) -> None:
        pool.check_unmoved()
        connection.read(pattern.pieces(Chunk(np.arange(len(blocks), dtype=np.int32), blocks, 0)))

    return unpack


def _by_kernel(pool: Pool, route: Route, connection: MappedConnection, theirs: Buffer) -> Unpack:
    (address,) = connection.locate(np.array([theirs.address]), np.array([theirs.nbytes])).tolist()
    stream, size = side_stream(pool.device), pool.layout.block_size(route.group)
    assert stream
    with torch.cuda.stream(stream):
        pages = pool.layers(route.group, route.target_layer, route.layers).pages
    target = Heads(pages, route.target_head)
    copier = Copier(Buffer(address, theirs.nbytes), target, route.heads, size, stream)

    def unpack(blocks: Blocks) -> None:
        try:
            copier.copy(NO_BLOCKS, blocks, len(blocks))
        finally:
            stream.synchronize()

    return unpack


def _as_pool(packed: Buffer, ours: Addressing, route: Route) -> Addressing:
    """A packed buffer is a pool in the order [block, plane, head, token]."""
    head_bytes = ours.tokens_per_block * ours.row_bytes
    planes = range(packed.address, packed.address + route.block_bytes, route.heads * head_bytes)
    return Addressing(
        planes=list(planes),
        blocks=packed.nbytes // route.block_bytes,
        heads=route.heads,
        tokens_per_block=ours.tokens_per_block,
        row_bytes=ours.row_bytes,
        block_stride=route.block_bytes,
        head_stride=head_bytes,
        token_stride=ours.row_bytes,
        width=ours.width,
    )
