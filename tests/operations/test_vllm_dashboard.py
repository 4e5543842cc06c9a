"""The dashboard and the metrics in front of scripted vLLM servers. tests/vllm/ has real ones."""

import asyncio
import json

import pytest

from kvrelay.http.server import json_response
from tests.coordinator.scripted_vllm import DONE
from tests.coordinator.stage import Stage
from tests.operations.dashboard import find, stages

CHUNK = b'data: {"id":"cmpl-theirs", "choices":[{"index":0,"text":"a"}]}\n\n'
LAST = (
    b'data: {"choices":[{"index":0,"text":"","finish_reason":"stop"}],"system_fingerprint":"f"}\n\n'
)


@pytest.fixture
async def stage():
    async with Stage() as stage:
        yield stage


async def look(browser, stage, read):
    """On a thread, since the coordinator needs this event loop."""

    def on_thread():
        with browser.open(f"http://127.0.0.1:{stage.port}/dashboard") as page:
            page.wait_for("#figures")
            return read(page)

    return await asyncio.to_thread(on_thread)


async def prefill_with_a_cached_prefix(request):
    ticket = request["kv_transfer_params"]["transfer_id"]
    params = {"tickets": [ticket], "digests": ["d"], "cached_tokens": [64]}
    return json_response({"usage": {"prompt_tokens": 100}, "kv_transfer_params": params})


@pytest.mark.parametrize(("prompt", "prompts"), [("one", 1), (["one", "two"], 2)])
async def test_a_stream_without_usage_is_counted_and_left_as_it_is(browser, stage, prompt, prompts):
    await stage.start_vllm()
    [ctx], [gen] = stage.ctx, stage.gen
    events = [CHUNK, *(LAST.replace(b'"index":0', b'"index":%d' % n) for n in range(prompts)), DONE]
    ctx.answers, gen.answers = [prefill_with_a_cached_prefix] * prompts, [events]

    answer = await stage.complete(prompt, stream=True)

    assert answer.text.encode() == b"".join(events)
    assert "stream_options" not in json.loads(gen.legs[0].body)  # it would move the fingerprint
    reused, computed, metrics = 64 * prompts, 36 * prompts, await stage.get("/metrics")
    assert f'prompt_tokens_total{{source="reused"}} {reused}.0' in metrics
    assert f'prompt_tokens_total{{source="computed"}} {computed}.0' in metrics
    assert await look(
        browser, stage, lambda page: page.each("#requests :is(td.tokens, .sources)")
    ) == [
        f"{100 * prompts} + ?",
        f"{reused} tokens reused, 0 pulled, {computed} computed",
    ]


async def test_a_reply_is_found_by_an_id_that_vllm_made_up(browser, stage):
    await stage.start_vllm()
    created = b'event: response.created\ndata: {"response": {"id": "resp_A1"}}\n\n'
    started = b'event: message_start\ndata: {"message": {"id": "msg_B2"}}\n\n'
    replies = {
        "resp_A1": ("/v1/responses", [created, b"event: response.completed\ndata: {}\n\n"]),
        "msg_B2": ("/v1/messages", [started, b"event: message_stop\ndata: {}\n\n"]),
        "cmpl-theirs": ("/v1/completions", [CHUNK, LAST, DONE]),
        "resp_C3": ("/v1/responses", json_response({"id": "resp_C3"})),
    }
    for number, (path, answer) in enumerate(replies.values()):
        stage.gen[0].answers = [answer]
        await stage.post(path, {}, headers={"X-Request-Id": str(number)})

    found = await look(browser, stage, lambda page: [find(page, id, "ok") for id in replies])
    assert found == ["0", "1", "2", "3"]


async def test_a_request_that_waits_for_a_paused_gen_is_seen_in_the_queue(browser, stage):
    await stage.start_vllm()
    [gen] = stage.gen
    gen.pause()
    await stage.sees(gen, "paused")
    waiting = asyncio.create_task(stage.complete(headers={"X-Request-Id": "patient"}))

    def read(page):
        find(page, "patient", "running")
        return page.each(".node.paused span"), list(stages(page))

    card, names = await look(browser, stage, read)
    assert card == ["gen · paused", "0 requests", "weights v1"]
    assert names == ["coordinator queue", "routing"]
    gen.resume("v1")
    assert (await waiting).status == 200


async def test_a_delayed_hand_off_has_a_name_and_a_lost_gen_is_the_cause(browser, stage):
    await stage.start_vllm(max_retries=0)
    [gen] = stage.gen
    gen.answers = [[CHUNK, LAST, DONE], [CHUNK]]
    await stage.post(
        "/faults", {"point": "coordinator.handoff", "action": "delay", "ms": 300, "count": 1}
    )
    await stage.complete(stream=True, headers={"X-Request-Id": "delayed"})
    assert (await stage.complete(stream=True)).error["code"] == "kv_transfer_failed"

    def read(page):
        [cause] = page.each("#failures .cause")
        find(page, "delayed", "ok")
        return cause, page.each("#causes .pill"), stages(page)

    cause, counts, shown = await look(browser, stage, read)
    assert cause.startswith(f"worker_lost gen {gen.url} ")
    assert (counts, shown["hand-off"] >= 290) == (["worker_lost 1"], True)
