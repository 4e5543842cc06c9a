"""NIXL's one-sided reads. Its wheel brings InfiniBand, RoCE and EFA with it.

Each exposure and each connection has an agent of its own. NIXL cannot cancel a read, so one that
must end is ended with its agent, and that touches no other link.
"""

import contextlib
import importlib
import importlib.util
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport import environment
from kvrelay.transfer.transport.interface import (
    MIB,
    Addresses,
    Connection,
    Exposure,
    Pieces,
    Region,
    Regions,
    Transport,
    raise_if_stopped,
)

_SPIN_SECONDS = 0.005  # a read that takes longer is polled between short sleeps
_IDLE_POLL_SECONDS = 0.02


class _AgentAddress(msgspec.Struct, array_like=True):
    metadata: bytes
    regions: list[Region]
    probe: int  # the address of a word that may be read at any time


def package() -> str | None:
    """The one that is installed."""
    return next(filter(importlib.util.find_spec, ["nixl_cu13", "nixl_cu12"]), None)


def warm_up() -> None:
    """A first agent takes seconds, which a first link must not spend of its timeout."""
    with _translated_errors():
        _module()
        if environment.ucx_tls_without_tcp():
            _Agent([]).close()


class NixlExposure(Exposure):
    """Its thread answers the peer's handshake. NIXL's own would keep a core busy while idle."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._probe = np.zeros(1, np.int64)
        regions = [*regions, Region.of(self._probe)]
        with _translated_errors():
            self._agent = _Agent(regions)
            described = _AgentAddress(
                self._agent.nixl.get_agent_metadata(), regions, regions[-1][0]
            )
        self.descriptor = msgspec.msgpack.encode(described)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="kvrelay-nixl", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._agent.close()

    def _serve(self) -> None:
        while not self._closed.wait(_IDLE_POLL_SECONDS):
            self._agent.nixl.get_new_notifs()


class NixlConnection(Connection):
    name = "nixl"

    def __init__(self, descriptor: bytes, ours: Sequence[Region], stop: threading.Event) -> None:
        peer = msgspec.msgpack.decode(descriptor, type=_AgentAddress)
        self._stop, self._probe = stop, np.zeros(1, np.int64)
        self._ours, self._theirs = Regions([*ours, Region.of(self._probe)]), Regions(peer.regions)
        with _translated_errors():
            self._agent = _Agent(self._ours.sorted)
            self._peer = self._agent.nixl.add_remote_agent(peer.metadata)
        self.read(Pieces.one(peer.probe, self._probe.ctypes.data, 8))

    def read(self, pieces: Pieces) -> None:
        try:
            with _translated_errors():
                self._read(pieces)
        except BaseException:
            self.close()  # only that ends the pieces which are still under way
            raise

    def close(self) -> None:
        self._agent.close()

    def _read(self, pieces: Pieces) -> None:
        ours = self._describe(self._ours, pieces.ours, pieces.nbytes)
        theirs = self._describe(self._theirs, pieces.theirs, pieces.nbytes)
        state = self._agent.start_read(ours, theirs, self._peer)
        spin_until = time.monotonic() + _SPIN_SECONDS
        while state == "PROC":
            raise_if_stopped(self._stop)
            if time.monotonic() > spin_until:
                time.sleep(0.0001)
            state = self._agent.poll_read()
        if state != "DONE":
            raise TransferError("a NIXL read failed")

    def _describe(self, regions: Regions, addresses: Addresses, nbytes: Addresses) -> Any:
        first = regions.sorted[regions.holding(addresses, nbytes)[0]]
        rows = np.stack([addresses, nbytes, np.full_like(nbytes, first.gpu or 0)], 1)
        return self._agent.nixl.get_xfer_descs(rows.astype(np.uint64), _kind(first))


class _Agent:
    """The only holder of a NIXL agent, which has no `close` and ends with its last reference."""

    def __init__(self, regions: Sequence[Region]) -> None:
        if not (transports := environment.ucx_tls_without_tcp()):
            raise TransferError("UCX_TLS leaves NIXL nothing but TCP")
        config = _module().nixl_agent_config(enable_prog_thread=False, backends=[])
        self.nixl = _module().nixl_agent(f"kvrelay-{secrets.token_hex(8)}", config)
        self._request: Any = None
        if "efa" in environment.rdma_adapters().values():  # UCX gives EFA no zero-copy read
            self.nixl.create_backend("LIBFABRIC", {})
        else:
            self.nixl.create_backend("UCX", {"engine_config": f"TLS={transports}"})
        for region in regions:
            described = region.address, region.nbytes, region.gpu or 0, ""
            self.nixl.register_memory([described], _kind(region))

    def start_read(self, ours: Any, theirs: Any, peer: str) -> str:
        self._request = self.nixl.initialize_xfer("READ", ours, theirs, peer)
        return str(self.nixl.transfer(self._request))

    def poll_read(self) -> str:
        return str(self.nixl.check_xfer_state(self._request))

    def close(self) -> None:
        self._request = self.nixl = None


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    """NIXL's exceptions share no base, and their tracebacks would keep the agent alive."""
    try:
        yield
    except TransferError:
        raise
    except Exception as error:
        raise TransferError(f"NIXL failed: {error.with_traceback(None)}") from None


def _module() -> Any:
    environment.set_ucx_defaults()
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    if not (name := package()):
        raise TransferError("NIXL is not installed; kvrelay's `cuda` and `nixl` extras have it")
    return importlib.import_module(name)


def _kind(region: Region) -> str:
    return "DRAM" if region.gpu is None else "VRAM"


TRANSPORT = Transport(
    "nixl",
    NixlExposure,
    NixlConnection,
    frozenset(["cpu", "cuda"]),
    crosses_hosts=True,
    shortest_piece=8192,
    connections=1,  # each would register the pool anew
    read_bytes=64 * MIB,
    is_allowed=lambda: bool(environment.ucx_tls_without_tcp()),
    reaches_adapter=lambda: bool(environment.rdma_adapters()),  # only connecting shows more
    backend="NIXL",
)
