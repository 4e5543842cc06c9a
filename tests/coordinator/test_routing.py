from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.filters import contenders
from kvrelay.coordinator.routing.index.directory import Directory
from kvrelay.coordinator.routing.policies import MISS_COST
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.coordinator.routing.query import Query
from kvrelay.coordinator.routing.router import Router
from kvrelay.coordinator.routing.traffic import Traffic
from kvrelay.core.events import Load, Tier
from kvrelay.core.hashing import block_keys

TOKENS = list(range(401))
KEYS = block_keys(TOKENS, None, 4)


def workers(count):
    directory = Directory()
    candidates = [Candidate(str(number), directory) for number in range(count)]
    for candidate in candidates:
        candidate.index.restart(4)
    return candidates


def picks(router, candidates, prompt, count=1, now=0):
    return [int(router.pick(candidates, prompt, now).candidate.url) for _ in range(count)]


def aware(role="ctx"):
    return Router("kv_cache_aware", role)


def test_round_robin_takes_turns():
    assert picks(Router("round_robin", "ctx"), workers(3), Prompt.of_length(0), 4) == [0, 1, 2, 0]


def test_load_balancing_counts_other_routers_requests_and_its_own_once():
    router, pair = Router("load_balancing", "gen"), workers(2)
    route = router.pick(pair, Prompt.of_length(0), 0)
    pair[0].report(Load(requests=1)), pair[1].report(Load(requests=4))
    route.finish(0), route.finish(0)
    assert Counter(picks(router, pair, Prompt.of_length(0), 6)) == {0: 5, 1: 1}


@pytest.mark.parametrize("role", ["ctx", "gen"])
def test_overlap_wins_until_the_queue_outweighs_it(role):
    trio = workers(3)
    trio[1].index.store(KEYS[:50])
    route = aware(role).pick(trio, Prompt(TOKENS), 0)
    assert (route.candidate, route.cached_tokens) == (trio[1], 200)
    route.finish(0, ok=False)
    assert picks(aware(role), trio, Prompt(TOKENS, "salt")) == [0]
    trio[1].report(Load(requests=5, tokens=5000))
    assert picks(aware(role), trio, Prompt(TOKENS)) != [1]


def test_a_hit_on_the_host_counts_for_less():
    trio = workers(3)
    trio[1].index.store(KEYS, Tier.HOST), trio[2].index.store(KEYS)
    assert picks(aware(), trio, Prompt(TOKENS)) == [2]
    assert picks(aware(), trio[:2], Prompt(TOKENS)) == [1]


def test_a_burst_follows_its_first_prompt_before_any_event():
    assert picks(aware(), workers(4), Prompt(TOKENS), 8) == [0] * 8


@pytest.mark.parametrize(
    ("ok", "later", "reset", "cached"),
    [(True, 0.5, False, 400), (True, 2, False, 0), (False, 0, False, 0), (True, 0, True, 0)],
)
def test_routed_blocks_are_trusted_only_while_their_events_may_come(ok, later, reset, cached):
    router, only = aware(), workers(1)
    router.pick(only, Prompt(TOKENS), 0).finish(10, ok)
    if reset:
        only[0].index.clear()
    assert router.pick(only, Prompt(TOKENS), 10 + later).cached_tokens == cached


def test_a_prefill_that_is_nearly_done_weighs_little():
    router, pair = aware(), workers(2)
    router.pick(pair[:1], Prompt.of_length(1000), 0).finish(1)
    router.pick(pair[:1], Prompt.of_length(10_000), 1)
    router.pick(pair[1:], Prompt.of_length(5000), 10)
    assert picks(router, pair, Prompt.of_length(10), 2, now=10) == [0, 0]
    assert pair[0].prefill_left(now=1000) == 20, "a stalled worker must not look idle"


def test_workers_of_two_block_sizes_and_a_degraded_one_are_compared():
    trio = workers(3)
    trio[0].index.degrade("no events")
    trio[1].index.store(KEYS[:10])
    trio[2].index.restart(16), trio[2].index.store(block_keys(TOKENS[:48], None, 16))
    assert aware().pick(trio, Prompt(TOKENS), 0).cached_tokens == 48


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 100), st.integers(0, 900), st.booleans()), min_size=33))
def test_pruning_never_passes_over_the_cheapest(states):
    candidates = workers(len(states))
    for candidate, (depth, queued, just_routed) in zip(candidates, states, strict=True):
        (candidate.expected.update if just_routed else candidate.index.store)(KEYS[:depth])
        candidate.report(Load(1, queued))
    costs = [queued + MISS_COST * (401 - 4 * depth) for depth, queued, _ in states]
    best = aware("gen").pick(candidates, Prompt(TOKENS), 0).candidate
    assert costs[int(best.url)] == min(costs)


def test_an_idle_worker_pulls_what_a_busy_one_holds():
    busy, idle, gen = trio = workers(3)
    busy.index.store(KEYS[:50]), idle.index.store(KEYS[:10])
    assert aware().pick([idle, busy], Prompt(TOKENS), 0, trio).candidate is busy
    busy.report(Load(5, 5000))
    route = aware().pick([idle, busy], Prompt(TOKENS), 0, trio)
    assert (route.candidate, route.pull[:3]) == (idle, (busy, 200, 160))
    assert idle.tokens == 201, "what is pulled is not queued to be computed"
    gen.index.store(KEYS)
    assert aware().pick([idle], Prompt(TOKENS[:400]), 0, trio).pull[:2] == (gen, 396)
    assert aware().pick([idle], Prompt(TOKENS, "salt"), 0, trio).pull is None


@pytest.mark.parametrize("pulls", [False, True])
def test_a_hot_prefix_spreads_though_its_questions_are_short(pulls):
    router, pair, system = aware(), workers(2), list(range(1024))
    pair[0].index.store(block_keys(system, None, 4))
    running, served = [], Counter()
    for number in range(200):  # from 16 clients
        if len(running) == 16:
            running.pop(0).finish(number)
        prompt = Prompt(system + [number] * 32)
        running.append(router.pick(pair, prompt, number, pair if pulls else ()))
        served[running[-1].candidate] += 1
        running[-1].candidate.index.store(prompt.keys(4))
    assert min(served[worker] for worker in pair) > 80


@pytest.mark.parametrize(("gap", "chosen"), [(0, 1), (1, 0)])
def test_in_bursts_a_long_prompt_leaves_the_idle_worker_to_short_ones(gap, chosen):
    router, trio = aware(), workers(3)
    for number in range(200):
        router.pick(trio, Prompt(TOKENS), gap * number).finish(gap * number, ok=False)
    trio[1].report(Load(1, 100)), trio[2].report(Load(1, 5000))
    assert picks(router, trio, Prompt([7] * 8), now=gap * 200) == [0]
    assert picks(router, trio, Prompt(TOKENS), now=gap * 201) == [chosen]


@pytest.mark.parametrize("role", ["ctx", "gen"])
def test_a_large_fleet_is_narrowed_without_losing_its_best_worker(role):
    fleet = workers(100)
    for number, worker in enumerate(fleet):  # the busier, the more it has, but for the last
        worker.index.store(KEYS[: number % 99])
        worker.report(Load(requests=1, tokens=number))
    route = aware(role).pick(fleet, Prompt(TOKENS), 0)
    assert route.candidate is fleet[98]
    route.finish(0, ok=False)
    fleet[3].index.store(KEYS[:99])
    assert contenders(fleet, Query(Prompt(TOKENS), 0, Traffic())) == fleet[:16]
