"""A vLLM ctx pulls the prefixes that other vLLM servers have cached."""

import pytest

from kvrelay.testing import default_model, wait_until
from kvrelay.testing.chaos import run_chaos
from tests.vllm.layouts import FIVE_WINDOWS_TO_ONE
from tests.vllm.servers import BLOCK, computed_tokens, fresh_prompt, pair, rotate
from tests.vllm.test_routing import wait_indexed


def warm(cluster, server, prompt, **fields):
    server.complete(prompt, max_tokens=1, **fields).ok()
    wait_indexed(cluster)


def ask(cluster, ctx, prompt, **fields):
    """The request's timeline. Its answer is checked, and its count against vLLM's own."""
    before = ctx.stats()["tokens"]["prefilled"]
    reply = cluster.complete(prompt, **fields).ok()
    timeline = last_timeline(cluster)
    assert timeline["prompt_tokens"]["computed"] == ctx.stats()["tokens"]["prefilled"] - before
    assert reply.tokens == cluster.reference(prompt).tokens
    return timeline


def last_timeline(cluster):
    return cluster.coordinator.get("/perf_metrics").body[-1]


def sources(timeline):
    return tuple(timeline["prompt_tokens"].values())


@pytest.mark.parametrize("style", ["generation_first", "context_first"])
def test_a_second_turn_pulls_the_first_answer_from_gen(cluster, style):
    rotate(cluster, *cluster.workers)  # a restarted coordinator is ready once it has them all
    cluster.use_style(style)
    ctx, prompt = cluster.ctx[0], fresh_prompt(70)
    rotate(cluster, ctx, cluster.gen[0])
    answer = cluster.complete(prompt, max_tokens=100).tokens
    wait_indexed(cluster)
    before = computed_tokens(ctx)
    timeline = ask(cluster, ctx, prompt + answer + fresh_prompt(31))
    assert sources(timeline) == (64, 96, 10 + 31)
    wait_until(lambda: "pull_transport" in last_timeline(cluster)["timings"], "ctx's account")
    timings = last_timeline(cluster)["timings"]
    assert 0 < timings["pull_copy_ms"] < timings["pull_ms"]
    assert computed_tokens(ctx) - before == 10 + 31 + 201, "the reference computes it all"


@pytest.mark.parametrize("borrower", [0, 1])
def test_a_draining_ctx_with_other_ranks_lends_within_a_salt(cluster, borrower):
    ctx, lender, prompt = cluster.ctx[borrower], cluster.ctx[1 - borrower], fresh_prompt(300)
    rotate(cluster, ctx, cluster.gen[0])
    warm(cluster, lender, prompt, cache_salt="a")
    prefilled = lender.stats()["tokens"]["prefilled"]
    reply = cluster.complete(prompt, cache_salt="a").ok()
    assert sources(last_timeline(cluster)) == (0, 288, 12)
    assert lender.stats()["tokens"]["prefilled"] == prefilled
    assert sources(ask(cluster, ctx, prompt, cache_salt="b")) == (0, 0, 300)
    assert reply.tokens == cluster.reference(prompt).tokens


def test_a_burst_moves_its_prefix_once(cluster):
    ctx, prefix = cluster.ctx[0], fresh_prompt(10 * BLOCK)
    warm(cluster, cluster.gen[1], prefix)
    before = ctx.stats()["tokens"]
    prompts = [prefix + fresh_prompt(8) for _ in range(6)]
    replies = [call.reply().ok() for call in list(map(cluster.coordinator.send, prompts))]
    after = ctx.stats()["tokens"]
    assert [after[key] - before[key] for key in ("pulled", "prefilled")] == [10 * BLOCK, 6 * 8]
    assert [r.tokens for r in replies] == [cluster.reference(p).tokens for p in prompts]


@pytest.mark.parametrize(("point", "action"), [("ctx.chunk", "drop"), ("ctx.commit", "error")])
def test_a_pull_that_fails_costs_a_recompute(cluster, point, action):
    lender, prompt = cluster.gen[1], fresh_prompt(100)
    warm(cluster, lender, prompt)
    lender.inject(point, action)
    timeline = ask(cluster, cluster.ctx[0], prompt)
    assert sources(timeline) == (0, 0, 100)
    assert timeline["timings"]["pull_error"]


def test_a_frozen_lender_costs_a_recompute(cluster):
    lender, prompt = cluster.gen[1], fresh_prompt(100)
    warm(cluster, lender, prompt)
    lender.freeze()
    try:
        timeline = ask(cluster, cluster.ctx[0], prompt)
    finally:
        lender.thaw()
    assert sources(timeline) == (0, 0, 100)
    assert "too slow to lend" in timeline["timings"]["pull_error"]


def test_a_client_that_leaves_during_a_pull_frees_both_sides(cluster):
    lender, prompt = cluster.gen[1], fresh_prompt(100)
    warm(cluster, lender, prompt)
    lender.inject("ctx.chunk", "drop")
    call = cluster.coordinator.send(prompt)
    wait_until(lambda: lender.faults()[0]["fired"], "the pull to stall")
    call.disconnect()
    cluster.wait_clean()


def test_a_request_for_a_loan_ends_by_itself_if_nobody_hangs_up(cluster):
    lender, prompt = cluster.gen[1], fresh_prompt(100)
    warm(cluster, lender, prompt)
    lender.complete(prompt, max_tokens=1, kv_transfer_params={"lend_prefix": True}).ok()
    cluster.wait_clean()


def test_chaos_on_the_lenders(cluster):
    rotate(cluster, *cluster.workers)
    kinds = ["lender:drop", "lender:delay", "lender:error", "client:disconnect"]
    report = run_chaos(cluster, requests=60, seed=1, rate=0.5, kinds=kinds, min_success=1)
    print(report.summary())
    assert not report.problems()
    assert all(report.kinds[kind]["requests"] for kind in kinds)


@pytest.mark.usefixtures("shared_card")
def test_a_model_with_windows():
    model = str(default_model(head_dim=64, **FIVE_WINDOWS_TO_ONE))
    gen = {"engine_args": [f"--prefix-cache-retention-interval={BLOCK}"]}
    by_cache = {"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}}
    with pair(gen=gen, model=model, context_servers=by_cache) as cluster:
        answer = cluster.complete(prompt := fresh_prompt(200), max_tokens=100).tokens
        wait_until(lambda: cluster.members()[1]["indexed_blocks"] >= 299 // BLOCK)
        reply = cluster.complete(prompt := prompt + answer + fresh_prompt(31)).ok()
        timeline = last_timeline(cluster)
        assert sources(timeline) == (192, 96, 12 + 31), timeline
        assert reply.tokens == cluster.reference(prompt).tokens
        cluster.wait_clean()
