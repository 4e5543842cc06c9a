"""The order of the queue, without a coordinator."""

import asyncio
import heapq
import multiprocessing
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from kvrelay.coordinator.fleet.queues import RequestQueue
from kvrelay.coordinator.tenants.counts import OpenCounts
from kvrelay.coordinator.tenants.tenant import ORDINARY, Standing, Tenant
from kvrelay.coordinator.tenants.waiting import Waiting
from kvrelay.core.errors import Overloaded
from kvrelay.core.events import Load


def waiting_of(*standings):
    waiting = Waiting()
    for number, standing in enumerate(standings):
        waiting.add(number, standing)
    return waiting


def test_the_most_urgent_goes_first_and_equals_in_order_of_arrival():
    waiting = waiting_of(*(Standing(None, priority) for priority in (5, 0, -3, 0, 5, -3)))
    assert [waiting.pop_next() for _ in range(6)] == [2, 5, 1, 3, 0, 4]
    assert (waiting.count, waiting.priorities) == (0, [])


def flood(waiting, sizes, turns, rng, seats=16):
    """Tenants that always have requests waiting, whose lengths are known only at their ends."""
    running, served, now = [], Counter(), 0

    def arrive(tenant):
        standing = Standing(tenant, 0)
        waiting.add(standing, standing)

    for tenant in [*sizes] * 4:
        arrive(tenant)
    for turn in range(turns):
        if len(running) == seats:
            now, _, standing, tokens = heapq.heappop(running)
            standing.settle(tokens, 1)
            served[standing.tenant] += tokens
        standing = waiting.pop_next()
        arrive(standing.tenant)
        tokens = 1 + round(rng.expovariate(1 / sizes.get(standing.tenant, 1)))
        heapq.heappush(running, (now + tokens, turn, standing, tokens))
    for *_, standing, tokens in running:
        standing.settle(tokens, 1)
    return served


@pytest.mark.parametrize("seed", range(10))
def test_floods_get_their_weights_shares_of_tokens_whatever_their_requests_lengths(seed):
    rng = random.Random(seed)
    sizes = {Tenant(str(n), rng.choice([1, 2, 5])): rng.choice([200, 1000, 4000]) for n in range(3)}
    served = flood(Waiting(), sizes, 8000, rng)
    for tenant in sizes:
        share = tenant.weight / sum(each.weight for each in sizes)
        assert served[tenant] / served.total() == pytest.approx(share, rel=0.05)


def test_a_tenant_that_was_idle_has_saved_nothing_up():
    early, late, waiting, rng = Tenant("early"), Tenant("late"), Waiting(), random.Random(0)
    flood(waiting, {early: 500}, 2000, rng)
    served = flood(waiting, {early: 500, late: 500}, 1000, rng)
    assert served[late] == pytest.approx(served[early], rel=0.15)


def test_who_gives_way():
    heavy, light, other = Tenant("heavy", 4), Tenant("light"), Tenant("other")
    waiting = waiting_of(*[Standing(heavy, 0)] * 5, *[Standing(light, 0)] * 3, Standing(light, -1))

    def victim(tenant, priority, find=waiting.least_urgent):
        return (find(Standing(tenant, priority)) or [None])[0]

    assert victim(other, 1) is None
    assert victim(light, 0) is None
    assert victim(other, 0) == victim(heavy, 0) == victim(light, -1) == 7
    assert victim(heavy, -1, waiting.least_urgent_own) == 4
    assert victim(heavy, 0, waiting.least_urgent_own) is None
    assert victim(other, -1, waiting.least_urgent_own) is None


def test_a_tenant_of_little_weight_keeps_one_place():
    heavy = Tenant("heavy", 1000)
    waiting = waiting_of(Standing(heavy, 0), Standing(Tenant("light"), 0))
    assert waiting.least_urgent(Standing(heavy, 0)) is None


def gen(room, capacity=99, foreign=0):
    return SimpleNamespace(roles=["gen"], room=room, capacity=capacity, foreign=Load(foreign))


@pytest.mark.parametrize(
    ("processes", "foreign", "entering"), [(1, 12, 12), (3, 0, 12), (3, 5, 7), (3, 12, 4)]
)
def test_processes_share_the_gens_room_and_leave_none_unused(processes, foreign, entering):
    queue = RequestQueue(processes)
    queue.fit([gen(12, foreign=foreign)])
    assert sum(queue.enter_at_once() for _ in range(20)) == entering


async def test_an_urgent_request_takes_over_a_place_though_the_room_has_shrunk():
    queue = RequestQueue()
    queue.fit([gen(4)])
    assert all(queue.enter_at_once() for _ in range(4))
    queue.fit([gen(1)])
    usual, urgent = (asyncio.create_task(queue.enter(9, s)) for s in (ORDINARY, Standing(None, -1)))
    await asyncio.sleep(0)
    queue.leave()
    await urgent
    queue.leave()
    assert (queue.active, len(queue)) == (3, 1)
    usual.cancel()


@pytest.mark.parametrize(("capacity", "active"), [(99, 8), (7, 7)])
async def test_only_a_request_that_goes_before_others_may_use_the_reserve(capacity, active):
    queue = RequestQueue()
    queue.fit([gen(6, capacity)])
    assert all(queue.enter_at_once() for _ in range(6))
    tasks = [asyncio.create_task(queue.enter(9, Standing(None, p))) for p in (1, 1, 0, 0, 0)]
    await asyncio.sleep(0)
    assert queue.active == active
    assert [task.done() for task in tasks[:3]] == [False, False, True]
    for task in tasks:
        task.cancel()


@pytest.mark.parametrize("seed", range(20))
async def test_every_place_comes_back_whatever_leaves_or_is_displaced_when(seed):
    rng, queue, tenants = random.Random(seed), RequestQueue(), [Tenant("a"), Tenant("b", 2)]
    queue.fit([gen(3, capacity=8)])
    endings, tasks = Counter(), []

    async def request(standing):
        try:
            if not queue.enter_at_once():
                await queue.enter(9, standing)
        except Overloaded as error:
            endings["displaced" if "gave way" in str(error) else "refused"] += 1
            return
        try:
            for _ in range(rng.randrange(9)):
                await asyncio.sleep(0)
            endings["served"] += 1
        finally:
            queue.leave(standing)

    for _ in range(300):
        tasks.append(asyncio.create_task(request(Standing(rng.choice(tenants), rng.randrange(3)))))
        if rng.random() < 0.3:
            rng.choice(tasks[-10:]).cancel()
        if rng.random() < 0.5:
            await asyncio.sleep(0)
        assert queue.active <= 4
        assert len(queue) <= 5
        assert queue.active >= 3 or not queue
    results = await asyncio.gather(*tasks, return_exceptions=True)
    assert not [result for result in results if isinstance(result, Exception)]
    assert (queue.active, len(queue), len(endings)) == (0, 0, 3)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_count_each_others_requests_whichever_tenant_each_met_first():
    counts = OpenCounts(2)

    def other():
        counts.process = 1
        counts.add("b", 2)
        counts.add("a", 5)

    assert counts.total("a") == 0
    child = multiprocessing.get_context("fork").Process(target=other)
    child.start()
    child.join()
    counts.add("a", 1)
    assert (counts.total("a"), counts.own("a"), counts.total("b"), counts.own("b")) == (6, 1, 2, 0)
