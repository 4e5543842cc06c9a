"""What the coordinator does in the same way in front of every engine."""

import asyncio
import gc
import json

import pytest

from kvrelay.coordinator.dialects import DIALECTS
from kvrelay.coordinator.proxy.request import ClientRequest
from kvrelay.core.errors import BadRequest, Overloaded, TransferError, TransferTimeout, Unavailable
from tests.coordinator.stage import hang, until

ANSWER = [11, 12, 13, 14]
TWO = [{}, {}]
QUICK = {"worker_timeout_ms": 1000, "cache_transceiver_config": {"kv_transfer_timeout_ms": 50}}
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(params=DIALECTS)
def stage(stage, request):
    stage.engine = request.param
    return stage


@streamed_or_not
@pytest.mark.parametrize("style", ["context_first", "generation_first"])
async def test_gen_gets_the_ticket_of_ctx_and_the_client_sees_neither(stage, stream, style):
    await stage.start(schedule_style=style)
    [ctx], [gen] = stage.ctx, stage.gen
    answer = await stage.complete("\n", stream=stream, headers={"X-Request-Id": "é 1"})
    assert (answer.tokens, answer.attempts, answer.headers["X-Request-Id"]) == (ANSWER, 1, "é 1")
    assert ctx.request_ids == gen.request_ids == ["é 1"]
    [transfer] = ctx.transfers
    assert gen.transfers == [transfer] != ["é 1"]
    assert transfer not in answer.text
    assert "transfer_ms" not in answer.text + str(answer.headers)
    assert not any(line.startswith(":") for line in answer.text.splitlines())
    await timed(stage)
    assert not ctx.released


@streamed_or_not
@pytest.mark.parametrize("style", ["context_first", "generation_first"])
async def test_answered_requests_are_freed_without_the_collector(stage, stream, style):
    """Left in cycles, they take a quarter of the coordinator's rate, and their bodies stay."""
    await stage.start(schedule_style=style)
    gc.collect()
    gc.disable()
    try:
        for _ in range(20):
            assert (await stage.complete(stream=stream)).tokens == ANSWER
        kept = sum(type(each) is ClientRequest for each in gc.get_objects(generation=0))
    finally:
        gc.enable()
    assert kept < 10  # the last few may still be ending


async def test_a_large_body_keeps_its_request_id(stage):
    await stage.start()
    answer = await stage.complete("x" * 300_000 + "\n", headers={"X-Request-Id": "large"})
    assert (answer.tokens, stage.gen[0].request_ids) == (ANSWER, ["large"])


@pytest.mark.parametrize(
    "field", ["disaggregated_params", "kv_transfer_params", "prompt_token_ids"]
)
async def test_a_client_cannot_set_a_hand_off(stage, field):
    await stage.start()
    refusal = await stage.complete(**{field: {}})
    assert (refusal.status, stage.ctx[0].transfers) == (400, [])
    assert f"{field} is for the coordinator" in refusal.error["message"]
    assert (await stage.complete(**{field: None})).tokens == ANSWER


@streamed_or_not
async def test_a_failed_transfer_is_released_and_retried_on_other_workers(stage, stream):
    await stage.start(TWO, TWO)
    stage.gen[0].script[0] = TransferError("broken link")
    answer = await stage.complete(stream=stream)
    assert (answer.tokens, answer.attempts) == (ANSWER, 2)
    [first], [second] = (ctx.transfers for ctx in stage.ctx)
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
    await until(lambda: sorted(stage.ctx[0].released) == sorted(stage.ctx[0].transfers))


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
    reasons = [part["choices"][0]["finish_reason"] for part in answer.parts[:-1]]
    assert reasons == [None, None, None, "length"]
    assert answer.parts[-1]["usage"]["completion_tokens"] == 4


async def test_a_stream_may_end_on_a_gen_that_once_turned_it_away(stage):
    await stage.start(gen=TWO)
    first, second = stage.gen

    async def refuse_once(job):
        first.script.clear()
        raise Unavailable("restarting")

    first.script[0], second.script[2] = refuse_once, second.die
    assert (await stage.complete(stream=True)).tokens == ANSWER


async def test_a_stream_is_not_finished_by_other_weights(stage):
    await stage.start(*[[{}, {"model": "newer"}]] * 2)
    stage.gen[0].script[2] = stage.gen[0].die
    answer = await stage.complete(stream=True)
    assert (answer.status, answer.tokens) == (200, ANSWER[:2])
    assert answer.error["code"] == "kv_transfer_failed"
    assert not stage.gen[1].transfers


@pytest.mark.parametrize("role", ["ctx", "gen"])
async def test_a_client_that_leaves_ends_both_legs(stage, role):
    await stage.start()
    [worker] = getattr(stage, role)
    worker.script[0] = hang
    request = asyncio.create_task(stage.complete())
    await until(lambda: worker.transfers)
    request.cancel()
    await until(lambda: worker.cancelled and stage.ctx[0].released == stage.ctx[0].transfers)
    assert [timeline["outcome"] for timeline in await stage.get("/perf_metrics")] == ["cancelled"]


@pytest.mark.parametrize(("action", "released"), [("error", 1), ("drop", 0)])
async def test_a_fault_between_the_legs(stage, action, released):
    await stage.start(**QUICK)
    rule = {"point": "coordinator.handoff", "action": action, "count": 1}
    await stage.session.post("/faults", json=rule)
    answer = await stage.complete()
    assert (answer.tokens, answer.attempts, len(stage.gen[0].transfers)) == (ANSWER, 2, 1)
    await until(lambda: len(stage.ctx[0].released) == released)
    assert (await stage.get("/faults"))["rules"][0]["fired"] == 1


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"x": [[]] * 330_000}, "too many values"),
        ({"x": json.loads("[" * 70 + "]" * 70)}, "nested deeper"),
        (dict.fromkeys(map(str, range(2000))), "1024 fields"),
        ({"prompt": "\ud800"}, "lone surrogate"),
    ],
)
async def test_a_body_that_cannot_be_passed_on_is_refused_with_the_cause(stage, fields, cause):
    await stage.start()
    assert cause in (await stage.post("/v1/chat/completions", fields)).error["message"]


async def test_what_is_turned_away_before_routing_is_counted(stage):
    await stage.start()
    assert (await stage.complete(kv_transfer_params={"a": 1})).status == 400
    assert (await stage.post("/v1/embeddings", {})).status == 404
    assert (await stage.complete()).status == 200
    outcomes = await stage.get("/outcomes")
    assert (outcomes["ok"], outcomes["errors"]) == (1, {"invalid_request": 1, "not_found": 1})
    assert len(await stage.get("/perf_metrics?failed=1")) == 2
    assert len(await stage.get("/perf_metrics")) == 1


@streamed_or_not
async def test_timelines_metrics_and_the_reply_tell_what_happened(stage, stream):
    await stage.start()
    answer = await stage.complete(headers={"X-Request-Id": "a"}, return_timings=True, stream=stream)
    *early, last = (part["choices"][0].get("timings") for part in answer.parts)
    timeline = await timed(stage)
    assert not any(early)
    assert last.keys() >= {"routing_ms", "prefill_ms", "transfer_ms"}
    assert last | {"decode_ms": 0} == timeline["timings"] | {"decode_ms": 0}
    assert (timeline["request_id"], timeline["ctx"]) == ("a", stage.ctx[0].url)
    assert timeline["prompt_tokens"] == {"reused": 0, "pulled": 0, "computed": 1}
    metrics = await stage.get("/metrics")
    assert 'kvrelay_coordinator_requests_total{outcome="ok"} 1.0' in metrics
    assert "kvrelay_coordinator_time_to_first_token_seconds_count 1.0" in metrics
    assert 'kvrelay_coordinator_request_seconds_bucket{le="300.0"} 1.0' in metrics
    assert 'kvrelay_coordinator_workers{role="gen",state="serving"} 1.0' in metrics


async def test_a_listed_model_has_a_route_of_its_own(stage):
    await stage.start()
    [card] = (await stage.get("/v1/models"))["data"]
    assert await stage.get(f"/v1/models/{card['id']}") == card
    assert (await stage.get("/v1/models/another"))["error"]["code"] == "not_found"


async def timed(stage):
    """The only timeline, once gen has said how its load went."""

    async def has_transfer():
        return "transfer_ms" in (await stage.get("/perf_metrics"))[0]["timings"]

    await until(has_transfer)
    return (await stage.get("/perf_metrics"))[0]
