"""`roles: flexible` on real workers."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.testing import wait_until
from tests.system.support import fresh_prompt, pool, timeout_ms

# A pool holds two of the longest prompts, and so a target for the gap has most of them split.
SETTINGS = {"roles": "flexible", "gap_ms": 5, "max_retries": 0, **pool(1024), **timeout_ms(20_000)}
pytestmark = pytest.mark.kvrelay(ctx=1, gen=2, **SETTINGS)


def timelines(cluster):
    return cluster.coordinator.get("/perf_metrics").body


def test_workers_that_prefill_for_each_other_with_full_pools_answer_all(kvrelay_cluster):
    cluster, prompts = kvrelay_cluster, [fresh_prompt(20 + 37 * n % 450) for n in range(60)]
    with ThreadPoolExecutor(30) as threads:
        replies = list(threads.map(lambda p: cluster.complete(p, max_tokens=24).ok(), prompts))
    cluster.wait_clean()

    assert {each["placement"].partition(":")[0] for each in timelines(cluster)} == {
        "whole",
        "split",
    }
    for prompt, reply in zip(prompts[::4], replies[::4], strict=True):
        assert reply.tokens == cluster.reference(prompt, max_tokens=24).tokens


def test_a_worker_tells_what_its_steps_cost_and_how_it_spends_its_time(kvrelay_cluster):
    kvrelay_cluster.complete(fresh_prompt(100), max_tokens=200, ignore_eos=True).ok()
    url = timelines(kvrelay_cluster)[-1]["gen"]

    def has_learnt():
        [work] = [each["work"] for each in kvrelay_cluster.members() if each["url"] == url]
        return work["costs"] and work["decode_share"] > work["prefill_share"]

    wait_until(has_learnt)


def test_a_ctx_serves_alone_while_the_gens_are_drained(kvrelay_cluster):
    cluster, prompt = kvrelay_cluster, fresh_prompt(70)
    for gen in cluster.gen:
        gen.post("/drain").ok()
    wait_until(lambda: cluster.info()["why_whole"] == "no live gen worker")
    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
