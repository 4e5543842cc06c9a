"""A stream that is cut at any event goes on as if it had not been, for each kind of request."""

import json
import random

import pytest

from kvrelay.testing import wait_until
from tests.vllm import assistant
from tests.vllm.cutter import Cutter
from tests.vllm.kinds import KINDS, TAG, approximately, chat, content_of, counts_of, responses
from tests.vllm.servers import DEVICE, pair

pytestmark = pytest.mark.usefixtures("shared_card")
HAS_ADAPTERS = DEVICE == "cpu"  # on a GPU they need 16 bits, in which rounding changes answers
FOREIGN = {"allowed_token_ids": [0xC3, 0xA9, 0xE2, 0x82, 0xAC, 0x20], "max_tokens": 40}
STREAMS = {
    name: kind
    for name, kind in KINDS.items()
    if kind.status == 200 and kind.path != "/inference/v1/generate"
    if HAS_ADAPTERS or "adapter" not in name
} | {
    "split characters": chat(**FOREIGN, presence_penalty=2, frequency_penalty=2),
    "a stop string that never comes": chat(stop="a long stop string", max_tokens=40),
    "chat with logprobs": chat(logprobs=True, top_logprobs=2),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    flags = assistant.write_model(folder)
    own = {"engine_args": [flag for flag in flags if HAS_ADAPTERS or "lora" not in flag]}
    cluster = pair(
        own,
        own,
        model=str(folder / "model"),
        served_model_name=assistant.NAME,
        max_seq_len=2048,
        max_retries=3,
        dtype="float32",
        env={"VLLM_ENABLE_RESPONSES_API_STORE": "1"},
    )
    with cluster, Cutter(cluster.gen[0]).running() as cutter:
        cluster.coordinator.restart(generation_servers={"urls": [cutter.address]})
        wait_until(cluster.coordinator.is_healthy)
        yield cluster, cutter


def body_of(kind, tag, **changes):
    body = json.loads(json.dumps(kind.body).replace(TAG, tag)) | {"stream": True} | changes
    if kind.path.endswith("completions"):
        body["stream_options"] = {"include_usage": True}
    return body


def send(servers, kind, tag, cuts=(), **changes):
    cluster, cutter = servers
    cutter.cuts[:] = cuts
    reply = cluster.coordinator.post(kind.path, body_of(kind, tag, **changes)).ok()
    assert not cutter.cuts
    return reply


def usage_of(reply):
    """vLLM's count of reasoning tokens depends on which of them share a chunk."""
    details = dict.fromkeys(["completion_tokens_details", "output_tokens_details"])
    return counts_of(reply.events)[-1] | details


def values_of(name, value):
    if isinstance(value, list):
        return [found for item in value for found in values_of(name, item)]
    if not isinstance(value, dict):
        return []
    return [value[key] for key in value if key == name] + values_of(name, list(value.values()))


def pattern_of(name, reply):
    """Each value's number, in order of appearance, where a run of one value counts once."""
    values = values_of(name, reply.events)
    numbers = [list(dict.fromkeys(values)).index(value) for value in values]
    return [n for n, before in zip(numbers, [None, *numbers], strict=False) if n != before]


def test_two_new_servers_do_not_draw_with_the_same_noise(servers):
    """Among tokens that are much alike, the decoder's would then repeat the prefill server's."""
    cluster, noise = servers[0], {"temperature": 2, "max_tokens": 2}
    if any(worker.stats()["tokens"]["generated"] for worker in cluster.workers):
        pytest.skip("it must be the first test of these servers")

    pairs = [cluster.complete("a", model=assistant.NAME, **noise).ok().tokens for _ in range(40)]

    assert sum(first == second for first, second in pairs) < 5


@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_that_is_cut_equals_the_unbroken_one(servers, name):
    kind, rng = STREAMS[name], random.Random(name)
    tag = f"{rng.getrandbits(32):08x}"
    send(servers, kind, tag)  # from now on its prompt is cached
    unbroken = send(servers, kind, tag)
    events = len(unbroken.events) // 2 + 1  # under load, tokens share events

    for cuts in [[events], *(rng.choices(range(1, events + 1), k=2) for _ in range(2))]:
        resumed = send(servers, kind, tag, cuts)

        assert content_of(resumed) == approximately(content_of(unbroken)), cuts
        if "batch" not in name:  # whose count is that of whichever prompt answers first
            assert usage_of(resumed) == usage_of(unbroken)
        for field in "id", "item_id", "call_id", "created", "created_at":
            assert pattern_of(field, resumed) == pattern_of(field, unbroken), field
        numbers = values_of("sequence_number", resumed.events)
        assert numbers == list(range(len(numbers)))
    servers[0].wait_clean()


@pytest.mark.parametrize("name", ["text", "chat", "messages", "responses", "JSON schema"])
def test_a_sampled_stream_goes_on_from_what_its_client_has(servers, name):
    """A retry from the top would give other text, and so an error."""
    kind = STREAMS[name]
    limit = "max_output_tokens" if name == "responses" else "max_tokens"

    for _ in range(5):
        reply = send(servers, kind, "sampled", [6], temperature=1, **{limit: 60})

        usage = usage_of(reply)
        assert usage.get("completion_tokens", usage.get("output_tokens")) <= 60
        if name == "JSON schema":
            assert json.loads(reply.text).keys() == {"city", "warm"}


@pytest.mark.parametrize("fields", [{"max_tokens": 3}, {"logit_bias": {"256": 100}}])
def test_a_stream_that_lacks_only_its_end_gets_it(servers, fields):
    unbroken = send(servers, chat(**fields), "end")

    resumed = send(servers, chat(**fields), "end", [len(unbroken.events) - 2])

    assert content_of(resumed) == content_of(unbroken)


@pytest.mark.parametrize("name", ["chat", "messages", "messages with thinking", "responses"])
def test_a_stream_that_a_pause_aborts_goes_on_in_its_open_block(servers, name):
    (cluster, _), kind = servers, STREAMS[name]
    limit = "max_output_tokens" if name == "responses" else "max_tokens"
    for tag in map(str, range(50)):  # for a long answer, since messages have no `ignore_eos`
        unbroken = send(servers, kind, tag, **{limit: 200})
        if len(unbroken.events) > 80:
            break
    call = cluster.coordinator.call("POST", kind.path, body_of(kind, tag, **{limit: 200}))
    events = call.events()
    for _ in range(6):
        next(events)

    cluster.gen[0].post("/pause?mode=abort").ok()
    cluster.gen[0].post("/resume").ok()

    assert content_of(call.reply().ok()) == content_of(unbroken)
    assert cluster.coordinator.get("/perf_metrics").body[-1]["attempts"] == 2


def test_a_resumed_response_is_stored_under_the_id_that_its_client_has(servers):
    reply = send(servers, responses(store=True), "stored", [6], temperature=1)

    ended = reply.events[-1]["response"]
    stored = servers[0].coordinator.get(f"/v1/responses/{reply.events[0]['response']['id']}")
    assert values_of("text", stored.ok().body["output"]) == values_of("text", ended["output"])
