"""All of UCXX, and UCX's own C functions where it has no such call.

This uses UCXX's private core layer, so pyproject.toml pins the version.
"""

import ctypes
import functools
import ipaddress
import os
import re
import threading
import time
import zlib
from collections.abc import Callable, Generator
from itertools import repeat
from typing import Any, NamedTuple

import psutil

from kvrelay.core.errors import ConfigError, TransferError

# The user's own environment wins over each of these.
ENVIRONMENT = {
    # With error handling on, UCX would otherwise pass over shared memory and CMA for TCP.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    # Off by default on a host without NVLink, where it then stages through host memory.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    "UCX_CMA_TX_QUOTA": "16",  # copies for each call from Python
    "UCX_CMA_SEG_SIZE": "2M",  # a huge page for each system call
    "UCX_TCP_CONN_NB": "y",  # a blocking connect would stall the event loop
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
    "UCX_LOG_LEVEL": "error",  # it warns of each message that a reset throws away
    "UCX_DEBUG_SIGNO": "0",  # leave SIGHUP alone
}
for name, value in ENVIRONMENT.items():
    os.environ.setdefault(name, value)

from ucxx._lib import libucxx  # noqa: E402
from ucxx._lib.arr import Array  # noqa: E402

UCXError: type[Exception] = libucxx.UCXError
VERSION: tuple[int, int, int] = libucxx.get_ucx_version()
Request = Any

_FEATURES = libucxx.Feature.TAG, libucxx.Feature.RMA
# In a put rendezvous the sender writes, and nothing on the receiver could stop it.
_SETTINGS = {"PROTOS": "^rndv/put/*"}

# Work that yields whenever it has to wait: ELSEWHERE, if polling cannot hurry what it waits for.
Steps = Generator[bool | None, None, None]
ELSEWHERE = True

_libc = ctypes.CDLL(None)
_libc.open_memstream.restype = ctypes.c_void_p
libucp = ctypes.CDLL("libucp.so.0")  # UCXX has loaded it
_view_of = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
_WRITABLE = 0x200
_REAP_SECONDS = 0.02
_posting = threading.Lock()
_open_requests: set[Request] = set()  # of all the process's workers


def _quick(name: str, result: Any, arguments: int) -> Any:
    """For calls that return at once. They keep the GIL: passing it on costs more than they do."""
    return ctypes.PYFUNCTYPE(result, *[ctypes.c_void_p] * arguments)((name, libucp))


_get = _quick("ucp_get_nbx", ctypes.c_ssize_t, 6)
_send = _quick("ucp_tag_send_nbx", ctypes.c_ssize_t, 5)
_status = _quick("ucp_request_check_status", ctypes.c_int8, 1)
_free = _quick("ucp_request_free", None, 1)
_IN_PROGRESS = 1
# A ucp_request_param_t that names the memory type. Lanes would queue for a lock to look that up.
_HOST_MEMORY = (ctypes.c_uint64 * 32)(1 << 6)
_ONE_BYTE = Array(bytearray(1))


class Buffer(NamedTuple):
    """A bare address, so that a request which UCX never finishes keeps no tensor alive."""

    address: int
    nbytes: int
    cuda: bool

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        data = self.address, False
        return {"shape": (self.nbytes,), "typestr": "|u1", "data": data, "version": 3}

    def array(self) -> Any:
        return Array(self if self.cuda else _view_of(self.address, self.nbytes, _WRITABLE))


def configure(host: str, port_range: str | None) -> None:
    """Create the process's one UCX context. The first caller's settings hold."""
    if _is_loopback(host):
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    if port_range:
        os.environ["UCX_TCP_PORT_RANGE"] = port_range
    try:
        _context()
    except UCXError as error:
        raise ConfigError(f"UCX cannot start; check the UCX_ variables: {error}") from None


@functools.cache
def _context() -> Any:
    """UCXX's context has no lock, and threads corrupt its cache of registered memory.

    It cannot be asked for one. So its pointer to UCX's context is aimed at one that has.
    """
    context = _immortal(libucxx.UCXContext(_SETTINGS, _FEATURES))
    unlocked = context.handle
    libucp.ucp_cleanup(ctypes.c_void_p(unlocked))
    fields = (ctypes.c_void_p * 8).from_address(context.ucxx_ptr)
    fields[list(fields).index(unlocked)] = _locked_context()
    return context


def _locked_context() -> ctypes.c_void_p:
    config, context = ctypes.c_void_p(), ctypes.c_void_p()
    # ucp_params_t, with features and mt_workers_shared
    params = (ctypes.c_uint64 * 16)(0b100001, sum(f.value for f in _FEATURES), 0, 0, 0, 0, 1)
    _check(libucp.ucp_config_read(None, None, ctypes.byref(config)))
    try:
        for name, value in _SETTINGS.items():
            _check(libucp.ucp_config_modify(config, name.encode(), value.encode()))
        _check(libucp.ucp_init_version(*VERSION[:2], params, config, ctypes.byref(context)))
    finally:
        libucp.ucp_config_release(config)
    return context


def _check(status: int) -> None:
    if failed(status):
        raise UCXError(f"status {ctypes.c_int8(status).value}")


def context_handle() -> ctypes.c_void_p:
    return ctypes.c_void_p(_context().handle)


def loaded_module(name: str) -> str:
    """The path of a module that UCX has loaded, which a search for libraries would not find."""
    return next(m.path for m in psutil.Process().memory_maps() if f"/{name}.so" in m.path)


class Worker:
    """One link's UCX worker.

    Creating, connecting and destroying block. Nothing else does. One thread at a time may use it.
    """

    def __init__(self) -> None:
        self._worker = _immortal(libucxx.UCXWorker(_context()))
        self._endpoints: dict[int, Any] = {}
        self._keys: list[ctypes.c_void_p] = []
        self._requests: set[Request] = set()
        self.address = sealed(bytes(self._worker.address))
        self.progress = self._worker.progress_once
        self.progress_all = self._worker.progress  # until nothing moves, without the GIL

    def connect(self, rank: int, address: bytes) -> None:
        peer = libucxx.UCXAddress.create_from_buffer(unsealed(address))
        endpoint = self._worker.create_endpoint_from_worker_address(peer, True)
        self._endpoints[rank] = _immortal(endpoint)

    def unpack(self, rank: int, packed: bytes) -> int:
        """A key to memory of that rank's, good until `destroy`."""
        endpoint, key = ctypes.c_void_p(self._endpoints[rank].handle), ctypes.c_void_p()
        if failed(libucp.ucp_ep_rkey_unpack(endpoint, packed, ctypes.byref(key))) or not key.value:
            raise TransferError("UCX cannot use the sender's key to its pool")
        self._keys.append(key)
        return key.value

    def get(
        self, rank: int, ours: list[int], nbytes: list[int], theirs: list[int], keys: list[int]
    ) -> Steps:
        """Read many stretches of that rank's host memory. `map` keeps the loop over them in C."""
        endpoint, params = self._endpoints[rank].handle, ctypes.addressof(_HOST_MEMORY)
        results = list(map(_get, repeat(endpoint), ours, nbytes, theirs, keys, repeat(params)))
        yield from _outcomes(results)

    def signal(self, rank: int, tag: int) -> Steps:
        """Send an empty message. It takes UCXX several times as long to make a request of it."""
        yield from _outcomes([_send(self._endpoints[rank].handle, None, 0, tag, _HOST_MEMORY)])

    def send(self, rank: int, buffer: Buffer, tag: int) -> Request:
        return self._post(self._endpoints[rank].tag_send, buffer.array(), tag)

    def arrival(self, tag: int) -> Generator[None, None, int]:
        """Waits until the message with this tag can be received, and returns its length."""
        wanted = libucxx.UCXXTag(tag)
        while not (probe := self._worker.tag_probe(wanted)).matched:
            yield
        return int(probe.length)

    def receive(self, buffer: Buffer | None, tag: int) -> Request:
        """Without a buffer the message is truncated, which completes its send and moves nothing."""
        array = buffer.array() if buffer else _ONE_BYTE
        return self._post(self._worker.tag_recv, array, tag)

    def completion(self, request: Request) -> Steps:
        """Raises the request's error, if it ends in one."""
        while not request.completed:
            yield None
        self._requests.remove(request)
        _open_requests.remove(request)
        request.check_error()

    def transport(self, rank: int, cuda: bool) -> str:
        """What carries large messages to `rank`, such as "cma". It is known after a first send."""
        memory = "cuda" if cuda else "host"
        table = rf"ucp_tag_send\*[^\n]* from {memory}\b.*?\.\.inf \|[^|]*\|([^|]*)\|"
        row = re.search(table, _describe(self._endpoints[rank].handle), re.DOTALL)
        return "+".join(dict.fromkeys(re.findall(r"(\w+)/", row[1]))) if row else "unknown"

    def has_lane(self, transport: str, rank: int) -> bool:
        return bool(re.search(rf"lane\[.*:{transport}/", _describe(self._endpoints[rank].handle)))

    def destroy(self) -> None:
        """After this, UCX starts no read or write for any of this worker's requests.

        UCXX cannot cancel a half-finished receive, and its destructors would wait for one for
        ever. So its objects are never collected, and UCX's own worker is destroyed under them.
        """
        for endpoint in self._endpoints.values():
            endpoint.close_blocking()
        while self._worker.progress_once():
            pass
        unfinished = [_immortal(request) for request in self._requests]
        with _posting:
            _open_requests.difference_update(unfinished)
            others = set(_open_requests)
        # UCX ends a failed request only when no other uses the same registered memory, and then
        # calls into its worker. So the worker must outlast those. Without progress it is inert.
        if unfinished and others:
            threading.Thread(target=self._free_after, args=(others,), daemon=True).start()
        else:
            self._free_after(set())

    def _free_after(self, others: set[Request]) -> None:
        while others & _open_requests:
            time.sleep(_REAP_SECONDS)
        for key in self._keys:
            libucp.ucp_rkey_destroy(key)
        libucp.ucp_worker_destroy(ctypes.c_void_p(self._worker.handle))

    def _post(self, operation: Callable[..., Request], array: Any, tag: int) -> Request:
        with _posting:
            request = operation(array, libucxx.UCXXTag(tag))
            _open_requests.add(request)
        self._requests.add(request)
        return request


def _outcomes(results: list[int]) -> Steps:
    """Each result is a request, 0 if done, or an error below 0.

    Every request is asked, because a flush succeeds even after a get that failed.
    """
    requests = [result for result in results if result > 0]
    while requests and _status(requests[-1]) == _IN_PROGRESS:
        yield None
    while _IN_PROGRESS in (statuses := set(map(_status, requests))):
        yield None
    list(map(_free, requests))
    if status := min([0, *results, *statuses]):
        raise TransferError(f"a mapped read failed with UCX status {status}")


def failed(status: int) -> bool:
    return bool(status & 0xFF)  # ucs_status_t is one byte


def _immortal(thing: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing


def _describe(endpoint: int) -> str:
    """UCX tells which protocols it chose only by printing them."""
    text, size = ctypes.c_char_p(), ctypes.c_size_t()
    file = ctypes.c_void_p(_libc.open_memstream(ctypes.byref(text), ctypes.byref(size)))
    libucp.ucp_ep_print_info(ctypes.c_void_p(endpoint), file)
    _libc.fclose(file)
    description = (text.value or b"").decode()
    _libc.free(text)
    return description


def sealed(address: bytes) -> bytes:
    return zlib.crc32(address).to_bytes(4) + address


def unsealed(data: bytes) -> bytes:
    """UCX aborts the process on a malformed address, so garbage must not reach it."""
    if len(data) <= 4 or sealed(data[4:]) != data:
        raise TransferError("the peer's UCX address is damaged")
    return data[4:]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
