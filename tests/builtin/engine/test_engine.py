import asyncio

import pytest

from kvrelay.builtin.engine.engine import Engine
from kvrelay.core.errors import KVRelayError, Overloaded, Unavailable
from kvrelay.core.sampling import SampledToken
from tests.builtin.engine.test_scheduler import Bench
from tests.simulation.workers import VirtualLoop


class Rig(Bench):
    """An engine on a virtual clock, whose steps end when the test says so."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.loop, self.steps, self.failures = VirtualLoop(), [], []
        self.engine = self.loop.inside(
            Engine, self.scheduler, self._begin, self.failures.append, self.loop.time
        )

    def _begin(self, batch):
        self.steps.append((batch, self.loop.create_future()))
        return self.steps[-1][1]

    def submit(self, *args):
        self.engine.add(sequence := self.sequence(*args))
        self.loop.advance()
        return sequence

    def end_step(self, error=None):
        batch, result = self.steps.pop()
        if error:
            result.set_exception(error)
        else:
            result.set_result([SampledToken(7) for row in batch.rows if row.sample])
        self.loop.advance()


def test_a_burst_makes_one_batch_and_an_idle_engine_keeps_no_timer():
    rig = Rig()
    for _ in range(3):
        rig.engine.add(rig.sequence(2))
    rig.loop.advance()
    assert [len(batch.rows) for batch, _ in rig.steps] == [3]
    rig.end_step()
    assert not rig.steps
    assert not [timer for *_, timer in rig.loop._timers if timer.callback]


def test_first_and_last_tokens_are_told_at_once_and_the_rest_behind_the_next_step():
    rig, told = Rig(), []
    sequence = rig.submit(2, 3)
    sequence.on_change = lambda: told.append(len(sequence.output))
    rig.end_step()
    rig.end_step()
    assert told == [1]
    rig.loop.advance(0.01)
    rig.end_step()
    assert sorted(set(told)) == [1, 2, 3]


def test_the_queue_times_out_behind_a_step_that_hangs():
    rig = Rig()
    rig.submit(2)
    queued = rig.submit(2)
    rig.loop.advance(9.9)
    assert queued.error is None
    rig.loop.advance(0.2)
    assert isinstance(queued.error, Overloaded)
    assert rig.engine.stalled_for == pytest.approx(10.1)
    rig.end_step()
    assert rig.engine.stalled_for == 0


def test_it_survives_a_failed_step_but_not_three_in_a_row():
    rig = Rig()
    for error in [MemoryError(), MemoryError(), None, MemoryError(), MemoryError()]:
        sequence = rig.submit(2)
        rig.end_step(error)
        assert bool(sequence.error) == bool(error)
    assert not rig.failures
    rig.submit(2)
    rig.end_step(RuntimeError("device lost"))
    assert "device lost" in str(*rig.failures)
    with pytest.raises(KVRelayError, match="device lost"):
        rig.submit(2)


def test_it_does_not_survive_pool_ops_that_may_not_have_run():
    rig = Rig(poison=True)
    rig.submit(2)
    rig.end_step()
    assert rig.steps[0][0].ops
    rig.end_step(MemoryError())
    assert len(rig.failures) == 1


async def test_stopping_ends_every_sequence_and_reports_a_step_that_still_runs():
    bench, step = Bench(max_batch_size=1), asyncio.get_running_loop().create_future()
    engine = Engine(bench.scheduler, lambda batch: step, pytest.fail)
    for sequence in (sequences := [bench.sequence(4), bench.sequence(4)]):
        engine.add(sequence)
    await asyncio.sleep(0)
    for _ in range(2):
        engine.stop(Unavailable("shutting down"))
    assert [type(sequence.error) for sequence in sequences] == [Unavailable] * 2
    assert (await engine.settle(timeout=0), bench.in_use) == (False, (1, 0))
    step.set_result([SampledToken(7)])
    assert (await engine.settle(timeout=60), bench.in_use) == (True, (0, 0))
