"""What a worker process shows to operators, and how it turns work away."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.testing import wait_until

pytestmark = pytest.mark.kvrelay(
    advertised_hostname="localhost",
    max_batch_size=1,
    max_queue_size=1,
    stall_timeout_ms=1000,
    drain_timeout_ms=300,
    context_servers={"max_seq_len": 125},
    kv_cache_config={"max_tokens": 128},
    cache_transceiver_config={"queue_timeout_ms": 1500, "kv_load_failure_policy": "recompute"},
)

PROMPT = "These words are private, and longer than one block"


def metrics(server):
    families = text_string_to_metric_families(server.get("/metrics").body)
    return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}


def occupy(worker):
    """A request that takes the batch's one place, and keeps it."""
    worker.inject("gen.decode", "drop", request_id="parked")
    call = worker.send("a", request_id="parked", stream=True)
    next(call.events())
    return call


def test_every_route_but_the_probes_needs_the_secret(kvrelay_cluster):
    guarded = {
        "GET": "/stats /transfers /metrics /events /faults /v1/models",
        "POST": "/v1/completions /v1/chat/completions /drain /faults "
        "/kv_cache_events /reset_prefix_cache",
        "DELETE": "/transfers/x /drain /faults",
    }
    wrong = {"Authorization": "Bearer wrong"}
    for worker in kvrelay_cluster.workers:
        for method, paths in guarded.items():
            for path in paths.split():
                assert worker.call(method, path, headers=wrong).reply().status == 401, path
        assert [worker.get(path, headers=wrong).status for path in ("/health", "/live")] == [
            200
        ] * 2


def test_metrics_follow_a_hand_off(kvrelay_cluster):
    cluster = kvrelay_cluster
    (ctx,), (gen,) = cluster.ctx, cluster.gen
    ticket = cluster.context_only(PROMPT, cache_salt="metrics")
    assert ticket["host"] == "localhost"
    wait_until(lambda: metrics(ctx)["kvrelay_oldest_lease_age_seconds",] > 0)
    assert metrics(ctx)["kvrelay_blocks", "held"] == 2

    before = metrics(gen)
    reply = cluster.generation_only(PROMPT, ticket, cache_salt="metrics", return_timings=True)
    timings = reply.ok().body["choices"][0]["timings"]
    grown = {key: value - before.get(key, 0) for key, value in metrics(gen).items()}
    assert grown["kvrelay_transfers_total", "completed"] == 1
    assert grown["kvrelay_transfer_bytes_total",] == timings["transfer_bytes"] > 0
    assert grown["kvrelay_prefix_cache_queried_tokens_total",] == len(PROMPT)
    assert grown["kvrelay_worker_requests_total", "ok"] == 1
    assert grown["kvrelay_time_to_first_token_seconds_count",] == 1
    for metric, timing in ("queue", "gen_queue_ms"), ("transfer", "transfer_ms"):
        seconds = grown[f"kvrelay_{metric}_seconds_sum",]
        assert 1000 * seconds == pytest.approx(timings[timing], abs=0.01)
    (link,) = gen.stats()["links"]
    assert (link["transport"], link["gbps"] > 0) == (timings["transport"], True)


def test_one_request_id_runs_through_all_logs_and_the_prompt_through_none(kvrelay_cluster):
    kvrelay_cluster.complete(PROMPT, request_id="needle").ok()
    for server in kvrelay_cluster.servers:
        wait_until(lambda server=server: "[needle]" in server.log(), f"{server.name}'s log")
        assert "private" not in server.log()
        assert server.secret not in server.log()


def test_a_full_queue_and_a_long_wait_answer_429_and_a_stall_fails_health(kvrelay_cluster):
    gen = kvrelay_cluster.gen[0]
    parked, queued = occupy(gen), gen.send("b")
    wait_until(lambda: gen.stats()["sequences"]["waiting"])
    refused, timed_out = gen.complete("c"), queued.reply()
    assert (refused.status, timed_out.status) == (429, 429)
    assert "Retry-After" in refused.headers
    assert "max_queue_size" in refused.error["message"]
    assert "queue_timeout_ms" in timed_out.error["message"]

    assert "no progress" in gen.get("/health").error["message"]
    assert (gen.stats()["state"], gen.get("/live").status) == ("unhealthy", 200)
    parked.disconnect()
    gen.wait_healthy()


def test_gen_prefills_by_itself_when_a_transfer_fails(kvrelay_cluster):
    cluster, gen = kvrelay_cluster, kvrelay_cluster.gen[0]
    before = gen.stats()["tokens"]["prefilled"]
    cluster.inject("ctx.commit", "error")
    reply = cluster.complete(PROMPT, cache_salt="recompute")
    assert (reply.tokens, reply.attempts) == (cluster.reference(PROMPT).tokens, 1)
    assert gen.stats()["tokens"]["prefilled"] == before + len(PROMPT)


def test_a_chat_without_a_length_gets_what_the_pool_can_hold(kvrelay_cluster):
    chat = {"messages": [{"role": "user", "content": "x" * 100}], "ignore_eos": True}
    reply = kvrelay_cluster.coordinator.post("/v1/chat/completions", chat)
    assert (reply.finish_reason, reply.body["usage"]["total_tokens"]) == ("length", 129)


def test_ctx_needs_room_for_the_prompt_alone(kvrelay_cluster):
    assert len(kvrelay_cluster.complete("x" * 124, max_tokens=4).tokens) == 4
    refused = kvrelay_cluster.complete("x" * 125, max_tokens=1)
    assert (refused.status, "length of 125" in refused.error["message"]) == (400, True)


def test_a_lease_that_ends_uncollected_is_logged_under_its_request(kvrelay_cluster):
    ctx = kvrelay_cluster.ctx[0]
    transfer_id = kvrelay_cluster.context_only("a", request_id="lost")["transfer_id"]
    ctx.delete(f"/transfers/{transfer_id}").ok()
    wait_until(lambda: f"[lost] freed the blocks of transfer {transfer_id}" in ctx.log())


def test_a_leg_sent_to_the_wrong_role_is_refused(kvrelay_cluster):
    cluster = kvrelay_cluster
    wrong = cluster.gen[0].complete("a", disaggregated_params={"request_type": "context_only"})
    assert "this is a gen worker" in wrong.error["message"]
    ticket = cluster.context_only("a")
    wrong = cluster.generation_only("a", ticket, on=cluster.ctx[0])
    assert "this is a ctx worker" in wrong.error["message"]
    cluster.generation_only("a", ticket).ok()


def test_a_stream_that_outlasts_the_drain_limit_ends_with_an_error_and_exit_0(kvrelay_cluster):
    gen = kvrelay_cluster.gen[0]
    parked = occupy(gen)
    assert gen.terminate() == 0
    assert parked.reply().code == "unavailable"
