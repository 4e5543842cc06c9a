"""The policy of flexible roles, without any I/O."""

import random

import pytest
from msgspec.structs import replace

from kvrelay.coordinator.routing.candidate import Candidate
from kvrelay.coordinator.routing.flexible.harm import Aims
from kvrelay.coordinator.routing.flexible.router import FlexibleRouter
from kvrelay.coordinator.routing.prompt import Prompt
from kvrelay.core.costs import USUAL_COSTS, WorkReport
from kvrelay.core.events import Load, Stored, WorkerStatus

AIMS = pytest.mark.parametrize("aims", [Aims(), Aims(1, 0.01), Aims(2, 0.05)], ids=str)


def line_of(count):
    return [Candidate(str(number)) for number in range(count)]


def place(router, line, length, now=0):
    return router.place([line], line, Prompt.of_length(length), now)


def start_streams(router, line, count):
    """A second apart, so that their prefills are over."""
    for second in range(-count - 10, -10):
        leg, is_split, _ = place(router, line, 256, second)
        if is_split:
            leg.finish(second)
            router.pick_gen(line, line[1:], Prompt.of_length(256), second)


@AIMS
@pytest.mark.parametrize("length", [1, 256, 8192])
def test_an_idle_cluster_serves_a_request_whole(aims, length):
    placed = place(FlexibleRouter(aims), line_of(2), length)
    assert placed.reason == "whole: its prefill pauses no stream"


@pytest.mark.parametrize("aims", [Aims(), Aims(1, 0.01)], ids=str)
def test_beside_streams_a_long_prompt_is_split_and_a_short_one_is_not(aims):
    router, line = FlexibleRouter(aims), line_of(2)
    start_streams(router, line, 16)
    assert [worker.workload.streams for worker in line] == [0, 16]

    assert not place(router, line, 32).is_split
    leg, is_split, reason = place(router, line, 8192)
    assert (leg.candidate, is_split) == (line[0], True)
    assert reason == "split: its prefill would have paused the decoder's streams"


@AIMS
@pytest.mark.parametrize("holder", range(4))
def test_a_later_turn_is_computed_where_its_kv_is(aims, holder):
    line, prompt = line_of(4), Prompt(range(30_512))
    for worker in line:
        worker.index.restart(16)
    line[holder].index.apply(Stored(prompt.keys(16)[: 30_000 // 16]))
    leg = FlexibleRouter(aims).place([line], line, prompt, 0).leg
    assert (leg.candidate, leg.cached_tokens) == (line[holder], 30_000)


def test_a_slow_link_ends_the_hand_offs_until_it_is_forgotten():
    router, line = FlexibleRouter(Aims(1, 0.02)), line_of(2)
    start_streams(router, line, 4)
    router.note_copy(line[1], 8192, 5, now=0)
    assert not place(router, line, 8192).is_split
    assert place(router, line, 8192, now=1000).is_split


def test_a_target_for_the_gap_keeps_even_short_prompts_from_streams():
    placed = []
    for gap in None, 0.01:
        router, line = FlexibleRouter(Aims(1, 0.05, gap)), line_of(2)
        start_streams(router, line, 4)
        placed.append(place(router, line, 400).is_split)
    assert placed == [False, True]


def test_a_quicker_worker_takes_more_of_a_burst():
    router, line = FlexibleRouter(Aims()), line_of(3)
    line[1].workload.costs = replace(USUAL_COSTS, per_prompt_token=2e-4)
    taken = [place(router, line, 4000).leg.candidate for _ in range(30)]
    assert 2 * taken.count(line[1]) < taken.count(line[0])


def test_other_coordinators_streams_count():
    router, line = FlexibleRouter(Aims()), line_of(2)
    status = WorkerStatus(role="gen", work=WorkReport(sequences=16, context_tokens=8000))
    line[1].workload.hear(status, foreign=Load(16, 8000))
    assert place(router, line, 8192).leg.candidate is line[0]


@pytest.mark.parametrize("seed", range(5))
def test_each_worker_gets_only_its_roles_and_every_leg_is_taken_off_its_books(seed):
    rng, router, line, legs = random.Random(seed), FlexibleRouter(Aims(1, 0.01)), line_of(5), []
    line[0].roles, line[-1].roles = ("ctx",), ("gen",)
    for tick in range(300):
        prompt, now = Prompt.of_length(rng.choice([0, 1, 300, 9000, 200_000])), tick / 30
        leg, is_split, _ = router.place([line], line[1:], prompt, now)
        assert ("ctx" if is_split else "gen") in leg.candidate.roles
        legs.append(leg)
        if is_split:
            legs.append(router.pick_gen(line, line[line.index(leg.candidate) + 1 :], prompt, now))
        rng.choice(legs).finish(now, ok=rng.random() < 0.8)
    for leg in legs:
        leg.finish(now)
    assert {(w.requests, w.workload.streams, w.workload.prompt_tokens) for w in line} == {(0, 0, 0)}
    assert {worker.workload.backlog(now) for worker in line} == {0}


@pytest.mark.parametrize("ok", [False, True])
def test_a_huge_prompt_that_ends_at_once_is_not_held_against_its_worker(ok):
    router, line = FlexibleRouter(Aims()), line_of(1)
    earlier = place(router, line, 1000).leg
    workload, backlog = line[0].workload, line[0].workload.backlog(0)
    share = workload.prefill_share(0)

    place(router, line, 1_000_000).leg.finish(0, ok)

    assert (workload.backlog(0), workload.prefill_share(0)) == pytest.approx((backlog, share))
    earlier.note_prefilled(0)
    assert workload.backlog(0) == 0


@pytest.mark.parametrize(("aims", "decoders"), [(Aims(1, 0.02), 1), (Aims(), 7)], ids=str)
def test_streams_keep_to_few_workers_only_within_a_target(aims, decoders):
    router, line = FlexibleRouter(aims), line_of(8)
    for second in range(40):
        leg, is_split, _ = place(router, line, 256, 10 * second)
        if is_split:
            leg.finish(10 * second)
            router.pick_gen(
                line, line[line.index(leg.candidate) + 1 :], Prompt.of_length(256), 10 * second
            )
    has_streams = [bool(worker.workload.streams) for worker in line]
    assert has_streams == [False] * (8 - decoders) + [True] * decoders


def test_a_burst_of_hand_offs_does_not_queue_on_one_decoders_link():
    router, line = FlexibleRouter(Aims(1, 0.05)), line_of(8)
    gens = [router.pick_gen(line, line[1:], Prompt.of_length(8000), 0).candidate for _ in range(40)]
    assert max(gen.workload.link_wait(0) for gen in gens) < 0.3
