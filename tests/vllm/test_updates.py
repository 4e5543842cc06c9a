"""Servers are paused and given other weights, and each answer comes wholly from one version."""

import shutil
import time
from importlib.metadata import version

import pytest

from kvrelay.core.events import HEARTBEAT_SECONDS
from kvrelay.testing import default_model, wait_until
from tests.deployment.traffic import steady_traffic
from tests.vllm.layouts import flags
from tests.vllm.servers import BLOCK, fresh_prompt, kvrelay, pair
from tests.vllm.updates import (
    WITH_ADAPTERS,
    WITH_YARN,
    load_adapter,
    reload_weights,
    unload_adapter,
    update,
    write_adapter,
)

pytestmark = pytest.mark.usefixtures("shared_card")
LONG = {"max_tokens": 900, "stream": True}


@pytest.fixture(scope="module")
def old():
    return default_model(head_dim=64)


@pytest.fixture(scope="module")
def new():
    return default_model(head_dim=64, seed=1)


@pytest.fixture(scope="module")
def servers(old, tmp_path_factory):
    """gen has the same weights at another path, and settings that leave its KV as it is."""
    copy = shutil.copytree(old, tmp_path_factory.mktemp("copy") / "model")
    harmless = '--hf-overrides={"max_position_embeddings": 8192}', "--max-logprobs=30"
    gen = {"model": str(copy), "max_seq_len": 2048, **flags(*WITH_ADAPTERS, *harmless)}
    by_cache = {"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}}
    shared = {"model": str(old), "served_model_name": "base", "context_servers": by_cache}
    with pair(flags(*WITH_ADAPTERS), gen, **shared) as cluster:
        yield cluster


@pytest.fixture
def cluster(servers, old):
    yield servers
    servers.clear_faults()
    for server in servers.workers:
        update(server, old, "mode=abort")
    time.sleep(2 * HEARTBEAT_SECONDS)  # or the next test's coordinator may not know of that pause
    wait_until(lambda: is_paired(servers), "the servers to pair again")
    servers.wait_clean()


def is_paired(cluster):
    return all(m["state"] == "serving" and not m["problem"] for m in cluster.members())


def handed_off(cluster):
    return cluster.gen[0].stats()["transfers"]["completed"]


def versions(cluster):
    return [member["weights"] for member in cluster.members()]


@pytest.mark.parametrize("first", [0, 1], ids=["ctx first", "gen first"])
def test_a_prompt_sent_between_the_turns_is_right_then_and_afterwards(cluster, new, first):
    prompt, gen, before = fresh_prompt(5 * BLOCK), cluster.gen[0], handed_off(cluster)
    at_first = cluster.complete(prompt).tokens
    assert handed_off(cluster) == before + 1

    update(cluster.workers[first], new)
    assert cluster.complete(prompt).tokens == gen.complete(prompt, cache_salt="alone").tokens
    wait_until(lambda: len(set(versions(cluster))) == 2)
    shown = " ".join(kvrelay("status", "--url", cluster.url))
    assert all(version in shown for version in versions(cluster))
    update(cluster.workers[1 - first], new)

    wait_until(lambda: len(set(versions(cluster))) == 1 and is_paired(cluster))
    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens != at_first
    assert cluster.coordinator.get("/perf_metrics").body[-1]["ctx"], "it is handed off again"


@pytest.mark.parametrize("pause", ["mode=wait", "mode=abort"])
def test_a_rolling_update_under_load_needs_no_retries_and_fails_no_request(cluster, new, pause):
    prompts, answers = [fresh_prompt(70 + n) for n in range(4)], []
    right = {tuple(cluster.reference(prompt).tokens) for prompt in prompts}

    def ask():
        answers.append(tuple(cluster.complete(prompts[len(answers) % 4]).tokens))

    with steady_traffic(ask) as traffic:
        for server in cluster.workers:
            traffic.wait_for(10)
            update(server, new, pause)
        traffic.wait_for(10)

    right |= {tuple(cluster.reference(prompt).tokens) for prompt in prompts}
    assert set(answers) == right


def test_a_ticket_from_before_an_update_is_refused(cluster, new):
    ticket = cluster.context_only(prompt := fresh_prompt(100))
    update(cluster.gen[0], new)

    assert cluster.generation_only(prompt, ticket).status == 500
    assert "other weights" in cluster.gen[0].log()


def test_a_cache_that_outlives_an_update_stays_on_its_server(cluster, new):
    ctx, gen = cluster.workers
    cluster.complete(prompt := fresh_prompt(5 * BLOCK)).ok()
    reload_weights(ctx, new)
    update(gen, new)

    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
    wait_until(lambda: "with a cache from" in versions(cluster)[0])
    ctx.post("/reset_prefix_cache").ok()
    wait_until(lambda: is_paired(cluster))


def test_weights_that_are_written_directly_get_a_version_of_their_own(servers):
    ctx = servers.ctx[0]
    ctx.post("/pause").ok()
    ctx.post("/weight_checker", {"action": "reset"}).ok()
    ctx.post("/resume").ok()
    wait_until(lambda: len(set(versions(servers))) == 2)
    prompt = fresh_prompt(100)
    assert servers.complete(prompt).tokens == servers.gen[0].complete(prompt).tokens

    ctx.restart()
    wait_until(lambda: is_paired(servers))


def test_a_worker_that_restarts_on_the_old_weights_is_not_paired(cluster, new):
    ctx, gen = cluster.workers
    for server in ctx, gen:
        update(server, new)
    ctx.restart()
    cluster.wait_in_rotation(ctx)

    prompt = fresh_prompt(100)
    assert cluster.complete(prompt).tokens == gen.complete(prompt, cache_salt="alone").tokens
    assert "the version of the weights differs" in cluster.members()[0]["problem"]


def test_an_adapter_is_known_by_its_content_and_not_by_its_path(cluster, tmp_path):
    def answer_is_gens(name):
        prompt, before = fresh_prompt(100), handed_off(cluster)
        alone = gen.complete(prompt, model=name, cache_salt="alone").tokens
        assert cluster.complete(prompt, model=name).tokens == alone
        return handed_off(cluster) - before

    (ctx, gen), layers = cluster.workers, ["model.layers.0", "model.layers.1"]
    for seed, server in enumerate(cluster.workers):
        load_adapter(server, "changed", write_adapter(tmp_path / "one", layers, 64, 128, seed))
    assert answer_is_gens("changed") == 0
    for server in ctx, gen:
        load_adapter(server, "copied", write_adapter(tmp_path / server.name, layers, 64, 128, 7))
    assert answer_is_gens("copied") == 1

    for name in "changed", "copied":
        for server in ctx, gen:
            unload_adapter(server, name)
    cluster.coordinator.get("/v1/models")
    assert cluster.complete("a", model="copied").status == 404


@pytest.mark.skipif(version("vllm") >= "0.36", reason="it refuses requests while it is paused")
def test_both_servers_can_be_paused_while_a_request_is_between_them(cluster):
    (ctx, gen), prompt = cluster.workers, fresh_prompt(100)
    params = {"do_remote_prefill": True, "tickets": [cluster.context_only(prompt)]}
    gen.post("/pause").ok()
    between = gen.send(prompt, kv_transfer_params=params)
    wait_until(lambda: cluster.members()[1]["load"]["requests"])

    ctx.post("/pause", timeout=20).ok()

    wait_until(lambda: [member["state"] for member in cluster.members()] == ["paused"] * 2)
    waiting = cluster.coordinator.send(prompt)
    assert cluster.coordinator.is_healthy()
    for server in gen, ctx:
        server.post("/resume").ok()
    assert between.reply().tokens == waiting.reply().tokens == cluster.reference(prompt).tokens


@pytest.mark.parametrize("stream", [False, True])
def test_an_abort_on_the_decoder_gives_the_tokens_so_far(cluster, stream):
    gen, prompt = cluster.gen[0], fresh_prompt(40)
    call = cluster.coordinator.send(prompt, **LONG | {"stream": stream}, request_id="mine")
    wait_until(lambda: handed_off(cluster) and gen.stats()["blocks"]["active"] > 2)

    gen.post("/abort_requests", {}).ok()

    reply = call.reply()
    assert (reply.finish_reason, reply.attempts) == ("abort", 1)
    assert reply.tokens[:8] == cluster.reference(prompt).tokens
    assert len(reply.tokens) < LONG["max_tokens"]


@pytest.mark.parametrize("changes", [False, True])
def test_a_stream_outlasts_a_pause_but_not_its_weights(cluster, old, new, changes):
    fields = LONG | {
        "max_tokens": 300,
        "logit_bias": {"120": 100},
    }  # beyond any rounding
    call = cluster.coordinator.send(fresh_prompt(40), **fields)
    next(call.events())

    update(cluster.gen[0], new if changes else old, "mode=abort")

    reply = call.reply()
    assert reply.finish_reason == ("abort" if changes else "length")
    assert (len(reply.tokens) < 300) == changes
    assert reply.events[-1] == "[DONE]"


def test_only_health_is_open(cluster):
    gen, nobody = cluster.gen[0], {"Authorization": ""}
    for path in "/invocations", "/tokenize", "/pause", "/collective_rpc", "/v1/completions":
        assert gen.post(path, {"prompt": "a"}, headers=nobody).status == 401
    for path, status in ("/metrics", 401), ("/version", 401), ("/health", 200):
        assert gen.get(path, headers=nobody).status == status


LONG_ROPE = {
    "family": "phi3",
    "hidden_size": 256,
    "original_max_position_embeddings": 1024,
    "rope_parameters": {
        "rope_type": "longrope",
        "short_factor": [1.0] * 32,
        "long_factor": [4.0] * 32,
        "original_max_position_embeddings": 1024,
    },
}


@pytest.mark.parametrize(
    ("model", "gen", "field"),
    [
        ({}, flags(WITH_YARN), "rope_type differs"),
        (LONG_ROPE, {"max_seq_len": 2048}, "max_model_len"),
    ],
    ids=["YaRN", "LongRoPE"],
)
def test_settings_that_shape_kv_are_refused_by_name(model, gen, field):
    cluster = pair(gen=gen, model=str(default_model(head_dim=64, **model)))
    try:
        for server in cluster.servers:
            server.start()
        cluster.wait_in_rotation(*cluster.workers, timeout=900)

        refusal = cluster.complete(prompt := fresh_prompt(100))

        assert (refusal.status, field in refusal.error["message"]) == (503, True), refusal
        assert cluster.generation_only(prompt, cluster.context_only(prompt)).status == 500
    finally:
        cluster.stop()
