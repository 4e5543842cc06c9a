"""CUDA graphs for steps that only decode, whose many small kernels Python cannot launch in time."""

import bisect
import logging
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kvrelay.builtin.model.batch import Row
from kvrelay.builtin.model.step import PagedModel

log = logging.getLogger(__name__)


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensor


class DecodeGraphs:
    """One graph for each of a few batch sizes. A batch is padded to the next size."""

    def __init__(self, paged: PagedModel, max_batch_size: int) -> None:
        self._paged = paged
        sizes = {1, 2, 4, 8, *range(16, 64, 8), *range(64, max_batch_size, 32)}
        self._sizes = [*sorted(size for size in sizes if size < max_batch_size), max_batch_size]
        self._graphs: dict[int, _Graph] = {}
        step = paged.prepare([], [1] * max_batch_size)
        self._logits = paged.forward(step, step.last)
        memory = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):  # the largest first: the others fit in its memory
            step = paged.prepare([], [1] * size)
            paged.forward(step, step.last)  # what loads or tunes on first use must not be captured
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory, capture_error_mode="thread_local")
            self._logits[:size] = paged.forward(step, step.last)
            graph.capture_end()
            self._graphs[size] = _Graph(graph, step.packed)

    def forward(self, rows: Sequence[Row]) -> Tensor:
        """The logits of rows of one token each, valid until the next call."""
        size = self._sizes[bisect.bisect_left(self._sizes, len(rows))]
        graph, inputs = self._graphs[size]
        inputs.copy_(self._paged.prepare(rows, [1] * (size - len(rows))).packed)
        graph.replay()
        return self._logits[: len(rows)]


def can_capture(paged: PagedModel) -> bool:
    """False for a model whose Python reads values off the GPU, as some expert routers do."""
    step = paged.prepare([], [1])
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        paged.forward(step, step.last)
    except RuntimeError as error:
        log.warning("decoding without CUDA graphs, which this model's code prevents: %s", error)
        return False
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return True
