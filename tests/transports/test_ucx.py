import contextlib
import ctypes
import mmap
import shutil
import subprocess
import threading
from importlib.resources import files

import numpy as np
import pytest

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport import TRANSPORTS, environment
from kvrelay.transfer.transport.interface import Pieces, Region
from kvrelay.transfer.transport.ucx import binding
from kvrelay.transfer.transport.ucx import context as contexts
from kvrelay.transfer.transport.ucx.context import context
from tests.transports.peers import ProcessPeer


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_binding_agrees_with_the_header():
    claims = []
    for name, value in vars(binding).items():
        if name.startswith(("UCP_", "UCS_")):
            claims.append(f"{name} == {value}")
        elif isinstance(value, type) and issubclass(value, ctypes.Structure):
            for field, _ in value._fields_:
                place, struct = getattr(value, field), value.__name__
                claims.append(f"offsetof({struct}, {field}) == {place.offset}")
                claims.append(f"sizeof((({struct}*)0)->{field}) == {place.size}")
    lines = [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    source = "\n".join(["#include <stddef.h>", "#include <ucp/api/ucp.h>", *lines])
    command = ["cc", "-fsyntax-only", f"-I{files('libucx') / 'include'}", "-xc", "-"]
    compiled = subprocess.run(command, input=source, capture_output=True, text=True)
    assert (len(claims) > 100, compiled.stderr) == (True, "")


def test_a_damaged_address_never_reaches_ucx():
    with pytest.raises(TransferError, match="damaged"):
        TRANSPORTS["ucx"].connect(bytes(range(200)), [], threading.Event())


@pytest.mark.parametrize(
    ("tls", "allowed", "for_ucx"),
    [
        ("", "cma cuda_ipc tcp", "^tcp"),
        ("all", "cma cuda_ipc tcp", "^tcp"),
        ("tcp,cuda_copy", "tcp", None),
        ("rc, sm,cuda", "cma cuda_ipc", "cuda,rc,sm"),
        ("^cma,cuda_ipc", "tcp", "^cma,cuda_ipc,tcp"),
        ("^tcp", "cma cuda_ipc", "^tcp"),
        ("posix", "", "posix,sysv"),
        ("^sysv", "cma cuda_ipc tcp", "^tcp"),
        ("^posix,sysv", "cma cuda_ipc tcp", "^posix,sysv,tcp"),
    ],
)
def test_ucx_tls_steers_every_transport_and_ucx_never_gets_tcp(monkeypatch, tls, allowed, for_ucx):
    monkeypatch.setenv("UCX_TLS", tls)
    assert " ".join(filter(environment.is_allowed, ["cma", "cuda_ipc", "tcp"])) == allowed
    assert environment.ucx_tls_without_tcp() == for_ucx


@pytest.mark.parametrize(
    ("devices", "host", "expected"),
    [("lo", "0.0.0.0", "127.0.0.1"), ("mlx5_0:1", "0.0.0.0", "0.0.0.0"), ("eth0", "::1", "::1")],
)
def test_ucx_net_devices_picks_the_interface_for_tcp(monkeypatch, devices, host, expected):
    monkeypatch.setenv("UCX_NET_DEVICES", devices)
    assert environment.data_hosts(host) == [expected]


def test_an_earlier_value_of_ucx_tls_does_not_stick(monkeypatch):
    for tls, has_cma in ("posix", False), ("all", True), ("posix", False):
        monkeypatch.setenv("UCX_TLS", tls)
        assert ("cma/memory" in context().fabrics()) == has_cma


def test_cma_reads_only_the_process_that_exposed_its_memory():
    """Once the exposure has closed, the pid stands for a process that is not the sender."""
    theirs, ours = np.arange(1, 9), np.zeros(8, np.int64)
    pieces = Pieces.one(theirs.ctypes.data, ours.ctypes.data, ours.nbytes)
    with contextlib.closing(TRANSPORTS["cma"].expose([Region.of(theirs)])) as exposure:
        connect = exposure.descriptor, [Region.of(ours)], threading.Event()
        (connection := TRANSPORTS["cma"].connect(*connect)).read(pieces)
    assert np.array_equal(ours, theirs)
    with pytest.raises(TransferError, match="is not the sender"):
        connection.read(pieces)


def test_a_sender_outlives_a_receiver_that_vanishes_during_the_handshake(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "posix")
    peer, stopped = ProcessPeer("ucx", "cpu"), threading.Event()
    stopped.set()
    try:
        descriptor = peer.expose()
        peer.freeze()
        with pytest.raises(TransferError, match="stopped"):
            peer.transport.connect(descriptor, [], stopped)
        peer.thaw()
        with contextlib.closing(peer.transport.connect(descriptor, [], threading.Event())) as later:
            assert "posix" in later.name
        peer.close_exposures()
    finally:
        peer.kill()


def test_shared_memory_does_not_pass_for_cma(monkeypatch):
    monkeypatch.setitem(contexts._FOR_CMA, "TLS", "posix")
    with (
        contextlib.closing(TRANSPORTS["cma"].expose([])) as exposure,
        pytest.raises(TransferError, match="does not let this process read"),
    ):
        TRANSPORTS["cma"].connect(exposure.descriptor, [], threading.Event())


@pytest.mark.parametrize("name", ["cma", "ucx"])
@pytest.mark.parametrize("failing", [0, 1, 2])
def test_one_piece_that_cannot_be_read_fails_a_read_whose_others_can(name, failing, monkeypatch):
    """The sender lives, and so its mark is right."""
    monkeypatch.setenv("UCX_TLS", "cma,posix")
    monkeypatch.setenv("UCX_ZCOPY_THRESH", "0")
    page, transport = mmap.PAGESIZE, TRANSPORTS[name]
    theirs, ours = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8), np.zeros(3 * page, np.uint8)
    with contextlib.closing(transport.expose([Region.of(theirs)])) as exposure:
        connection = transport.connect(exposure.descriptor, [Region.of(ours)], threading.Event())
        starts = np.arange(3) * page
        pieces = Pieces(theirs.ctypes.data + starts, ours.ctypes.data + starts, np.full(3, page))
        connection.read(pieces)

        unreadable = ctypes.c_void_p(int(pieces.theirs[failing]))
        assert ctypes.CDLL(None).mprotect(unreadable, page, 0) == 0
        with pytest.raises(TransferError):
            connection.read(pieces)
