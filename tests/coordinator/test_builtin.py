"""What is particular to the built-in engine's dialect."""

import asyncio

import pytest

from kvrelay.core.errors import BadRequest, Unavailable
from tests.coordinator.stage import hang, until

ANSWER = [11, 12, 13, 14]
TWO = [{}, {}]
QUICK = {"worker_timeout_ms": 1000, "cache_transceiver_config": {"kv_transfer_timeout_ms": 50}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
async def test_gen_gets_the_tokens_of_ctx_in_place_of_the_text(stage, style):
    await stage.start(schedule_style=style)
    [reply] = (await stage.complete("\n")).parts
    [prefill], [decode] = stage.ctx[0].jobs, stage.gen[0].jobs
    assert (decode.request.prompt, decode.request.prompt_token_ids) == (None, [10])
    assert (prefill.leg.style, reply["choices"][0]["prompt_token_ids"]) == (style, [10])


@pytest.mark.parametrize("field", ["resume", "heartbeat_ms", "tokenize_only", "relayed"])
async def test_clients_may_not_set_a_legs_fields(stage, field):
    await stage.start()
    assert f"{field} is for the coord" in (await stage.complete(**{field: {}})).error["message"]


async def test_a_list_of_prompts_that_a_worker_would_refuse_is_not_split(stage):
    await stage.start(router={"type": "kv_cache_aware"})
    for prompts in ["a", [1]], ["a", 1], [["a"], ["b"]], [[1], []], ["a"] * 129:
        assert (await stage.complete(prompts)).status == 400, prompts
    assert not stage.gen[0].jobs


async def test_a_chat_with_several_choices_is_one_stream_though_one_of_them_resumes(stage):
    await stage.start(gen=TWO)
    stage.gen[0].script[2] = stage.gen[0].die
    body = {"messages": [{"role": "user", "content": "\n"}], "n": 2, "max_tokens": 4}
    options = {"stream": True, "stream_options": {"include_usage": True}}

    answer = await stage.post("/v1/chat/completions", body | options)

    *chunks, counts = answer.parts
    choices = [(choice["index"], choice["delta"]) for part in chunks for choice in part["choices"]]
    assert choices[:2] == [(index, {"role": "assistant", "content": ""}) for index in (0, 1)]
    for wanted in 0, 1:
        pieces = [delta for index, delta in choices[2:] if index == wanted]
        assert pieces == [{"content": f"{token} "} for token in ANSWER]
    assert (counts["usage"]["prompt_tokens"], counts["usage"]["completion_tokens"]) == (1, 8)
    assert len({(part["id"], part["created"]) for part in answer.parts}) == 1
    assert answer.text.count("[DONE]") == 1


async def test_both_legs_of_a_retry_go_on_from_the_tokens_that_were_delivered(stage):
    await stage.start(gen=TWO)
    stage.gen[0].script[2] = stage.gen[0].die
    answer = await stage.complete("\n", stream=True)
    assert stage.gen[1].jobs[0].request.resume == stage.ctx[0].jobs[1].request.resume == [11, 12]
    assert (stage.ctx[0].tokenized, answer.text.count("prompt_token_ids")) == (1, 1)


@streamed_or_not
@pytest.mark.parametrize(("made", "prefills"), [(0, [1, 3]), (1, [2, 2])])
async def test_an_overlapped_prefill_weighs_on_its_ctx_until_the_first_token(
    stage, stream, made, prefills
):
    by_load = {"router": {"type": "load_balancing"}}
    await stage.start(TWO, schedule_style="generation_first", context_servers=by_load)
    stage.gen[0].script[made] = hang
    prefilling = asyncio.create_task(stage.complete(stream=stream))
    await until(lambda: stage.gen[0].jobs)
    stage.gen[0].script.clear()
    for _ in range(3):
        await stage.complete()
    prefilling.cancel()
    assert [len(ctx.jobs) for ctx in stage.ctx] == prefills


async def test_each_choice_has_a_transfer_of_its_own(stage):
    await stage.start()
    [reply] = (await stage.complete([[10], [1, 20]], n=2, max_tokens=1, seed=5)).parts
    assert [(c["index"], c["token_ids"]) for c in reply["choices"]] == list(
        enumerate([[11], [11], [21], [21]])
    )
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4)
    assert len(set(stage.ctx[0].transfers)) == 4
    assert sorted(job.request.seed for job in stage.gen[0].jobs) == [5, 5, 6, 6]


async def test_a_stream_that_has_outgrown_ctx_resumes_on_gen_alone(stage):
    await stage.start(gen=TWO)
    stage.gen[0].script[2], stage.ctx[0].script[2] = stage.gen[0].die, BadRequest("too long")
    assert (await stage.complete(stream=True)).tokens == ANSWER
    assert [job.leg for job in stage.gen[1].jobs] == [None]


async def test_a_worker_that_turned_a_request_away_is_tried_again_once_it_has_restarted(stage):
    await stage.start(gen=TWO)
    first, second = stage.gen

    async def restart_the_first_and_die(job):
        await first.die()
        await stage.sees(first, "down")
        await first.server.stop()
        first.script.clear()
        await first.start()
        await stage.sees(first, "serving")
        await second.die()
        await stage.sees(second, "down")

    first.script[0], second.script[0] = Unavailable("draining"), restart_the_first_and_die
    assert (await stage.complete()).tokens == ANSWER


async def test_one_failed_choice_ends_the_others(stage):
    await stage.start()

    async def fail_the_last(job):
        if len(stage.gen[0].jobs) == 3:
            raise BadRequest("no")
        await hang(job)

    stage.gen[0].script[0] = fail_the_last
    assert (await stage.complete(n=3)).status == 400
    await until(lambda: len(stage.gen[0].cancelled) == 2 and len(stage.ctx[0].released) == 3)


async def test_only_a_leg_without_progress_meets_its_deadline(stage):
    await stage.start(max_retries=0, **QUICK)
    go_on = asyncio.Event()

    async def wait(job):
        job.is_progressing = lambda: job.request_id == "queued"
        await go_on.wait()

    stage.gen[0].script[1] = wait
    queued = [
        asyncio.create_task(stage.complete(stream=stream, headers={"X-Request-Id": "queued"}))
        for stream in (False, True)
    ]
    await until(lambda: len(stage.gen[0].jobs) == 2)
    forgotten = await stage.complete()
    assert (forgotten.status, forgotten.error["code"]) == (504, "kv_transfer_timeout")
    go_on.set()
    assert [answer.tokens for answer in await asyncio.gather(*queued)] == [ANSWER, ANSWER]


@pytest.mark.parametrize(("extra", "local"), [(3, True), (4, False)])
async def test_ctx_is_skipped_for_a_prompt_that_gen_mostly_has(stage, extra, local):
    await stage.start(
        gen=[{}, {"cached": list(range(8))}],
        generation_servers={"router": {"type": "kv_cache_aware"}},
        conditional_disagg_config={"max_local_prefill_length": 3},
    )
    assert (await stage.complete(list(range(8 + extra)))).status == 200
    [job] = stage.gen[1].jobs
    assert (job.leg is None, not stage.ctx[0].jobs) == (local, local)
