"""Scripted vLLM servers are paused, aborted and given other weights."""

import asyncio

import pytest

from kvrelay.http.server import json_response
from tests.coordinator.scripted_vllm import DONE, WHOLE
from tests.coordinator.stage import until
from tests.coordinator.test_vllm import FAILURE, chunk

ABORTED = chunk("ab", "abort")
YARN = {"settings": {"rope_type": "yarn"}}


def loads(gen):
    return [b"tickets" in leg.body for leg in gen.legs]


async def hears(stage, server):
    async def agrees():
        member = await stage.member(server)
        return (member["state"], member["weights"]) == (server.state, server.weights)

    await until(agrees)


async def test_a_gen_serves_alone_for_as_long_as_an_update_leaves_it_no_partner(stage):
    await stage.start_vllm()
    [ctx], [gen] = stage.ctx, stage.gen
    for server, change in (
        (ctx, ctx.pause),
        (ctx, lambda: ctx.resume("v2")),
        (gen, lambda: gen.resume("v2")),
    ):
        change()
        await hears(stage, server)
        assert (await stage.complete()).status == 200
    assert loads(gen) == [False, False, True]


async def test_a_request_waits_for_a_paused_gen(stage):
    await stage.start_vllm(max_retries=0)
    [gen] = stage.gen
    gen.pause()
    await hears(stage, gen)
    request = asyncio.create_task(stage.complete())
    await asyncio.wait([request], timeout=0.3)
    assert (request.done(), await stage.get("/health")) == (False, {"status": "serving"})

    gen.resume("v1")

    assert ((await request).status, loads(gen)) == (200, [True])


async def test_no_request_waits_longer_than_the_queue_allows(stage):
    await stage.start_vllm(cache_transceiver_config={"queue_timeout_ms": 50})
    stage.gen[0].pause()
    await hears(stage, stage.gen[0])
    assert (await stage.complete()).status == 503


@pytest.mark.parametrize(
    ("role", "status"), [("ctx", 200), ("ctx", 503), ("gen", 200), ("gen", 500), ("gen", 503)]
)
async def test_a_leg_that_an_update_cuts_short_costs_no_retry(stage, role, status):
    await stage.start_vllm(max_retries=0)
    [ctx], [gen] = stage.ctx, stage.gen
    server = ctx if role == "ctx" else gen
    gen.outcome = {"error": {"message": "other weights", "code": "kv_transfer_failed"}}

    async def update(request):
        server.pause()
        server.resume("v2")
        return json_response(ABORTED if status == 200 else FAILURE, status)

    server.answers = [update]
    answer = await stage.complete()

    assert (answer.parts, answer.attempts, loads(gen)[-1]) == ([WHOLE], 2, False)


@pytest.mark.parametrize(
    ("weights", "text", "ending"), [("v1", b"abcd", "length"), ("v2", b"ab", "abort")]
)
async def test_a_stream_goes_on_only_with_the_weights_that_began_it(stage, weights, text, ending):
    await stage.start_vllm(max_retries=0)
    [gen] = stage.gen

    async def update(request):
        gen.pause()
        return [chunk("a"), chunk("b", "abort"), DONE]

    gen.answers = [update, [chunk("abcd", "length"), DONE]]
    request = asyncio.create_task(stage.complete(stream=True))
    await stage.sees(gen, "paused")
    gen.resume(weights)
    answer = await request

    assert (bytes(answer.tokens), answer.parts[-1]["choices"][0]["finish_reason"]) == (text, ending)
    assert answer.text.count("[DONE]") == 1


@pytest.mark.parametrize(("weights", "text"), [("v1", b"abcd"), ("v2", b"ab")])
async def test_nor_if_they_change_while_its_retry_waits_in_the_gens_queue(stage, weights, text):
    await stage.start_vllm(max_retries=1)
    [gen] = stage.gen

    async def update_and_answer(request):
        gen.weights = weights  # which no heartbeat has told yet
        return [chunk("abcd", "length"), DONE]

    gen.answers = [[chunk("a"), chunk("b")], update_and_answer]

    assert bytes((await stage.complete(stream=True)).tokens) == text


@pytest.mark.parametrize(
    "answer",
    [
        lambda: json_response(ABORTED),
        lambda: [ABORTED, DONE],
        lambda: [chunk("a"), chunk("b", "abort"), DONE],
    ],
)
async def test_an_abort_that_somebody_asked_for_reaches_the_client(stage, answer):
    await stage.start_vllm()
    [gen] = stage.gen
    gen.takes_aborts, gen.answers = True, [answer()]

    aborted = await stage.complete()

    assert (aborted.tokens, aborted.attempts) == (list(b"ab"), 1)
    assert aborted.parts[-1]["choices"][0]["finish_reason"] == "abort"


async def test_other_settings_are_refused_by_name(stage):
    await stage.start_vllm(gen=[YARN])
    refusal = await stage.complete()
    assert (refusal.status, stage.gen[0].legs) == (503, [])
    assert "rope_type differs: None and 'yarn'" in refusal.error["message"]


async def test_a_gen_with_other_settings_serves_nothing_during_an_update_either(stage):
    await stage.start_vllm(gen=[YARN, {}])
    stage.ctx[0].pause()
    await hears(stage, stage.ctx[0])
    for fields in {}, {}, {"prompt_logprobs": 1}, {"prompt_logprobs": 1}:
        await stage.complete(**fields)
    assert [len(gen.legs) for gen in stage.gen] == [0, 4]


async def test_an_adapter_that_only_a_gen_with_other_settings_has_is_not_served_by_it(stage):
    await stage.start_vllm(gen=[YARN, {}])
    [ctx], [misfit, gen] = stage.ctx, stage.gen
    for server in misfit, ctx, gen:
        server.load_adapter("sql")
        assert (await stage.complete(model="sql")).status == 200
    assert (loads(misfit), loads(gen)) == ([], [False, False, True])


@pytest.mark.parametrize("status", [200, 404])
async def test_a_gen_judges_a_request_whose_adapter_is_unloaded_during_its_prefill(stage, status):
    await stage.start_vllm(*[[{"adapters": ["sql"]}]] * 2, schedule_style="context_first")
    [ctx], [gen] = stage.ctx, stage.gen

    async def unload(request):
        del ctx.cards[1:], gen.cards[1:]
        await stage.get("/v1/models")  # from which the coordinator learns of it
        return None if status == 200 else json_response({}, status)

    ctx.answers, gen.answers = [unload], [json_response({"from": "gen"}, 404)]
    answer = await stage.complete(model="sql")

    assert (answer.status, answer.parts) == (404, [{"from": "gen"}])
    assert ([leg["model"] for leg in gen.legs], loads(gen)) == (["sql"], [False])


async def test_a_gen_with_other_settings_serves_nothing_while_the_ctx_is_down(stage):
    await stage.start_vllm(gen=[YARN, {}])
    await stage.ctx[0].server.stop()
    await stage.sees(stage.ctx[0], "down")
    for _ in range(2):
        await stage.complete(prompt_logprobs=1)
    assert [len(gen.legs) for gen in stage.gen] == [0, 2]
