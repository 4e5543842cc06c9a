"""A stream changes over to another gen at a token, or else stays where it is."""

import asyncio

import pytest

from kvrelay.coordinator.relay import moves
from kvrelay.core.errors import Overloaded
from tests.coordinator.stage import hang, until

TOKENS = list(range(11, 51))


async def slowly(job):
    await asyncio.sleep(0.02)


async def begin(stage, gens=2):
    """A slow stream, on the first gen. The others have joined since."""
    await stage.start(gen=[{"max_batch_size": 4}] * gens, max_retries=0)
    for gen in stage.gen:
        gen.script = dict.fromkeys(range(len(TOKENS)), slowly)
    answer = asyncio.create_task(stage.complete(stream=True, max_tokens=len(TOKENS)))
    await until(lambda: any(gen.emitted > 1 for gen in stage.gen))
    return answer, *sorted(stage.gen, key=lambda gen: not gen.jobs)


async def test_it_moves_as_often_as_its_gen_drains_and_uses_no_retry(stage):
    answer, first, *others = await begin(stage, gens=3)

    first.become(state="draining")
    await until(lambda: first.cancelled)
    second, third = sorted(others, key=lambda gen: not gen.jobs)
    second.become(state="draining")

    assert ((await answer).tokens, (await answer).attempts) == (TOKENS, 1)
    assert len(second.cancelled) == len(third.jobs) == 1
    assert 'moves_total{outcome="computed"} 2.0' in await stage.get("/metrics")
    assert (await stage.get("/perf_metrics"))[-1]["gen"] == third.url


@pytest.mark.parametrize("trouble", [Overloaded("full"), hang, "dies"])
async def test_it_stays_if_the_next_gen_does_not_take_it_over(stage, trouble, monkeypatch):
    monkeypatch.setattr(moves, "_LONGEST_PAUSE_SECONDS", 0.3)
    answer, old, new = await begin(stage)
    new.script = dict.fromkeys(range(len(TOKENS)), new.die if trouble == "dies" else trouble)

    old.become(state="draining")

    assert (await answer).tokens == TOKENS
    assert (bool(new.jobs), old.cancelled) == (True, [])
    assert 'moves_total{outcome="failed"}' in await stage.get("/metrics")


async def test_it_stays_if_the_other_gen_has_other_weights(stage):
    answer, old, new = await begin(stage)
    new.become(weights="others")

    async def is_known():
        return (await stage.member(new))["weights"] == "others"

    await until(is_known)

    old.become(state="draining")

    assert ((await answer).tokens, new.jobs) == (TOKENS, [])


async def test_it_stays_if_the_other_gen_is_updated_while_it_waits_for_its_turn(stage):
    answer, old, new = await begin(stage)
    [member] = (m for m in stage.coordinator._fleet.members.values() if m.url == new.url)
    async with moves._turns.setdefault(member, moves._Turns()).changing_over:
        old.become(state="draining")
        await until(lambda: member.requests)
        new.become(weights="others")
        await until(lambda: member.status.weights == "others")

    assert ((await answer).tokens, new.jobs) == (TOKENS, [])


async def test_a_client_that_leaves_during_a_move_ends_both_legs(stage):
    answer, old, new = await begin(stage)
    new.script = dict.fromkeys(range(len(TOKENS)), hang)
    old.become(state="draining")
    await until(lambda: new.jobs)

    answer.cancel()

    await until(lambda: new.cancelled)
    await until(
        lambda: not any(each.requests for each in stage.coordinator._fleet.members.values())
    )
