import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvrelay.builtin.cache.quota import Quota
from kvrelay.core.config import KVCacheConfig, WorkerConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import GroupLayout, KVLayout

FULL = (GroupLayout(layers=1, heads=1, head_dim=8),)
MIXED = (GroupLayout(layers=5, heads=1, head_dim=8, window=64), *FULL)
LAYER_BLOCK = 16 * 2 * 8 * 4  # bytes
FLOOR = 8 * 5 + 2  # blocks: eight windows that straddle block boundaries, and a chunk


def quota(groups, heads=1, **cache):
    config = WorkerConfig(
        max_batch_size=8, max_num_tokens=32, kv_cache_config=KVCacheConfig(**cache)
    )
    return Quota(config, KVLayout("float32", 16, groups), [heads] * len(groups), max_seq_len=4096)


def nbytes(groups, blocks, heads=1):
    return sum(g.layers * n * heads * LAYER_BLOCK for g, n in zip(groups, blocks, strict=True))


def test_the_smaller_of_tokens_and_memory_wins():
    assert quota(FULL, max_tokens=100).tokens_within(10**9) == 96
    assert quota(FULL, max_tokens=100).tokens_within(3 * LAYER_BLOCK - 1) == 32


def test_window_layers_stop_growing_at_their_floor(caplog):
    mixed = quota(MIXED)
    tokens = mixed.tokens_within(nbytes(MIXED, (FLOOR, 1000)))
    assert mixed.size(tokens).blocks == (FLOOR, 1000)
    assert not caplog.text


def test_a_budget_below_the_floor_is_kept_to_with_a_warning(caplog):
    mixed = quota(MIXED)
    assert mixed.size(mixed.tokens_within(61 * LAYER_BLOCK)).blocks == (10, 10)
    assert "62,464 bytes" in caplog.text
    assert "215,040 for a batch of 8" in caplog.text


def test_refuses_only_if_not_one_sequence_fits():
    assert quota(MIXED).tokens_within(24 * LAYER_BLOCK) == 64
    with pytest.raises(ConfigError, match="24,575 bytes, but one sequence needs 24,576"):
        quota(MIXED).tokens_within(24 * LAYER_BLOCK - 1)
    with pytest.raises(ConfigError, match="less than one block"):
        quota(FULL, max_tokens=15).tokens_within(10**9)


@given(
    st.sampled_from([FULL, MIXED, MIXED[:1]]),
    st.lists(st.tuples(st.integers(0, 10**6), st.integers(1, 2)), min_size=1, max_size=4),
    st.integers(0, 10**6),
)
def test_the_least_of_the_ranks_tokens_raises_no_ranks_budget(groups, ranks, host_budget):
    quotas = [quota(groups, heads, host_cache_size=host_budget) for _, heads in ranks]
    with contextlib.suppress(ConfigError):
        agreed = min(q.tokens_within(budget) for q, (budget, _) in zip(quotas, ranks, strict=True))
        sizes = [q.size(agreed) for q in quotas]
        assert len({size.blocks for size in sizes}) == 1
        for size, (budget, heads) in zip(sizes, ranks, strict=True):
            assert nbytes(groups, size.blocks, heads) <= budget
            assert nbytes(groups, size.host_blocks, heads) <= host_budget
