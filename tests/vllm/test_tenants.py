"""Two tenants on real vLLM servers, behind two coordinator processes."""

import uuid

import pytest

from kvrelay.core.network import bearer
from tests.vllm.assistant import NAME, write_model
from tests.vllm.kinds import with_images
from tests.vllm.servers import metric, vllm_cluster

RESPONSES = "/v1/responses"


def said(text):
    return [{"role": "user", "content": text}]


ROUTES = {
    "completion": ("/v1/completions", lambda text: {"prompt": text, "max_tokens": 2}),
    "prompts": ("/v1/completions", lambda text: {"prompt": [text, text[::-1]], "max_tokens": 2}),
    "chat": ("/v1/chat/completions", lambda text: {"messages": said(text), "max_tokens": 2}),
    "image": (
        "/v1/chat/completions",
        lambda text: {"messages": with_images("red", text=text), "max_tokens": 2},
    ),
    "chats": (
        "/v1/chat/completions/batch",
        lambda text: {"messages": [said(text)], "max_tokens": 2},
    ),
    "message": ("/v1/messages", lambda text: {"messages": said(text), "max_tokens": 2}),
    "response": (RESPONSES, lambda text: {"input": text, "max_output_tokens": 2}),
    "tokens": (
        "/inference/v1/generate",
        lambda text: {"token_ids": list(text.encode()), "sampling_params": {"max_tokens": 2}},
    ),
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    with vllm_cluster(
        {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "A": "a", "B": "b"},
        tenants={"a": {"api_key_env": "A", "priority": -1}, "b": {"api_key_env": "B"}},
        num_workers=2,
        context_servers={"router": {"type": "kv_cache_aware"}},
        engine_args=[*write_model(folder), "--scheduling-policy=priority", "--enable-scale-out"],
        model=str(folder / "model"),
        served_model_name=NAME,
        max_retries=0,
    ) as cluster:
        yield cluster
        cluster.wait_clean()


def post(cluster, key, path, body=None):
    return cluster.coordinator.post(path, body and {"model": NAME} | body, headers=bearer(key))


@pytest.mark.parametrize("route", ROUTES)
def test_a_tenant_finds_its_own_prompt_cached_and_never_anothers(shared, route):
    path, body_of = ROUTES[route]
    body = body_of(uuid.uuid4().hex * 4)

    def has_hit(key):
        before = sum(metric(worker, "prefix_cache_hits_total") for worker in shared.workers)
        post(shared, key, path, body).ok()
        return sum(metric(worker, "prefix_cache_hits_total") for worker in shared.workers) > before

    assert [has_hit(key) for key in "aabb"] == [False, True, False, True]


@pytest.mark.parametrize("background", [False, True])
def test_a_stored_response_is_its_tenants_alone(shared, background):
    ask = {"input": "a secret", "max_output_tokens": 2}
    stored = post(shared, "a", RESPONSES, ask | {"background": background}).ok().body["id"]

    def read(key):
        return shared.coordinator.get(f"{RESPONSES}/{stored}", headers=bearer(key))

    goes_on = ask | {"previous_response_id": stored}
    assert read("b").status == 404
    assert post(shared, "b", RESPONSES, goes_on).status == 404
    assert post(shared, "b", f"{RESPONSES}/{stored}/cancel").status == 404
    post(shared, "b", RESPONSES, ask | {"request_id": stored, "instructions": "overwritten"}).ok()
    assert read("a").ok().body["instructions"] is None
    post(shared, "a", RESPONSES, goes_on).ok()


def test_an_image_cannot_be_had_by_another_tenants_name_for_it(shared):
    def answer(key, colour, name):
        messages = with_images(colour)
        messages[0]["content"][0] |= {"uuid": name} if name else {}
        body = {"messages": messages, "temperature": 0, "max_tokens": 12}
        return post(shared, key, "/v1/chat/completions", body).text

    red, blue = (answer("b", colour, None) for colour in ("red", "blue"))
    assert red != blue
    assert answer("a", "red", "logo") == answer("a", "blue", "logo") == red  # vLLM goes by the name
    assert answer("b", "blue", "logo") == blue


@pytest.mark.parametrize("options", [{}, {"stream_options": {"include_usage": True}}])
def test_a_streams_tokens_are_counted(shared, options):
    def counts():
        report = shared.coordinator.get("/tenants").ok().body["b"]
        return report["prompt_tokens"], report["completion_tokens"]

    before = counts()
    body = {"prompt": [*range(50)], "max_tokens": 40, "ignore_eos": True, "stream_interval": 20}
    post(shared, "b", "/v1/completions", body | options | {"stream": True}).ok()
    prompt, completion = (now - then for now, then in zip(counts(), before, strict=True))
    assert prompt == 50
    assert completion == 40 if options else 10 < completion <= 40  # vLLM may join some chunks
