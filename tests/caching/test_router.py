"""The cache-aware router on real processes: its picture stays true, or it says that it is not."""

import pytest

from kvrelay.testing import wait_until
from tests.caching.observe import cached_tokens, prefilled, pulled, wait_for_true_index

pytestmark = pytest.mark.kvrelay(
    ctx=2,
    router={"type": "kv_cache_aware"},
    kv_cache_config={"max_tokens": 1024},
    conditional_disagg_config={"max_local_prefill_length": 40},
)


def warm(cluster, ctx, prompt, **fields):
    """Behind the router's back, so that only events can tell it."""
    ctx.complete(prompt, max_tokens=1, **fields).ok()
    wait_for_true_index(cluster)


def is_degraded(cluster):
    return cluster.coordinator.get("/cluster_info").body["routing"]["ctx"]["degraded"]


@pytest.mark.parametrize("salt", [None, "", "a\0é"])
def test_a_prompt_goes_to_the_ctx_that_has_its_prefix(kvrelay_cluster, fresh, salt):
    for ctx in [*kvrelay_cluster.ctx, *kvrelay_cluster.ctx[::-1]]:
        warm(kvrelay_cluster, ctx, prefix := fresh(128), cache_salt=salt)
        assert cached_tokens(kvrelay_cluster.complete(prefix + fresh(9), cache_salt=salt)) == 128


def test_a_chat_is_routed_by_its_templated_tokens(kvrelay_cluster, fresh):
    for ctx in [*kvrelay_cluster.ctx, *kvrelay_cluster.ctx[::-1]]:
        messages = [{"role": "user", "content": str(fresh(30))}]
        body = {"messages": messages, "max_tokens": 1, "cache_salt": "tenant"}
        length = ctx.post("/v1/chat/completions", body).ok().body["usage"]["prompt_tokens"]
        wait_for_true_index(kvrelay_cluster)
        assert cached_tokens(kvrelay_cluster.coordinator.post("/v1/chat/completions", body)) >= (
            length - 32
        )


@pytest.mark.parametrize("token", [-1, 2**32, 2**70])
def test_a_token_that_cannot_be_hashed_is_a_bad_request(kvrelay_cluster, token):
    assert kvrelay_cluster.complete([token] * 40).status == 400


def test_a_burst_stays_together_before_its_events(kvrelay_cluster, fresh):
    cluster, prefix = kvrelay_cluster, fresh(480)
    before = sum(prefilled(cluster.ctx))
    cluster.inject("ctx.prefill", "delay", ms=300)
    calls = [cluster.coordinator.send(prefix + fresh(41), max_tokens=1) for _ in range(2)]
    wait_until(lambda: cluster.fired("ctx.prefill") == 2)
    assert all(call.reply().ok() for call in calls)
    assert sum(prefilled(cluster.ctx)) - before == 480 + 2 * 41


def test_ctx_is_skipped_for_a_prompt_that_gen_mostly_has(kvrelay_cluster, fresh):
    cluster, prompt = kvrelay_cluster, fresh(128)
    cluster.complete(prompt).ok()
    before = prefilled(cluster.ctx), pulled(cluster)
    reply = cluster.complete(near := prompt + fresh(40))
    assert (cached_tokens(reply), prefilled(cluster.ctx), pulled(cluster)) == (128, *before)
    assert reply.tokens == cluster.reference(near).tokens
    cluster.complete(prompt + fresh(41)).ok()
    assert pulled(cluster) > before[1]


@pytest.mark.parametrize("action", ["drop", "delay", "error"])
def test_the_index_recovers_from_lost_and_late_events(kvrelay_cluster, fresh, action):
    cluster = kvrelay_cluster
    cluster.inject("events.publish", action, probability=0.5, ms=20)
    while cluster.fired("events.publish") < 5:
        cluster.complete(fresh(300), max_tokens=1).ok()
    cluster.clear_faults()
    wait_for_true_index(cluster)


def test_the_last_event_before_idle_is_missed_and_made_good(kvrelay_cluster, fresh):
    cluster, ctx = kvrelay_cluster, kvrelay_cluster.ctx[1]
    warm(cluster, ctx, fresh(64))
    ctx.inject("events.publish", "drop", count=1)
    ctx.post("/reset_prefix_cache").ok()
    wait_for_true_index(cluster)
    assert cluster.fired("events.publish") == 1


def test_a_broken_stream_is_reported_and_serving_goes_on(kvrelay_cluster, fresh):
    cluster = kvrelay_cluster
    wait_until(lambda: not is_degraded(cluster))
    cluster.inject("events.publish", "drop")
    cluster.complete(fresh(64)).ok()
    wait_until(lambda: is_degraded(cluster), "the status to say degraded")
    assert cluster.complete(fresh(64)).ok().attempts == 1
    cluster.clear_faults()
    wait_until(lambda: not is_degraded(cluster))


def test_a_ctx_that_restarts_in_place_is_credited_with_nothing(kvrelay_cluster, fresh):
    cluster, prompt = kvrelay_cluster, fresh(200)
    survivor, restarted = cluster.ctx
    warm(cluster, survivor, prompt[:64])
    warm(cluster, restarted, prompt)
    restarted.restart()
    cluster.wait_ready()
    wait_for_true_index(cluster)
    assert cached_tokens(cluster.complete(prompt)) == 64


def test_a_restarted_coordinator_learns_the_caches(kvrelay_cluster, fresh):
    cluster, prompt = kvrelay_cluster, fresh(200)
    warm(cluster, cluster.ctx[1], prompt)
    cluster.coordinator.restart()
    cluster.wait_ready()
    wait_for_true_index(cluster)
    assert cached_tokens(cluster.complete(prompt)) == 192
