"""A serving team's traffic gets from the cluster what it gets from one plain vLLM server."""

import base64
import http.server
import json
import threading
import zlib
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from langchain_openai import ChatOpenAI

from kvrelay.testing import wait_until
from tests.vllm import assistant
from tests.vllm.assistant import KEY, NAME
from tests.vllm.kinds import (
    ASK,
    KINDS,
    TAG,
    TOOLS,
    USER,
    WEATHER,
    WHOLE_KINDS,
    approximately,
    content_of,
    counts_of,
    png,
    with_images,
)
from tests.vllm.servers import BLOCK, fresh_prompt, loaded_tokens

CASES = [(name, stream) for name in KINDS for stream in (False, True)]
CASES += [(name, False) for name in WHOLE_KINDS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("assistant")


@pytest.fixture(scope="module")
def servers(folder):
    with assistant.serving(folder) as servers:
        yield servers


@pytest.fixture
def team(servers):
    yield servers[0]
    servers[0].wait_clean()


@pytest.fixture
def plain(servers):
    return servers[1]


def route_by(cluster, policy):
    sections = {"context_servers", "generation_servers"}
    if cluster.coordinator.launch.config.context_servers.router.type != policy:
        cluster.coordinator.restart(**{name: {"router": {"type": policy}} for name in sections})
        cluster.wait_in_rotation(*cluster.workers)


def collected(gen):
    return gen.stats()["transfers"]["completed"]


@pytest.mark.parametrize(("name", "stream"), CASES)
@pytest.mark.parametrize("policy", ["round_robin", "load_balancing", "kv_cache_aware"])
def test_the_reply_is_a_plain_servers(team, plain, policy, name, stream):
    route_by(team, policy)
    kind, gen = (KINDS | WHOLE_KINDS)[name], team.gen[0]
    tag = f"{zlib.crc32(f'{policy} {name} {stream}'.encode()):08x}"
    body = json.loads(json.dumps(kind.body).replace(TAG, tag)) | {"stream": stream}
    if stream and kind.path.endswith(("completions", "generate")):
        body["stream_options"] = {"include_usage": True}
    before, loaded = gen.stats(), loaded_tokens(gen)

    ours, theirs = (server.post(kind.path, body) for server in (team.coordinator, plain))

    assert ours.status == theirs.status == kind.status, (ours, theirs)
    assert ours.headers["Content-Type"] == theirs.headers["Content-Type"]
    assert content_of(ours) == approximately(content_of(theirs))
    assert kind.shows in str(content_of(ours))
    assert kind.status != 200 or not ours.error
    wait_until(gen.is_clean)
    assert collected(gen) - before["transfers"]["completed"] == kind.loads
    if kind.loads:
        # It computes each loaded prompt's last token, and for a further choice the last block.
        further = kind.loads * (body.get("sampling_params", body).get("n", 1) - 1)
        prefilled = gen.stats()["tokens"]["prefilled"] - before["tokens"]["prefilled"]
        assert prefilled <= kind.loads + further * BLOCK
        wait_until(lambda: loaded_tokens(gen) > loaded, "vLLM to count the load")
    assert not team.coordinator.get("/cluster_info").body["routing"]["ctx"]["degraded"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", ["text", "batch", "chat", "messages", "responses", "tokens"])
@pytest.mark.parametrize("policy", ["round_robin", "kv_cache_aware"])
def test_every_count_is_a_plain_servers_for_a_new_prompt_and_a_cached_one(
    team, plain, policy, name, stream
):
    if name == "batch" and stream:
        pytest.skip("vLLM gives the count of whichever prompt answers first")
    route_by(team, policy)
    body = KINDS[name].body | {"stream": stream, "cache_salt": f"counts {policy} {name} {stream}"}
    if stream and name not in ("messages", "responses"):
        body["stream_options"] = {"include_usage": True}
    for _ in range(2):  # under round robin, the second ctx has nothing cached, and gen has
        ours, theirs = (s.post(KINDS[name].path, body).ok() for s in (team.coordinator, plain))
        assert counts_of([ours.body, ours.events]) == counts_of([theirs.body, theirs.events]) != []


@pytest.mark.parametrize("policy", ["round_robin", "kv_cache_aware"])
def test_an_image_whose_url_works_once(team, plain, policy):
    route_by(team, policy)
    fetches = []

    class Once(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetches.append(self.path)
            self.send_response(200 if len(fetches) == 1 else 410)
            self.end_headers()
            self.wfile.write(base64.b64decode(png("red")))

    inline = {"messages": with_images("red"), "temperature": 0, "max_tokens": 8}
    linked = json.loads(json.dumps(inline))
    with http.server.HTTPServer(("127.0.0.1", 0), Once) as images:
        threading.Thread(target=images.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{images.server_port}/red.png"
        linked["messages"][0]["content"][0]["image_url"]["url"] = url
        reply = team.coordinator.post("/v1/chat/completions", linked)
        images.shutdown()

    assert (reply.text, fetches) == (plain.post("/v1/chat/completions", inline).text, ["/red.png"])


def test_a_reply_has_the_id_that_its_body_gave(team):
    reply = team.coordinator.post(
        KINDS["tokens"].path, KINDS["tokens"].body | {"cache_salt": "id"}
    ).ok()
    assert reply.body["request_id"] == "generate-tokens-mine"


def test_adapters_and_images_do_change_this_models_answer(plain):
    def answer(model, colour):
        body = {"messages": with_images(colour), "model": model, "temperature": 0, "max_tokens": 12}
        return plain.post("/v1/chat/completions", body | {"return_token_ids": True}).tokens

    assert answer("sql", "red") != answer(NAME, "red") != answer(NAME, "blue")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/version", None),
        ("/v1/models", None),
        ("/v1/responses/resp_none", None),
        ("/tokenize", {"prompt": ASK, "return_token_strs": True}),
        ("/tokenize", {"messages": USER, "tools": TOOLS, "model": "sql"}),
        ("/tokenize", {"prompt": ASK, "model": "nobody"}),
        ("/detokenize", {"tokens": [104, 105, 257]}),
        ("/v1/messages/count_tokens", {"model": NAME, "messages": USER}),
        ("/v1/chat/completions/batch", {"messages": [USER] * 2, "temperature": 0, "max_tokens": 4}),
    ],
)
def test_the_other_routes_answer_as_vllm_does(team, plain, path, body):
    method = "POST" if body else "GET"
    ours, theirs = (s.call(method, path, body).reply() for s in (team.coordinator, plain))
    assert (ours.status, content_of(ours)) == (theirs.status, content_of(theirs))


def test_admin_routes_are_out_of_reach(team, folder):
    adapter = {"lora_name": "intruder", "lora_path": str(folder / "late")}
    for path in "/v1/load_lora_adapter", "/v1/responses/..%2Fload_lora_adapter/cancel":
        assert team.coordinator.post(path, adapter).code == "not_found"
    assert "intruder" not in str(team.gen[0].get("/v1/models").body)


def test_an_adapter_serves_as_soon_as_it_is_loaded(team, plain, folder):
    adapter = {"lora_name": "late", "lora_path": str(folder / "late")}
    expected = None
    assert team.complete(ASK, model="late").status == 404
    try:
        for servers, loads in ([plain, team.gen[0]], 0), (team.ctx[:1], 1):
            for server in servers:
                server.post("/v1/load_lora_adapter", adapter).ok()
            expected, before = plain.complete(ASK, model="late").tokens, collected(team.gen[0])
            assert team.complete(ASK, model="late").tokens == expected
            assert collected(team.gen[0]) - before == loads
    finally:
        for server in plain, *team.workers:
            server.post("/v1/unload_lora_adapter", adapter)
    assert team.complete(ASK, model="late").status == 404


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_prompt_goes_to_the_ctx_that_has_it(team, path):
    route_by(team, "kv_cache_aware")
    text = bytes(fresh_prompt(5 * BLOCK)).decode()
    if path == "/v1/chat/completions":  # they differ only in the image, or only in the adapter
        variants = [(NAME, "red"), (NAME, "blue"), ("sql", "blue"), ("sql", "red")]
        bodies = [{"model": m, "messages": with_images(c, text=text)} for m, c in variants]
    else:
        name = "messages" if path == "/v1/messages" else "input"
        prompt = {name: [{"role": "user", "content": text}]}
        bodies = [prompt | {"model": NAME}, prompt | {"model": "sql"}]
    bodies = [body | {"max_tokens": 1, "max_output_tokens": 1} for body in bodies]
    holders = [team.ctx[number % 2] for number in range(len(bodies))]
    indexed = sum(member["indexed_blocks"] for member in team.members())
    for ctx, body in zip(holders, bodies, strict=True):  # only its events can tell of it
        ctx.post(path, body).ok()

    def is_indexed():
        members = zip(team.members(), team.ctx, strict=False)
        return all(m["indexed_blocks"] == ctx.stats()["blocks"]["cached"] for m, ctx in members)

    wait_until(is_indexed, f"the index to grow from {indexed} blocks")
    for ctx, body in zip(holders, bodies, strict=True):
        for _ in range(2):  # taking turns would not pass
            team.coordinator.post(path, body).ok()
            assert team.coordinator.get("/perf_metrics").body[-1]["ctx"] in ctx.url


@pytest.mark.parametrize("name", ["chat", "messages", "responses"])
def test_a_failed_load_is_retried_before_a_stream_begins(team, plain, name):
    body = KINDS[name].body | {"stream": True, "cache_salt": f"retried {name}"}
    team.gen[0].inject("gen.pull", "error", count=1)

    ours = team.coordinator.post(KINDS[name].path, body)

    assert ours.attempts == 2
    assert content_of(ours) == content_of(plain.post(KINDS[name].path, body))


def test_the_request_id_reaches_both_servers(team):
    team.inject("ctx.send", "delay", ms=1, request_id="mine")
    reply = team.complete(fresh_prompt(40), request_id="mine")
    assert (reply.body["id"], reply.headers["X-Request-Id"]) == ("cmpl-mine", "mine")
    assert team.fired("ctx.send") == 1


def test_the_side_port_has_metrics(team):
    gen = team.gen[0]
    side_port = type(gen)("gen", "side port", gen.admin_url, gen.admin_url, gen.secret)
    expected = f'kvrelay_transfers_total{{outcome="completed"}} {collected(gen):.1f}'
    assert expected in side_port.get("/metrics").ok().body


class Weather(pydantic.BaseModel):
    """Look it up."""

    city: Literal["Paris", "Oslo"]
    warm: bool


def both(team, plain, use):
    """What `use` makes of the cluster, which must hand off, and of the plain server."""
    before = collected(team.gen[0])
    ours = use(team.url)
    assert collected(team.gen[0]) > before
    assert ours == use(plain.url)
    return ours


def test_openais_client(team, plain):
    def use(url):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
        usual = {"model": NAME, "temperature": 0}
        chat = usual | {"messages": USER, "max_tokens": 90}
        parsed = client.chat.completions.parse(response_format=Weather, **chat)
        named = {"type": "function", "function": {"name": "Weather"}}
        tool = openai.pydantic_function_tool(Weather)
        with client.chat.completions.stream(tools=[tool], tool_choice=named, **chat) as stream:
            call = stream.get_final_completion().choices[0].message.tool_calls[0]
        usual |= {"max_output_tokens": 60}
        first = client.responses.parse(input=ASK, text_format=Weather, **usual)
        followed = {"input": "And?", "previous_response_id": first.id, "text_format": Weather}
        with client.responses.stream(**followed, **usual) as stream:
            second = stream.get_final_response()
        assert client.responses.retrieve(first.id).output_text == first.output_text
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="nobody", prompt="a")
        message = parsed.choices[0].message
        return message.parsed, call.function.parsed_arguments, second.output_parsed

    assert all(isinstance(answer, Weather) for answer in both(team, plain, use))


def test_anthropics_client(team, plain):
    def use(url):
        client = anthropic.Anthropic(base_url=url, api_key=KEY)
        usual = {"model": NAME, "messages": USER, "max_tokens": 90}
        usual |= {"extra_body": {"temperature": 0}}
        text = client.messages.create(**usual).content[0].text
        tools = [{"name": "weather", "input_schema": WEATHER, "strict": True}]
        forced = {"type": "tool", "name": "weather"}
        with client.messages.stream(tools=tools, tool_choice=forced, **usual) as stream:
            call = stream.get_final_message().content[-1]
        count = client.messages.count_tokens(model=NAME, messages=USER).input_tokens
        return Weather(**call.input), text, count

    both(team, plain, use)
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(base_url=team.url, api_key="wrong").models.list()


def test_langchain(team, plain):
    def use(url):
        model = ChatOpenAI(
            model=NAME, base_url=f"{url}/v1", api_key=KEY, temperature=0, max_tokens=90
        )
        # Unless it is strict, a random model writes anything for the arguments.
        bound = model.bind_tools([Weather], tool_choice="Weather", strict=True)
        [call] = bound.invoke(ASK).tool_calls
        structured = [
            model.with_structured_output(Weather, method=method, strict=True).invoke(ASK)
            for method in ("json_schema", "function_calling")
        ]
        return Weather(**call["args"]), *structured

    assert all(isinstance(answer, Weather) for answer in both(team, plain, use))


def test_two_models_behind_one_endpoint(team, plain, cluster):
    """`cluster` has another model, with other weights and another layout."""
    other = cluster.gen[0].get("/v1/models").body["data"][0]["id"]
    own = {
        name: {"urls": section.urls, "admin_urls": section.admin_urls}
        for name in ("context_servers", "generation_servers")
        for section in [getattr(team.config, name)]
    }
    joined = {
        name: {
            key: urls + getattr(getattr(cluster.config, name), key) for key, urls in lists.items()
        }
        for name, lists in own.items()
    }
    team.coordinator.restart(**joined)
    try:
        team.wait_in_rotation(*team.workers, cluster.ctx[0], cluster.gen[0])
        prompt, before = fresh_prompt(70), [collected(c.gen[0]) for c in (team, cluster)]

        answers = [team.complete(prompt, model=model).tokens for model in (NAME, "sql", other)]

        alone = [plain.complete(prompt, model=model).tokens for model in (NAME, "sql")]
        assert answers == [*alone, cluster.reference(prompt).tokens]
        assert [collected(c.gen[0]) for c in (team, cluster)] == [before[0] + 2, before[1] + 1]
        listed = team.coordinator.get("/v1/models").body["data"]
        assert {card["id"] for card in listed} == {NAME, "sql", other}
        assert team.complete(prompt, model="nobody").status == 404
    finally:
        team.coordinator.restart(**own)
