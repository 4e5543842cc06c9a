"""The coordinator in front of scripted vLLM servers. tests/vllm/ has real ones."""

import asyncio
import json

import pytest
from aiohttp import web
from yarl import URL

from kvrelay.http.server import json_response
from tests.coordinator.scripted_vllm import DONE, WHOLE
from tests.coordinator.stage import hang, until

CHAT = "/v1/chat/completions"
TWO = [{}, {}]
BY_CACHE = {"context_servers": {"router": {"type": "kv_cache_aware"}}}
FAILURE = {"error": {"message": "Internal server error", "code": 500}}
ROLE = b'data: {"id":"a","choices":[{"index":0,"delta":{"role":"assistant","content":""}}]}\n\n'


def chunk(text, finish_reason=None):
    choice = {"index": 0, "text": text, "token_ids": list(text.encode())}
    return {"choices": [choice | {"finish_reason": finish_reason}]}


def delta(index=0, finish_reason=None, **fields):
    return {"choices": [{"index": index, "delta": fields, "finish_reason": finish_reason}]}


def named(*names):
    return [
        b'event: %b\ndata: {"type": "%b"}\n\n' % (name, name) for name in map(str.encode, names)
    ]


async def test_requests_and_replies_pass_through_byte_for_byte(stage):
    await stage.start_vllm()
    [ctx], [gen] = stage.ctx, stage.gen
    unheard_of = b'{"b": 1.0e0, "a": ["\\u00e9", 123456789012345678901234567890]}'
    reply = b'{"choices":  [], "novelty": 1.10}'
    gen.answers = [web.Response(body=reply, headers={"X-Theirs": "1"})]
    body = b'{"new": %b, "max_completion_tokens": 9, "min_tokens": 2, "n": 2}' % unheard_of
    headers = {"traceparent": "00-1-2-01", "X-Request-Id": "mine", "X-Api-Key": "the client's"}

    answer = await stage.answer(stage.session.post(f"{CHAT}?beta=1", data=body, headers=headers))

    assert (answer.text.encode(), answer.headers["X-Theirs"], answer.attempts) == (reply, "1", 1)
    [prefill], [decode] = ctx.legs, gen.legs
    for leg in prefill, decode:
        assert (leg.target, unheard_of in leg.body) == (f"{CHAT}?beta=1", True)
        assert [leg.headers.get(name) for name in headers] == ["00-1-2-01", "mine", None]
    assert json.loads(prefill.body).keys() == {
        "new",
        "max_tokens",
        "min_tokens",
        "kv_transfer_params",
    }
    assert json.loads(decode.body).items() >= json.loads(body).items()
    assert (prefill["max_tokens"], decode["kv_transfer_params"]["theirs"]) == (1, 1)


async def test_a_client_can_neither_set_a_hand_off_nor_reach_another_route(stage):
    await stage.start_vllm()
    for body in (
        b'{"kv_transfer_params": {}}',
        b'{"kv_transfer_\\u0070arams": {"do_remote_decode": true}}',
        b'{"ec_transfer_params": {"a": 1}}',
        b'{"vllm_xargs": {"kv_transfer_params": "a"}}',
        b'{"a": NaN, "kv_transfer_params": {}}',
        '{"kv_transfer_params": {}}'.encode("utf-16"),
        b"[]",
    ):
        answer = await stage.answer(stage.session.post(CHAT, data=body))
        assert (answer.status, answer.error["code"]) == (400, "invalid_request"), body[:60]
    for path in (
        "/v1/load_lora_adapter",
        "/reset_prefix_cache",
        f"{CHAT}/render",
        "/v1/responses/..%2F..%2Fsleep%3F/cancel",
        "/v1/responses/%2E%2E/cancel",
    ):
        assert (await stage.post(URL(path, encoded=True), {})).error["code"] == "not_found"
    assert not stage.ctx[0].received + stage.gen[0].received


@pytest.mark.parametrize(("status", "attempts"), [(400, 1), (422, 1), (429, 1), (500, 2)])
async def test_a_servers_error_reaches_the_client_unchanged(stage, status, attempts):
    await stage.start_vllm()
    [ctx], [gen] = stage.ctx, stage.gen
    gen.answers, gen.outcome = [json_response({"odd": 1}, status) for _ in range(2)], None

    answer = await stage.complete()

    assert (answer.status, answer.parts, answer.attempts) == (status, [{"odd": 1}], attempts)
    await until(lambda: len(ctx.released) == attempts)


async def test_what_ctx_refuses_is_for_gen_to_judge(stage):
    await stage.start_vllm()
    stage.ctx[0].answers = [json_response({}, 400)]
    assert (await stage.complete()).parts == [WHOLE]
    assert b"kv_transfer_params" not in stage.gen[0].legs[0].body


@pytest.mark.parametrize(
    "answer",
    [
        lambda: json_response(FAILURE, 500),
        lambda: [FAILURE, DONE],
        lambda: [ROLE, FAILURE, DONE],
        lambda: named("message_start", "error"),
        lambda: named("response.created", "response.in_progress"),
    ],
)
async def test_a_failed_load_has_its_own_status_and_cause(stage, answer):
    await stage.start_vllm(max_retries=0)
    [gen] = stage.gen
    gen.answers = [answer()]
    gen.outcome = {"error": {"message": "ctx was silent", "code": "kv_transfer_timeout"}}
    is_named = "event:" in str(gen.answers)

    failed = await stage.post("/v1/responses" if is_named else CHAT, {"stream": True})

    assert (failed.status, failed.error["message"]) == (504, "ctx was silent")


@pytest.mark.parametrize("loaded", [True, False])
async def test_a_load_is_timed_and_a_lease_that_gen_left_is_released(stage, loaded):
    await stage.start_vllm()
    stage.gen[0].outcome = stage.gen[0].outcome if loaded else None
    await stage.complete()

    async def is_settled():
        [timeline] = await stage.get("/perf_metrics")
        return "transfer_ms" in timeline["timings"] or stage.ctx[0].released

    await until(is_settled)
    assert len(stage.ctx[0].released) == (not loaded)


@pytest.mark.parametrize("ending", [[], [FAILURE, DONE], [chunk("", "abort"), DONE], [b"data: {"]])
async def test_a_retry_gives_the_client_each_token_once(stage, ending):
    await stage.start_vllm()
    stage.gen[0].answers = [
        [chunk("a"), chunk("b"), *ending],
        [chunk("abc"), chunk("d", "length"), DONE],
    ]

    answer = await stage.complete(stream=True)

    assert answer.tokens == list(b"abcd")
    assert "".join(event["choices"][0]["text"] for event in answer.parts) == "abcd"
    assert answer.text.count("[DONE]") == 1


async def test_tokens_that_arrive_together_with_an_error_are_not_lost(stage):
    await stage.start_vllm()
    together = b"".join(b"data: %b\n\n" % json.dumps(e).encode() for e in (chunk("b"), FAILURE))
    stage.gen[0].answers = [[chunk("a"), together, DONE], [chunk("abcd", "length"), DONE]]

    assert (await stage.complete(stream=True)).tokens == list(b"abcd")


URL_PART = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}


@pytest.mark.parametrize(
    ("path", "part", "is_fetched"),
    [
        (CHAT, URL_PART, True),
        (CHAT, {"type": "video_url", "video_url": "HTTP://example.invalid/a"}, True),
        (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}, False),
        (CHAT, {"type": "text", "text": json.dumps(URL_PART)}, False),
        ("/v1/messages", {"type": "image", "source": URL_PART["image_url"]}, True),
        ("/v1/messages", {"type": "tool_use", "input": URL_PART["image_url"]}, False),
        ("/v1/messages", {"type": "tool_result", "content": [URL_PART]}, True),
    ],
)
async def test_only_one_server_is_shown_a_url_to_fetch(stage, path, part, is_fetched):
    await stage.start_vllm(**BY_CACHE)
    await stage.post(path, {"messages": [{"role": "user", "content": [part]}]})
    shown = stage.ctx[0].received + stage.gen[0].received
    assert (len(shown), len(stage.gen[0].legs)) == (1 if is_fetched else 3, 1)


async def test_a_request_for_tokens_is_handed_off_under_its_own_id(stage):
    await stage.start_vllm(**BY_CACHE)
    path, body = "/inference/v1/generate", {"token_ids": [1, 2], "request_id": "mine"}
    await stage.post(path, body | {"sampling_params": {"n": 2}})
    await stage.post(path, body | {"sampling_params": {"prompt_logprobs": 0}})
    smuggled = {"sampling_params": {"extra_args": {"kv_transfer_params": {}}}}
    assert (await stage.post(path, body | smuggled)).status == 400

    [prefill], [decode, alone] = stage.ctx[0].received, stage.gen[0].received
    assert (prefill["sampling_params"], decode["sampling_params"]) == ({"max_tokens": 1}, {"n": 2})
    assert [b"tickets" in leg.body for leg in (decode, alone)] == [True, False]
    assert "X-Request-Id" not in decode.headers


async def test_a_retry_resumes_each_field_of_each_choice(stage):
    await stage.start_vllm()
    roles = [delta(index, role="assistant") for index in (0, 1)]
    first = [*roles, delta(0, "stop", content="x"), delta(1, reasoning="ab")]
    again = [*roles, delta(1, reasoning="a"), delta(0, "stop", content="x")]
    stage.gen[0].answers = [first, [*again, delta(1, "stop", reasoning="bc", content="d"), DONE]]

    answer = await stage.post(CHAT, {"stream": True})

    assert answer.parts == [*first, delta(1, "stop", reasoning="c", content="d")]


@pytest.mark.parametrize("retry", [[chunk("a"), chunk("x"), chunk("cd")], [chunk("a", "stop")]])
async def test_a_retry_that_says_something_else_ends_the_stream(stage, retry):
    await stage.start_vllm()
    stage.gen[0].answers = [[chunk("a"), chunk("b")], [*retry, DONE]]

    answer = await stage.complete(stream=True)

    assert answer.tokens == list(b"ab")
    assert "differs" in answer.error["message"]
    assert "[DONE]" not in answer.text


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
async def test_a_stream_of_named_events_that_is_cut_ends_with_an_error(stage, path):
    await stage.start_vllm()
    stage.gen[0].answers = [named("first", "second")]

    answer = await stage.post(path, {"stream": True})

    assert [part["type"] for part in answer.parts] == ["first", "second", "error"]
    assert (answer.error["code"], len(stage.gen[0].legs)) == ("kv_transfer_failed", 1)
    assert "\nevent: error\n" in answer.text


async def test_a_batch_does_not_hold_its_leases_for_a_prompt_that_cannot_start(stage):
    await stage.start_vllm(cache_transceiver_config={"kv_transfer_timeout_ms": 800})
    [ctx], [gen] = stage.ctx, stage.gen

    async def unless_stuck(request):
        await (hang(request) if request["prompt"] == "stuck" else asyncio.sleep(0))

    ctx.answers = [unless_stuck] * 3
    assert (await stage.complete(["a", "stuck", "b"])).status == 200

    ids = {leg["prompt"]: leg["kv_transfer_params"]["transfer_id"] for leg in ctx.legs}
    params = gen.legs[0]["kv_transfer_params"]
    assert sorted(params["tickets"]) == sorted([ids["a"], ids["b"]])
    assert params["digests"] == [f"of {ticket}" for ticket in params["tickets"]]
    await until(lambda: ctx.released == [ids["stuck"]])


async def test_another_connectors_ticket_is_never_shared(stage):
    await stage.start_vllm(side_ports=False)
    for fields in {}, {"n": 2}, {"prompt": ["a", "b"]}:
        await stage.complete(**fields)
    assert [b"theirs" in leg.body for leg in stage.gen[0].legs] == [True, False, False]


async def test_a_whole_reply_may_take_as_long_as_its_server_is_at_work(stage):
    quick = {"kv_transfer_timeout_ms": 1, "queue_timeout_ms": 1}
    await stage.start_vllm(max_retries=0, worker_timeout_ms=600, cache_transceiver_config=quick)
    stage.gen[0].answers = [hang]
    request = asyncio.create_task(stage.complete())
    await asyncio.wait([request], timeout=1)
    assert not request.done()

    stage.gen[0].state = "unhealthy"

    assert (await request).status == 504


async def test_each_model_and_adapter_goes_to_the_servers_that_have_it(stage):
    servers = [{"models": ["a"]}, {"models": ["a"], "adapters": ["sql"]}, {"models": ["b"]}]
    await stage.start_vllm(servers, servers)
    for model in "sql", "sql", "b", "b":
        await stage.complete(model=model)
    for role in stage.ctx, stage.gen:
        assert [[leg["model"] for leg in s.legs] for s in role] == [[], ["sql"] * 2, ["b"] * 2]
    assert [card["id"] for card in (await stage.get("/v1/models"))["data"]] == ["a", "sql", "b"]

    for server in stage.ctx[2], stage.gen[2]:
        await server.server.stop()
        await stage.sees(server, "down")
    assert (await stage.complete(model="b")).status == 503


async def test_a_request_is_never_renamed_and_a_gen_judges_a_name_that_it_lacks(stage):
    await stage.start_vllm()
    [ctx], [gen] = stage.ctx, stage.gen
    await stage.complete(model="sql")
    ctx.load_adapter("sql")
    await stage.complete(model="sql")
    gen.load_adapter("sql", "/other weights")
    await stage.complete(model="sql")

    assert not ctx.legs
    assert [leg["model"] for leg in gen.legs] == ["sql"] * 3


async def test_a_server_is_sent_no_more_legs_than_it_has_descriptors_for(stage):
    await stage.start_vllm(gen=[{"max_batch_size": 2, "max_queue_size": 1}])
    go_on = asyncio.Event()

    async def later(request):
        await go_on.wait()

    stage.gen[0].answers = [later] * 3
    running = asyncio.gather(*(stage.complete() for _ in range(3)))
    await until(lambda: len(stage.gen[0].legs) == 3)
    assert (await stage.complete()).status == 429
    go_on.set()
    assert [answer.status for answer in await running] == [200] * 3


async def test_a_stored_response_is_followed_to_its_gen(stage):
    await stage.start_vllm(gen=TWO)

    async def lacks(request):
        return json_response({}, 404)

    stage.gen[0].answers = [lacks] * 9
    for _ in range(2):
        assert (await stage.post("/v1/responses", {"previous_response_id": "r"})).status == 200
    assert await stage.get("/v1/responses/r") == WHOLE
    assert not stage.ctx[0].legs


async def test_a_stored_response_is_found_on_a_gen_of_any_model(stage):
    servers = [{"models": ["a"]}, {"models": ["b"]}]
    await stage.start_vllm(servers, servers)
    stage.gen[0].answers = [json_response({}, 404)]
    assert await stage.get("/v1/responses/r") == WHOLE
    assert len(stage.gen[1].received) == 2


@pytest.mark.parametrize(
    ("renders", "path", "tokenized", "problem"),
    [
        (True, "/v1/messages", [9], None),
        (False, CHAT, [1, 2], None),
        (False, CHAT, [9], "/tokenize gave other tokens"),
        (False, "/v1/messages", [1, 2], "routed by load"),
    ],
)
async def test_tokens_from_a_ctx_are_checked_and_never_reach_gen(
    stage, renders, path, tokenized, problem
):
    await stage.start_vllm([{"renders": renders}], [{"renders": False}], **BY_CACHE)
    stage.ctx[0].tokens["/tokenize"] = tokenized
    body = {"messages": [{"role": "user", "content": "Steps:\n\n1. go"}]}

    await stage.post(path, body)

    assert stage.ctx[0].legs[0]["messages"] == body["messages"]
    assert ("prompt_token_ids" in stage.ctx[0].legs[0]["kv_transfer_params"]) == renders
    assert json.loads(stage.gen[0].legs[0].body).keys() == {"messages", "kv_transfer_params"}
    assert b"token_ids" not in stage.gen[0].legs[0].body
    info = await stage.get("/cluster_info?details=1")
    assert problem in str(info["warnings"]) if problem else "problem" not in info["routing"]["ctx"]


async def test_each_data_parallel_rank_gets_requests_of_its_own(stage):
    await stage.start_vllm(side_ports=False, generation_servers={"data_parallel_size": 2})
    rank = "X-data-parallel-rank"

    for _ in range(4):
        await stage.complete(headers={rank: "7"})

    assert sorted(leg.headers[rank] for leg in stage.gen[0].legs) == ["0", "0", "1", "1"]


async def test_it_stops_while_a_check_of_health_is_open(stage):
    await stage.start_vllm()
    asked = asyncio.Event()

    async def never_answer(http):
        del stage.gen[0].health  # later checks are answered
        asked.set()
        await hang(http)

    stage.gen[0].health = never_answer
    await asked.wait()
    stage.stop.set()

    assert (await asyncio.wait([stage.running], timeout=10))[0]
