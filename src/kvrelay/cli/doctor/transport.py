"""Hands KV off between two processes, and explains a transport that is not the best."""

import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvrelay.cli.doctor import link
from kvrelay.cli.doctor.findings import Finding, Level
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import KVRelayError
from kvrelay.launch import launcher

_BEST = {"cpu": "cma", "cuda": "cuda_ipc"}
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def try_out(device: str, environment: Mapping[str, str]) -> Finding:
    subject, best = f"{device} hand-off", _BEST[device]
    try:
        with _listener(device) as port:
            speed = asyncio.run(link.pull("127.0.0.1", port, device, WorkerConfig()))
    except (KVRelayError, OSError) as error:
        return Finding("problem", subject, f"failed: {error}", mends(device, environment))
    text = f"{speed} between two processes, bytes checked"
    if speed.transport == best:
        return Finding("ok", subject, text)
    # Shared memory costs one more copy. TCP, or a GPU's detour through the host, costs far more.
    level: Level = "problem" if speed.transport == "tcp" or device == "cuda" else "warning"
    return Finding(
        level, subject, f"{text}; one host should use {best}", mends(device, environment)
    )


@contextlib.contextmanager
def _listener(device: str) -> Iterator[int]:
    """Run a second doctor with `--listen`, and give its port."""
    reading, writing = os.pipe()
    with os.fdopen(reading, errors="replace") as output, tempfile.NamedTemporaryFile("w") as config:
        print(f"device: {device}", file=config, flush=True)
        flags = "--listen", "--host=127.0.0.1", "--port=0", f"--config={config.name}"
        command = sys.executable, "-m", "kvrelay", "doctor", *flags
        process = launcher.execute(command, env=os.environ, output=writing)
        os.close(writing)
        try:
            line = "it said nothing"
            for line in output:
                if line.startswith("Listening"):
                    yield int(line.rpartition(":")[2])
                    return
            raise KVRelayError(f"the sending process ended: {line.strip()}")
        finally:
            process.signal(signal.SIGKILL)
            process.wait()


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
