"""UCX's one-sided reads: by cross-memory attach, RDMA or shared memory, and never over TCP."""

import contextlib
import ctypes
import secrets
import threading
import zlib
from collections.abc import Sequence
from ctypes import byref, c_void_p
from itertools import repeat

import msgspec
import numpy as np

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport import environment
from kvrelay.transfer.transport.interface import (
    COPYING_THREADS,
    MIB,
    NOTHING,
    Connection,
    Exposure,
    Pieces,
    Region,
    Regions,
    Transport,
    raise_if_stopped,
)
from kvrelay.transfer.transport.ucx import binding as ucp
from kvrelay.transfer.transport.ucx.context import (
    Context,
    cma_context,
    context,
    memory_type,
    usable_adapters,
)
from kvrelay.transfer.transport.ucx.worker import UcxWorker

_MOST_LANES = 64
_HELPERS = {"self", "ud_verbs", "ud_mlx5", "cuda_copy"}  # they set a connection up, or stay local
_IDLE_SECONDS = 1
# Each request reports an error itself. Without a handler, UCX would log it too.
_IGNORE_ERROR = ucp.ErrorCallback(lambda argument, endpoint, status: None)


class _WorkerAddress(msgspec.Struct, array_like=True):
    worker: bytes
    keys: list[tuple[Region, bytes]]
    mark_address: int
    mark: int  # a random word, which tells the process from any other that has or gets its pid


class UcxExposure(Exposure):
    """It never looks at a message: UCX crashes on one whose sender's shared memory has gone."""

    def __init__(self, ucx: Context, regions: Sequence[Region]) -> None:
        self._mark = np.array([mark := secrets.randbits(63)], np.int64)
        with contextlib.ExitStack() as held:
            keys = [
                (region, ucx.key_to(held.enter_context(ucx.registered(region))))
                for region in (*regions, Region.of(self._mark))
            ]
            self._worker = held.enter_context(contextlib.closing(UcxWorker(ucx)))
            described = _WorkerAddress(self._worker.address(), keys, self._mark.ctypes.data, mark)
            self._held = held.pop_all()
        self.descriptor = _sealed(msgspec.msgpack.encode(described))

    def close(self) -> None:
        self._mark[0] = 0
        self._held.close()


class AnsweringExposure(UcxExposure):
    """Its thread answers the handshake that RDMA needs, and reads over shared memory."""

    def __init__(self, regions: Sequence[Region]) -> None:
        super().__init__(context(), regions)
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="kvrelay-ucx", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._worker.wake()
        self._thread.join()
        super().close()

    def _serve(self) -> None:
        while not self._closed:
            self._worker.progress(_IDLE_SECONDS)


class UcxConnection(Connection):
    def __init__(
        self, ucx: Context, descriptor: bytes, ours: Sequence[Region], stop: threading.Event
    ) -> None:
        if _sealed(descriptor[4:]) != descriptor:  # UCX would abort the process
            raise TransferError("the peer's UCX address is damaged")
        peer = msgspec.msgpack.decode(descriptor[4:], type=_WorkerAddress)
        self._ucx, self._stop, self._mark = ucx, stop, np.zeros(1, np.int64)
        self._lib = ucx.lib
        self._ours = Regions([*ours, Region.of(self._mark)])
        self._theirs = Regions([region for region, _ in peer.keys])
        with contextlib.ExitStack() as held:
            self._params = [self._params_for(region, held) for region in self._ours.sorted]
            self._worker = held.enter_context(contextlib.closing(UcxWorker(self._ucx)))
            held.callback(self._worker.drain)
            keys = held.enter_context(contextlib.ExitStack())  # they outlast the endpoint
            self._endpoint = self._connect(peer.worker)
            held.callback(self._disconnect)
            packed = dict(peer.keys)
            self._keys = np.array([self._unpack(packed[r], keys) for r in self._theirs.sorted])
            self._held = held.pop_all()
        self._params_at = np.array([ctypes.addressof(params) for params in self._params])
        self._get_mark = self._gets(Pieces.one(peer.mark_address, self._mark.ctypes.data, 8))
        self._expected_mark = peer.mark
        self.name = self._first_read()

    def read(self, pieces: Pieces) -> None:
        try:
            self._read(pieces)
        except BaseException:
            self.close()  # only that ends the gets which are still under way
            raise

    def close(self) -> None:
        self._held.close()

    def _first_read(self) -> str:
        """Gives the connection's name, which is known once the handshake has ended."""
        self.read(NOTHING)
        names = self._transports()
        return "+".join(sorted(names - _HELPERS or names))

    def _read(self, pieces: Pieces) -> None:
        """The mark comes last, so it shows that the peer outlived the read."""
        for gets in self._gets(pieces), self._get_mark:
            self._mark[0] = 0
            results = list(map(self._lib.ucp_get_nbx, repeat(self._endpoint), *gets))
            self._wait_for_gets(results)
            self._lib.check(min(results, default=0), "read")
        if self._mark[0] != self._expected_mark:
            raise TransferError("the process that was read is not the sender, or no longer")

    def _wait_for_gets(self, results: list[int]) -> None:
        """Each is asked, because a flush succeeds even after a get that failed."""
        requests = iter([result for result in results if result > 0])
        try:
            for request in requests:
                self._lib.check(self._wait(request, self._stop), "read")
        finally:
            for request in requests:
                self._lib.ucp_request_free(request)

    def _wait(self, request: int, stop: threading.Event) -> int:
        """Returns its status."""
        if request <= 0:
            return request
        try:
            while (status := self._lib.ucp_request_check_status(request)) == ucp.UCS_INPROGRESS:
                raise_if_stopped(stop)
                self._worker.progress()
            return int(status)
        finally:
            self._lib.ucp_request_free(request)

    def _gets(self, pieces: Pieces) -> list[list[int]]:
        """A column for each argument of `ucp_get_nbx` but the endpoint."""
        keys = self._keys[self._theirs.holding(pieces.theirs, pieces.nbytes)]
        params = self._params_at[self._ours.holding(pieces.ours, pieces.nbytes)]
        return [c.tolist() for c in (pieces.ours, pieces.nbytes, pieces.theirs, keys, params)]

    def _params_for(self, region: Region, held: contextlib.ExitStack) -> ctypes.Structure:
        params: ctypes.Structure = ucp.RequestParams(
            ucp.UCP_OP_ATTR_FIELD_MEMORY_TYPE | ucp.UCP_OP_ATTR_FIELD_MEMH,
            memory_type=memory_type(region),
            memh=held.enter_context(self._ucx.registered(region)),
        )
        return params

    def _connect(self, address: bytes) -> c_void_p:
        fields = ucp.UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | ucp.UCP_EP_PARAM_FIELD_ERR_HANDLER
        params = ucp.EndpointParams(
            fields | ucp.UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
            address=address,
            err_mode=ucp.UCP_ERR_HANDLING_MODE_PEER,
            err_handler=ucp.ErrorHandler(_IGNORE_ERROR),
        )
        endpoint = c_void_p()
        status = self._lib.ucp_ep_create(self._worker.handle, byref(params), byref(endpoint))
        self._lib.check(status, "reach the sender")
        return endpoint

    def _unpack(self, packed: bytes, held: contextlib.ExitStack) -> int | None:
        status = self._lib.ucp_ep_rkey_unpack(self._endpoint, packed, byref(key := c_void_p()))
        self._lib.check(status, "use the sender's key")
        held.callback(self._lib.ucp_rkey_destroy, key)
        return key.value

    def _transports(self) -> set[str]:
        entries = (ucp.TransportEntry * _MOST_LANES)()
        room = ucp.Transports(entries, _MOST_LANES, ctypes.sizeof(ucp.TransportEntry))
        found = ucp.EndpointAttributes(ucp.UCP_EP_ATTR_FIELD_TRANSPORTS, transports=room)
        self._lib.check(self._lib.ucp_ep_query(self._endpoint, byref(found)), "name a transport")
        return {entry.transport_name.decode() for entry in entries[: found.transports.num_entries]}

    def _disconnect(self) -> None:
        params = ucp.RequestParams(ucp.UCP_OP_ATTR_FIELD_FLAGS, ucp.UCP_EP_CLOSE_FLAG_FORCE)
        self._wait(self._lib.ucp_ep_close_nbx(self._endpoint, byref(params)), threading.Event())


class CmaConnection(UcxConnection):
    """Each get frees its own request, so a piece costs Python one call.

    None need be asked: here a get that fails breaks the endpoint, and so fails the mark's too.
    """

    def _params_for(self, region: Region, held: contextlib.ExitStack) -> ctypes.Structure:
        params = super()._params_for(region, held)
        params.op_attr_mask |= ucp.UCP_OP_ATTR_FIELD_CALLBACK
        params.cb = ctypes.cast(self._lib.ucp_request_free, c_void_p)
        return params

    def _wait_for_gets(self, results: list[int]) -> None:
        flush = self._lib.ucp_ep_flush_nbx(self._endpoint, byref(ucp.RequestParams()))
        self._lib.check(self._wait(flush, self._stop), "read")

    def _first_read(self) -> str:
        if "cma" not in self._transports():  # UCX would ask by messages, which nobody answers
            self.close()
            raise TransferError("Linux does not let this process read the sender's memory")
        self.read(NOTHING)
        return "cma"


def _sealed(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4) + data


# Linux copies from the other process, in one pass. That process does nothing.
CMA = Transport(
    "cma",
    lambda regions: UcxExposure(cma_context(), regions),
    lambda *arguments: CmaConnection(cma_context(), *arguments),
    frozenset(["cpu"]),
    crosses_hosts=False,
    shortest_piece=8192,
    connections=COPYING_THREADS,
    read_bytes=8 * MIB,
    is_allowed=lambda: environment.is_allowed("cma"),
)
# Whatever else `UCX_TLS` allows.
TRANSPORT = Transport(
    "ucx",
    AnsweringExposure,
    lambda *arguments: UcxConnection(context(), *arguments),
    frozenset(["cpu", "cuda"]),
    crosses_hosts=True,
    shortest_piece=8192,
    connections=2,
    read_bytes=16 * MIB,
    is_allowed=lambda: bool(environment.ucx_tls_without_tcp()),
    reaches_adapter=lambda: bool(usable_adapters()),
)
