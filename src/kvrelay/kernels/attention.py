"""Attention over a paged pool: what a step asks for, and the torch version."""

from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class Queries(NamedTuple):
    """Where a step's tokens belong. A row's tokens are adjacent, and one-token rows come first."""

    positions: Tensor  # [tokens], each within its sequence
    rows: Tensor  # [tokens], each one's row of the page table
    bounds: Tensor  # [rows + 1], each row's first token
    decoding: int  # how many rows have one token
    longest: int  # the most tokens in a row


class Operands(NamedTuple):
    """One layer's input, each tensor as `[tokens, heads, head_dim]`."""

    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads], a logit that takes weight and has no value


class _Bundle(NamedTuple):
    """Rows of one length and similar contexts, which pad to a rectangle at little cost."""

    tokens: Tensor  # [rows, length]
    keys: Tensor  # [rows, heads, context], as vectors of the pool
    values: Tensor
    mask: Tensor  # [rows, 1, length, context], added to the scores
    triangular: bool


class TorchAttention:
    """One step's attention for the layers of one pool group.

    `pool` is `[blocks, layers, 2, heads, tokens_per_block, head_dim]`, and `offsets` is its page
    table from `page_table.expand`. No slot outside a row's context is read: it may hold NaN.
    """

    def __init__(self, pool: Tensor, window: int | None, offsets: Tensor, queries: Queries) -> None:
        self._pool, self._offsets = pool, offsets
        self._new = self._locate(queries.rows[:, None], queries.positions[:, None])
        positions, bounds = queries.positions.tolist(), queries.bounds.tolist()
        alike = defaultdict(list)
        for first, end in pairwise(bounds):
            context = min(positions[first], window or positions[first])
            alike[end - first, (context // 64).bit_length()].append(range(first, end))
        self._bundles = [
            self._bundle(torch.tensor(tokens, device=pool.device), queries, window)
            for tokens in alike.values()
        ]

    def __call__(self, layer: int, operands: Operands) -> Tensor:
        """Store the layer's new K and V, and return its output, shaped like the query."""
        head_dim = self._pool.shape[-1]
        vectors = self._pool.view(-1)[layer * self._pool.stride(1) :].view(-1, head_dim)
        for index, new in zip(self._new, (operands.key, operands.value), strict=True):
            vectors.index_copy_(0, index.flatten(), new.reshape(-1, head_dim))
        output = operands.query.new_empty(operands.query.shape)
        for bundle in self._bundles:
            keys, values = (torch.embedding(vectors, i) for i in (bundle.keys, bundle.values))
            query = operands.query[bundle.tokens].transpose(1, 2)
            output[bundle.tokens] = _attend(query, keys, values, bundle, operands).transpose(1, 2)
        return output

    def _locate(self, rows: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Layer 0's K and V vectors `[n, heads, m]` of rows `[n, 1]` at positions `[n, m]`."""
        heads, tokens_per_block = self._pool.shape[3:5]
        pages = self._offsets[rows, :, positions // tokens_per_block].long()
        first_head = pages * (heads * tokens_per_block) + (positions % tokens_per_block)[..., None]
        steps = torch.arange(heads, device=pages.device)[:, None] * tokens_per_block
        return first_head[:, None, :, 0] + steps, first_head[:, None, :, 1] + steps

    def _bundle(self, tokens: Tensor, queries: Queries, window: int | None) -> _Bundle:
        positions = queries.positions[tokens]
        last = positions[:, -1:]
        reach = window or int(last.max()) + 1
        first = (positions[:, :1] - reach + 1).clamp(min=0)
        context = first + torch.arange(int((last - first).max()) + 1, device=tokens.device)
        distance = positions[:, None, :, None] - context[:, None, None, :]
        mask = torch.zeros_like(distance, dtype=self._pool.dtype)
        mask.masked_fill_((distance < 0) | (distance >= reach), -torch.inf)
        # A shorter row is padded with its own last token.
        keys, values = self._locate(queries.rows[tokens[:, :1]], context.minimum(last))
        triangular = tokens.shape[1] == context.shape[1] <= reach
        return _Bundle(tokens, keys, values, mask, triangular)


def _attend(query: Tensor, keys: Tensor, values: Tensor, bundle: _Bundle, how: Operands) -> Tensor:
    if how.softcap is None and how.sinks is None:
        mask = None if bundle.triangular else bundle.mask
        return scaled_dot_product_attention(
            query, keys, values, mask, is_causal=bundle.triangular, scale=how.scale, enable_gqa=True
        )
    sharing = query.shape[1] // keys.shape[1]
    keys, values = (x.repeat_interleave(sharing, dim=1) for x in (keys, values))
    scores = (query @ keys.mT).float() * how.scale
    if how.softcap is not None:
        scores = torch.tanh(scores / how.softcap) * how.softcap
    scores += bundle.mask
    total = scores.logsumexp(-1, keepdim=True)
    if how.sinks is not None:
        total = total.logaddexp(how.sinks.float()[:, None, None])
    return (scores - total).exp().to(values.dtype) @ values
