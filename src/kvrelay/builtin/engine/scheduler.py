"""Continuous batching: which sequences get blocks, and what each step computes.

The scheduler is synchronous and is told the time. A step is `schedule`, run, `finish`; everything
else may be called at any moment, also while a step runs.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import islice, takewhile

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.engine.plan import StepPlan
from kvrelay.builtin.engine.sequence import Sequence, SequenceKind, State
from kvrelay.builtin.model.batch import Batch
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import BadRequest, InjectedFault, KVRelayError, Overloaded
from kvrelay.core.faults import Faults
from kvrelay.core.sampling import SampledToken

# Reserved beyond a transfer's own blocks, so that what was pulled is not preempted at once.
_DECODE_ROOM = 32


@dataclass(slots=True)
class TokenCounts:
    prefilled: int = 0  # prompt tokens computed here
    generated: int = 0
    looked_up: int = 0  # prompt tokens that the prefix cache was asked for
    reused: int = 0
    pulled: int = 0  # into the prefix cache, from other workers


class Scheduler:
    def __init__(self, blocks: BlockManager, config: WorkerConfig, faults: Faults) -> None:
        self.blocks = blocks
        self.waiting: deque[Sequence] = deque()
        self.receiving: list[Sequence] = []
        self.running: list[Sequence] = []  # oldest first
        self.tokens = TokenCounts()
        self.preemptions = 0
        self._config = config
        self._queue_timeout = config.cache_transceiver_config.queue_timeout_ms / 1000
        self._faults = faults
        self._step: StepPlan | None = None
        self._unfit: Sequence | None = None  # found no blocks, and none have been freed since

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.receiving, *self.waiting]

    @property
    def is_blocked(self) -> bool:
        """Whether there is work, and all of it waits for blocks that transfers hold."""
        return 0 < len(self._short_of_blocks()) == len(self.sequences)

    def check(self, sequence: Sequence) -> None:
        """Raise what `add` would."""
        if sequence.max_kv_tokens > self.blocks.max_tokens:
            raise BadRequest(
                f"the request needs KV for {sequence.max_kv_tokens} tokens, and this worker's "
                f"pool can hold {self.blocks.max_tokens}: shorten the prompt or lower max_tokens"
            )
        if len(self.waiting) >= self._config.max_queue_size:
            raise Overloaded(f"the queue is full (max_queue_size is {self._config.max_queue_size})")

    def add(self, sequence: Sequence, now: float) -> None:
        if sequence.error:  # it was removed on its way here
            raise sequence.error
        self.check(sequence)
        sequence.added_at = sequence.progressed_at = now
        passed = takewhile(sequence.goes_before, reversed(self.waiting))
        self.waiting.insert(len(self.waiting) - len(list(passed)), sequence)

    def remove(self, sequence: Sequence, error: KVRelayError | None = None) -> None:
        """End it. Its blocks return once no step and no transfer is using them. Repeatable."""
        if sequence.state is State.FINISHED:
            return
        for queue in (self.running, self.receiving, self.waiting):
            if sequence in queue:
                queue.remove(sequence)
                break
        sequence.state, sequence.error = State.FINISHED, error
        sequence.on_change()  # first, so that its owner hears even if the cache is broken
        self._collect(sequence)

    def lend(self, sequence: Sequence) -> None:
        """Give a transfer the use of its blocks, until `reclaim`."""
        sequence.lent = True
        self.blocks.hold(sequence.blocks)

    def reclaim(self, sequence: Sequence) -> None:
        """The transfer will touch the blocks no more. Repeatable."""
        if sequence.lent:
            sequence.lent = False
            self.blocks.unhold(sequence.blocks)
            self._collect(sequence)

    def free(self, blocks: Allocation) -> None:
        """Return blocks to the pool, for which the queue may be waiting. Repeatable."""
        self.blocks.free(blocks)
        self._unfit = None

    def commit(self, sequence: Sequence, first: SampledToken, now: float) -> None:
        """Start decoding a sequence whose transfer has been committed."""
        self.reclaim(sequence)
        if sequence.state is State.FINISHED:
            return
        self.receiving.remove(sequence)
        self.running.append(sequence)
        resample, sequence.kind = sequence.kind is SequenceKind.RESAMPLED, SequenceKind.PLAIN
        sequence.state = State.RUNNING
        self._advance(sequence, len(sequence.tokens) - resample, None if resample else first, now)
        sequence.on_change()

    def admit_transfers(self, now: float) -> None:
        """Reserve for the transfers at the head of the queue. They need not wait for a step."""
        while self.waiting and self.waiting[0].awaits_transfer and self._admit(now):
            pass

    def schedule(self, now: float) -> Batch | None:
        """The next step, if there is anything to do and the last one has finished."""
        if self._step is not None:
            return None
        step = StepPlan(self._config.max_num_tokens, now, self._faults)
        self._schedule_decodes(step, now)
        for sequence in [s for s in self.running if not s.is_decoding]:
            self._take(step, sequence)
        # A prompt is admitted only when it can begin, so it finds all that earlier ones stored.
        while self.waiting and step.budget and (admitted := self._admit(now)):
            if admitted.state is State.RUNNING:
                self._take(step, admitted)
        if not step.rows and not self.blocks.has_ops:
            return None
        self._step = step
        return Batch(step.rows, self.blocks.take_ops())

    def finish(self, sampled: list[SampledToken], now: float) -> list[Sequence]:
        """Take in what the rows asked for. Returns the sequences whose owners to tell."""
        step, tokens = self._end_step(), iter(sampled)
        for sequence, row in zip(step.sequences, step.rows, strict=True):
            if row.score:  # after a preemption, some of them again
                sequence.prompt_scores[row.position :] = islice(tokens, len(row.score.targets))
            token = next(tokens) if row.sample else None
            end = row.position + len(row.tokens)
            self.tokens.prefilled += max(0, min(end, sequence.num_prompt_tokens) - row.position)
            self.tokens.generated += token is not None
            if sequence.constraint and sequence.constraint.error:
                self.remove(sequence, sequence.constraint.error)
            if sequence.state is State.RUNNING:
                self._advance(sequence, end, token, now)
            else:
                self._collect(sequence)
        self.blocks.ops_done()
        for sequence in self.receiving:
            self._open_if_ready(sequence)
        # A gen that waits for a prompt must hear that its turn is coming, also when it got none.
        contexts = [
            s for s in self.running if s.kind is SequenceKind.CONTEXT and s.paused_until is None
        ]
        return step.sequences + contexts

    def fail_step(self, error: KVRelayError) -> None:
        """End the sequences of a step that raised. Nothing that it wrote is published."""
        for sequence in self._end_step().sequences:
            self.remove(sequence, error)
            self._collect(sequence)

    def expire(self, now: float) -> None:
        """Refuse whatever has waited for blocks for `queue_timeout_ms`."""
        for sequence in self._short_of_blocks():
            if now >= sequence.progressed_at + self._queue_timeout:
                waited = f"{self._queue_timeout * 1000:.0f} ms (queue_timeout_ms)"
                self.remove(sequence, Overloaded(f"the request waited for its turn for {waited}"))

    def next_deadline(self, now: float) -> float:
        """When time alone next gives `expire` or `schedule` something to do."""
        expiries = [s.progressed_at + self._queue_timeout for s in self._short_of_blocks()]
        pauses = [s.paused_until for s in self.running if s.paused_until and s.paused_until > now]
        return min(expiries + pauses, default=math.inf)

    def stalled_for(self, now: float) -> float:
        """For how long there has been work that could be done, and none was."""
        if self._step is not None:
            return now - self._step.started_at
        return now - max((s.progressed_at for s in self.running if not s.starved), default=now)

    def _schedule_decodes(self, step: StepPlan, now: float) -> None:
        for sequence in [s for s in self.running if s.is_decoding]:
            if sequence.state is State.RUNNING:  # or an older one has just preempted it
                sequence.starved = not self._grow(sequence, now)
                if not sequence.starved:
                    self._take(step, sequence)

    def _grow(self, sequence: Sequence, now: float) -> bool:
        """Find a block for its next token, at the cost of younger sequences if need be.

        With none left to preempt it keeps its KV and waits: whatever else has blocks is older and
        will finish, or is a transfer's and will time out.
        """
        while not self.blocks.grow(sequence.blocks, len(sequence.tokens)):
            younger = self.running[self.running.index(sequence) + 1 :]
            victims = [s for s in younger if s.kind is not SequenceKind.CONTEXT]
            if not victims:
                return False
            self._preempt(victims[-1], now)
        return True

    def _preempt(self, sequence: Sequence, now: float) -> None:
        self._free(sequence)
        self.running.remove(sequence)
        self.waiting.appendleft(sequence)
        sequence.state, sequence.num_computed = State.WAITING, 0
        sequence.starved, sequence.progressed_at = False, now
        self.preemptions += 1

    def _admit(self, now: float) -> Sequence | None:
        """Reserve for the head of the queue. No equal overtakes it, so a long one gets a turn."""
        full = len(self.running) + len(self.receiving) >= self._config.max_batch_size
        if full or any(s.starved for s in self.running):
            return None
        sequence = self.waiting[0]
        if sequence is self._unfit:  # another try would only hash its prompt again
            return None
        if sequence.awaits_transfer:
            to_decode = sequence.max_kv_tokens - len(sequence.tokens)
            sequence.allocation = self.blocks.reserve_incoming(
                sequence.tokens,
                sequence.salt,
                room=min(to_decode, _DECODE_ROOM, self._config.max_num_tokens),
                resample=sequence.kind is SequenceKind.RESAMPLED,
            )
        else:
            reuse = not sequence.needs_scores
            sequence.allocation = self.blocks.reserve(sequence.tokens, sequence.salt, reuse=reuse)
        if sequence.allocation is None:
            self._unfit = sequence
            return None
        self._begin(self.waiting.popleft(), now)
        return sequence

    def _begin(self, sequence: Sequence, now: float) -> None:
        sequence.progressed_at = now
        if sequence.admitted_at is None:
            sequence.admitted_at = now
            sequence.num_cached = min(sequence.blocks.num_cached, sequence.num_prompt_tokens)
            self.tokens.looked_up += sequence.num_prompt_tokens
            self.tokens.reused += sequence.num_cached
        if sequence.awaits_transfer:
            sequence.state = State.RESERVED
            self.receiving.append(sequence)
            self._open_if_ready(sequence)
        else:
            sequence.state, sequence.num_computed = State.RUNNING, sequence.blocks.num_cached
            self.running.append(sequence)
            sequence.on_change()

    def _open_if_ready(self, sequence: Sequence) -> None:
        if sequence.state is State.RESERVED and self.blocks.is_ready(sequence.blocks):
            sequence.state = State.RECEIVING
            sequence.on_change()

    def _take(self, step: StepPlan, sequence: Sequence) -> None:
        try:
            step.take(sequence)
        except InjectedFault as fault:
            self.remove(sequence, fault)

    def _advance(
        self, sequence: Sequence, end: int, token: SampledToken | None, now: float
    ) -> None:
        if not sequence.is_decoding:
            self._unfit = None  # a prefill stores blocks to share, and its windows pass others
        sequence.num_computed, sequence.progressed_at = end, now
        self.blocks.advance(sequence.blocks, sequence.tokens, end)
        if token is not None:
            if not sequence.output:
                sequence.first_token_at = now
            sequence.output.append(token)
            if sequence.kind is SequenceKind.CONTEXT:
                sequence.state = State.PREFILLED
                self.running.remove(sequence)
            else:
                sequence.tokens.append(token.token_id)
                if sequence.finish_reason:
                    self.remove(sequence)

    def _end_step(self) -> StepPlan:
        step, self._step = self._step, None
        assert step is not None, "no step is running"
        for sequence in step.sequences:
            sequence.in_step = False
        return step

    def _collect(self, sequence: Sequence) -> None:
        in_use = sequence.state is not State.FINISHED or sequence.in_step or sequence.lent
        if sequence.allocation is not None and not in_use:
            self._free(sequence)

    def _free(self, sequence: Sequence) -> None:
        self.free(sequence.blocks)
        sequence.allocation = None

    def _short_of_blocks(self) -> list[Sequence]:
        return [*self.waiting, *(s for s in self.running if s.starved)]
