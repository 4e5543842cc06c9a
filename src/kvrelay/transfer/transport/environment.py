"""What this host and its `UCX_` variables allow. Those steer every transport, not only UCX."""

import functools
import os
import socket
from pathlib import Path

import psutil

from kvrelay.core.network import is_loopback

ADAPTERS = Path("/sys/class/infiniband")

# For the UCX that kvrelay loads, and the one inside NIXL. The user's own environment wins.
UCX_DEFAULTS = {
    # With error handling on, UCX would otherwise pass over shared memory and CMA.
    "UCX_MM_ERROR_HANDLING": "y",
    "UCX_CMA_MEMORY_INVALIDATE": "y",
    # Off by default on a host without NVLink, where it then stages through host memory.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    "UCX_CMA_TX_QUOTA": "1024",  # copies for each call from Python
    "UCX_CMA_SEG_SIZE": "2M",  # a huge page for each system call
    # No registration is cached, so UCX need not rewrite libc's `mmap` under running threads.
    "UCX_MEM_MMAP_HOOK_MODE": "none",
    # In NIXL's wheel, that module loads a second libnl, which crashes the process as it exits.
    "UCX_MODULES": "^efa",
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
    "UCX_LOG_LEVEL": "error",  # it warns of each request that a stopped read leaves behind
    "UCX_DEBUG_SIGNO": "0",  # leave SIGHUP alone
}

_ALIASES = {"cma": {"sm", "shm"}, "cuda_ipc": {"cuda"}}
_REACH_NOBODY = {"self", "cuda_copy", "gdr_copy"}


def set_ucx_defaults() -> None:
    """UCX reads some of these as it loads."""
    for name, value in UCX_DEFAULTS.items():
        os.environ.setdefault(name, value)


def is_allowed(transport: str) -> bool:
    """By `UCX_TLS`."""
    excludes, names = _ucx_tls()
    return bool(names & {"all", transport, *_ALIASES.get(transport, ())}) != excludes


def ucx_tls_without_tcp() -> str | None:
    """`UCX_TLS` for a UCX that may not use TCP, or None if that leaves it no way to a peer.

    kvrelay's own sockets are quicker, and a UCX without TCP cannot fall back to it unseen.
    `posix` brings `sysv`: with it alone, UCX crashes if a peer vanishes during the handshake.
    """
    excludes, names = _ucx_tls()
    if ("posix" in names) != excludes and "all" not in names:
        names = names - {"sysv"} if excludes else names | {"sysv"}
    if excludes or "all" in names:
        return "^" + ",".join(sorted(names - {"all"} | {"tcp"}))
    names.discard("tcp")
    return ",".join(sorted(names)) if names - _REACH_NOBODY else None


def rdma_adapters(folder: Path = ADAPTERS) -> dict[str, str]:
    """Each adapter's name, with that of its driver."""
    return {path.name: (path / "device/driver").resolve().name for path in folder.glob("*")}


def data_hosts(host: str) -> list[str]:
    """Where to listen for KV: on the interfaces in `UCX_NET_DEVICES`, or else on `host`."""
    if is_loopback(host):
        return [host]
    interfaces = psutil.net_if_addrs()
    named = (interfaces.get(name, ()) for name in os.environ.get("UCX_NET_DEVICES", "").split(","))
    found = ([a.address for a in addresses if a.family == socket.AF_INET] for addresses in named)
    return [addresses[0] for addresses in found if addresses] or [host]


@functools.cache
def host_id() -> str:
    """Equal for two processes just if they run on one kernel."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _ucx_tls() -> tuple[bool, set[str]]:
    listed = os.environ.get("UCX_TLS") or "all"
    names = {name.strip().removeprefix("\\") for name in listed.removeprefix("^").split(",")}
    return listed.startswith("^"), names
