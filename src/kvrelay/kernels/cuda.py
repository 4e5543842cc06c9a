"""Compiles CUDA source with CuPy, and launches it on torch's tensors and streams."""

import functools
from typing import Any, NamedTuple

import torch

from kvrelay.core.errors import ConfigError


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
