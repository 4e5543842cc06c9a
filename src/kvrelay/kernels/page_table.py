"""Page tables: block ids on the host, expanded on the device to the pages that attention reads.

A page is one layer's K or V of one block. In a block-major pool, layer 0's K is page
`block * pages_per_block` and its V the next one, so the host keeps a single plane of block ids.
"""

import ctypes
import functools
import os

import torch

from kvrelay.core.errors import ConfigError
from kvrelay.kernels import cuda

NO_PAGE = -1

_THREADS = 128
_SOURCE = """
extern "C" __global__ void expand(const int* blocks, long long blocks_stride, const int* rows,
                                  int* offsets, long long columns, long long width,
                                  long long pages_per_block) {
  const int column = blockIdx.x * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const int block = blocks[rows[blockIdx.y] * blocks_stride + column];
  int* keys = offsets + 2 * blockIdx.y * columns + column;
  keys[0] = block < 0 ? NO_PAGE : block * pages_per_block;
  keys[columns] = block < 0 ? NO_PAGE : block * pages_per_block + 1;
}
"""


def expand(
    blocks: torch.Tensor,
    rows: torch.Tensor,
    offsets: torch.Tensor,
    *,
    width: int,
    pages_per_block: int,
) -> None:
    """Set `offsets[i, :, :width]` to the K and V pages of `blocks[rows[i], :width]`.

    `blocks` is `[capacity, columns]` and `rows` a vector, both on the host; `offsets` is
    `[capacity, 2, columns]` on any device. A negative block gives `NO_PAGE`, and the rest of
    `offsets` is untouched. The caller may change `blocks` and `rows` as soon as this returns.
    """
    _check(blocks, rows, offsets, width)
    if not len(rows) or not width:
        return
    if not offsets.is_cuda:
        active = blocks[rows, None, :width]
        pages = active * pages_per_block + torch.arange(2, dtype=torch.int32)[:, None]
        offsets[: len(rows), :, :width] = pages.where(active >= 0, NO_PAGE)
        return
    with torch.cuda.device(offsets.device):  # CuPy compiles for, and launches on, the current one
        _expand_on_gpu(blocks, rows, offsets, width, pages_per_block)


def _expand_on_gpu(
    blocks: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor, width: int, pages: int
) -> None:
    if reads_host_memory(offsets.device):
        if os.environ.get("KVRELAY_DEBUG") == "1" and not blocks.is_pinned():
            raise ValueError("the GPU cannot address blocks: it is not in pinned memory")
        _launch(blocks, _upload(rows, offsets.device), offsets, width, pages)
        # The kernel reads the caller's own memory, which is only ours until we return.
        torch.cuda.current_stream(offsets.device).synchronize()
    else:
        staged = _upload(blocks[rows, :width], offsets.device)
        in_order = torch.arange(len(rows), dtype=torch.int32, device=offsets.device)
        _launch(staged, in_order, offsets, width, pages)


def reads_host_memory(device: torch.device) -> bool:
    """Whether the kernel reads the table where it lies, or the active rows go to the device."""
    on_device = os.environ.get("KVRELAY_DEVICE_PAGE_TABLE", "auto")
    if on_device not in ("auto", "0", "1"):
        raise ConfigError(f"KVRELAY_DEVICE_PAGE_TABLE is {on_device!r}: it must be auto, 0 or 1")
    if device.type != "cuda":
        return False
    return _maps_host_memory(device.index) if on_device == "auto" else on_device == "0"


@functools.cache
def _maps_host_memory(device: int) -> bool:
    from cupy.cuda import runtime

    return not _confidential_compute() and all(
        runtime.deviceGetAttribute(attribute, device)
        for attribute in (runtime.cudaDevAttrCanMapHostMemory, runtime.cudaDevAttrUnifiedAddressing)
    )


def _confidential_compute() -> bool:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        get_state = nvml.nvmlSystemGetConfComputeState
    except (OSError, AttributeError):  # a driver without the query has no such mode
        return False
    state = (ctypes.c_uint * 3)()  # environment, feature, developer mode
    nvml.nvmlInit_v2()
    enabled = get_state(state) == 0 and state[1] != 0
    nvml.nvmlShutdown()
    return bool(enabled)


def _check(blocks: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor, width: int) -> None:
    for name, tensor, ndim in (("blocks", blocks, 2), ("rows", rows, 1), ("offsets", offsets, 3)):
        if tensor.dtype != torch.int32:
            raise TypeError(f"{name} must be int32, not {tensor.dtype}")
        if tensor.ndim != ndim:
            raise ValueError(f"{name} must have {ndim} dimensions, not {tensor.ndim}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")
    if not (blocks.is_cpu and rows.is_cpu):
        raise ValueError("blocks and rows must be on the host")
    if len(offsets) < len(rows) or offsets.shape[1] != 2:
        raise ValueError(f"offsets of shape {list(offsets.shape)} cannot hold {len(rows)} rows")
    if not 0 <= width <= min(blocks.shape[1], offsets.shape[2]):
        raise ValueError(f"a width of {width} is outside the tables")
    if len(rows) and not 0 <= rows.numpy().min() <= rows.numpy().max() < len(blocks):
        raise IndexError(f"rows must be below {len(blocks)}, and not negative")


def _upload(source: torch.Tensor, device: torch.device) -> torch.Tensor:
    # The pinned copy is a snapshot, which torch keeps until the upload has read it.
    snapshot = torch.empty_like(source, pin_memory=True).copy_(source)
    return snapshot.to(device, non_blocking=True)


def _launch(
    blocks: torch.Tensor, rows: torch.Tensor, offsets: torch.Tensor, width: int, pages: int
) -> None:
    kernel = cuda.compiled(_SOURCE, "expand", f"-DNO_PAGE={NO_PAGE}")
    grid = (-(-width // _THREADS), len(rows))
    arguments = (blocks, blocks.stride(0), rows, offsets, offsets.shape[2], width, pages)
    cuda.launch(kernel, grid, (_THREADS,), *arguments)
