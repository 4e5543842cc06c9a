"""`verify_transfers` fails a transfer whose bytes are not the sender's, however they came."""

import pytest
import torch

from kvrelay.transfer import BlockTable, TransferError
from kvrelay.transfer.data import server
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
    summing, changes = server.summing, []

    def change_and_sum(*arguments):
        while changes:
            wait()
            changes.pop()(source.tensors[0][0])
            wait()
        return summing(*arguments)

    wait = torch.cuda.synchronize if "cuda" in devices else list
    monkeypatch.setenv("UCX_TLS", tls)
    monkeypatch.setattr(server, "summing", change_and_sum)
    async with Pair(source, target, gen={"verify_transfers": True, **settings}) as pair:
        for change in flip, misplace, overwrite:
            await pair.assert_serves()
            changes.append(change)
            with pytest.raises(TransferError, match="checksums differ"):
                await pair.assert_serves()


async def test_a_long_transfer_is_summed_in_parts(monkeypatch, device):
    for name in "source.CPU", "source.GPU", "server.GPU":
        monkeypatch.setattr(f"kvrelay.transfer.data.{name}_CHECKSUM_BYTES", 4096)
    source, target = Memory(device=device, tokens=16), Memory(device=device, tokens=5)
    kv, tables = source.kv(150), (BlockTable(range(10, 0, -1)), BlockTable(range(29), 7))
    source.write(tables[0], kv)
    async with Pair(source, target, ctx={"verify_transfers": True}) as pair:
        await pull(pair.receiver, offer(pair.sender, tables[0], 150), tables[1]).promise
    assert target.holds(tables[1], kv)
