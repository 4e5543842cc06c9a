"""One forward pass over the pool: from a step's rows to their logits."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvrelay.builtin.cache.pool import KVPool
from kvrelay.builtin.model.batch import Row
from kvrelay.builtin.model.model import AttentionCall, Model
from kvrelay.builtin.model.probe import LayerPlace
from kvrelay.core.layout import blocks_for
from kvrelay.kernels import page_table
from kvrelay.kernels.attention import Queries, TorchAttention
from kvrelay.kernels.attention_cuda import CudaAttention


class Step(NamedTuple):
    """A forward pass's inputs, all of them views of the one tensor `packed`."""

    packed: Tensor
    tokens: Tensor
    queries: Queries
    last: Tensor  # the last token of each row, in the order in which the rows were given


class PagedModel:
    """A model, the pool that holds its KV, and the page tables between them."""

    def __init__(
        self, model: Model, pool: KVPool, places: Sequence[LayerPlace], rows: int, max_seq_len: int
    ) -> None:
        self.model, self._pool, self._places, self._max_seq_len = model, pool, places, max_seq_len
        on_gpu = model.device.type == "cuda"
        self._attention = CudaAttention if on_gpu else TorchAttention
        groups, columns = len(pool.tensors), blocks_for(max_seq_len, pool.layout.tokens_per_block)
        self._blocks = torch.empty((groups, rows, columns), dtype=torch.int32, pin_memory=on_gpu)
        self._offsets = self._blocks.new_zeros((groups, rows, 2, columns), device=model.device)

    def prepare(self, rows: Sequence[Row], padding: Sequence[int] = ()) -> Step:
        """Fill the page tables, and upload the inputs.

        `padding` gives the lengths of further rows, which have no pages and so, on a GPU, neither
        read nor write the pool.
        """
        counts = np.array([*(len(row.tokens) for row in rows), *padding])
        starts = np.array([row.position for row in rows] + [0] * len(padding))
        if len(counts) > self._blocks.shape[1] or (starts + counts).max() > self._max_seq_len:
            raise ValueError("the step is beyond max_batch_size or max_seq_len")
        order = np.argsort(counts > 1, kind="stable")
        for group in range(len(self._blocks)):
            self._fill_table(group, rows, starts, starts + counts, order)

        bounds = np.concatenate([[0], counts[order].cumsum()])
        firsts = bounds[order.argsort()]
        tokens = np.zeros(bounds[-1], np.int64)
        given = _ranges(firsts[: len(rows)], counts[: len(rows)])
        tokens[given] = _flatten([row.tokens for row in rows])
        positions = _ranges(starts[order], counts[order])
        table_rows = np.repeat(np.arange(len(counts)), counts[order])
        parts = [tokens, positions, table_rows, bounds, firsts + counts - 1]
        packed = torch.from_numpy(np.concatenate(parts)).to(self.model.device, non_blocking=True)
        views = packed.split([len(part) for part in parts])
        queries = Queries(views[1], views[2], views[3], int((counts == 1).sum()), int(counts.max()))
        return Step(packed, views[0], queries, views[4])

    def forward(self, step: Step, keep: Tensor) -> Tensor:
        """Write the step's KV, and return the logits after the tokens at `keep`."""
        pool, places = self._pool, iter(self._places)
        groups = [
            self._attention(tensor, group.window, offsets, step.queries)
            for tensor, group, offsets in zip(
                pool.tensors, pool.layout.groups, self._offsets, strict=True
            )
        ]

        def attend(call: AttentionCall) -> Tensor:
            group, layer = next(places)
            return groups[group](layer, call.operands)

        return self.model.forward(step.tokens, step.queries.positions, keep, attend)

    def _fill_table(
        self,
        group: int,
        rows: Sequence[Row],
        starts: np.ndarray,
        ends: np.ndarray,
        order: np.ndarray,
    ) -> None:
        """Column `c` holds the block of a sequence's tokens from `c * tokens_per_block`."""
        layout = self._pool.layout.groups[group]
        size = self._pool.layout.tokens_per_block
        width = blocks_for(int(ends.max()), size)
        tables = [row.tables[group] for row in rows]
        first = np.array([table.start // size for table in tables], np.int64)
        held = np.array([len(table.blocks) for table in tables], np.int64)
        needed = (starts - (layout.window or self._max_seq_len) + 1).clip(min=0)[: len(rows)]
        if (first * size > needed).any() or ((first + held) * size < ends[: len(rows)]).any():
            raise ValueError("a row's block table does not cover its context")

        columns = _ranges(first, held)
        used = columns < width
        blocks = self._blocks[group].numpy()
        blocks[: len(ends), :width] = page_table.NO_PAGE
        owners = np.repeat(np.arange(len(rows)), held)
        blocks[owners[used], columns[used]] = _flatten([table.blocks for table in tables])[used]
        page_table.expand(
            self._blocks[group],
            torch.from_numpy(order.astype(np.int32)),
            self._offsets[group],
            width=width,
            pages_per_block=layout.layers * layout.parts,
        )


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    joined: np.ndarray = np.arange(counts.sum()) + np.repeat(
        starts - counts.cumsum() + counts, counts
    )
    return joined


def _flatten(lists: Sequence[Sequence[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(lists), np.int64)
