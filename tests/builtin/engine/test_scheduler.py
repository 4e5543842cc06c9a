import msgspec
import pytest

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.engine.sequence import Sequence, SequenceKind, State
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import BadRequest, InjectedFault, KVRelayError, Overloaded
from kvrelay.core.faults import FaultRule, Faults
from kvrelay.core.layout import GroupLayout, KVLayout
from kvrelay.core.sampling import SampledToken, SamplingParams
from tests.builtin.cache.managers import check_blocks

BLOCK, TOKEN = 4, 7


class Bench:
    """A scheduler over blocks of 4 tokens, and a model that always picks 7."""

    def __init__(self, blocks=8, poison=False, **settings):
        settings["cache_transceiver_config"] = {"queue_timeout_ms": 10_000}
        settings["kv_cache_config"] = {"poison_freed_blocks": poison}
        config = msgspec.convert(settings, WorkerConfig)
        layout = KVLayout("float32", BLOCK, (GroupLayout(1, 1, 1),))
        self.blocks = BlockManager(
            layout, PoolSize((blocks,), (0,)), config.kv_cache_config, max_chunk=2048
        )
        self.faults, self.made = Faults(), 0
        self.scheduler = Scheduler(self.blocks, config, self.faults)

    def sequence(self, length, max_tokens=1, prompt_logprobs=None, stop_token_ids=(), **fields):
        self.made += 1
        fields = {"request_id": str(self.made), "tokens": [100 + self.made] * length, **fields}
        params = SamplingParams(
            max_tokens=max_tokens, prompt_logprobs=prompt_logprobs, stop_token_ids=stop_token_ids
        )
        return Sequence(num_prompt_tokens=length, params=params, **fields)

    def add(self, *args, now=0, **fields):
        self.scheduler.add(sequence := self.sequence(*args, **fields), now)
        return sequence

    def finish(self, batch, now=0):
        tokens = []
        for row in batch.rows:
            tokens += [*(row.score.targets if row.score else ()), *[TOKEN] * bool(row.sample)]
        self.scheduler.finish(list(map(SampledToken, tokens)), now)
        check_blocks(self.blocks)

    def step(self, now=0):
        """Returns each row as (position, length), or None if there was nothing to do."""
        if (batch := self.scheduler.schedule(now)) is None:
            return None
        self.finish(batch, now)
        return [(row.position, len(row.tokens)) for row in batch.rows]

    def run(self):
        return list(iter(self.step, None))

    def lease(self, length):
        sequence = self.add(length, kind=SequenceKind.CONTEXT)
        self.run()
        self.scheduler.lend(sequence)
        return sequence

    def give_back(self, sequence):
        self.scheduler.remove(sequence)
        self.scheduler.reclaim(sequence)

    @property
    def in_use(self):
        counts = self.blocks.counts()
        return counts.active, counts.held


def test_a_prompt_to_score_passes_the_cache_by_and_takes_few_logits_at_a_time():
    bench, prompt = Bench(blocks=200), list(range(300))
    bench.add(300, tokens=prompt[:])
    bench.run()
    scored = [bench.add(300, tokens=prompt[:], prompt_logprobs=0) for _ in range(2)]
    assert bench.run() == [[(0, 256)], [(256, 44), (0, 212)], [(212, 88)]]
    assert [[score.token_id for score in s.prompt_scores] for s in scored] == [prompt[1:]] * 2


def test_a_prompt_that_is_preempted_while_it_is_scored_has_each_score_once():
    bench, prompt = Bench(blocks=5, max_num_tokens=3), list(range(16))
    bench.add(2, max_tokens=8)
    scored = bench.add(16, tokens=prompt[:], prompt_logprobs=0)
    bench.run()
    assert bench.scheduler.preemptions == 1
    assert [score.token_id for score in scored.prompt_scores] == prompt[1:]


def test_a_long_prompt_is_prefilled_in_chunks_and_sampled_once():
    bench = Bench(max_num_tokens=5)
    sequence = bench.add(12, max_tokens=2)
    assert bench.run() == [[(0, 5)], [(5, 5)], [(10, 2)], [(12, 1)]]
    assert (len(sequence.output), sequence.finish_reason) == (2, "length")
    assert (bench.scheduler.tokens.prefilled, bench.scheduler.tokens.generated) == (12, 2)
    assert bench.in_use == (0, 0)


def test_a_new_prompt_joins_the_batch_behind_the_decodes():
    bench = Bench(max_num_tokens=6)
    bench.add(3, max_tokens=4)
    bench.step()
    bench.add(8)
    assert bench.run() == [[(3, 1), (0, 5)], [(4, 1), (5, 3)], [(5, 1)]]


def test_a_batch_has_at_most_max_batch_size_rows():
    bench = Bench(max_batch_size=2)
    for _ in range(3):
        bench.add(1)
    assert [len(rows) for rows in bench.run()] == [2, 1]


def test_the_queue_goes_by_priority_and_then_by_arrival():
    bench = Bench()
    added = [bench.add(2, priority=priority) for priority in (0, 1, 0, -1, 1, -1)]
    assert [added.index(each) for each in bench.scheduler.waiting] == [3, 5, 0, 2, 1, 4]


def test_an_end_token_finishes_a_sequence_but_not_one_in_its_prompt():
    bench = Bench()
    sequence = bench.add(2, max_tokens=9, tokens=[TOKEN, TOKEN], stop_token_ids=(TOKEN,))
    assert sequence.finish_reason is None
    assert (bench.run(), sequence.finish_reason) == ([[(0, 2)]], "stop")


def test_a_repeated_prompt_computes_only_what_the_cache_lacks():
    bench = Bench(max_num_tokens=10)
    bench.add(10, tokens=[1] * 10)
    again = bench.add(10, tokens=[1] * 10)
    assert bench.run() == [[(0, 10)], [(8, 2)]]
    assert again.num_cached == bench.scheduler.tokens.reused == 8


def test_the_youngest_is_preempted_and_recomputed_without_repeating_a_token():
    bench = Bench(blocks=4)
    older, younger = bench.add(4, max_tokens=12), bench.add(4, max_tokens=12)
    while not bench.scheduler.preemptions:
        bench.step()
    assert (older.state, younger.state, younger.allocation) == (State.RUNNING, State.WAITING, None)
    bench.run()
    assert len(older.output) == len(younger.output) == 12
    assert younger.num_cached == 0, "finding its own blocks again is no reuse"


def test_a_decode_keeps_its_kv_and_waits_rather_than_take_a_leased_block():
    bench = Bench(blocks=4)
    leased = bench.lease(12)
    decoding = bench.add(4, max_tokens=3)
    bench.run()
    assert (decoding.starved, bench.in_use, bench.scheduler.is_blocked) == (True, (1, 3), True)
    assert bench.scheduler.stalled_for(now=5) == 0
    bench.give_back(leased)
    assert bench.run() == [[(4, 1)], [(5, 1)]]


def test_a_context_sequence_is_not_preempted_in_mid_prefill():
    bench = Bench(blocks=4, max_num_tokens=5)
    decoding = bench.add(4, max_tokens=2)
    context = bench.add(12, kind=SequenceKind.CONTEXT)
    bench.run()
    assert (context.state, decoding.starved) == (State.PREFILLED, True)


def test_nothing_overtakes_a_prompt_that_waits_for_blocks():
    bench = Bench(blocks=4)
    leased = bench.lease(8)
    bench.add(12)
    bench.add(1)
    assert bench.run() == []
    bench.give_back(leased)
    assert bench.run() == [[(0, 12), (0, 1)]]


def test_a_prompt_that_does_not_fit_is_tried_again_only_when_it_might(monkeypatch):
    bench, tries = Bench(blocks=4), []
    bench.add(4, max_tokens=6)
    bench.step()
    reserve = bench.blocks.reserve
    monkeypatch.setattr(
        bench.blocks, "reserve", lambda *a, **k: tries.append(a) or reserve(*a, **k)
    )
    long = bench.add(16)
    bench.run()
    assert (len(tries), long.finish_reason) == (2, "length")


@pytest.mark.parametrize(
    ("kind", "length", "max_tokens", "fits"),
    [
        (SequenceKind.PLAIN, 10, 7, True),
        (SequenceKind.PLAIN, 10, 8, False),
        (SequenceKind.INCOMING, 10, 8, False),
        (SequenceKind.CONTEXT, 16, 1000, True),
        (SequenceKind.CONTEXT, 17, 1, False),
    ],
)
def test_what_can_never_fit_is_refused_at_once(kind, length, max_tokens, fits):
    bench = Bench(blocks=4)
    if fits:
        sequence = bench.add(length, max_tokens, kind=kind)
        bench.run()
        assert sequence.state in (State.FINISHED, State.PREFILLED)
    else:
        with pytest.raises(BadRequest, match="pool can hold 16"):
            bench.add(length, max_tokens, kind=kind)


def test_a_full_queue_refuses():
    bench = Bench(max_queue_size=1)
    bench.add(1)
    with pytest.raises(Overloaded, match="max_queue_size"):
        bench.add(1)


def test_the_wait_for_blocks_is_limited_whether_queued_or_starved():
    bench = Bench(blocks=4)
    leased = bench.lease(12)
    starved = bench.add(4, max_tokens=3)
    bench.run()
    queued = bench.add(4, now=3)
    assert bench.scheduler.next_deadline(3) == 10
    bench.scheduler.expire(10)
    assert (type(starved.error), queued.error) == (Overloaded, None)
    assert bench.scheduler.next_deadline(10) == 13
    bench.scheduler.expire(13)
    assert "queue_timeout_ms" in str(queued.error)
    assert (leased.state, bench.in_use) == (State.PREFILLED, (0, 3))


def test_blocks_outlive_their_sequence_until_its_step_has_ended():
    bench = Bench()
    sequence = bench.add(8)
    batch = bench.scheduler.schedule(0)
    bench.scheduler.remove(sequence)
    assert (bench.in_use, bench.scheduler.schedule(0)) == ((2, 0), None)
    bench.finish(batch)
    assert (bench.in_use, sequence.output) == ((0, 0), [])


def test_a_transfer_reserves_during_a_step_with_room_to_decode():
    bench = Bench()
    bench.add(4)
    bench.scheduler.schedule(0)
    incoming = bench.add(8, max_tokens=5, kind=SequenceKind.INCOMING)
    bench.scheduler.admit_transfers(0)
    assert (incoming.state, bench.in_use) == (State.RECEIVING, (1, 3))


def test_a_transfer_waits_for_the_pool_ops_on_its_blocks():
    bench = Bench(blocks=1, poison=True)
    bench.add(3)
    bench.step()
    incoming = bench.add(3, kind=SequenceKind.INCOMING)
    bench.scheduler.admit_transfers(0)
    batch = bench.scheduler.schedule(0)
    assert (incoming.state, len(batch.ops)) == (State.RESERVED, 1)
    bench.finish(batch)
    assert incoming.state is State.RECEIVING


@pytest.mark.parametrize(
    ("kind", "steps", "tokens"),
    [
        (SequenceKind.INCOMING, [[(8, 1)]], [9, TOKEN]),
        (SequenceKind.RESAMPLED, [[(7, 1)], [(8, 1)]], [TOKEN] * 2),
    ],
)
def test_decoding_starts_at_the_commit(kind, steps, tokens):
    bench = Bench()
    incoming = bench.add(8, max_tokens=2, kind=kind)
    assert bench.run() == []
    bench.scheduler.lend(incoming)
    bench.scheduler.commit(incoming, SampledToken(9), 0)
    assert bench.run() == steps
    assert [token.token_id for token in incoming.output] == tokens


@pytest.mark.parametrize("committed", [False, True])
def test_an_abandoned_transfer_keeps_its_blocks_until_quiet_and_publishes_none(committed):
    bench = Bench()
    incoming = bench.add(8, kind=SequenceKind.INCOMING)
    bench.run()
    bench.scheduler.lend(incoming)
    bench.scheduler.remove(incoming)
    assert bench.in_use == (0, 2)
    if committed:
        bench.scheduler.commit(incoming, SampledToken(9), 0)
    bench.scheduler.reclaim(incoming)
    assert bench.blocks.counts().free == 8


def test_a_failed_step_ends_its_own_sequences_and_publishes_nothing():
    bench = Bench(max_batch_size=1)
    failed, next_one = bench.add(8), bench.add(1)
    bench.scheduler.schedule(0)
    bench.scheduler.fail_step(error := KVRelayError("out of memory"))
    assert (failed.error, bench.blocks.counts().free) == (error, 8)
    bench.run()
    assert next_one.finish_reason == "length"


def test_a_fault_holds_back_only_its_own_sequence():
    bench = Bench()
    bench.faults.rules += [
        FaultRule("gen.decode", "delay", request_id="1", ms=500),
        FaultRule("ctx.prefill", "drop", request_id="2"),
        FaultRule("gen.decode", "error", request_id="3"),
    ]
    sequences = delayed, _, failed, _ = [bench.add(1, max_tokens=2) for _ in range(4)]
    bench.run()
    assert [len(sequence.output) for sequence in sequences] == [1, 0, 1, 2]
    assert isinstance(failed.error, InjectedFault)
    assert bench.scheduler.next_deadline(0) == 0.5
    bench.step(now=0.5)
    assert delayed.finish_reason == "length"
    assert bench.scheduler.stalled_for(now=3) == 3
