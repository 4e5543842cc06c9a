"""The coordinator's index follows each vLLM server's cache."""

import pytest

from kvrelay.testing import wait_until
from tests.vllm.servers import BLOCK, fresh_prompt, rotate


def served_by(cluster, prompt, **fields):
    before = [ctx.stats()["transfers"]["completed"] for ctx in cluster.ctx]
    cluster.complete(prompt, **fields).ok()
    after = [ctx.stats()["transfers"]["completed"] for ctx in cluster.ctx]
    return [now - then for now, then in zip(after, before, strict=True)].index(1)


def wait_indexed(cluster):
    def matches():
        indexed = [member["indexed_blocks"] for member in cluster.members()]
        return indexed == [worker.stats()["blocks"]["cached"] for worker in cluster.workers]

    wait_until(matches, "the index to match the caches")


@pytest.mark.parametrize("salt", [None, "tenant"])
def test_a_repeated_prefix_goes_to_the_server_that_holds_it(cluster, salt):
    rotate(cluster, *cluster.ctx, cluster.gen[0])
    prefixes = [fresh_prompt(5 * BLOCK) for _ in cluster.ctx]
    for ctx, prefix in zip(cluster.ctx, prefixes, strict=True):  # only its events can tell of it
        ctx.complete(prefix, cache_salt=salt).ok()
    wait_indexed(cluster)

    order = [1, 1, 0, 0, 0, 1]
    prompts = [prefixes[holder] + fresh_prompt(10) for holder in order]
    assert [served_by(cluster, prompt, cache_salt=salt) for prompt in prompts] == order


def test_a_new_coordinator_learns_the_caches_from_a_snapshot(cluster):
    prefix = fresh_prompt(5 * BLOCK)
    for _ in range(9):  # more than the pool holds, so that there are removals too
        cluster.ctx[1].complete(fresh_prompt(1000), max_tokens=1).ok()
    cluster.ctx[1].complete(prefix).ok()

    cluster.coordinator.restart()

    rotate(cluster, *cluster.ctx, cluster.gen[0])
    wait_indexed(cluster)
    assert [served_by(cluster, prefix + fresh_prompt(10)) for _ in range(3)] == [1, 1, 1]
