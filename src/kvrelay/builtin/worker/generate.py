"""Answers one choice of a request: by itself, or as either leg of a hand-off."""

import asyncio
import logging
import math
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvrelay.builtin.engine.engine import Engine
from kvrelay.builtin.engine.sequence import Sequence, SequenceKind
from kvrelay.builtin.openai.completions import Emit
from kvrelay.builtin.openai.jobs import Job
from kvrelay.builtin.openai.replies import Delta
from kvrelay.builtin.text.echo import prompt_deltas, resumed_offset
from kvrelay.builtin.text.outputs import Output, Outputs
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.builtin.text.transcript import Transcript
from kvrelay.builtin.worker.handoff import Arrivals, Prefills, scores_fit
from kvrelay.builtin.worker.loans import Borrower
from kvrelay.builtin.worker.metrics import RequestMetrics
from kvrelay.builtin.worker.watcher import Watcher
from kvrelay.core.config import WorkerConfig
from kvrelay.core.errors import BadRequest, TransferError
from kvrelay.core.handoff import Borrowing, ContextLeg, GenerationLeg, Timings
from kvrelay.core.sampling import SamplingDefaults, SamplingParams
from kvrelay.core.usage import Usage
from kvrelay.node.handoff import timings_of

log = logging.getLogger(__name__)

_REPLAY_ON_THREAD_TOKENS = 64


@dataclass(frozen=True)
class ModelLimits:
    max_seq_len: int
    vocab_size: int
    eos_token_ids: frozenset[int]


@dataclass
class _Generation:
    job: Job
    emit: Emit
    params: SamplingParams
    output: Output
    transcript: Transcript
    began_at: float
    timings: Timings = field(default_factory=Timings)
    num_cached: int = 0


@dataclass
class Generator:
    config: WorkerConfig
    limits: ModelLimits
    tokenizer: Tokenizer
    engine: Engine
    prefills: Prefills | None  # if it takes the ctx's role
    arrivals: Arrivals | None  # and the gen's
    metrics: RequestMetrics
    defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    borrower: Borrower | None = None

    def __post_init__(self) -> None:
        self.outputs = Outputs(self.tokenizer, self.limits.vocab_size, self.limits.eos_token_ids)
        self._thread = ThreadPoolExecutor(1, "grammar")

    async def generate(self, job: Job, emit: Emit) -> None:
        try:
            choice = await self._prepare(job, emit)
        except BaseException:
            self.refuse(job)
            raise
        match job.leg:
            case ContextLeg() as leg if self.prefills:
                last = await self._prefill(choice, leg, self.prefills)
            case ContextLeg():
                raise BadRequest("this is a gen worker: send context_only requests to a ctx")
            case GenerationLeg() if not self.arrivals:
                raise BadRequest("this is a ctx worker: send generation_only requests to a gen")
            case _ if choice.transcript.finish_reason:  # all that it resumes lacked was its end
                self.refuse(job)
                last = Delta(finish_reason=choice.transcript.finish_reason)
            case GenerationLeg() if not _can_send_scores(job):
                self.refuse(job)
                last = await self._compute(choice)
            case GenerationLeg() as leg if self.arrivals:
                last = await self._collect(choice, leg, self.arrivals)
            case _:
                last = await self._compute(choice)
        last.usage = Usage.of(len(job.tokens), choice.transcript.num_tokens, choice.num_cached)
        last.timings = choice.timings
        log.info("%s", _summary(last))
        await emit(last)

    async def _prefill(self, choice: _Generation, leg: ContextLeg, prefills: Prefills) -> Delta:
        sequence = self._sequence(choice, SequenceKind.CONTEXT)
        if leg.loan and self.borrower and not sequence.needs_scores:
            self.engine.scheduler.check(sequence)
            asked = Borrowing(sequence.tokens, sequence.salt, leg.loan)
            choice.timings = await self.borrower.borrow(asked, sequence.request_id)
        lease = await prefills.lease(sequence, leg)
        choice.job.on_abandon = lease.release
        choice.num_cached = sequence.num_cached
        choice.timings.ctx_queue_ms = _ms(sequence.queue_seconds)
        choice.timings.prefill_ms = _ms(sequence.prefill_seconds)
        self.metrics.first_token(sequence, time.monotonic() - choice.began_at)
        last = choice.transcript.push(sequence.output[0]) if sequence.output else Delta()
        # Whatever the first token is, gen alone ends a choice.
        last.finish_reason, last.ticket = "length", lease.ticket
        return last

    async def _collect(self, choice: _Generation, leg: GenerationLeg, arrivals: Arrivals) -> Delta:
        kind = SequenceKind.RESAMPLED if leg.resample_first_token else SequenceKind.INCOMING
        watcher = Watcher(self._sequence(choice, kind))
        try:
            receipt, prefill = await arrivals.receive(watcher, leg.ticket)
        except TransferError as error:
            if self.config.cache_transceiver_config.kv_load_failure_policy == "fail":
                raise
            log.warning("prefilling here, as transfer %s failed: %s", leg.ticket.transfer_id, error)
            self.metrics.recomputes.inc()
            return await self._compute(choice)
        self.metrics.transfer_seconds.observe(receipt.seconds)
        if choice.params.prompt_logprobs not in (None, prefill.prompt_alternatives):
            self.engine.remove(watcher.sequence)  # ctx's leg asked for other scores than this one
            return await self._compute(choice)
        watcher.sequence.prompt_scores = prefill.prompt_scores
        choice.num_cached = prefill.num_cached
        choice.timings = timings_of(receipt)
        choice.timings.ctx_queue_ms = _ms(prefill.queue_seconds)
        choice.timings.prefill_ms = _ms(prefill.seconds)
        return await self._decode(choice, watcher)

    async def _compute(self, choice: _Generation) -> Delta:
        watcher = Watcher(sequence := self._sequence(choice, SequenceKind.PLAIN))
        self.engine.add(sequence)
        last = await self._decode(choice, watcher)
        choice.num_cached = sequence.num_cached
        choice.timings.prefill_ms = _ms(sequence.prefill_seconds)
        return last

    async def _decode(self, choice: _Generation, watcher: Watcher) -> Delta:
        """Emit all deltas but the last, which is returned once the blocks have been given up."""
        sequence = watcher.sequence
        try:
            token = await watcher.next_token()
            first_token_at = time.monotonic()
            self.metrics.first_token(sequence, first_token_at - choice.began_at)
            await self._echo(choice, sequence)
            delta = Delta(finish_reason="length")
            if choice.job.request.output_limit != 0:
                while not (delta := choice.transcript.push(token)).finish_reason:
                    await choice.emit(delta)
                    token = await watcher.next_token()
        finally:
            self.engine.remove(sequence)
        choice.timings.gen_queue_ms = _ms(sequence.queue_seconds)
        choice.timings.decode_ms = _ms(time.monotonic() - first_token_at)
        return delta

    async def _echo(self, choice: _Generation, sequence: Sequence) -> None:
        scores, hidden = sequence.prompt_scores, choice.output.hidden
        for delta in prompt_deltas(choice.job, scores, self.tokenizer, hidden):
            await choice.emit(delta)
            await asyncio.sleep(0)

    async def _prepare(self, job: Job, emit: Emit) -> _Generation:
        resumed, has_offsets = job.request.resume or (), job.request.alternatives is not None
        is_long_replay = len(resumed) > _REPLAY_ON_THREAD_TOKENS or (resumed and has_offsets)
        if not (is_long_replay or self.outputs.may_be_slow(job.request)):
            return self._choice(job, emit)
        job.is_progressing = lambda: True
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._choice, job, emit
        )

    def _choice(self, job: Job, emit: Emit) -> _Generation:
        began_at, params = time.monotonic(), self._params(job)
        output = self.outputs.of(job.request, job.tokens)
        if isinstance(job.leg, ContextLeg) and not _can_send_scores(job):
            params = replace(params, prompt_logprobs=None)
        if output.constraint or not params.ignore_eos:  # a grammar has nothing after its end
            ends = {*params.stop_token_ids, *self.limits.eos_token_ids, *output.end_tokens}
            params = replace(params, stop_token_ids=tuple(ends))
        transcript = Transcript(self.tokenizer, job.tokens, params, output)
        resumed = job.request.resume or []
        if len(resumed) > params.max_tokens:
            raise BadRequest(f"resume has {len(resumed)} tokens, which is more than max_tokens")
        transcript.replay(resumed)
        job.text_offset = resumed_offset(job, self.tokenizer)
        return _Generation(job, emit, params, output, transcript, began_at)

    def _params(self, job: Job) -> SamplingParams:
        max_seq_len, vocab_size = self.limits.max_seq_len, self.limits.vocab_size
        if isinstance(job.leg, ContextLeg):
            # Ctx may be sized for prompts alone. How long the output can be is for gen to say.
            if (length := len(job.tokens) + len(job.request.resume or ())) >= max_seq_len:
                raise BadRequest(
                    f"the prompt is too long: its {length} tokens leave no room for output "
                    f"in the maximum context length of {max_seq_len} tokens"
                )
            return job.sampling(sys.maxsize, vocab_size, self.defaults)
        params = job.sampling(max_seq_len, vocab_size, self.defaults)
        if job.request.output_limit is not None:
            return params
        # A length that the client did not ask for is no reason to refuse it.
        room = self.engine.scheduler.blocks.max_tokens + 1 - len(job.tokens)
        return replace(params, max_tokens=max(1, params.min_tokens, min(params.max_tokens, room)))

    def _sequence(self, choice: _Generation, kind: SequenceKind) -> Sequence:
        job = choice.job
        sequence = Sequence(
            request_id=job.request_id,
            tokens=[*job.tokens, *(job.request.resume or ())],
            num_prompt_tokens=len(job.tokens),
            params=choice.params,
            kind=kind,
            salt=job.request.cache_salt,
            priority=job.request.priority if type(job.request.priority) is int else 0,
            constraint=choice.output.constraint,
        )
        job.is_progressing = lambda: sequence.paused_until != math.inf and not self.is_stalled
        return sequence

    @property
    def is_stalled(self) -> bool:
        return self.engine.stalled_for > self.config.stall_timeout_ms / 1000

    def refuse(self, job: Job) -> None:
        """Tell ctx if the job has a ticket, which will not be used."""
        if isinstance(job.leg, GenerationLeg) and self.arrivals:
            self.arrivals.refuse(job.leg.ticket, job.request_id)


def _can_send_scores(job: Job) -> bool:
    """If not, gen computes the prompt for them. It is true of a job that asks for none."""
    count = None if job.request.resume else job.request.prompt_alternatives
    return count is None or scores_fit(len(job.tokens), count)


def _ms(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)


def _summary(last: Delta) -> str:
    assert last.usage
    assert last.timings
    prompt = f"{last.usage.prompt_tokens} prompt tokens ({last.usage.cached_tokens} cached)"
    if last.ticket:
        return f"leased {prompt} as transfer {last.ticket.transfer_id}"
    if last.timings.transport:
        prompt += f", {last.timings.transfer_bytes} bytes pulled over {last.timings.transport}"
    return f"generated {last.usage.completion_tokens} tokens ({last.finish_reason}) for {prompt}"
