"""Only workers tokenize, and they do it once for each prompt."""

import pytest

from kvrelay.core.errors import Overloaded


@pytest.mark.parametrize("n", [1, 16])
@pytest.mark.parametrize("policy", ["round_robin", "load_balancing", "kv_cache_aware"])
async def test_each_prompt_is_tokenized_once_whatever_the_choices(stage, policy, n):
    await stage.start(ctx=({}, {}), router={"type": policy})
    answer = await stage.complete(["ab", "cd"], n=n, max_tokens=1)
    assert answer.tokens == [ord("c")] * n + [ord("e")] * n
    assert sum(worker.tokenized for worker in stage.ctx + stage.gen) == 2


async def test_a_ctx_that_does_not_tokenize_ahead_costs_no_attempt(stage):
    await stage.start(router={"type": "kv_cache_aware"})
    stage.ctx[0].tokenizer_errors = [Overloaded("full")]
    answer = await stage.complete("ab", max_tokens=1)
    assert (answer.tokens, answer.attempts, stage.ctx[0].tokenizer_errors) == ([ord("c")], 1, [])
