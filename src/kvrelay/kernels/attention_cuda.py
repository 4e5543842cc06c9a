"""Attention over a paged pool: the CuPy version, in a fixed number of launches for any batch."""

import functools
from importlib.resources import files
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvrelay.core.errors import ConfigError
from kvrelay.kernels import cuda
from kvrelay.kernels.attention import Operands, Queries

_ELEMENTS = {torch.float32: "FLOAT32", torch.float16: "FLOAT16", torch.bfloat16: "BFLOAT16"}
_NO_WINDOW = 2**30
_DECODE_THREADS = 256
_PREFILL_THREADS = 128
_PREFILL_KEYS = 64
_MOST_SPLITS = 16


class CudaAttention:
    """As `TorchAttention`. A token whose page is `NO_PAGE` is neither stored nor read."""

    def __init__(self, pool: Tensor, window: int | None, offsets: Tensor, queries: Queries) -> None:
        self._pool, self._queries = pool, queries
        self._kv_heads, tokens_per_block, self._head_dim = pool.shape[3:]
        if self._head_dim % 8 or self._head_dim > 256:
            raise ConfigError(
                f"on a GPU, head_dim must be a multiple of 8 up to 256, and it is {self._head_dim}"
            )
        ampere = _properties(pool.device).major >= 8
        if pool.dtype == torch.bfloat16 and not ampere:
            raise ConfigError("this GPU has no bfloat16: set dtype to float16 or float32")
        self._offsets, self._window = offsets, window or _NO_WINDOW
        self._defines = (
            f"-D{_ELEMENTS[pool.dtype]}",
            f"-DKV_HEADS={self._kv_heads}",
            f"-DTOKENS_PER_BLOCK={tokens_per_block}",
            f"-DHEAD_DIM={self._head_dim}",
        )
        self._tensor_cores = ampere and pool.dtype != torch.float32 and self._head_dim % 16 == 0

    def __call__(self, layer: int, operands: Operands) -> Tensor:
        queries = self._queries
        query, key, value = (_in_whole_vectors(x) for x in operands[:3])
        first_page = self._pool.data_ptr() + layer * self._pool.stride(1) * key.itemsize
        context = (first_page, self._offsets, self._offsets.shape[2])
        arguments = (*context, queries.rows, queries.positions, *_strided(key), *_strided(value))
        cuda.launch(self._kernel("decode", "store"), (len(key),), (128,), *arguments)

        output = query.new_empty(query.shape)
        sinks = 0 if operands.sinks is None else operands.sinks.float()
        scoring = (np.float32(operands.scale), np.float32(operands.softcap or 0), sinks)
        common = (*context, self._window, *_strided(query), queries.positions, *scoring, output)
        # The decode kernel takes any token as a query of its own, so it can also prefill, slowly.
        singly = queries.decoding if self._tensor_cores else len(query)
        if singly:
            self._decode(singly, query.shape[1], common, output)
        if singly < len(query):
            self._prefill(query.shape[1], common)
        return output

    def _decode(self, tokens: int, heads: int, common: tuple[object, ...], output: Tensor) -> None:
        sharing = heads // self._kv_heads
        together = max(n for n in range(1, 9) if sharing % n == 0)
        blocks = tokens * heads // together
        # A small batch would leave most of the GPU idle, so several blocks share each context.
        room = 2 * _properties(output.device).multi_processor_count
        splits = min(max(room // blocks, 1), _MOST_SPLITS)
        shape = (tokens, heads, splits, self._head_dim + 1)
        partial = output.new_empty(shape, dtype=torch.float32) if splits > 1 else 0
        kernel = self._kernel("decode", "decode", f"-DTOGETHER={together}")
        grid = (tokens, heads // together, splits)
        cuda.launch(kernel, grid, (_DECODE_THREADS,), *common, self._queries.rows, partial)
        if splits > 1:
            merge = self._kernel("decode", "merge")
            cuda.launch(merge, (tokens * heads,), (self._head_dim,), partial, splits, output)

    def _prefill(self, heads: int, common: tuple[object, ...]) -> None:
        queries = self._queries
        tile = 128 if self._head_dim <= 128 else 64  # as many queries as the registers hold
        kernel = self._kernel("prefill", "prefill", f"-DTILE_QUERIES={tile}")
        shared_bytes = (tile + 2 * _PREFILL_KEYS) * (self._head_dim + 8) * 2
        kernel.max_dynamic_shared_size_bytes = shared_bytes
        grid = (heads, -(-queries.longest // tile), len(queries.bounds) - 1 - queries.decoding)
        arguments = (*common, queries.bounds, queries.decoding)
        cuda.launch(kernel, grid, (_PREFILL_THREADS,), *arguments, shared_bytes=shared_bytes)

    def _kernel(self, file: str, name: str, *defines: str) -> Any:
        return cuda.compiled(_source(file), name, *self._defines, *defines)


@functools.cache
def _source(name: str) -> str:
    parts = ("attention.cuh", f"attention_{name}.cu")
    return "".join(files("kvrelay.kernels").joinpath(part).read_text() for part in parts)


@functools.cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def _in_whole_vectors(x: Tensor) -> Tensor:
    """The kernels load 16 bytes at a time."""
    tokens, heads, last = x.stride()
    if last == 1 and not (tokens % 8 or heads % 8 or x.data_ptr() % 16):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    return x, x.stride(0), x.stride(1)
