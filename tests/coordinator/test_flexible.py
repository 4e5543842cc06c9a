"""`roles: flexible`, in front of scripted vLLM servers."""

import asyncio

import pytest

from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError
from kvrelay.http.server import json_response
from tests.coordinator.counting_vllm import cut_off
from tests.coordinator.stage import hang, until

BOTH = {"has_both_roles": True}
LONG = list(range(8000))


async def start(stage, ctx=(BOTH,), gen=(BOTH,), style="context_first", **settings):
    await stage.start_vllm(ctx, gen, roles="flexible", schedule_style=style, **settings)


async def open_streams(stage, worker, count=8):
    """Requests that stay on the worker until the test ends."""
    worker.answers = [hang] * count
    for sent in range(count):
        stage.callback(asyncio.ensure_future(stage.complete()).cancel)
        await until(lambda sent=sent: len(worker.legs) > sent)


async def placement(stage):
    return (await stage.get("/perf_metrics"))[-1]["placement"]


async def test_a_request_is_whole_while_it_pauses_nobody_and_split_beside_streams(stage):
    await start(stage)
    [ctx], [gen] = stage.ctx, stage.gen
    assert (await stage.complete("too short for a cache to matter")).status == 200
    assert [request.target for request in ctx.received + gen.received] == ["/v1/completions"]
    assert (await stage.complete("a" * 4000)).status == 200
    assert await placement(stage) == "whole: its prefill pauses no stream"
    assert (ctx.legs, gen.legs.pop()["prompt"]) == ([], [1, 2])  # as it was rendered for routing
    gen.received.clear()

    await open_streams(stage, gen)
    assert (await stage.complete(LONG)).status == 200

    assert (await placement(stage)).startswith("split")
    transfer_id = ctx.legs[0]["kv_transfer_params"]["transfer_id"]
    assert gen.legs[-1]["kv_transfer_params"]["tickets"] == [transfer_id]


@pytest.mark.parametrize("lost", ["ctx", "gen"])
async def test_any_one_worker_serves_and_the_status_says_so(stage, lost):
    await start(stage)
    [gone] = getattr(stage, lost)
    await cut_off(gone.server)
    await stage.sees(gone, "down")

    assert (await stage.complete(LONG)).status == 200

    info = await stage.get("/cluster_info?details=1")
    assert info["state"] == "serving"
    assert f"requests are served whole: no live {lost} worker" in info["warnings"]
    assert await placement(stage) == "whole: no two workers can share it"


async def test_a_ctx_with_other_settings_never_answers_while_a_gen_lives(stage):
    await start(stage, ctx=[BOTH | {"settings": {"rope": "yarn"}}])
    await open_streams(stage, stage.gen[0], 50)
    assert (await stage.complete(LONG)).status == 200
    assert not stage.ctx[0].legs
    assert "rope" in (await stage.get("/cluster_info"))["why_whole"]


async def test_a_gen_with_other_settings_never_answers_for_an_adapter_that_a_ctx_has(stage):
    await start(stage, gen=[BOTH, BOTH | {"settings": {"rope": "yarn"}}])
    for worker in stage.ctx[0], stage.gen[1]:
        worker.load_adapter("poet")
    assert (await stage.complete(model="poet")).status == 200
    assert [len(worker.legs) for worker in stage.ctx + stage.gen] == [1, 0, 0]


async def test_a_worker_that_was_started_for_one_role_keeps_it(stage):
    await start(stage, ctx=[{}])
    await cut_off(stage.gen[0].server)
    await stage.sees(stage.gen[0], "down")
    assert (await stage.complete()).status == 503


async def test_a_hand_off_that_fails_is_retried_whole(stage):
    await start(stage)
    await open_streams(stage, stage.gen[0])
    stage.ctx[0].answers = [json_response({}, 500)]

    answer = await stage.complete(LONG)

    assert (answer.status, answer.attempts) == (200, 2)
    assert await placement(stage) == "whole: a retry risks no hand-off"


async def test_a_whole_retry_keeps_no_figure_of_the_hand_off_before_it(stage):
    await start(stage)
    await open_streams(stage, stage.gen[0])
    stage.gen[0].answers = [json_response({}, 500)]

    assert (await stage.complete(LONG)).attempts == 2

    [timeline] = await stage.get("/perf_metrics?failed=1")
    assert timeline["ctx"] is None
    assert "prefill_ms" not in timeline["timings"]
    assert [each["name"] for each in timeline["stages"] if each["name"] == "prefill"] == []


@pytest.mark.parametrize("style", ["context_first", "generation_first", "auto"])
@pytest.mark.parametrize("status", [200, 404, 500])
@pytest.mark.parametrize("state", ["paused", "draining"])
async def test_a_request_whose_decoder_leaves_during_its_prefill_is_served_whole(
    stage, style, status, state
):
    """A ctx answers 404 for an adapter that it has unloaded since it was last asked."""
    await start(stage, style=style)
    [ctx], [gen] = stage.ctx, stage.gen
    await open_streams(stage, gen)

    async def once_gen_has_left(request):
        gen.state = state
        await stage.sees(gen, state)
        return None if status == 200 else json_response({}, status)

    ctx.answers, ctx.offers = [once_gen_has_left], False
    answer = await stage.complete(LONG)

    assert (answer.status, answer.attempts) == (200, 2)
    assert [b"do_remote_decode" in leg.body for leg in ctx.legs] == [True, False]


async def test_a_request_whose_decoders_fill_up_during_its_prefill_is_served_whole(stage):
    small = BOTH | {"max_batch_size": 8, "max_queue_size": 2}
    await start(stage, [small], [small], gap_ms=10, max_retries=0)
    await open_streams(stage, stage.gen[0], 4)

    async def after_a_while(request):
        await asyncio.sleep(0.3)

    for worker in stage.ctx + stage.gen:
        worker.answers = [after_a_while] * 20
    answers = await asyncio.gather(*(stage.complete(LONG[n : n + 2000]) for n in range(10)))

    assert {answer.status for answer in answers} == {200}
    assert {answer.attempts for answer in answers} == {1, 2}


@pytest.mark.parametrize("limit", ["pool_tokens", "max_seq_len"])
async def test_a_ctx_that_is_sized_for_prompts_alone_only_prefills_those_that_fit(stage, limit):
    await start(stage, [BOTH | {limit: 4000}], [BOTH | {limit: 30_000}], gap_ms=10)
    await open_streams(stage, stage.gen[0], 40)
    for prompt in LONG[:10], LONG[:3000], LONG:
        assert (await stage.complete(prompt)).status == 200

    timelines = await stage.get("/perf_metrics")
    assert {each["gen"] for each in timelines} == {stage.gen[0].url}
    assert [each["ctx"] for each in timelines[1:]] == [stage.ctx[0].url, None]


async def test_kv_is_handed_only_down_the_line(stage):
    """That is why workers that prefill for each other cannot deadlock."""
    await start(stage, gen=[BOTH] * 4, gap_ms=10)
    await cut_off(stage.ctx[0].server)  # so that gens prefill for gens
    await stage.sees(stage.ctx[0], "down")

    async def after_a_while(request):
        await asyncio.sleep(0.3)

    for worker in stage.ctx + stage.gen:
        worker.answers = [after_a_while] * 200
    await asyncio.gather(*(stage.complete(LONG[: 100 + 79 * n]) for n in range(100)))

    split = [each for each in await stage.get("/perf_metrics") if each["ctx"]]
    assert len(split) > 10
    assert all(each["ctx"] < each["gen"] for each in split)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"conditional_disagg_config": {}}, "replaces conditional_disagg_config"),
        ({"context_servers": {"max_seq_len": 99}}, "max_seq_len: 99"),
        ({"generation_servers": {"engine_args": ["--reasoning-parser=qwen3"]}}, "parser qwen3"),
        ({"context_servers": {"engine_args": ["--chat-template", "a\nb"]}}, "template a"),
        ({"context_servers": {"engine_args": ["--structured-outputs-config.x=1"]}}, "config.x 1"),
        ({"context_servers": {"engine_args": ["--config", "c.yaml"]}}, "config c.yaml"),
        ({"ttft_ms": 0}, "ttft_ms"),
    ],
)
def test_settings_that_flexible_roles_cannot_honour_are_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(None, {"engine": "vllm", "roles": "flexible"} | settings)


def test_sections_may_differ_in_what_shapes_no_answer():
    ctx = {"engine_args": ["--tool-call-parser", "hermes", "-O1", "--kv-cache-memory-bytes=9"]}
    gen = {"engine_args": ["--tool-call-parser=hermes"], "tensor_parallel_size": 2}
    sections = {"context_servers": ctx, "generation_servers": gen}
    assert load_config(None, {"engine": "vllm", "roles": "flexible"} | sections).roles == "flexible"
