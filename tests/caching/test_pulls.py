"""Pulls of cached prefixes between real processes. None may change a token, or fail a request."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.testing import wait_until
from tests.caching.observe import loan_from, prefill_with, prefilled

BLOCK = 16

pytestmark = pytest.mark.kvrelay(
    ctx=2,
    context_servers={"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}},
    kv_cache_config={"max_tokens": 1024, "tokens_per_block": BLOCK, "host_cache_size": 4 << 20},
    cache_transceiver_config={"kv_transfer_timeout_ms": 1500},
)


def warm(cluster, worker, prompt, **fields):
    worker.complete(prompt, max_tokens=1, **fields).ok()
    settle(cluster)


def settle(cluster):
    """Until the coordinator has had every event. Its count has the host tier's blocks too."""
    cluster.wait_clean()

    def is_current():
        members = cluster.members()
        return not any(m["degraded"] or m["index_lag"] or m["load"]["requests"] for m in members)

    wait_until(is_current, "the workers' events")


def ask(cluster, prompt, **fields):
    """The timeline of a request, whose answer is checked."""
    before = sum(prefilled(cluster.workers))
    reply = cluster.complete(prompt, **fields).ok()
    timeline = cluster.coordinator.get("/perf_metrics").body[-1]
    assert timeline["prompt_tokens"]["computed"] == sum(prefilled(cluster.workers)) - before
    assert (reply.tokens, reply.attempts) == (cluster.reference(prompt).tokens, 1)
    return timeline


def sources(timeline):
    return tuple(timeline["prompt_tokens"].values())


def drain(cluster, worker):
    worker.post("/drain").ok()
    wait_until(lambda: any(m["state"] == "draining" for m in cluster.members()))


@pytest.mark.parametrize("style", ["generation_first", "context_first"])
def test_a_second_turn_pulls_the_first_answer_from_gen(kvrelay_cluster, fresh, style):
    cluster, prompt = kvrelay_cluster, fresh(70)
    cluster.use_style(style)
    answer = cluster.complete(prompt, max_tokens=90).tokens
    settle(cluster)
    timeline = ask(cluster, prompt + answer + fresh(31))
    assert sources(timeline) == (64, 80, BLOCK + 31), "the answer's last token has no KV"
    assert timeline["lender"] in cluster.gen[0].url
    metrics = cluster.coordinator.get("/metrics").body
    assert 'kvrelay_coordinator_prompt_tokens_total{source="pulled"} 80.0' in metrics
    assert 'kvrelay_coordinator_pulls_total{outcome="pulled"} 1.0' in metrics


def test_a_draining_ctx_lends_from_its_host_tier(kvrelay_cluster, fresh):
    cluster, lender, prompt = kvrelay_cluster, kvrelay_cluster.ctx[1], fresh(300)
    warm(cluster, lender, prompt, cache_salt="a")
    warm(cluster, lender, fresh(1000))
    drain(cluster, lender)
    assert sources(ask(cluster, prompt, cache_salt="b")) == (0, 0, 300)
    assert sources(ask(cluster, prompt, cache_salt="a")) == (0, 288, 12)


def test_a_loan_serves_only_its_own_tokens_and_salt(kvrelay_cluster, fresh):
    (lender, ctx), prompt = kvrelay_cluster.ctx, fresh(100)
    warm(kvrelay_cluster, lender, prompt, cache_salt="a")
    assert loan_from(lender, prompt) is None
    for tokens, salt in (prompt, "b"), ([*prompt[:90], *fresh(10)], "a"), (prompt[:50], "a"):
        first, timings = prefill_with(ctx, tokens, loan_from(lender, prompt, "a"), cache_salt=salt)
        assert first == kvrelay_cluster.reference(tokens).tokens[:1]
        assert "pulled_tokens" not in timings


@pytest.mark.parametrize("body", [{}, {"tokens": []}, {"tokens": [-1]}, b"\xff"])
def test_a_bad_request_for_a_loan_is_refused(kvrelay_cluster, body):
    assert kvrelay_cluster.gen[0].post("/loans", body).status == 400


@pytest.mark.parametrize(("point", "action"), [("ctx.chunk", "drop"), ("ctx.commit", "error")])
def test_a_pull_that_fails_costs_a_recompute(kvrelay_cluster, fresh, point, action):
    cluster, gen, prompt = kvrelay_cluster, kvrelay_cluster.gen[0], fresh(100)
    warm(cluster, gen, prompt)
    gen.inject(point, action)
    timeline = ask(cluster, prompt)
    assert sources(timeline) == (0, 0, 100)
    assert timeline["timings"]["pull_error"]


def test_blocks_that_have_gone_cost_a_recompute(kvrelay_cluster, fresh):
    cluster, gen, prompt = kvrelay_cluster, kvrelay_cluster.gen[0], fresh(100)
    warm(cluster, gen, prompt)
    gen.inject("events.publish", "delay", ms=1000, count=1)
    gen.post("/reset_prefix_cache").ok()
    assert sources(ask(cluster, prompt)) == (0, 0, 100)


def test_two_full_workers_that_pull_from_each_other_both_go_on(kvrelay_cluster, fresh):
    cluster, prompts = kvrelay_cluster, [fresh(700), fresh(700)]
    for ctx, prompt in zip(cluster.ctx, prompts, strict=True):
        warm(cluster, ctx, prompt)
    loans = list(map(loan_from, cluster.ctx, prompts))  # neither now has room for the other's
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(prefill_with, cluster.ctx[::-1], prompts, loans))
    assert [first for first, _ in results] == [cluster.reference(p).tokens[:1] for p in prompts]


def test_a_hot_prefix_reaches_a_second_ctx_by_a_pull(kvrelay_cluster, fresh):
    cluster, system = kvrelay_cluster, fresh(512)
    warm(cluster, cluster.ctx[0], system)
    prompts, before = [system + fresh(BLOCK) for _ in range(64)], prefilled(cluster.ctx)
    with ThreadPoolExecutor(16) as clients:
        assert all(clients.map(lambda p: cluster.complete(p, max_tokens=1).ok(), prompts))
    computed = [b - a for a, b in zip(before, prefilled(cluster.ctx), strict=True)]
    assert sum(computed) == 64 * BLOCK
    assert min(computed) >= 8 * BLOCK


@pytest.mark.parametrize("setting", [False, True], ids=["turned off", "slower than computing"])
def test_a_short_prefix_is_computed_unless_pulls_are_forced(kvrelay_cluster, fresh, setting):
    cluster, prompt = kvrelay_cluster, fresh(BLOCK + 1)
    cluster.coordinator.restart(context_servers={"router": {"enable_prefix_pulls": setting}})
    cluster.wait_ready()
    warm(cluster, cluster.gen[0], prompt)
    timeline = ask(cluster, prompt)
    cluster.coordinator.restart(context_servers={"router": {"enable_prefix_pulls": "always"}})
    cluster.wait_ready()
    assert (sources(timeline), timeline["lender"]) == ((0, 0, BLOCK + 1), None)
