"""Reuse, the host tier and windows on real processes. None of them may change a token."""

import pytest

from kvrelay.testing.models import tiny_model
from tests.caching.observe import cached_tokens, prefilled, pulled
from tests.reference import reference_tokens

BLOCK = 16
TOKEN_BYTES = 2 * 2 * 16 * 4  # of one layer: K and V, heads, head size, float32
SMALL_POOL = {"max_tokens": 24 * BLOCK, "tokens_per_block": BLOCK, "host_cache_size": 4 << 20}
STYLES = ("context_first", "generation_first")

pytestmark = pytest.mark.kvrelay(kv_cache_config=SMALL_POOL)


def costs(cluster, prompt, **fields):
    """The reply; the tokens that ctx and gen computed, and that moved, for it."""
    before = [*prefilled(cluster.workers), pulled(cluster)]
    reply = cluster.complete(prompt, **fields).ok()
    ctx, gen, moved = (
        b - a for a, b in zip(before, [*prefilled(cluster.workers), pulled(cluster)], strict=True)
    )
    return reply, (cached_tokens(reply), ctx, gen, moved // (2 * TOKEN_BYTES))


def test_only_what_is_lacking_is_computed_and_moved(kvrelay_cluster, fresh):
    cluster, prompt, tail = kvrelay_cluster, fresh(64), fresh(32)
    first, cost = costs(cluster, prompt)
    assert cost == (0, 64, 0, 64)
    again, cost = costs(cluster, prompt)
    assert cost == (63, 1, 0, 0)
    longer, cost = costs(cluster, prompt + tail)
    assert cost == (64, 32, 0, 32)
    assert first.tokens == again.tokens == cluster.reference(prompt).tokens
    assert longer.tokens == cluster.reference(prompt + tail).tokens

    cluster.ctx[0].post("/reset_prefix_cache").ok()
    assert cluster.ctx[0].stats()["blocks"]["cached"] == 0
    assert costs(cluster, prompt)[1] == (0, 64, 0, 0)


def test_no_two_kinds_of_salt_share_a_block(kvrelay_cluster, fresh):
    prompt, salts = fresh(32), [None, "", " ", "\0", "a", "a\0", "a\0b", "é", "e\u0301"]
    for cost in (0, 32, 0, 32), (31, 1, 0, 0):
        assert {costs(kvrelay_cluster, prompt, cache_salt=salt)[1] for salt in salts} == {cost}


def test_warm_up_and_health_store_nothing(kvrelay_cluster):
    ctx = kvrelay_cluster.ctx[0]
    ctx.restart()
    kvrelay_cluster.wait_ready()
    assert (ctx.is_healthy(), ctx.stats()["blocks"]["cached"]) == (True, 0)


def test_polled_events_are_off_by_default(kvrelay_cluster):
    reply = kvrelay_cluster.ctx[0].post("/kv_cache_events")
    assert (reply.status, "event_buffer_max_size" in reply.error["message"]) == (400, True)


@pytest.mark.parametrize("family", ["llama", "gemma", "mistral"])
def test_evicted_prefixes_return_from_the_host(start_kvrelay, tmp_path, fresh, family):
    model = tiny_model(tmp_path, family)
    cluster = start_kvrelay(model=model, kv_cache_config=SMALL_POOL, max_num_tokens=40)
    starts = [fresh(length) for length in (160, 175, 177)]
    prompts = starts + starts + [start[:100] + fresh(30) for start in starts]
    expected = reference_tokens(model, prompts, 8)
    for style in STYLES:
        cluster.use_style(style)
        replies = [cluster.complete(prompt, cache_salt=style) for prompt in prompts]
        assert [reply.ok().tokens for reply in replies] == expected
        assert list(map(cached_tokens, replies)) == [0, 0, 0, 159, 160, 176, 96, 96, 96]
        calls = [cluster.coordinator.send(prompt, cache_salt=style) for prompt in prompts]
        assert [call.reply().ok().tokens for call in calls] == expected
        cluster.wait_clean()
    assert prefilled(cluster.gen) == [0]


def test_window_layers_hand_off_only_their_window(start_kvrelay, tmp_path, fresh):
    window, layers = 128, ["sliding_attention"] * 5 + ["full_attention"]
    model = tiny_model(
        tmp_path, "gemma", sliding_window=window, layer_types=layers, num_hidden_layers=6
    )
    cluster, prompt = start_kvrelay(model=model, max_num_tokens=200), fresh(8 * window + 1)
    (expected,) = reference_tokens(model, [prompt], 8)
    assert cluster.complete(prompt).ok().tokens == expected
    first = pulled(cluster)
    assert 0.25 < first / (len(prompt) * 6 * TOKEN_BYTES) <= 0.35
    assert cluster.complete(prompt).ok().tokens == expected
    assert pulled(cluster) - first <= 32 * 6 * TOKEN_BYTES  # the last block, which is not full


def test_part_of_a_block_is_reused_and_changes_no_token(start_kvrelay, tmp_path, fresh):
    model = tiny_model(tmp_path, "gemma")  # with window layers beside full ones
    cache = {**SMALL_POOL, "enable_partial_reuse": True, "event_buffer_max_size": 64}
    cluster, start = start_kvrelay(model=model, kv_cache_config=cache), fresh(43)
    prompts = [start, start + fresh(30), [*start[:21], start[21] ^ 1, *fresh(30)]]
    prompts += [fresh(170), fresh(170), start]  # which send its blocks to the host
    replies = [cluster.complete(prompt).ok() for prompt in prompts]
    assert [reply.tokens for reply in replies] == reference_tokens(model, prompts, 8)
    assert [cached_tokens(replies[index]) for index in (0, 1, 2, 5)] == [0, 43, 21, 42]
    assert cluster.ctx[0].post("/kv_cache_events").ok().body
