"""Hands KV off between two processes, and explains a transport that is not the best."""

from collections.abc import Mapping
from pathlib import Path

from kvrelay.bench.transfer.case import Case
from kvrelay.bench.transfer.processes import measure
from kvrelay.cli.doctor.findings import Finding, Level
from kvrelay.core.errors import KVRelayError

_CASE = Case(total_kib=64 * 1024, piece_kib=4096, placement="contiguous", transfers=1)
_REPEATS = 5
_BEST = {"cpu": "cma", "cuda": "cuda_ipc"}
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def try_out(device: str, environment: Mapping[str, str]) -> Finding:
    subject, best = f"{device} hand-off", _BEST[device]
    try:
        (timing,) = measure("ours", [_CASE], device, _REPEATS, {})
    except KVRelayError as error:
        return Finding("problem", subject, f"failed: {error}", mends(device, environment))
    rate = _CASE.nbytes / timing.seconds / 1e9
    text = f"{rate:.2f} GB/s over {timing.how} between two processes, bytes checked"
    if timing.how == best:
        return Finding("ok", subject, text)
    # Shared memory costs one more copy. TCP, or a GPU's detour through the host, costs far more.
    level: Level = "problem" if timing.how == "tcp" or device == "cuda" else "warning"
    return Finding(
        level, subject, f"{text}; one host should use {best}", mends(device, environment)
    )


def mends(
    device: str, environment: Mapping[str, str], ptrace_scope: Path = _PTRACE_SCOPE
) -> tuple[str, ...]:
    """For the causes that can be seen from here, or else for the usual ones."""
    found = []
    if (allowed := environment.get("UCX_TLS", "all")) != "all":
        found.append(f"unset UCX_TLS, which is {allowed!r}, or let it allow {_BEST[device]}")
    for name in "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF":
        if device == "cuda" and "expandable_segments:True" in environment.get(name, ""):
            found.append(f"take expandable_segments out of {name}: CUDA IPC cannot share them")
    scope = ptrace_scope.read_text().strip() if ptrace_scope.exists() else "0"
    if device == "cpu" and scope not in ("0", "1"):  # under 1, a sender lets its peers in itself
        reboot = ", which after 3 takes a reboot" if scope == "3" else ""
        found.append(f"kernel.yama.ptrace_scope is {scope}, which blocks CMA: set it to 1{reboot}")
    usual = "in a container, share the PID and IPC namespaces, and add the capability SYS_PTRACE"
    return tuple(found or [usual])
