"""Tenants and priorities, through a coordinator in front of scripted workers of each engine."""

import asyncio
import json
from collections import Counter

import pytest

from kvrelay.core.network import bearer
from tests.coordinator.stage import hang, until

OPERATORS = "cluster_info", "perf_metrics", "outcomes", "failures", "metrics", "tenants", "faults"
ONE_AT_A_TIME = {"max_batch_size": 1, "max_queue_size": 7}
RUNNING = 4  # a batch, its successor, and two for the one ctx
CHAT = [{"role": "user", "content": "hello"}]


@pytest.fixture(params=["kvrelay", "vllm"])
def engine(request, stage):
    stage.engine = request.param


@pytest.fixture
def tenants(stage, monkeypatch):
    """Makes the section. Each tenant's key is its name."""

    def make(**own):
        for name in own:
            monkeypatch.setenv(f"KEY_OF_{name}", name)
        return {name: {"api_key_env": f"KEY_OF_{name}"} | each for name, each in own.items()}

    async def get(path):
        async with stage.session.get(path, headers=bearer("root")) as response:
            return await (response.text() if path == "/metrics" else response.json())

    monkeypatch.setenv("KVRELAY_API_KEY", "root")
    stage.get = get
    return make


class Traffic:
    """Each request has one token as its name. The gen holds them all until `finish`."""

    def __init__(self, stage):
        self.stage, self.tasks, self.go_on = stage, {}, asyncio.Event()
        stage.gen[0].script[0] = lambda job: self.go_on.wait()

    async def send(self, names, key="root", **fields):
        for name in names:
            headers = bearer(key) | {"X-Request-Id": str(name)}
            task = asyncio.create_task(self.stage.complete([name], headers, **fields))
            self.tasks[name] = task

            async def has_arrived(task=task, name=name):
                return task.done() or str(name) in await self._seen()

            await until(has_arrived)

    async def _seen(self):
        return {each["request_id"] for each in await self.stage.get("/perf_metrics?running=1")}

    async def finish(self):
        """The requests that got 429."""
        self.go_on.set()
        statuses = {name: (await task).status for name, task in self.tasks.items()}
        assert set(statuses.values()) <= {200, 429}
        return [name for name, status in statuses.items() if status == 429]

    def order(self):
        """In which those that waited left the queue."""
        return [int(name) for name in self.stage.ctx[0].request_ids[RUNNING:]]


@pytest.mark.parametrize("secret", ["", "the secret"])
async def test_a_tenants_key_opens_the_clients_routes_alone(stage, tenants, monkeypatch, secret):
    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", secret)
    await stage.start(tenants=tenants(a={}))

    async def status(path, headers):
        async with stage.session.get(path, headers=headers) as response:
            return response.status

    for path in *OPERATORS, "scrape_targets":
        assert [await status(f"/{path}", bearer(key)) for key in (None, "a")] == [401, 401]
        assert await status(f"/{path}", bearer(secret or "root")) == 200
    for headers in bearer("a"), {"X-Api-Key": "a"}, bearer("root"), bearer(secret or "a"):
        assert await status("/v1/models", headers) == 200
    for key in None, "b", "é":
        assert (await stage.complete(headers=bearer(key))).status == 401


async def test_with_tenants_an_operators_route_is_closed_though_no_key_is_set(
    stage, tenants, monkeypatch
):
    section = tenants(a={})
    monkeypatch.delenv("KVRELAY_API_KEY")
    monkeypatch.setattr(stage, "sees", lambda *_: asyncio.sleep(0))
    await stage.start(tenants=section)
    for path in OPERATORS:
        for key in None, "a":
            async with stage.session.get(f"/{path}", headers=bearer(key)) as response:
                assert response.status == 401


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "hello"}),
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/chat/completions", {"messages": CHAT}),
        ("/v1/chat/completions/batch", {"messages": [CHAT]}),
        ("/v1/messages", {"messages": CHAT}),
        ("/v1/responses", {"input": "hello", "stop": ["x"]}),
        ("/inference/v1/generate", {"token_ids": [1, 2]}),
    ],
)
async def test_no_salt_that_a_client_gives_reaches_another_tenants_cache(
    stage, tenants, path, body
):
    router = {"router": {"type": "kv_cache_aware"}}
    await stage.start_vllm(tenants=tenants(a={}, b={}), context_servers=router)

    async def salt(key, **fields):
        for worker in stage.ctx + stage.gen:
            worker.received.clear()
        assert (await stage.post(path, body | fields, headers=bearer(key))).status == 200
        [only] = {sent["cache_salt"] for w in stage.ctx + stage.gen for sent in w.received}
        return only

    of_a = await salt("a")
    others = [await salt(key, cache_salt=given) for key in ("b", "root") for given in (None, of_a)]
    own = [await salt("a", cache_salt=given) for given in ("", "x", "x" * 2000)]
    assert len({of_a, *others, *own}) == 8
    assert await salt("a", cache_salt=None) == of_a


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("priority", value) for value in ("high", 1.5, 2**63, [1])),
        *((name, 5) for name in ("cache_salt", "request_id", "previous_response_id")),
    ],
)
async def test_a_field_that_must_be_rewritten_and_cannot_be_is_refused(
    stage, tenants, field, value
):
    await stage.start_vllm(tenants=tenants(a={}))
    answer = await stage.post("/v1/responses", {"input": "x", field: value}, headers=bearer("a"))
    assert (answer.status, answer.error["message"].split()[0]) == (400, field)
    assert not stage.gen[0].received


async def test_without_tenants_a_request_passes_as_it_was_sent(stage):
    await stage.start_vllm()
    for priority in "high", -5:
        assert (await stage.complete(priority=priority, cache_salt="mine")).status == 200
        sent = stage.gen[0].legs[-1]
        assert (sent["priority"], sent["cache_salt"]) == (priority, "mine")
    assert [each["priority"] for each in await stage.get("/perf_metrics")] == [0, -5]
    assert await stage.get("/tenants") == {}
    assert "tenant" not in await stage.get("/metrics")


@pytest.mark.parametrize(
    ("field", "header", "expected"),
    [(None, None, 5), (-9, None, 5), (7, None, 7), ("8", None, 8), (7, "-9", 5), (None, "6", 6)],
)
async def test_vllm_gets_no_priority_past_the_tenants_bound(
    stage, tenants, field, header, expected
):
    await stage.start_vllm(tenants=tenants(a={"priority": 5}))
    headers = bearer("a") | ({"x-vllm-priority": header} if header else {})
    await stage.complete(headers=headers, priority=field)
    for [leg] in stage.ctx[0].legs, stage.gen[0].legs:
        assert leg["priority"] == expected
        assert leg.headers.getall("X-Vllm-Priority") == [str(expected)]


async def test_a_stream_that_is_counted_by_its_chunks_gets_one_for_each_token(stage, tenants):
    await stage.start_vllm(tenants=tenants(a={}))
    asked, legs = {"stream_interval": 50}, stage.gen[0].received
    for options, expected in (None, None), ({"include_usage": True}, 50):
        streamed = {"stream": True, "stream_options": options}
        await stage.complete(headers=bearer("a"), **streamed, **asked)
        body = streamed | {"token_ids": [1], "sampling_params": asked}
        await stage.post("/inference/v1/generate", body, headers=bearer("a"))
        assert legs[-2]["stream_interval"] == expected
        assert legs[-1]["sampling_params"] == {"stream_interval": expected}


async def test_a_stored_response_has_a_name_that_only_its_tenant_can_spell(stage, tenants):
    await stage.start_vllm(tenants=tenants(a={}, b={}))
    legs = stage.gen[0].received

    async def create(key, **fields):
        await stage.post("/v1/responses", {"input": "x", "stop": "x"} | fields, headers=bearer(key))
        return legs[-1]

    async def target(key, method, path):
        await stage.answer(stage.session.request(method, path, headers=bearer(key)))
        return legs[-1].target

    stored = (await create("a"))["request_id"]
    assert (await create("a"))["request_id"] != stored
    for key, is_own in ("a", True), ("b", False):
        for field in "request_id", "previous_response_id":
            assert ((await create(key, **{field: stored}))[field] == stored) == is_own
        for method, rest in ("GET", "?stream=false"), ("POST", "/cancel"):
            sent = await target(key, method, path := f"/v1/responses/{stored}{rest}")
            assert sent.endswith(stored + rest)
            assert (sent == path) == is_own


async def test_media_that_a_client_names_is_its_tenants_own(stage, tenants):
    await stage.start_vllm(tenants=tenants(a={}, b={}))
    part = {"type": "image_url", "image_url": None, "uuid": "logo"}
    body = json.dumps({"messages": [{"role": "user", "uuid": "kept", "content": [part]}]})
    for key, spelling in ("a", "uuid"), ("a", r"\u0075uid"), ("b", "uuid"):
        data = body.replace("uuid", spelling)
        await stage.answer(
            stage.session.post("/v1/chat/completions", data=data, headers=bearer(key))
        )
    messages = [leg["messages"][0] for leg in stage.gen[0].legs]
    first, again, other = (message["content"][0]["uuid"] for message in messages)
    assert first == again != other
    assert {message["uuid"] for message in messages} == {"kept"}

    body = {"token_ids": [1], "features": {"mm_hashes": {"image": [first]}}}
    assert (await stage.post("/inference/v1/generate", body, headers=bearer("b"))).status == 400


@pytest.mark.parametrize("router", ["round_robin", "kv_cache_aware"])
async def test_without_tenants_the_least_urgent_waits_longest_and_gets_the_429(
    stage, engine, router
):
    await stage.start(gen=[ONE_AT_A_TIME], context_servers={"router": {"type": router}})
    traffic = Traffic(stage)
    await traffic.send(range(RUNNING + 3))
    await traffic.send([10, 11], priority=1)
    await traffic.send([20, 21], priority=-1)
    await traffic.send([30], priority=-2)
    assert await traffic.finish() == [10, 11]
    assert traffic.order() == [4, 5, 30, 20, 21, 6]  # the first two take the reserve


@pytest.mark.parametrize(
    ("gen", "limit"),
    [({"max_queue_size": 99}, RUNNING + 4), ({"max_queue_size": 3}, 8192), ({}, 8192)],
    ids=["of the process", "of a gen that queues next to nothing", "of the queue"],
)
async def test_a_flood_that_has_reached_a_limit_keeps_no_other_tenant_out(
    stage, tenants, gen, limit
):
    section = tenants(batch={"priority": 1}, urgent={}, peer={"priority": 1})
    await stage.start(gen=[ONE_AT_A_TIME | gen], tenants=section, max_concurrent_requests=limit)
    traffic = Traffic(stage)
    await traffic.send(range(10), "batch", priority=-5)
    await traffic.send([20], "peer")
    await traffic.send([30], "urgent")
    assert await traffic.finish() == [6, 7, 8, 9]
    assert traffic.order() == [30, 4, 20, 5]


async def test_at_its_own_limit_a_tenant_displaces_only_its_own(stage, tenants):
    section = tenants(a={"max_concurrent_requests": 2}, b={})
    await stage.start(gen=[ONE_AT_A_TIME], tenants=section)
    traffic = Traffic(stage)
    await traffic.send(range(RUNNING + 1), "b", priority=9)
    await traffic.send([5, 6], "b")  # which take the reserve
    await traffic.send([10, 11, 12], "a", priority=1)
    await traffic.send([13], "a")
    report = (await stage.get("/tenants"))["a"]
    assert (report["open"], report["queued"]) == (2, 2)
    assert await traffic.finish() == [11, 12]
    assert "tenant a may have 2" in traffic.tasks[12].result().error["message"]
    assert (await stage.complete(headers=bearer("a"))).status == 200


async def test_tenants_take_turns_by_their_tokens(stage, engine, tenants):
    await stage.start(gen=[{"max_batch_size": 1}], tenants=tenants(long={}, short={"weight": 2}))
    sizes = {"long": 60, "short": 16}
    for name, size in sizes.items():
        await stage.complete([1] * size, bearer(name))
    traffic = Traffic(stage)
    flood = [
        asyncio.create_task(stage.complete([1] * size, bearer(name) | {"X-Request-Id": name}))
        for name, size in sizes.items()
        for _ in range(50)
    ]

    async def all_are_open():
        return sum(each["open"] for each in (await stage.get("/tenants")).values()) == 100

    await until(all_are_open)
    traffic.go_on.set()
    await asyncio.gather(*flood)
    turns = Counter(stage.ctx[0].request_ids[2 + RUNNING :][:45])
    assert turns["long"] == pytest.approx(45 / (1 + 2 * 64 / 20), abs=1.5)


async def test_requests_tokens_and_waits_are_counted_by_tenant(stage, engine, tenants):
    await stage.start(tenants=tenants(a={}, b={}))
    await stage.complete([1, 2, 3], bearer("a"))
    await stage.complete([1, 2, 3], bearer("a"), stream=True)  # of which vLLM gives no counts
    await stage.complete([1, 2, 3], bearer("a"), priority="high")
    stage.gen[0].script[2] = hang
    async with stage.send([1] * 40, bearer("b"), stream=True) as leaving:
        for _ in range(2):
            await leaving.content.readuntil(b"\n\n")

    async def has_left():
        return (await stage.get("/tenants"))["b"]["open"] == 0

    await until(has_left)
    metrics = await stage.get("/metrics")
    for line in (
        'requests_total{outcome="ok",tenant="a"} 2.0',
        'requests_total{outcome="invalid_request",tenant="a"} 1.0',
        'requests_total{outcome="cancelled",tenant="b"} 1.0',
        'tokens_total{kind="prompt",tenant="a"} 6.0',
        'tokens_total{kind="completion",tenant="a"} 8.0',
        'tokens_total{kind="completion",tenant="b"} 2.0',
        'queue_seconds_bucket{le="0.001",tenant="a"} 2.0',
    ):
        assert f"kvrelay_coordinator_tenant_{line}" in metrics
    assert [each["tenant"] for each in await stage.get("/perf_metrics")] == ["a", "a", "b"]
