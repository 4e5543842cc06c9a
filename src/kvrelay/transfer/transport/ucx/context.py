"""The process's UCX context, and the memory that is registered with it."""

import contextlib
import ctypes
import functools
import re
import threading
from collections import Counter
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import psutil

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.environment import ucx_tls_without_tcp
from kvrelay.transfer.transport.interface import Region
from kvrelay.transfer.transport.ucx import binding as ucp

_starting = threading.Lock()


class Context:
    def __init__(self, transports: str) -> None:
        self.lib = lib = ucp.load()
        self.handle, config = c_void_p(), c_void_p()
        params = ucp.Params(
            ucp.UCP_PARAM_FIELD_FEATURES | ucp.UCP_PARAM_FIELD_MT_WORKERS_SHARED,
            features=ucp.UCP_FEATURE_RMA | ucp.UCP_FEATURE_WAKEUP,
            mt_workers_shared=True,
        )
        lib.check(lib.ucp_config_read(None, None, byref(config)), "read its variables")
        try:
            # A cache of registrations would keep a pool pinned after its last link has closed.
            for name, value in (b"TLS", transports.encode()), (b"RCACHE_ENABLE", b"n"):
                lib.check(lib.ucp_config_modify(config, name, value), f"set {name.decode()}")
            version = lib.version[:2]
            lib.check(
                lib.ucp_init_version(*version, byref(params), config, byref(self.handle)), "start"
            )
        finally:
            lib.ucp_config_release(config)
        self._handles: dict[Region, c_void_p] = {}
        self._users = Counter[Region]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def registered(self, region: Region) -> Iterator[c_void_p]:
        """Links share a registration, since pinning a large pool takes seconds."""
        with self._lock:
            if region not in self._handles:
                self._handles[region] = self._register(region)
            self._users[region] += 1
        try:
            yield self._handles[region]
        finally:
            with self._lock:
                self._users[region] -= 1
                if not self._users[region]:
                    del self._users[region]
                    self.lib.ucp_mem_unmap(self.handle, self._handles.pop(region))

    def key_to(self, registration: c_void_p) -> bytes:
        """It is good for as long as the registration lasts."""
        key, size = c_void_p(), c_size_t()
        status = self.lib.ucp_rkey_pack(self.handle, registration, byref(key), byref(size))
        self.lib.check(status, "make a key")
        packed = ctypes.string_at(key, size.value)
        self.lib.ucp_rkey_buffer_release(key)
        return packed

    def fabrics(self) -> list[str]:
        """What it can use here, such as "rc_verbs/mlx5_0:1". UCP tells that only by printing."""
        libc, text, size = ctypes.CDLL(None), ctypes.c_char_p(), c_size_t()
        libc.open_memstream.restype = c_void_p
        file = c_void_p(libc.open_memstream(byref(text), byref(size)))
        self.lib.ucp_context_print_info(self.handle, file)
        libc.fclose(file)
        printed = (text.value or b"").decode()
        libc.free(text)
        return re.findall(r"resource \d+.* (\S+/\S+)$", printed, re.MULTILINE)

    def _register(self, region: Region) -> c_void_p:
        fields = ucp.UCP_MEM_MAP_PARAM_FIELD_ADDRESS | ucp.UCP_MEM_MAP_PARAM_FIELD_LENGTH
        params = ucp.MapParams(
            fields | ucp.UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
            address=region.address,
            length=region.nbytes,
            memory_type=memory_type(region),
        )
        status = self.lib.ucp_mem_map(self.handle, byref(params), byref(handle := c_void_p()))
        self.lib.check(status, f"register {region.nbytes} bytes (see `ulimit -l`)")
        return handle


def context() -> Context:
    """For `UCX_TLS` as it is now, by which the other transports are chosen too."""
    if not (transports := ucx_tls_without_tcp()):
        raise TransferError("UCX_TLS leaves UCX nothing but TCP")
    with _starting:
        return _context(transports)


_context = functools.cache(Context)


def memory_type(region: Region) -> int:
    return ucp.UCS_MEMORY_TYPE_HOST if region.gpu is None else ucp.UCS_MEMORY_TYPE_CUDA


def loaded_from() -> Path:
    """The folder of the UCX that `binding.load` has loaded."""
    paths = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    return next(path.parent for path in paths if path.name.startswith("libucp.so"))
