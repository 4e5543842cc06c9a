"""Only workers tokenize, and they do it once for each prompt."""

import asyncio

import pytest

from kvrelay.core.errors import Overloaded
from tests.coordinator.stage import until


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


async def test_a_ctx_that_is_stuck_tokenizing_holds_up_only_its_own_requests(stage):
    await stage.start(ctx=({}, {}), router={"type": "kv_cache_aware"})
    stuck, healthy = stage.ctx
    stuck.may_tokenize.clear()
    answers = asyncio.gather(*(stage.complete("ab", max_tokens=1) for _ in range(200)))
    await until(lambda: healthy.tokenized == 100)
    stuck.may_tokenize.set()
    assert {answer.status for answer in await answers} == {200}
