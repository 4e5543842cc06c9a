"""Conversations with models that have windows, on real workers whose block sizes differ."""

import random

import pytest

from kvrelay.testing import default_model
from tests.caching.observe import loan_from, prefill_with


@pytest.mark.parametrize(
    ("family", "ctx_block", "gen_block"),
    [("mistral", 32, 32), ("mistral", 16, 4), ("gemma", 8, 32)],
)
def test_hand_offs_pulls_and_partial_reuse_change_no_token(
    start_kvrelay, family, ctx_block, gen_block
):
    cluster = start_kvrelay(
        model=default_model(family=family),
        kv_cache_config={"enable_partial_reuse": True, "tokens_per_block": gen_block},
        context_servers={
            "router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"},
            "kv_cache_config": {"tokens_per_block": ctx_block},
        },
    )
    rng, (ctx, gen), pulled = random.Random(0), cluster.workers, 0
    for first_length in 28, *rng.sample(range(1, 70), 3):
        prompt = rng.choices(range(256), k=first_length)
        for max_tokens in 8, rng.randint(30, 50), 4:
            expected = cluster.reference(prompt, max_tokens=max_tokens).tokens
            if loan := loan_from(gen, prompt):
                first, timings = prefill_with(ctx, prompt, loan)
                assert (first, timings.get("pull_error")) == (expected[:1], None)
                pulled += timings.get("pulled_tokens", 0)
            reply = cluster.complete(prompt, max_tokens=max_tokens, timeout=30).ok()
            assert (reply.tokens, reply.attempts) == (expected, 1)
            prompt += expected + rng.choices(range(256), k=rng.randint(1, 9))
    assert pulled
    cluster.wait_clean()
