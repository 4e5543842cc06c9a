"""Only workers tokenize, and they do it once for each prompt."""

import asyncio

import pytest

from kvrelay.core.costs import USUAL_COSTS, WorkReport
from kvrelay.core.errors import Overloaded
from tests.coordinator.stage import until

BY_CACHE = {"context_servers": {"router": {"type": "kv_cache_aware"}}}
CHAT = "/v1/chat/completions"
QUESTION = {"messages": [{"role": "user", "content": "ab"}]}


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


def rendered(server):
    return sum(request.target.endswith("/render") for request in server.received)


def carries_tokens(leg):
    return b"[1,2]" in leg.body


@pytest.mark.parametrize(
    ("path", "body", "carried"),
    [
        (CHAT, QUESTION, True),
        ("/v1/messages", QUESTION, True),
        ("/v1/completions", {"prompt": "ab"}, True),
        ("/v1/completions", {"prompt": "ab", "echo": True}, False),
        ("/v1/completions", {"prompt": "ab", "suffix": "cd"}, False),
        ("/v1/completions", {"prompt": ["ab", "cd"]}, False),
        ("/v1/messages", QUESTION | {"thinking": {"type": "disabled"}}, False),
        (CHAT, QUESTION | {"a_field_of_a_later_vllm": 1}, False),
        ("/v1/responses", {"input": "ab"}, False),
        (CHAT, QUESTION | {"return_prompt_text": True}, False),
        (CHAT, QUESTION | {"truncate_prompt_tokens": 1}, False),
        (CHAT, {"messages": [{"content": [{"image_url": {"url": "data:,"}}]}]}, False),
    ],
)
async def test_vllms_legs_carry_a_decoders_tokens_unless_they_need_the_text(
    stage, path, body, carried
):
    await stage.start_vllm(**BY_CACHE)
    [ctx], [gen] = stage.ctx, stage.gen

    assert (await stage.post(path, body)).status == 200

    assert (rendered(gen), rendered(ctx)) == (carried, not carried)
    assert {carries_tokens(leg) for leg in ctx.legs + gen.legs} == {carried}


async def test_a_decoder_with_another_longest_length_checks_the_prompt_itself(stage):
    await stage.start_vllm(
        gen=[{"max_seq_len": 8}, {"max_seq_len": 4, "renders": False}], **BY_CACHE
    )
    for _ in stage.gen:
        await stage.post(CHAT, QUESTION)
    assert [carries_tokens(gen.legs[0]) for gen in stage.gen] == [True, False]


async def test_a_decoder_with_other_weights_renders_the_prompt_itself(stage):
    await stage.start_vllm(
        ctx=[{}, {"weights": "v2"}], gen=[{}, {"weights": "v2", "renders": False}], **BY_CACHE
    )
    old, new = stage.gen
    await asyncio.gather(*(stage.post(CHAT, QUESTION) for _ in range(8)))
    for _ in range(4):
        await stage.post(CHAT, QUESTION)
    assert any(map(carries_tokens, old.legs))
    assert new.legs
    assert not any(map(carries_tokens, new.legs))


async def test_another_connector_is_given_no_tokens(stage):
    await stage.start_vllm(side_ports=False, **BY_CACHE)
    await stage.post(CHAT, QUESTION)
    assert not any(map(carries_tokens, stage.ctx[0].legs + stage.gen[0].legs))


async def test_a_decoder_renders_one_prompt_of_a_burst(stage):
    await stage.start_vllm(**BY_CACHE)
    [ctx], [gen] = stage.ctx, stage.gen
    gen.may_render.clear()
    answers = asyncio.gather(*(stage.post(CHAT, QUESTION) for _ in range(8)))
    await until(lambda: len(gen.legs) == 7)
    gen.may_render.set()
    await answers
    assert (rendered(gen), rendered(ctx)) == (1, 7)
    assert [carries_tokens(leg) for leg in gen.legs] == 7 * [False] + [True]


@pytest.mark.parametrize(("ctxs", "words", "asked"), [(1, 5, 0), (1, 2000, 1), (2, 5, 1)])
async def test_a_short_prompt_is_not_tokenized_for_a_choice_of_one(stage, ctxs, words, asked):
    await stage.start_vllm([{"work": WorkReport(USUAL_COSTS)}] * ctxs, **BY_CACHE)

    assert (await stage.complete("ab " * words)).status == 200
    assert sum(map(rendered, stage.ctx + stage.gen)) == asked
