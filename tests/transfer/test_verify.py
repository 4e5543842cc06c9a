"""`verify_transfers` fails a transfer whose bytes are not the sender's, however they came."""

import pytest
import torch

from kvrelay.transfer import BlockTable, TransferError
from kvrelay.transfer.data import server
from kvrelay.transfer.data.lane import Lane
from kvrelay.transfer.data.mapped import MappedReader
from tests.transfer.pair import Pair, offer, pull
from tests.transfer.pools import Memory

GPU = pytest.mark.gpu
DEVICES = ["cpu cpu", *(pytest.param(d, marks=GPU) for d in ("cuda cuda", "cpu cuda", "cuda cpu"))]
WAYS = {
    "direct": ("all", {}, {}),
    "converted": ("all", {}, {"tokens": 3, "nhd": True}),
    "packed": ("all", {"allow_mapped_reads": False}, {}),
    "tcp": ("tcp", {}, {}),
    "ucx": ("posix,cuda_copy", {}, {}),
}


def flip(pool):
    pool[3, 1, 0, 1, 2].view(torch.int32)[5] ^= 1 << 9


def misplace(pool):
    pool[[2, 3]] = pool[[3, 2]]


def overwrite(pool):
    pool[9, :, :, :, 3] = 1


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("devices", DEVICES)
async def test_flipped_misplaced_and_stale_bytes_are_found(monkeypatch, devices, way):
    """The sender's pool changes between the read and its own sum."""
    (tls, settings, layout), (theirs, ours) = WAYS[way], devices.split()
    source, target = Memory(device=theirs, dim=1024), Memory(device=ours, dim=1024, **layout)
    excerpt_of, changes = server.excerpt_of, []

    def change_and_sum(*arguments):
        while changes:
            wait()
            changes.pop()(source.tensors[0][0])
            wait()
        return excerpt_of(*arguments)

    wait = torch.cuda.synchronize if "cuda" in devices else list
    monkeypatch.setenv("UCX_TLS", tls)
    monkeypatch.setattr(server, "excerpt_of", change_and_sum)
    async with Pair(source, target, gen={"verify_transfers": True, **settings}) as pair:
        for change in flip, misplace, overwrite:
            await pair.assert_serves()
            changes.append(change)
            with pytest.raises(TransferError, match="checksums differ"):
                await pair.assert_serves()


@GPU
async def test_blocks_come_back_only_after_a_copy_that_no_lane_has_waited_for(monkeypatch):
    def copy_late(reader, group, chunk):
        with torch.cuda.stream(reader._stream):
            torch.cuda._sleep(200_000_000)
        streams.append(reader._stream)
        return read_summing(reader, group, chunk)

    read_summing, streams, was_idle = MappedReader.read_summing, [], []
    monkeypatch.setattr(MappedReader, "read_summing", copy_late)
    monkeypatch.setattr(Lane, "compare", lambda *_, **__: 1 / 0)
    memories, table = (Memory(device="cuda") for _ in range(2)), BlockTable([0])
    async with Pair(*memories, gen={"verify_transfers": True}) as pair:
        lease = offer(pair.sender, table, 4)
        claim = pull(pair.receiver, lease, table, lambda: was_idle.append(streams[0].query()))
        with pytest.raises(TransferError, match="division by zero"):
            await claim.promise
    assert was_idle == [True]


async def test_a_long_transfer_is_summed_in_parts(monkeypatch, device):
    for name in "source.CPU", "source.GPU", "server.GPU":
        monkeypatch.setattr(f"kvrelay.transfer.data.{name}_CHECKSUM_BYTES", 4096)
    source, target = Memory(device=device, tokens=16), Memory(device=device, tokens=5)
    kv, tables = source.kv(150), (BlockTable(range(10, 0, -1)), BlockTable(range(29), 7))
    source.write(tables[0], kv)
    async with Pair(source, target, ctx={"verify_transfers": True}) as pair:
        await pull(pair.receiver, offer(pair.sender, tables[0], 150), tables[1]).promise
    assert target.holds(tables[1], kv)
