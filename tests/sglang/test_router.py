"""SGLang's own router, in front of servers that were started by hand with the one flag."""

import json
import sys
from contextlib import ExitStack

import psutil
import pytest

from kvrelay.launch import launcher
from kvrelay.launch.host import reserve_ports
from kvrelay.testing import Server, wait_until
from tests.sglang.kinds import KINDS, LONG, essence, generate
from tests.sglang.servers import TIMEOUT, by_hand, wait_started

BACKEND = "--disaggregation-transfer-backend=kvrelay"
QUICK = {"cache_transceiver_config": {"kv_transfer_timeout_ms": 1000 * TIMEOUT}}
SETTINGS = {"KVRELAY_SETTINGS": json.dumps(QUICK)}


@pytest.fixture(scope="module")
def stock(shared, tmp_path_factory):
    """The router, the prefill server, its bootstrap port and the decoder."""
    cluster, _ = shared
    with ExitStack() as stack:
        port = reserve_ports(3, stack)
        flags = BACKEND, f"--disaggregation-bootstrap-port={port}"
        ctx, gen = (
            stack.enter_context(
                by_hand(like, mode, *flags, f"--disaggregation-mode={mode}", env=SETTINGS)
            )
            for like, mode in zip(cluster.workers, ("prefill", "decode"), strict=True)
        )
        wait_started(ctx, gen)
        argv = [sys.executable, "-m", "sglang_router.launch_router", "--pd-disaggregation"]
        argv += ["--prefill", ctx.url, str(port), "--decode", gen.url, "--host", "127.0.0.1"]
        argv += ["--port", str(port + 1), "--prometheus-host", "127.0.0.1"]
        router = Server("coordinator", "router", *[f"http://127.0.0.1:{port + 1}"] * 2)
        log = stack.enter_context((tmp_path_factory.mktemp("router") / "log").open("w"))
        router.process = launcher.execute(argv, env=cluster.ctx[0].launch.env, output=log.fileno())
        stack.callback(router.kill)
        wait_until(
            lambda: router.is_healthy() and router.get("/readiness").status == 200, timeout=300
        )
        yield router, ctx, port, gen


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *map(KINDS.get, ["conversation", "chat, streamed", "chat logprobs"]),
        generate({"logit_bias": None}, text=LONG),  # the router drops that field
    ],
)
def test_the_router_gives_a_plain_servers_reply(stock, plain, path, body):
    body = body | {"model": plain.get("/v1/models").body["data"][0]["id"]}
    reply = stock[0].post(path, body).ok()
    if isinstance(reply.body, str):  # it gives log probabilities another content type
        reply.body = json.loads(reply.body)
    assert essence(reply) == essence(plain.post(path, body))


def test_sglangs_own_check_of_health_still_generates(stock):
    _, ctx, _, gen = stock
    assert [server.get("/health_generate").status for server in (ctx, gen)] == [200, 200]


def test_a_decoder_gives_up_on_a_frozen_prefill_server(stock):
    _, ctx, port, gen = stock
    schedulers = psutil.Process(ctx.pid).children()
    try:
        for process in schedulers:
            process.suspend()
        reply = gen.complete("a", bootstrap_host="127.0.0.1", bootstrap_port=port, bootstrap_room=7)
    finally:
        for process in schedulers:
            process.resume()
    assert "silent for kv_transfer_timeout_ms" in reply.body["message"]
