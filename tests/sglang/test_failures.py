"""However a hand-off ends, the client hears why, and both servers get their pages back."""

import json
import subprocess
import sys
import time

import pytest

from kvrelay.testing import default_model, wait_until
from tests.sglang.kinds import generate
from tests.sglang.servers import TIMEOUT, by_hand, fresh_prompt, update


def test_a_dropped_hand_off_frees_its_pages_at_the_timeout(cluster):
    [ctx], [gen] = cluster.ctx, cluster.gen
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": time.time_ns()}
    call = ctx.send(fresh_prompt(200), **room)  # and no decoder is told of it
    wait_until(lambda: ctx.stats()["blocks"]["held"] == 13, "the lease")
    began = time.monotonic()
    wait_until(ctx.is_clean, "its end")
    assert TIMEOUT - 2 < time.monotonic() - began < 2 * TIMEOUT
    assert "nobody collected" in ctx.stats()["failed_transfers"][-1]["message"]
    call.reply()

    late = gen.complete("a", bootstrap_port=int(ctx.admin_url.rpartition(":")[2]), **room)
    assert (late.status, "nobody collected" in late.body["message"]) == (500, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("point", "action", "code"),
    [
        ("ctx.chunk", "drop", "kv_transfer_timeout"),
        ("ctx.commit", "error", "kv_transfer_failed"),
        ("gen.pull", "error", "kv_transfer_failed"),
    ],
)
def test_a_fault_gives_its_cause_and_spoils_no_cache(cluster, plain, point, action, code, stream):
    cluster.inject(point, action, request_id="doomed")
    prompt = fresh_prompt(300)
    assert cluster.complete(prompt, request_id="doomed", stream=stream).code == code
    assert cluster.complete(prompt).tokens == plain.complete(prompt).tokens


@pytest.mark.parametrize("stream", [False, True])
def test_generate_gives_the_cause_too(cluster, stream):
    cluster.inject("gen.pull", "error")
    assert cluster.coordinator.post(*generate(text="a", stream=stream)).code == "kv_transfer_failed"


def test_a_client_that_leaves_releases_both_sides_at_once(cluster):
    cluster.inject("ctx.chunk", "delay", ms=60_000)
    before = [server.stats()["transfers"]["timed_out"] for server in cluster.workers]
    call = cluster.coordinator.send(fresh_prompt(300))
    wait_until(lambda: cluster.fired("ctx.chunk"), "the transfer")
    call.disconnect()
    cluster.wait_clean()
    assert [server.stats()["transfers"]["timed_out"] for server in cluster.workers] == before


@pytest.mark.parametrize("role", ["ctx", "gen"])
def test_a_pause_in_mid_transfer_costs_no_retry(cluster, plain, role):
    [server], prompt = getattr(cluster, role), fresh_prompt(300)
    cluster.inject("ctx.chunk", "delay", ms=60_000, count=1)
    call = cluster.coordinator.send(prompt)
    wait_until(lambda: cluster.fired("ctx.chunk"), "the transfer")
    server.post("/pause_generation", {"mode": "abort"}).ok()
    server.post("/continue_generation", {}).ok()
    reply = call.reply()
    assert reply.tokens == plain.complete(prompt).tokens
    assert reply.attempts > 1  # though max_retries is 0


def test_a_stream_outlives_a_pause_that_drops_its_kv(cluster, plain):
    prompt, fields = fresh_prompt(50), {"max_tokens": 300, "logit_bias": {"65": 3}}
    call = cluster.coordinator.send(prompt, stream=True, **fields)
    next(call.events())
    cluster.gen[0].post("/pause_generation", {"mode": "retract"}).ok()
    cluster.gen[0].post("/continue_generation", {}).ok()
    reply = call.reply()
    assert (reply.tokens, reply.attempts) == (plain.complete(prompt, **fields).tokens, 1)
    assert len({event["id"] for event in reply.events[:-1]}) == 1
    assert cluster.coordinator.get("/perf_metrics").body[-1]["attempts"] == 2


def test_kv_does_not_move_between_other_weights(cluster, plain):
    [ctx], [gen], prompt = cluster.ctx, cluster.gen, fresh_prompt(40)
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": time.time_ns()}
    room["bootstrap_port"] = int(ctx.admin_url.rpartition(":")[2])
    update(ctx, default_model(seed=1, head_dim=64))
    try:
        wait_until(lambda: cluster.complete(prompt).status == 503, "the pair to be parted")
        prefill = ctx.send(prompt, **room)  # as a router would, which knows no better
        assert "other weights" in gen.complete(prompt, **room).body["message"]
        prefill.reply()
    finally:
        update(ctx, cluster.config.model)
    wait_until(lambda: cluster.complete(prompt).status == 200, "the pair to match again")
    assert cluster.complete(prompt).tokens == plain.complete(prompt).tokens


def test_status_shows_the_servers(cluster):
    argv = [sys.executable, "-m", "kvrelay", "status", "--url", cluster.url, "--json"]
    done = subprocess.run(argv, env=cluster.coordinator.launch.env, capture_output=True, check=True)
    assert json.dumps(json.loads(done.stdout)).count('"engine": "sglang"') >= 2


def test_sigterm_drains_a_decoder(cluster, plain):
    [gen], prompt = cluster.gen, fresh_prompt(50)
    call = cluster.coordinator.send(prompt, max_tokens=200, stream=True)
    next(call.events())
    assert gen.terminate(120) == 0
    assert call.reply().tokens == plain.complete(prompt, max_tokens=200).tokens


def test_what_cannot_be_moved_is_refused_at_start_up(cluster):
    flags = "--disaggregation-mode=prefill", "--disaggregation-transfer-backend=kvrelay"
    with by_hand(cluster.ctx[0], "refused", *flags, "--enable-hierarchical-cache") as server:
        assert server.wait_exit(600)
        assert "--enable-hierarchical-cache is True, but kvrelay needs" in server.log()
