"""Workers under vLLM's `kv_transfer_params`, and behind its real router where that is installed."""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from kvrelay.launch.host import reserve_port
from kvrelay.testing import Cluster, Server, wait_until
from kvrelay.testing.client import UNREACHABLE
from kvrelay.testing.models import tiny_model

SAMPLED = {"temperature": 1, "seed": 3}
PROMPTS = [
    "a",
    "b" * 32,
    "c" * 33,
    "Longer than the window, and than two blocks of thirty-two tokens.",
]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = tiny_model(tmp_path_factory.mktemp("model"), "gemma")
    with Cluster(model=model, cache_transceiver_config={"kv_transfer_timeout_ms": 2000}) as cluster:
        yield cluster


def prefill(cluster, prompt, **fields):
    params = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
    reply = cluster.ctx[0].complete(prompt, max_tokens=1, kv_transfer_params=params, **fields)
    return reply.ok().body["kv_transfer_params"]


@pytest.mark.parametrize("prompt", PROMPTS)
def test_gen_samples_the_first_token_itself(cluster, prompt):
    gen, expected = cluster.gen[0], cluster.reference(prompt, **SAMPLED).tokens
    for _ in range(2):  # the second time, gen has the blocks already
        before = gen.stats()["tokens"]["prefilled"]
        params = prefill(cluster, prompt, logit_bias={expected[0]: -100})
        assert gen.complete(prompt, kv_transfer_params=params, **SAMPLED).tokens == expected
        assert gen.stats()["tokens"]["prefilled"] == before + 1
    cluster.wait_clean()


def test_a_request_that_is_abandoned_releases_the_leases_of_its_finished_choices(cluster):
    ctx, before = cluster.ctx[0], cluster.ctx[0].stats()["transfers"]["cancelled"]
    ctx.inject("ctx.prefill", "delay", count=1, ms=0)
    ctx.inject("ctx.prefill", "drop", count=1)
    call = ctx.send("abc", n=2, kv_transfer_params={"do_remote_decode": True})
    wait_until(lambda: ctx.stats()["transfers"]["in_flight"])
    call.disconnect()
    cluster.wait_clean()
    assert ctx.stats()["transfers"]["cancelled"] == before + 1


def test_a_request_that_gen_refuses_releases_the_lease_of_every_choice(cluster):
    ctx, before = cluster.ctx[0], cluster.ctx[0].stats()["transfers"]["cancelled"]
    leases = ctx.complete("abc", n=8, kv_transfer_params={"do_remote_decode": True})
    fields = {"n": 8, "kv_transfer_params": leases.body["kv_transfer_params"]}
    assert cluster.gen[0].complete("abc", max_tokens=99_999, **fields).status == 400
    cluster.wait_clean()
    assert ctx.stats()["transfers"]["cancelled"] == before + 8


@pytest.fixture
def router(cluster):
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if not (program := shutil.which("vllm-router", path=search)):
        pytest.skip("vllm-router is not installed")
    with ExitStack() as stack:
        with reserve_port() as http, reserve_port() as metrics:
            port, metrics_port = http.getsockname()[1], metrics.getsockname()[1]
        options = {
            "prefill": cluster.ctx[0].url,
            "decode": cluster.gen[0].url,
            "policy": "round_robin",
            "host": "127.0.0.1",
            "port": port,
            "prometheus-host": "127.0.0.1",
            "prometheus-port": metrics_port,
            "worker-startup-check-interval": 1,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        env = {**os.environ, "OPENAI_API_KEY": cluster.ctx[0].secret, "HF_HUB_OFFLINE": "1"}
        argv = [program, "--vllm-pd-disaggregation", *flags]
        process = stack.enter_context(subprocess.Popen(argv, env=env))
        stack.callback(process.kill)
        url = f"http://127.0.0.1:{port}"
        server = Server("router", "router", url, url)

        def ready():
            assert process.poll() is None, "the router has exited"
            try:
                return server.get("/readiness").status == 200
            except UNREACHABLE:
                return False

        wait_until(ready, "the router", 60)
        yield server


def test_the_real_router_drives_the_workers_and_the_timeout_cleans_up_after_it(cluster, router):
    gen, prompt = cluster.gen[0], PROMPTS[-1]
    before, expected = gen.stats()["transfers"]["completed"], cluster.reference(prompt, **SAMPLED)
    assert router.complete(prompt, **SAMPLED).tokens == expected.tokens
    assert router.complete(prompt, stream=True, **SAMPLED).text == expected.text
    assert router.complete(prompt, n=2, **SAMPLED).tokens == expected.tokens
    chat = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 8, **SAMPLED}
    path = "/v1/chat/completions"
    assert router.post(path, chat).text == cluster.ctx[0].post(path, chat).text
    assert gen.stats()["transfers"]["completed"] == before + 5

    gen.post("/drain")  # so that the lease is neither collected nor released
    assert router.complete(prompt).status >= 500
    gen.delete("/drain")
    cluster.wait_clean()
    assert cluster.ctx[0].stats()["transfers"]["timed_out"] >= 1
