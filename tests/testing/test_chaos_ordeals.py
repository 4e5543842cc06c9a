"""Each of chaos's ordeals does to a real cluster what it says, and is then undone."""

import resource

import pytest

from kvrelay.testing.chaos.handicaps import few_descriptors, slow_link
from kvrelay.testing.chaos.membership import Membership
from kvrelay.testing.chaos.outages import Outages
from kvrelay.testing.chaos.throttle import check_throttling
from tests.system.support import fresh_prompt, timeout_ms

pytestmark = pytest.mark.kvrelay(gen=2, worker_timeout_ms=1000, **timeout_ms(10_000))


def hand_off(cluster, tokens=10):
    cluster.complete(fresh_prompt(tokens), max_tokens=2).ok()
    return cluster.coordinator.get("/perf_metrics").body[-1]


def test_a_slow_link_paces_the_kv(kvrelay_cluster):
    cluster, ctx = kvrelay_cluster, kvrelay_cluster.ctx[0]
    try:
        check_throttling(ctx.pid)
    except OSError:
        pytest.skip("needs pidfd_getfd")
    with slow_link(cluster, Outages(cluster), ctx, tokens=10_000):  # so 1,000 tokens a second
        slow = hand_off(cluster, 2000)["timings"]
    assert slow["transport"] == "tcp"
    assert slow["transfer_ms"] > 300  # shared by two lanes, whose first packets are not paced
    assert "UCX_TLS" not in ctx.launch.env


def test_a_worker_with_few_descriptors_knows_of_its_limit(kvrelay_cluster):
    gen = kvrelay_cluster.gen[0]
    with few_descriptors(Outages(kvrelay_cluster), gen):
        gen.inject("gen.decode", "delay", ms=1000)
        calls = [gen.send([1], max_tokens=2) for _ in range(100)]
        refusal = next(call.reply() for call in reversed(calls) if call.status == 429)
        for call in calls:
            call.close()
    assert "ulimit -n" in refusal.error["message"]
    assert resource.prlimit(gen.pid, resource.RLIMIT_NOFILE)[0] > 1000


def test_a_swap_moves_all_traffic_to_a_worker_that_was_forgotten(kvrelay_cluster):
    cluster, (first, second) = kvrelay_cluster, kvrelay_cluster.gen

    def gens():
        return {f"http://{hand_off(cluster)['gen']}" for _ in range(2)}

    with Membership(cluster, Outages(cluster), cluster.gen).alone(first) as swap:
        assert (gens(), len(cluster.members())) == ({first.url}, 2)
        swap()
        assert gens() == {second.url}
    assert gens() == {first.url, second.url}
