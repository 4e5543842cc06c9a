"""CUDA beyond torch: kernels compiled by CuPy, and what the driver knows of memory."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from kvrelay.core.errors import ConfigError

_BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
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


def allocation_of(address: int) -> tuple[int, int]:
    """The start and the size of the device allocation that contains `address`."""
    base, nbytes = ctypes.c_uint64(), ctypes.c_size_t()
    outputs = ctypes.byref(base), ctypes.byref(nbytes)
    if _driver().cuMemGetAddressRange_v2(*outputs, ctypes.c_uint64(address)):
        raise ValueError(f"CUDA has no allocation at {address:#x}")
    return base.value, nbytes.value


def buffer_id(address: int) -> int | None:
    """Of the allocation or mapping at `address`. Unlike the address, it is never used again."""
    number = ctypes.c_uint64()
    pointer = ctypes.c_uint64(address)
    failed = _driver().cuPointerGetAttribute(ctypes.byref(number), _BUFFER_ID, pointer)
    return None if failed else number.value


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
