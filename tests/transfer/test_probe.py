"""A transport that connects, and then reads the wrong bytes, is found out before it carries KV."""

import ctypes

import pytest
import torch

from kvrelay.transfer import BlockTable, Pool, TransferError
from kvrelay.transfer.data.probe import Probe
from kvrelay.transfer.data.sample import GROUP, Sample
from kvrelay.transfer.transport import cuda_ipc, nixl, tcp
from kvrelay.transfer.transport.interface import NOTHING
from kvrelay.transfer.transport.ucx import transport as ucx
from tests.transfer.pair import Pair, offer
from tests.transfer.pools import Memory

LONG_ROWS = 1024  # so that the two pools share pieces which are worth reading directly


def zero(pieces):
    for address, nbytes in zip(pieces.ours.tolist(), pieces.nbytes.tolist(), strict=True):
        ctypes.memset(address, 0, nbytes)


def flip_a_bit(pieces):
    ctypes.c_uint8.from_address(int(pieces.ours[-1] + pieces.nbytes[-1] - 1)).value ^= 1


def spoil(monkeypatch, kind, damage):
    """With no `damage`, a read succeeds and writes nothing."""
    read = kind.read

    def spoilt(connection, pieces):
        read(connection, pieces if damage else NOTHING)
        if damage and len(pieces.ours):
            damage(pieces)

    monkeypatch.setattr(kind, "read", spoilt)


@pytest.mark.parametrize("mapped", [True, False], ids=["direct", "packed"])
@pytest.mark.parametrize(
    ("damage", "found"), [(zero, "only zeros"), (flip_a_bit, "wrong bytes"), (None, "wrong bytes")]
)
async def test_the_next_transport_is_used_and_the_log_says_why(
    monkeypatch, caplog, mapped, damage, found
):
    spoil(monkeypatch, ucx.UcxConnection, damage)
    memories = Memory(dim=LONG_ROWS), Memory(dim=LONG_ROWS)
    async with Pair(*memories, ctx={"allow_mapped_reads": mapped}) as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["transport"] == "tcp"
    assert f"using tcp, because cma: a {'direct' if mapped else 'packed'} read" in caplog.text
    assert found in caplog.text


@pytest.mark.parametrize("backend", ["UCX", "NIXL"])
async def test_a_library_that_reads_zeros_is_refused(monkeypatch, backend):
    spoil(monkeypatch, nixl.NixlConnection, zero)
    spoil(monkeypatch, ucx.UcxConnection, zero)
    settings = {"backend": backend, "allow_tcp": False}
    async with Pair(Memory(dim=LONG_ROWS), Memory(dim=LONG_ROWS), settings, settings) as pair:
        with pytest.raises(TransferError, match=f"{backend.lower()}: a direct read .* only zeros"):
            await pair.assert_serves()


@pytest.mark.parametrize("dim", [LONG_ROWS, 8], ids=["direct", "packed"])
async def test_with_no_transport_left_the_claim_fails_and_no_block_is_written(monkeypatch, dim):
    receive_into = tcp.TcpConnection.receive_into

    def receive_zeros(connection, buffer):
        receive_into(connection, buffer)
        buffer[:] = bytes(len(buffer))

    monkeypatch.setattr(tcp.TcpConnection, "receive_into", receive_zeros)
    spoil(monkeypatch, tcp.TcpConnection, zero)
    spoil(monkeypatch, ucx.UcxConnection, zero)
    async with Pair(Memory(dim=dim, nhd=dim == 8), Memory(dim=dim)) as pair:
        with pytest.raises(TransferError, match=r"no transport reaches .* cma: .* tcp: .* zeros"):
            await pair.assert_serves()
    assert not pair.target.written_blocks()


@pytest.mark.parametrize("broken", range(4))
async def test_one_broken_route_among_several_ranks_is_found(monkeypatch, broken):
    check, read, peers = Probe.check, ucx.UcxConnection.read, []

    def note(probe, method, lane):
        if probe not in peers:
            peers.append(probe)
        lane.connection.is_broken = peers.index(probe) == broken
        check(probe, method, lane)

    def read_zeros_if_broken(connection, pieces):
        read(connection, pieces)
        if getattr(connection, "is_broken", False):
            zero(pieces)

    monkeypatch.setattr(Probe, "check", note)
    monkeypatch.setattr(ucx.UcxConnection, "read", read_zeros_if_broken)
    memories = (Memory(heads=4, dim=LONG_ROWS, ranks=ranks) for ranks in (4, 2))
    async with Pair(*memories) as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["transport"] == "cma+tcp"


@pytest.mark.parametrize("mapped", [True, False], ids=["direct", "packed"])
async def test_a_link_is_probed_once_and_neither_pool_is_touched(
    monkeypatch, caplog, device, mapped
):
    check, checked = Probe.check, []
    monkeypatch.setattr(Probe, "check", lambda *args: checked.append(check(*args)))
    memories = [Memory(device=device, dim=LONG_ROWS) for _ in range(2)]
    async with Pair(*memories, ctx={"allow_mapped_reads": mapped}) as pair:
        await pair.receiver.claim(offer(pair.sender, BlockTable([0]), 4).ticket).connected()
        assert not pair.source.written_blocks() | pair.target.written_blocks()
        await pair.assert_serves()
    assert (len(checked), caplog.text) == (1, "")


@pytest.mark.parametrize("dim", [1, 2, 12, 8, 16, 48])
def test_the_sample_is_copied_in_the_same_units_as_the_pool(device, dim):
    pool = Pool(torch.zeros(2, 1, 2, 1, 4, dim, dtype=torch.uint8, device=device))
    assert Sample(pool).pool.groups[GROUP].unit == pool.groups[0].unit


@pytest.mark.gpu
@pytest.mark.parametrize("mapped", [True, False], ids=["direct", "packed"])
async def test_a_gpu_mapping_that_opens_and_reads_zeros_is_passed_over(monkeypatch, caplog, mapped):
    zeros = torch.zeros(64 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    def locate_in_zeros(connection, theirs, nbytes):
        return theirs - theirs.min() + zeros.data_ptr()

    monkeypatch.setattr(cuda_ipc.IpcConnection, "locate", locate_in_zeros)
    memories = Memory(device="cuda"), Memory(device="cuda")
    async with Pair(*memories, ctx={"allow_mapped_reads": mapped}) as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0]["transport"] != "cuda_ipc"
    way = "direct" if mapped else "packed"
    assert f"because cuda_ipc: a {way} read of a test pattern gave only zeros" in caplog.text
