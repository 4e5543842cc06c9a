"""When a decode leg begins during its prefill, in front of scripted vLLM servers."""

import asyncio

import pytest

from kvrelay.http.server import json_response
from tests.coordinator.counting_vllm import cut_off
from tests.coordinator.scripted_vllm import WHOLE
from tests.coordinator.stage import hang, until

FAILURE = {"error": {"message": "Internal server error", "code": 500}}
ROOMY = {"free_tokens": 100_000}
TWO = [{}, {}]


def overlapped(ctx):
    return ["schedule_style" in leg["kv_transfer_params"] for leg in ctx.legs]


def prefill_until(event, **params):
    async def answer(request):
        await event.wait()
        return json_response(WHOLE | {"kv_transfer_params": {"tickets": ["late"], **params}})

    return answer


def fail_load(gen, code, then):
    """Its next leg fails as vLLM's does, and `then` is called once the side port has told why."""

    class Told(dict):
        def __bool__(self):
            asyncio.get_running_loop().call_later(0.05, then)
            return True

    gen.answers = [json_response(FAILURE, 500)]
    gen.outcome = Told(error={"message": "the load failed", "code": code})


async def test_under_generation_first_the_decode_leg_begins_during_the_prefill(stage):
    await stage.start_vllm(schedule_style="generation_first")
    [ctx], [gen] = stage.ctx, stage.gen
    ctx.answers = [hang]

    answer = await stage.complete()

    asked = ctx.legs[0]["kv_transfer_params"]
    assert (answer.status, asked["schedule_style"]) == (200, "generation_first")
    assert gen.legs[0]["kv_transfer_params"] == {"tickets": [asked["transfer_id"]]}


async def test_under_generation_first_a_prefill_that_never_begins_is_retried(stage):
    await stage.start_vllm(ctx=TWO, schedule_style="generation_first")
    for ctx in stage.ctx:
        ctx.offers = False
    stage.ctx[0].answers = [json_response(FAILURE, 500)]

    answers = [await stage.complete(), await stage.complete()]

    assert sorted((answer.status, answer.attempts) for answer in answers) == [(200, 1), (200, 2)]


@pytest.mark.parametrize(
    ("settings", "gen", "overlaps"),
    [
        ({}, ROOMY, True),
        ({}, {"free_tokens": 10}, False),
        ({"schedule_style": "context_first"}, ROOMY, False),
        ({"side_ports": False}, ROOMY, False),
    ],
)
async def test_by_default_the_legs_overlap_if_gen_has_room(stage, settings, gen, overlaps):
    await stage.start_vllm(gen=[gen], **settings)
    assert (await stage.complete()).status == 200
    assert overlapped(stage.ctx[0]) == [overlaps]


async def test_by_default_built_in_legs_do_not_overlap(stage):
    await stage.start(gen=[ROOMY])
    await stage.complete()
    assert stage.ctx[0].jobs[0].leg.style == "context_first"


@pytest.mark.parametrize(
    ("gen", "following"),
    [
        ({"free_tokens": 4200}, 2),  # half of the pool holds two prompts
        (ROOMY | {"max_batch_size": 3}, 3),
        (ROOMY, 4),  # the rest queue on ctx
    ],
)
async def test_prefills_never_tie_up_a_decoder(stage, gen, following):
    await stage.start_vllm(gen=[gen])
    [ctx], [gen], prefilled = stage.ctx, stage.gen, asyncio.Event()

    async def decode(request):
        await prefilled.wait()

    ctx.answers, gen.answers = [prefill_until(prefilled)] * 6, [decode] * 6
    answers = asyncio.gather(*(stage.complete("a" * 1000) for _ in range(6)))
    await until(lambda: len(ctx.legs) == 6 and len(gen.legs) >= following)
    assert sum(overlapped(ctx)) == len(gen.legs) == following

    prefilled.set()
    assert {answer.status for answer in await answers} == {200}
    await stage.complete("a" * 2000)  # which takes all that was promised
    assert overlapped(ctx)[-1]


@pytest.mark.parametrize(
    ("code", "said"), [("kv_transfer_failed", {"preempted": True}), ("kv_transfer_timeout", {})]
)
async def test_a_failure_that_only_the_overlap_allowed_costs_no_retry(stage, code, said):
    await stage.start_vllm(gen=[ROOMY], max_retries=0)
    [ctx], prefilled = stage.ctx, asyncio.Event()
    ctx.answers = [prefill_until(prefilled, **said)]
    fail_load(stage.gen[0], code, then=prefilled.set)

    answer = await stage.complete()

    assert (answer.status, answer.attempts, overlapped(ctx)) == (200, 2, [True, False])


@pytest.mark.parametrize(("style", "status"), [("auto", 200), ("generation_first", 502)])
async def test_by_default_a_gen_lost_during_the_prefill_costs_no_retry(stage, style, status):
    await stage.start_vllm(gen=[ROOMY, ROOMY], max_retries=0, schedule_style=style)
    stage.ctx[0].answers = [hang]
    stage.gen[0].answers = [hang]
    answer = asyncio.ensure_future(stage.complete())
    await until(lambda: stage.gen[0].legs)

    await cut_off(stage.gen[0].server)

    assert (await answer).status == status


async def test_a_gen_that_pauses_during_the_prefill_is_not_sent_the_request(stage):
    await stage.start_vllm(gen=[{"free_tokens": 10}, ROOMY])
    [ctx], [full, roomy] = stage.ctx, stage.gen
    ctx.answers = [prefill_until(prefilled := asyncio.Event())]
    answer = asyncio.ensure_future(stage.complete())
    await until(lambda: ctx.legs)
    assert overlapped(ctx) == [False]  # the router chose the one without room

    full.pause()
    await stage.sees(full, "paused")
    prefilled.set()

    assert ((await answer).attempts, len(full.legs), len(roomy.legs)) == (1, 0, 1)


async def test_any_other_failure_of_an_overlapped_load_counts(stage):
    await stage.start_vllm(gen=[ROOMY], max_retries=0)
    stage.ctx[0].answers = [prefill_until(prefilled := asyncio.Event())]
    fail_load(stage.gen[0], "kv_transfer_failed", then=prefilled.set)

    assert (await stage.complete()).status == 502


@pytest.mark.parametrize("style", ["auto", "generation_first"])
async def test_a_prefill_that_fails_ends_the_load_that_follows_it(stage, style):
    await stage.start_vllm(gen=[ROOMY], max_retries=0, schedule_style=style)
    [ctx], [gen] = stage.ctx, stage.gen

    async def fail_once_followed(request):
        await until(lambda: gen.legs)
        return json_response({"from": "ctx"}, 500)

    async def load_until_released(request):
        await until(lambda: gen.released)
        return json_response(FAILURE, 500)

    ctx.answers, gen.answers = [fail_once_followed], [load_until_released]
    ctx.outcome, gen.outcome = (
        None,
        {"error": {"message": "released", "code": "kv_transfer_failed"}},
    )

    answer = await stage.complete()

    assert (answer.status, answer.parts) == (500, [{"from": "ctx"}])
    assert gen.released == [ctx.legs[0]["kv_transfer_params"]["transfer_id"]]
