"""What a worker learns from its own steps."""

import random

import pytest
from msgspec.structs import asdict

from kvrelay.core.costs import StepCosts
from kvrelay.node.steps import StepShape, StepTimes, TimedStep

SLOW = StepCosts(
    step=0.04, per_sequence=1e-3, per_context_token=1e-6, per_prompt_token=1e-4, per_token_pair=1e-7
)


def timed(rows, noise=1):
    shape = StepShape.of(rows)
    prefills = sum(SLOW.prefill(start, start + count) for start, count in rows if count > 1)
    return TimedStep(noise * (SLOW.step + SLOW.decode(*shape[:2]) + prefills), shape)


def test_the_costs_are_found_despite_noise_and_a_stall():
    rng, steps = random.Random(0), StepTimes()
    for number in range(600):
        context = rng.choice([50, 4000])
        rows = [(context, 1)] * rng.choice([1, 4, 16, 60])
        rows += [(rng.choice([0, 3000]), rng.choice([20, 200, 2000]))] * rng.randrange(2)
        steps.add(timed(rows, 100 if number % 50 == 49 else rng.uniform(0.98, 1.02)), number)
    assert asdict(steps.report(600).costs) == pytest.approx(asdict(SLOW), rel=0.15)


def test_a_worker_that_has_only_decoded_takes_its_prefills_to_be_slow_too():
    steps = StepTimes()
    assert steps.report(0).costs is None
    for number in range(5):
        steps.add(timed([(100, 1)]), number)
    costs = steps.report(10).costs
    assert costs.step == pytest.approx(SLOW.step, rel=0.05)
    assert 0.3 < costs.prefill(0, 1000) / SLOW.prefill(0, 1000) < 3


def test_the_shares_follow_the_last_seconds():
    steps, now = StepTimes(), 0
    for rows, expected in ([(0, 500)], (1, 0)), ([(100, 1)], (0, 1)):
        for _ in range(300):
            now += (step := timed(rows)).seconds
            steps.add(step, now)
        work = steps.report(now)
        assert (work.prefill_share, work.decode_share) == pytest.approx(expected, abs=0.02)
    assert steps.report(now + 20).decode_share == 0
