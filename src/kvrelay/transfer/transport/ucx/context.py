"""The process's UCX contexts, and the memory that is registered with each."""

import contextlib
import ctypes
import functools
import os
import re
import threading
from collections import Counter
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import psutil

from kvrelay.core.errors import TransferError
from kvrelay.transfer.transport.environment import ADAPTERS, rdma_adapters, ucx_tls_without_tcp
from kvrelay.transfer.transport.interface import Region
from kvrelay.transfer.transport.ucx import binding as ucp

# UCX makes no endpoint without a lane for messages, and shared memory gives one. No KV goes
# that way, so it gets little room: by default each worker would take 8 MiB.
_FOR_CMA = {
    "TLS": "cma,posix,sysv",
    "ZCOPY_THRESH": "0",  # or a short read would be a message, and wait for the peer's answer
    "MM_FIFO_SIZE": "8",
    "MM_RX_BUFS_GROW": "16",
}


class Context:
    def __init__(self, **settings: str) -> None:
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
            for name, value in (settings | {"RCACHE_ENABLE": "n"}).items():
                status = lib.ucp_config_modify(config, name.encode(), value.encode())
                lib.check(status, f"set {name}")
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


class _Contexts:
    """One for each set of settings. A forked child starts its own."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def get(self, **settings: str) -> Context:
        with self._starting:
            return self._start(**settings)

    def _forget(self) -> None:
        self._starting, self._start = threading.Lock(), functools.cache(Context)


_contexts = _Contexts()


def context() -> Context:
    """For `UCX_TLS` as it is now, by which the other transports are chosen too."""
    if not (transports := ucx_tls_without_tcp()):
        raise TransferError("UCX_TLS leaves UCX nothing but TCP")
    return _contexts.get(TLS=transports)


def cma_context() -> Context:
    """For host memory on this host alone, so that no pool is pinned for an adapter."""
    return _contexts.get(**_FOR_CMA)


def usable_adapters(folder: Path = ADAPTERS) -> list[str]:
    """Those that this UCX reads through. It gives EFA no zero-copy read."""
    names = [name for name, driver in rdma_adapters(folder).items() if driver != "efa"]
    with contextlib.suppress(TransferError):
        return [name for name in names if f"/{name}:" in " ".join(context().fabrics())]
    return []


def memory_type(region: Region) -> int:
    return ucp.UCS_MEMORY_TYPE_HOST if region.gpu is None else ucp.UCS_MEMORY_TYPE_CUDA


def loaded_from() -> Path:
    """The folder of the UCX that `binding.load` has loaded."""
    paths = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    return next(path.parent for path in paths if path.name.startswith("libucp.so"))
