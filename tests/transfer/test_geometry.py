from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core.layout import blocks_for
from kvrelay.transfer import BlockTable, Pool, TransceiverConfig
from kvrelay.transfer.geometry.chunks import Chunk
from kvrelay.transfer.geometry.pieces import Pattern
from kvrelay.transfer.geometry.routes import routes
from tests.transfer.pools import Memory
from tests.transfer.simulation import LINKS, World


def per_layer(*order):
    """As vLLM has it: 4 layers of 8 heads, with K and V in one row of 512 bytes."""
    stored = [(8, 1, 8, 16, 256)[axis] for axis in order]
    return [
        torch.empty(stored, dtype=torch.half).permute(*np.argsort(order).tolist()) for _ in range(4)
    ]


HND, NHD = (0, 1, 2, 3, 4), (0, 1, 3, 2, 4)
BLOCK_MAJOR = torch.empty(8, 4, 1, 8, 16, 256, dtype=torch.half)


@pytest.mark.parametrize(
    ("theirs", "ours", "kib"),
    [
        (BLOCK_MAJOR, BLOCK_MAJOR, [768, 256]),
        (per_layer(*HND), per_layer(*HND), [192, 64] * 4),
        (per_layer(*NHD), per_layer(*NHD), [192, 64] * 4),
        (BLOCK_MAJOR, per_layer(*HND), [64] * 16),
        (per_layer(*NHD), per_layer(*HND), None),
    ],
)
def test_long_runs_and_layers_are_read_as_they_lie(theirs, ours, kib):
    theirs, ours = Pool(theirs), Pool(ours)
    (route,) = routes(theirs.layout, ours.layout, [2], 1, 1)
    pattern = Pattern(theirs.groups[0].addressing, ours.groups[0].addressing, route)
    assert pattern.is_worth_reading(8192) == bool(kib)
    if kib:
        chunk = Chunk(np.array([2, 3, 4, 0]), np.array([5, 6, 7, 1]), 0)
        assert (pattern.pieces(chunk).nbytes >> 10).tolist() == kib


@given(st.data())
def test_the_parts_of_a_chunk_name_the_same_tokens(data):
    their_size, our_size = data.draw(st.tuples(st.integers(1, 9), st.integers(1, 9)))
    count, skip = (
        data.draw(st.integers(1, 12)),
        data.draw(st.integers(1 - our_size, their_size - 1)),
    )
    whole = Chunk(
        np.arange(blocks_for(skip + count * our_size, their_size)), np.arange(count), skip
    )
    parts = list(whole.split(data.draw(st.integers(1, 5)), their_size, our_size))
    assert np.concatenate([part.ours for part in parts]).tolist() == list(range(count))
    for part in parts:
        first = skip + part.ours[0] * our_size
        assert part.theirs[0] * their_size + part.skip == first
        assert part.theirs[-1] == (first + len(part.ours) * our_size - 1) // their_size


@st.composite
def block_lists(draw, length):
    edges = sorted({0, length, *draw(st.lists(st.integers(0, length), max_size=8))})
    runs = draw(st.permutations([range(a, b) for a, b in pairwise(edges)]))
    return [block for run in runs for block in run]


@st.composite
def sides(draw, heads, windows, num_tokens, starts):
    memory = Memory(
        tokens=draw(st.sampled_from([1, 3, 4, 16])),
        ranks=draw(st.sampled_from([1, 2, 4])),
        nhd=draw(st.booleans()),
        heads=heads,
        windows=windows,
        blocks=40,
    )
    counts = [blocks_for(num_tokens, memory.tokens) - start // memory.tokens for start in starts]
    tables = [BlockTable(draw(block_lists(40))[:n], s) for n, s in zip(counts, starts, strict=True)]
    return memory, tables


@settings(max_examples=150)
@given(st.data())
def test_any_two_layouts_deliver_the_same_kv(data):
    """Block sizes, ranks, head order, windows, prefixes and chunks, in any order of events."""
    heads, tokens = data.draw(st.sampled_from([1, 2, 8])), data.draw(st.integers(1, 40))
    windows = data.draw(st.sampled_from([(None,), (None, 8)]))
    wanted = [data.draw(st.integers(0, tokens - 1)) for _ in windows]
    held = [data.draw(st.integers(0, start)) for start in wanted]
    source, offered = data.draw(sides(heads, windows, tokens, held))
    target, pulled = data.draw(sides(heads, windows, tokens, wanted))
    kvs = [source.kv(tokens, seed) for seed in range(len(windows))]

    world, random = World(), data.draw(st.randoms(use_true_random=True))
    ctx = world.sender(*source.pools, config=TransceiverConfig())
    gen = world.receiver(
        *target.pools, config=TransceiverConfig(), link=data.draw(st.sampled_from(LINKS))
    )
    lease = ctx.side.offer(None, tokens, b"", lambda: None)
    claim = gen.side.claim(lease.ticket)
    claim.pull(pulled, num_tokens=tokens, digest=b"", free=lambda: None)
    for ready in [*sorted(data.draw(st.sets(st.integers(0, tokens - 1), max_size=3))), tokens]:
        for group, (table, kv) in enumerate(zip(offered, kvs, strict=True)):
            if ready > table.start:
                source.write(table, kv[:ready], group)
        lease.finish(offered) if ready == tokens else lease.advance(offered, ready)
        while events := world.events():
            world.do(random.choice(events))

    assert claim.promise.result()
    for group, (table, kv) in enumerate(zip(pulled, kvs, strict=True)):
        assert target.holds(table, kv, group)
        assert target.written_blocks(group) == set(table.blocks)
