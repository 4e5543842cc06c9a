"""CUDA beyond torch: kernels compiled by CuPy, and a few calls to the driver."""

import ctypes
import functools
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.core.errors import ConfigError

_DEINITIALIZED = 4  # CUDA_ERROR_DEINITIALIZED
_SHUTTING_DOWN = "driver shutting down"  # how CUDA, and so torch, words that error


class _Stream(NamedTuple):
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
    kernel: Any,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    *args: object,
    shared_bytes: int = 0,
    stream: torch.cuda.Stream | None = None,
) -> None:
    """A tensor is passed as its pointer, an int as `long long`, a NumPy scalar as its own type."""
    values = tuple(a.data_ptr() if isinstance(a, torch.Tensor) else a for a in args)
    on = _Stream((stream or torch.cuda.current_stream()).cuda_stream)
    kernel(grid, block, values, shared_mem=shared_bytes, stream=on)


class Launcher:
    """Launches a kernel that takes one structure. It calls the driver, which is quickest."""

    def __init__(
        self, kernel: Any, threads: int, argument: bytearray, stream: torch.cuda.Stream
    ) -> None:
        """Each launch takes a copy of what `argument` holds by then."""
        self._argument = ctypes.c_char.from_buffer(argument)
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._argument))
        self._function = ctypes.c_void_p(kernel.kernel.ptr)
        self._rest = 1, 1, threads, 1, 1, 0, ctypes.c_void_p(stream.cuda_stream), arguments, None

    def __call__(self, grid: int) -> None:
        _check(_driver().cuLaunchKernel(self._function, grid, *self._rest))


def copy_each(
    targets: list[int], sources: list[int], nbytes: list[int], stream: torch.cuda.Stream
) -> None:
    """By the GPU's copy engines, between its memory and pinned host memory, in stream order."""
    _check(max(map(_copy_async(), targets, sources, nbytes, itertools.repeat(stream.cuda_stream))))


@functools.cache
def _copy_async() -> Any:
    """It returns at once, so it keeps the GIL: passing that on would cost more than the call."""
    return ctypes.PYFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)(("cuMemcpyAsync", _driver()))


def upload(target: int, values: NDArray[np.int32], stream: torch.cuda.Stream) -> None:
    """In stream order. Unless `values` is pinned, CUDA has copied it aside when this returns."""
    where = ctypes.c_uint64(target), ctypes.c_void_p(values.ctypes.data)
    how = ctypes.c_size_t(values.nbytes), ctypes.c_void_p(stream.cuda_stream)
    _check(_driver().cuMemcpyHtoDAsync_v2(*where, *how))


@contextmanager
def keeping_context() -> Iterator[None]:
    """Leave this thread's current context as it was, even if it had none.

    A finalizer runs on whichever thread collects garbage. torch puts that thread's device back,
    but leaves the device's primary context current.
    """
    if not torch.cuda.is_initialized():
        yield
        return
    context = ctypes.c_void_p()
    _check(_driver().cuCtxGetCurrent(ctypes.byref(context)))
    try:
        yield
    finally:
        _check(_driver().cuCtxSetCurrent(context))


def is_driver_gone(error: RuntimeError) -> bool:
    """Whether a call failed only because the process is ending, and has unloaded CUDA."""
    return _SHUTTING_DOWN in str(error)


def _check(status: int) -> None:
    if status:
        cause = _SHUTTING_DOWN if status == _DEINITIALIZED else f"status {status}"
        raise RuntimeError(f"CUDA error: {cause}")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
