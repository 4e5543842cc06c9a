"""Hand-offs between workers with different numbers of ranks, all of them real processes."""

import psutil
import pytest

from kvrelay.testing import Cluster, wait_until
from kvrelay.testing.models import tiny_model
from tests.builtin.engine.driver import random_prompts
from tests.caching.observe import loan_from, prefill_with
from tests.reference import reference_tokens

CTX_RANKS, GEN_RANKS = [1, 2], [1, 2, 4]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    # Two KV heads, so four ranks hold each one twice; and two windows, so two pool groups.
    model = tiny_model(tmp_path_factory.mktemp("gemma"), "gemma")
    ctx, gen = ([{"tensor_parallel_size": n} for n in ranks] for ranks in (CTX_RANKS, GEN_RANKS))
    pulls = {
        "context_servers": {"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}}
    }
    with Cluster(model=model, ctx=ctx, gen=gen, max_num_tokens=48, **pulls) as started:
        yield started


@pytest.mark.parametrize(("ctx_ranks", "gen_ranks"), [(1, 2), (2, 1), (2, 2), (1, 4), (2, 4)])
def test_output_equals_generate(cluster, ctx_ranks, gen_ranks):
    ctx, gen = cluster.ctx[CTX_RANKS.index(ctx_ranks)], cluster.gen[GEN_RANKS.index(gen_ranks)]
    prompts = random_prompts(1, 33, 100 + 10 * ctx_ranks + gen_ranks)
    expected = reference_tokens(cluster.config.model, prompts, 8)
    for prompt, tokens in zip(prompts, expected, strict=True):
        ticket = cluster.context_only(prompt, on=ctx)
        assert cluster.generation_only(prompt, ticket, on=gen).ok().tokens == tokens
    assert gen.stats()["tokens"]["prefilled"] == 0
    cluster.wait_clean()


@pytest.mark.parametrize(("ctx_ranks", "gen_ranks"), [(2, 1), (1, 2), (2, 4)])
def test_a_second_turn_pulls_its_windows_from_gen(cluster, ctx_ranks, gen_ranks):
    ctx, gen = cluster.ctx[CTX_RANKS.index(ctx_ranks)], cluster.gen[GEN_RANKS.index(gen_ranks)]
    first, question = random_prompts(90 + gen_ranks, 20)
    prompt = first + gen.complete(first, max_tokens=10, cache_salt="turns").tokens + question
    token, timings = prefill_with(ctx, prompt, loan_from(gen, prompt, "turns"), cache_salt="turns")
    assert timings["pulled_tokens"] == 96
    assert [token] == reference_tokens(cluster.config.model, [prompt], 1)
    cluster.wait_clean()


def ranks_of(worker):
    (launcher,) = psutil.Process(worker.pid).children()
    return launcher.children()


def wait_until_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, processes)), "the ranks to end")


# These come last, and each ends a different worker.
def test_a_dead_rank_ends_its_idle_worker(cluster):
    worker = cluster.gen[GEN_RANKS.index(4)]
    ranks = ranks_of(worker)
    assert len(ranks) == 3
    ranks[1].kill()
    assert worker.wait_exit() == 1
    assert "rank 2 died" in worker.log()
    wait_until_gone(ranks)


def test_a_killed_worker_leaves_no_rank(cluster):
    worker = cluster.gen[GEN_RANKS.index(2)]
    (rank,) = ranks_of(worker)
    psutil.Process(worker.pid).kill()
    wait_until_gone([rank])


def test_sigterm_ends_every_rank_cleanly(cluster):
    worker = cluster.ctx[CTX_RANKS.index(2)]
    (rank,) = ranks_of(worker)
    assert worker.terminate() == 0
    assert not rank.is_running()
    assert "Traceback" not in worker.log()
