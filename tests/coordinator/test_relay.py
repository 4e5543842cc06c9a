import asyncio

import pytest

from kvrelay.core.errors import BadRequest, Overloaded, TransferError, TransferTimeout, Unavailable
from tests.coordinator.stage import hang, until

ANSWER = [11, 12, 13, 14]
TWO = [{}, {}]
QUICK = {"worker_timeout_ms": 1000, "cache_transceiver_config": {"kv_transfer_timeout_ms": 50}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


def transfers(ctx):
    return [job.leg.transfer_id for job in ctx.jobs]


@streamed_or_not
@pytest.mark.parametrize("style", ["context_first", "generation_first"])
async def test_gen_gets_the_ticket_and_the_tokens_of_ctx(stage, stream, style):
    await stage.start(schedule_style=style)
    answer = await stage.complete("\n", stream=stream, headers={"X-Request-Id": "é 1"})
    assert (answer.tokens, answer.attempts, answer.headers["X-Request-Id"]) == (ANSWER, 1, "é 1")
    [prefill], [decode] = stage.ctx[0].jobs, stage.gen[0].jobs
    assert (prefill.leg.style, prefill.request_id, decode.request_id) == (style, "é 1", "é 1")
    assert decode.leg.ticket.transfer_id == prefill.leg.transfer_id != "é 1"
    assert (decode.request.prompt, decode.request.prompt_token_ids) == (None, [10])
    assert "disaggregated_params" not in str(answer.parts)
    assert not stage.ctx[0].released


async def test_each_choice_has_a_transfer_of_its_own(stage):
    await stage.start()
    [reply] = (await stage.complete([[10], [1, 20]], n=2, max_tokens=1, seed=5)).parts
    assert [(c["index"], c["token_ids"]) for c in reply["choices"]] == list(
        enumerate([[11], [11], [21], [21]])
    )
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4)
    assert len(set(transfers(stage.ctx[0]))) == 4
    assert sorted(job.request.seed for job in stage.gen[0].jobs) == [5, 5, 6, 6]


@streamed_or_not
async def test_a_failed_transfer_is_released_and_retried_on_other_workers(stage, stream):
    await stage.start(TWO, TWO)
    stage.gen[0].script[0] = TransferError("broken link")
    answer = await stage.complete(stream=stream)
    assert (answer.tokens, answer.attempts) == (ANSWER, 2)
    [first], [second] = map(transfers, stage.ctx)
    assert first != second
    await until(lambda: stage.ctx[0].released == [first])
    [timeline] = await stage.get("/perf_metrics?failed=1")
    assert (timeline["outcome"], timeline["gen"]) == ("ok", stage.gen[1].url)
    assert [(f["gen"], f["message"]) for f in timeline["failures"]] == [
        (stage.gen[0].url, "broken link")
    ]


@streamed_or_not
@pytest.mark.parametrize(
    ("error", "attempts"),
    [(TransferTimeout, 3), (TransferError, 3), (BadRequest, 1), (Overloaded, 1), (Unavailable, 1)],
)
async def test_the_client_gets_gens_error_and_ctx_is_released(stage, stream, error, attempts):
    await stage.start(max_retries=2)
    stage.gen[0].script[0] = error("no")
    answer = await stage.complete(stream=stream)
    assert (answer.status, answer.error["code"]) == (error.status, error.code)
    assert (answer.error["message"], answer.attempts) == ("no", attempts)
    await until(lambda: sorted(stage.ctx[0].released) == sorted(transfers(stage.ctx[0])))


@pytest.mark.parametrize("role", ["ctx", "gen"])
async def test_being_turned_away_costs_no_retry(stage, role):
    await stage.start([{}] * 3, [{}] * 3, max_retries=0)
    for worker in getattr(stage, role)[:2]:
        worker.script[0] = Unavailable("draining")
    assert (await stage.complete()).tokens == ANSWER


async def test_a_stream_resumes_on_another_gen_with_each_token_once(stage):
    await stage.start(gen=TWO)
    stage.gen[0].script[2] = stage.gen[0].die
    answer = await stage.complete(stream=True, stream_options={"include_usage": True})
    assert answer.tokens == ANSWER
    assert stage.gen[1].jobs[0].request.resume == stage.ctx[0].jobs[1].request.resume == [11, 12]
    reasons = [part["choices"][0]["finish_reason"] for part in answer.parts[:-1]]
    assert reasons == [None, None, None, "length"]
    assert answer.parts[-1]["usage"]["completion_tokens"] == 4


async def test_a_stream_that_has_outgrown_ctx_resumes_on_gen_alone(stage):
    await stage.start(gen=TWO)
    stage.gen[0].script[2], stage.ctx[0].script[2] = stage.gen[0].die, BadRequest("too long")
    assert (await stage.complete(stream=True)).tokens == ANSWER
    assert [job.leg for job in stage.gen[1].jobs] == [None]


async def test_a_stream_may_end_on_a_gen_that_once_turned_it_away(stage):
    await stage.start(gen=TWO)
    first, second = stage.gen
    first.script[0], second.script[2] = Unavailable("restarting"), second.die
    assert (await stage.complete(stream=True)).tokens == ANSWER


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


async def test_an_overlapped_prefill_weighs_on_its_ctx_until_the_first_token(stage):
    by_load = {"router": {"type": "load_balancing"}}
    await stage.start(TWO, schedule_style="generation_first", context_servers=by_load)
    stage.gen[0].script[0] = hang
    prefilling = asyncio.create_task(stage.complete())
    await until(lambda: stage.gen[0].jobs)
    stage.gen[0].script.clear()
    for _ in range(3):
        await stage.complete()
    prefilling.cancel()
    assert [len(ctx.jobs) for ctx in stage.ctx] == [1, 3]


async def test_a_stream_is_not_finished_by_other_weights(stage):
    await stage.start(*[[{}, {"model": "newer"}]] * 2)
    stage.gen[0].script[2] = stage.gen[0].die
    answer = await stage.complete(stream=True)
    assert (answer.status, answer.tokens) == (200, ANSWER[:2])
    assert answer.error["code"] == "kv_transfer_failed"
    assert not stage.gen[1].jobs


@pytest.mark.parametrize("role", ["ctx", "gen"])
async def test_a_client_that_leaves_ends_both_legs(stage, role):
    await stage.start()
    [worker] = getattr(stage, role)
    worker.script[0] = hang
    request = asyncio.create_task(stage.complete())
    await until(lambda: worker.jobs)
    request.cancel()
    await until(lambda: worker.cancelled and stage.ctx[0].released == transfers(stage.ctx[0]))
    assert [timeline["outcome"] for timeline in await stage.get("/perf_metrics")] == ["cancelled"]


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


@pytest.mark.parametrize(("action", "released"), [("error", 1), ("drop", 0)])
async def test_a_fault_between_the_legs(stage, action, released):
    await stage.start(**QUICK)
    rule = {"point": "coordinator.handoff", "action": action, "count": 1}
    await stage.session.post("/faults", json=rule)
    answer = await stage.complete()
    assert (answer.tokens, answer.attempts, len(stage.gen[0].jobs)) == (ANSWER, 2, 1)
    await until(lambda: len(stage.ctx[0].released) == released)
    assert (await stage.get("/faults"))["rules"][0]["fired"] == 1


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


async def test_timelines_and_metrics_tell_what_happened(stage):
    await stage.start()
    answer = await stage.complete(headers={"X-Request-Id": "a"}, return_timings=True)
    [timeline] = await stage.get("/perf_metrics")
    assert timeline["timings"] == answer.parts[0]["choices"][0]["timings"]
    assert timeline["timings"].keys() == {"routing_ms", "prefill_ms", "transfer_ms"}
    assert (timeline["request_id"], timeline["ctx"]) == ("a", stage.ctx[0].url)
    metrics = await stage.get("/metrics")
    assert 'kvrelay_coordinator_requests_total{outcome="ok"} 1.0' in metrics
    assert "kvrelay_coordinator_time_to_first_token_seconds_count 1.0" in metrics
    assert 'kvrelay_coordinator_workers{role="gen",state="serving"} 1.0' in metrics
