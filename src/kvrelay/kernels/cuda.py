"""CUDA beyond torch: kernels compiled by CuPy, and a few calls to the driver by cuda-bindings."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.core.cuda import checked, driver
from kvrelay.core.errors import ConfigError

_SHUTTING_DOWN = "driver shutting down"  # how CUDA, and so torch, words that error


class _CupyStream(NamedTuple):
    """All that CuPy asks of a stream."""

    ptr: int


@functools.cache
def compiled(source: str, name: str, *options: str) -> Any:
    """The `extern "C"` kernel `name`, for the current device."""
    try:
        import cupy
    except ImportError:
        raise ConfigError("a GPU needs CuPy: install kvrelay with its `cuda` extra") from None
    kernel = cupy.RawKernel(source, name, options=("--std=c++17", *options))
    kernel.compile()
    return kernel


def launch(
    kernel: Any, grid: tuple[int, ...], block: tuple[int, ...], *args: object, shared_bytes: int = 0
) -> None:
    """A tensor is passed as its pointer, an int as `long long`, a NumPy scalar as its own type."""
    values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args)
    on = _CupyStream(torch.cuda.current_stream().cuda_stream)
    kernel(grid, block, values, shared_mem=shared_bytes, stream=on)


class Launcher:
    """Launches a kernel that takes one structure. It calls the driver, which is quickest."""

    def __init__(
        self, kernel: Any, threads: int, argument: bytearray, stream: torch.cuda.Stream
    ) -> None:
        """Each launch takes a copy of what `argument` holds by then."""
        self._argument = np.frombuffer(argument, np.uint8)
        self._arguments = np.array([self._argument.ctypes.data], np.uintp)
        self._launch = driver().cuLaunchKernel
        self._function = driver().CUfunction(kernel.kernel.ptr)
        on = driver().CUstream(stream.cuda_stream)
        self._rest = 1, 1, threads, 1, 1, 0, on, self._arguments.ctypes.data, 0

    def __call__(self, grid: int) -> None:
        checked(self._launch(self._function, grid, *self._rest))


def copy_each(
    targets: list[int], sources: list[int], nbytes: list[int], stream: torch.cuda.Stream
) -> None:
    """By the GPU's copy engines, between its memory and pinned host memory, in stream order."""
    for copy in zip(targets, sources, nbytes, strict=True):
        checked(driver().cuMemcpyAsync(*copy, stream.cuda_stream))


def zero(tensor: torch.Tensor, stream: torch.cuda.Stream) -> None:
    checked(driver().cuMemsetD8Async(tensor.data_ptr(), 0, tensor.nbytes, stream.cuda_stream))


def upload(target: int, values: NDArray[np.int32], stream: torch.cuda.Stream) -> None:
    """In stream order. Unless `values` is pinned, CUDA has copied it aside when this returns."""
    address = values.ctypes.data
    checked(driver().cuMemcpyHtoDAsync(target, address, values.nbytes, stream.cuda_stream))


@contextmanager
def keeping_context() -> Iterator[None]:
    """Leave this thread's current context as it was, even if it had none.

    A finalizer runs on whichever thread collects garbage. torch puts that thread's device back,
    but leaves the device's primary context current.
    """
    if not torch.cuda.is_initialized():
        yield
        return
    (context,) = checked(driver().cuCtxGetCurrent())
    try:
        yield
    finally:
        checked(driver().cuCtxSetCurrent(context))


def is_driver_gone(error: RuntimeError) -> bool:
    """Whether a call failed only because the process is ending, and has unloaded CUDA."""
    return _SHUTTING_DOWN in str(error)
