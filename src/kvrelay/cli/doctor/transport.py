"""Hands KV off between two processes, and explains a transport that is not the best."""

import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvrelay.bench.transfer.case import Case
from kvrelay.bench.transfer.processes import measure
from kvrelay.cli.doctor.findings import Finding, Level
from kvrelay.core.errors import KVRelayError

_CASE = Case(total_kib=64 * 1024, piece_kib=4096, placement="contiguous", transfers=1)
_REPEATS = 5
_BEST = {"cpu": "cma", "cuda": "cuda_ipc"}
# Those that kvrelay sets, unless the user has, so that UCX will pick the best.
_SWITCHES = {
    "cpu": ("UCX_MM_ERROR_HANDLING", "UCX_CMA_MEMORY_INVALIDATE"),
    "cuda": ("UCX_CUDA_IPC_ENABLE_GET_ZCOPY",),
}
_ON = "y", "yes", "on", "1"
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def try_out(device: str, environment: Mapping[str, str]) -> Finding:
    subject, best = f"{device} hand-off", _BEST[device]
    try:
        (timing,) = measure("ours", [_CASE], device, _REPEATS)
    except KVRelayError as error:
        return Finding("problem", subject, f"failed: {error}", mends(device, environment))
    rate = _CASE.nbytes / timing.seconds / 1e9
    text = f"{rate:.2f} GB/s over {timing.how} between two processes, bytes checked"
    if best in timing.how and "tcp" not in timing.how:
        return Finding("ok", subject, text)
    # Shared memory costs one more copy. TCP, or a GPU's detour through the host, costs far more.
    level: Level = "problem" if "tcp" in timing.how or device == "cuda" else "warning"
    return Finding(
        level, subject, f"{text}; one host should use {best}", mends(device, environment)
    )


def mends(
    device: str, environment: Mapping[str, str], ptrace_scope: Path = _PTRACE_SCOPE
) -> tuple[str, ...]:
    """For the causes that can be seen from here, or else for the usual ones."""
    found = list(_variables(device, environment))
    scope = ptrace_scope.read_text().strip() if ptrace_scope.exists() else "0"
    if device == "cpu" and scope not in ("0", "1"):  # under 1, UCX lets its peers in by itself
        reboot = ", which after 3 takes a reboot" if scope == "3" else ""
        found.append(f"kernel.yama.ptrace_scope is {scope}, which blocks CMA: set it to 1{reboot}")
    usual = (
        "in a container, share the PID and IPC namespaces, and add the capability SYS_PTRACE",
        "set UCX_PROTO_INFO=y and UCX_LOG_LEVEL=info, and UCX will print what it chose",
    )
    return tuple(found) or usual


def _variables(device: str, environment: Mapping[str, str]) -> Iterator[str]:
    own = {name: value for name, value in environment.items() if name.startswith("UCX_")}
    for name in itertools.chain(*_SWITCHES.values()):
        if (value := own.pop(name, "y")).lower() not in _ON and name in _SWITCHES[device]:
            yield f"unset {name}: at {value!r}, UCX passes over {_BEST[device]}"
    if (allowed := own.pop("UCX_TLS", "all")) != "all":
        yield f"unset UCX_TLS, which is {allowed!r}, or let it allow sm and {_BEST[device]}"
    if own.get("UCX_NET_DEVICES") == "lo":
        del own["UCX_NET_DEVICES"]  # as kvrelay would have set it
    if own:
        yield f"try without {', '.join(sorted(own))}"
