"""Both versions against attention written out in float64, one query at a time."""

from itertools import accumulate
from typing import NamedTuple

import pytest
import torch

from kvrelay.kernels.attention import Operands, Queries, TorchAttention
from kvrelay.kernels.attention_cuda import CudaAttention
from kvrelay.kernels.page_table import NO_PAGE

LAYERS, LAYER = 3, 1
# (tokens already in the pool, new tokens)
MIXED = [
    (0, 1),
    (5, 1),
    (63, 1),
    (64, 1),
    (300, 1),
    (0, 2),
    (0, 130),
    (37, 64),
    (37, 64),
    (150, 129),
]
DECODING = [(n * 7 % 90, 1) for n in range(150)]


class Case(NamedTuple):
    dtype: torch.dtype = torch.bfloat16
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 128
    tokens_per_block: int = 32
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    rows: list[tuple[int, int]] = MIXED


CASES = {
    "llama": Case(),
    "large batch": Case(rows=DECODING),
    "window": Case(window=70),
    "float32": Case(torch.float32, 3, 3, 24, 5, window=3, softcap=2.0, sinks=True),
    "float16": Case(torch.float16, 7, 1, 64, 16, sinks=True),
    "gemma": Case(heads=2, kv_heads=1, head_dim=256, tokens_per_block=128, window=100, softcap=2.0),
    "odd sizes": Case(heads=12, kv_heads=1, head_dim=80, tokens_per_block=12),
}


def reference(case, query, keys, values, position, sinks):
    first = max(0, position - case.window + 1) if case.window else 0
    sharing = case.heads // case.kv_heads
    keys, values = (x[first : position + 1].double() for x in (keys, values))
    grouped = query.double().view(case.kv_heads, sharing, -1)
    scores = torch.einsum("hgd,thd->hgt", grouped, keys) * 0.2
    if case.softcap:
        scores = torch.tanh(scores / case.softcap) * case.softcap
    weights = scores.exp()
    total = weights.sum(-1, keepdim=True)
    if sinks is not None:
        total += sinks.double().exp().view(case.kv_heads, sharing, 1)
    return torch.einsum("hgt,thd->hgd", weights / total, values).flatten(0, 1)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_matches_its_definition(case, device):
    torch.manual_seed(0)
    size = case.tokens_per_block
    columns = max(old + new for old, new in case.rows) // size + 1
    blocks = torch.randperm(len(case.rows) * columns).view(-1, columns)
    shape = (blocks.numel(), LAYERS, 2, case.kv_heads, size, case.head_dim)
    before = torch.full(shape, torch.nan, dtype=case.dtype)
    after = before.clone()
    offsets = torch.stack([blocks * LAYERS * 2, blocks * LAYERS * 2 + 1], dim=1).int()
    sinks = torch.randn(case.heads).to(case.dtype) + 2 if case.sinks else None
    inputs, expected = [], []
    for row, (old, new) in enumerate(case.rows):
        kv = torch.randn(old + new, 2, case.kv_heads, case.head_dim).to(case.dtype)
        query = torch.randn(new, case.heads, case.head_dim).to(case.dtype)
        first = max(0, old - case.window + 1) if case.window else 0
        offsets[row, :, : first // size] = NO_PAGE
        for pool, end in ((before, old), (after, old + new)):
            at = torch.arange(first, end)
            pool[blocks[row, at // size], LAYER, :, :, at % size] = kv[at]
        inputs.append((query, kv[old:, 0], kv[old:, 1]))
        expected += [reference(case, q, *kv.unbind(1), old + i, sinks) for i, q in enumerate(query)]

    counts = [new for _, new in case.rows]
    queries = Queries(
        torch.cat([torch.arange(old, old + new) for old, new in case.rows]).to(device),
        torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device),
        torch.tensor([0, *accumulate(counts)], device=device),
        decoding=counts.count(1),
        longest=max(counts),
    )
    query, key, value = (torch.cat(parts).to(device) for parts in zip(*inputs, strict=True))
    heads_first = key.transpose(0, 1).contiguous().transpose(0, 1)
    operands = Operands(query, heads_first, value, 0.2, case.softcap)
    pool = before.to(device)
    version = CudaAttention if device == "cuda" else TorchAttention
    output = version(pool, case.window, offsets.to(device), queries)(
        LAYER, operands._replace(sinks=sinks.to(device)) if case.sinks else operands
    )

    tolerance = {torch.float32: 1e-5, torch.float16: 1e-2, torch.bfloat16: 4e-2}[case.dtype]
    torch.testing.assert_close(output.cpu().double(), torch.stack(expected), atol=tolerance, rtol=0)
    torch.testing.assert_close(pool.cpu(), after, atol=0, rtol=0, equal_nan=True)
