import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.builtin.cache.allocator import RunAllocator, runs
from tests.builtin.cache.managers import free_blocks, manager_of, prompt


def test_takes_the_tightest_run_that_fits_and_else_the_longest():
    free = RunAllocator(20)
    free.take(20)
    free.give([0, 1, 2, 3, 4, 7, 8, 11, 12, 13, 19])
    assert free.take(3) == [11, 12, 13]
    assert free.take(6) == [0, 1, 2, 3, 4, 19]


def test_carries_on_from_a_sequences_last_block():
    free = RunAllocator(10)
    free.take(4)
    free.give([0])
    assert free.take(1, after=3) == [4]


@given(st.lists(st.integers(1, 9)), st.randoms())
def test_no_block_is_given_twice_and_all_merge_again(counts, rng):
    free, taken = RunAllocator(40), []
    for count in counts:
        rng.shuffle(taken)
        free.give(taken[:4])
        taken = taken[4:] + free.take(min(count, len(free)))
        assert sorted([*free_blocks(free), *taken]) == list(range(40))
    free.give(taken)
    assert free.take(40) == list(range(40))


@pytest.mark.parametrize("reuse", [False, True])
def test_runs_stay_long_under_churn(reuse):
    """Eight sequences decode at once, while the pool turns over twenty times."""
    rng, manager = random.Random(0), manager_of(2048, enable_block_reuse=reuse)
    live, lengths = [], []
    for number in range(600):
        tokens = prompt(number * 1000, rng.randint(64, 512))
        live.append((allocation := manager.reserve(tokens, None), tokens))
        if number >= 400:
            lengths += map(len, runs(allocation.tables[0].blocks))
        for allocation, tokens in live:
            tokens += [0] * 4
            assert manager.grow(allocation, len(tokens))
            manager.advance(allocation, tokens, len(tokens))
        if len(live) == 8:
            manager.free(live.pop(rng.randrange(8))[0])
    for allocation, _ in live:
        manager.free(allocation)
    assert statistics.mean(lengths) > 12
