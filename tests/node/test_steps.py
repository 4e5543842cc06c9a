"""What a worker learns from its own steps."""

import random

import pytest
from msgspec.structs import asdict, replace

from kvrelay.core.costs import USUAL_COSTS, StepCosts
from kvrelay.node.steps import StepShape, StepTimes, TimedStep

SLOW = StepCosts(
    step=0.04,
    per_sequence=1e-3,
    per_context_token=1e-6,
    per_prompt_token=1e-4,
    per_token_pair=1e-7,
    per_prefill_step=0.02,
)


def timed(rows, noise=1, costs=SLOW):
    shape = StepShape.of(rows)
    prefills = sum(costs.prefill(start, start + count) for start, count in rows if count > 1)
    prefills += shape.prefill_steps * costs.per_prefill_step
    return TimedStep(noise * (costs.step + costs.decode(*shape[:2]) + prefills), shape)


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


def test_a_short_prompts_step_without_a_graph_is_not_blamed_on_its_tokens():
    steps, eager = StepTimes(), replace(USUAL_COSTS, per_prefill_step=0.025)
    for number, rows in enumerate([[(100, 1)], [(0, 256)]] * 3):
        steps.add(timed(rows, costs=eager), number)
    costs = steps.report(10).costs
    assert costs.per_prefill_step == pytest.approx(0.025, rel=0.15)
    assert costs.prefill(0, 2048) == pytest.approx(eager.prefill(0, 2048), rel=0.3)


def test_the_shares_follow_the_last_seconds():
    steps, now = StepTimes(), 0
    for rows, expected in ([(0, 500)], (1, 0)), ([(100, 1)], (0, 1)):
        for _ in range(300):
            now += (step := timed(rows)).seconds
            steps.add(step, now)
        work = steps.report(now)
        assert (work.prefill_share, work.decode_share) == pytest.approx(expected, abs=0.02)
    assert steps.report(now + 20).decode_share == 0
