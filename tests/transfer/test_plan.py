from itertools import pairwise

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.core.layout import blocks_for
from kvrelay.transfer import BlockTable, TransceiverConfig, plan
from tests.transfer.pools import Memory
from tests.transfer.simulation import World

COSTS = plan.Costs(
    1, 8, slots=2, packed_bytes=3, direct_bytes=10, mapped_bytes=10
)  # with 1-byte blocks, 4 make a long run


def messages(source, target):
    runs = [plan.long_runs(np.array(side, np.int32), 0, 1, COSTS) for side in (source, target)]
    direct = plan.shared_runs(*runs, 1, COSTS)
    return list(plan.plan(range(len(source)), direct, 1, 100, COSTS))


@st.composite
def block_lists(draw, length):
    edges = sorted({0, length, *draw(st.lists(st.integers(0, length), max_size=8))})
    runs = draw(st.permutations([range(a, b) for a, b in pairwise(edges)]))
    return [block for run in runs for block in run]


@given(st.integers(1, 60).flatmap(lambda n: st.tuples(block_lists(n), block_lists(n))))
def test_messages_cover_each_block_once_and_only_runs_outgrow_a_slot(sides):
    pieces = messages(*sides)
    assert [index for piece in pieces for index in piece] == list(range(len(sides[0])))
    for piece in pieces:
        runs = [plan.is_run(np.array(side[piece.start : piece.stop])) for side in sides]
        assert len(piece) <= (10 if all(runs) else 3)


def test_long_runs_go_direct_and_fragments_are_packed():
    source = [9, 7, *range(20, 32), 5, 3, 1, 40]
    assert messages(source, range(18)) == [
        range(2),
        range(2, 12),
        range(12, 14),
        range(14, 17),
        range(17, 18),
    ]


def test_a_shuffle_with_the_ends_of_a_run_is_no_run():
    assert not plan.is_run(np.array([4, 6, 5, 7]))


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
    ctx = world.sender(*source.pools, config=TransceiverConfig(), can_map=True)
    gen = world.receiver(
        *target.pools, config=TransceiverConfig(), can_map=data.draw(st.booleans())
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
