"""What is installed on this host, and what it is plugged into."""

import importlib
import os
import platform
from collections.abc import Generator, Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from kvrelay import __version__
from kvrelay.cli.doctor.findings import Finding
from kvrelay.launch.host import count_gpus

_PACKAGES = "torch", "transformers", "libucx-cu13", "nixl-cu13", "nixl-cu12", "vllm", "sglang"
_FIRST_PID_NAMESPACE = 0xEFFFFFFC  # the kernel's PROC_PID_INIT_INO


def versions() -> Iterator[Finding]:
    found = [f"kvrelay {__version__}", f"Python {platform.python_version()}"]
    for name in _PACKAGES:
        found += (f"{name} {package.version}" for package in metadata.distributions(name=name))
    yield Finding("ok", "versions", ", ".join(dict.fromkeys(found)))


def broken_import() -> Finding | None:
    """Why no hand-off can be tried here, if that is so."""
    if not find_spec("torch") and any(metadata.distributions(name="kvrelay-coordinator")):
        return Finding("note", "libraries", "only the coordinator is installed, and no worker")
    for module in "torch", "kvrelay.transfer.transceiver":
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:
            mend = "reinstall kvrelay in a fresh virtual environment"
            return Finding("problem", "libraries", f"{module} does not load: {error}", (mend,))
    return None


def gpus() -> Generator[Finding, None, list[str]]:
    """Returns the kinds of device on which a hand-off can be tried."""
    import torch

    if not torch.cuda.is_available():
        if not count_gpus():
            yield Finding("note", "GPU", "none: workers run on the CPU")
            return ["cpu"]
        text = f"the driver has a GPU, which torch {torch.__version__} cannot use"
        mend = "install a build of torch for a CUDA version that the driver supports"
        yield Finding("problem", "GPU", text, (mend,))
        return ["cpu"]
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        text = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
        yield Finding("ok", f"GPU {index}", text)
    try:
        import cupy
    except ImportError:
        major = str(torch.version.cuda).partition(".")[0]
        text = "missing or broken, and the GPU's kernels are compiled with it"
        yield Finding("problem", "CuPy", text, (f"pip install cupy-cuda{major}x",))
        return ["cpu"]
    yield Finding("ok", "CuPy", cupy.__version__)
    return ["cpu", "cuda"]


def load() -> Iterator[Finding]:
    if (waiting := os.getloadavg()[0]) > (cores := len(os.sched_getaffinity(0))):
        text = f"{waiting:.1f} on {cores} cores, so the rates below understate this host"
        yield Finding("note", "load", text)


def container() -> Iterator[Finding]:
    """The doctor's own two processes share their namespaces, so it cannot measure this."""
    if Path("/proc/self/ns/pid").stat().st_ino != _FIRST_PID_NAMESPACE:
        text = "CMA and CUDA IPC do not reach a worker outside this PID namespace"
        mend = "run a host's workers in one container, or give each `--pid=host --ipc=host`"
        yield Finding("note", "container", text, (mend,))
