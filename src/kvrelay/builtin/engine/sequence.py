"""One stream of tokens on its way through the scheduler."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from kvrelay.builtin.cache.allocation import Allocation
from kvrelay.builtin.model.batch import Constraint
from kvrelay.core.errors import KVRelayError
from kvrelay.core.layout import BlockTable
from kvrelay.core.sampling import SampledToken, SamplingParams

FinishReason = Literal["stop", "length"]


class SequenceKind(Enum):
    PLAIN = auto()  # prefilled and decoded here
    CONTEXT = auto()  # prefilled here, and its blocks are kept for a lease
    INCOMING = auto()  # a transfer brings its KV and its first token
    RESAMPLED = auto()  # a transfer brings its KV, and its first token is sampled here


class State(Enum):
    WAITING = auto()  # in the queue, and holding nothing
    RESERVED = auto()  # has blocks for a transfer, but pool ops on them are still to run
    RECEIVING = auto()  # a transfer may write to its blocks
    RUNNING = auto()
    PREFILLED = auto()  # a context sequence that has its first token, and still its blocks
    FINISHED = auto()


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class Sequence:
    """Its owner fills in the first group of fields. The scheduler alone changes the others."""

    request_id: str
    tokens: list[int]  # the prompt, then the output so far
    num_prompt_tokens: int
    params: SamplingParams
    kind: SequenceKind = SequenceKind.PLAIN
    salt: str | None = None
    priority: int = 0  # the lower, the more urgent
    constraint: Constraint | None = None
    on_change: Callable[[], None] = lambda: None  # must not call back into the scheduler

    state: State = State.WAITING
    output: list[SampledToken] = field(default_factory=list)  # since it was added
    prompt_scores: list[SampledToken] = field(default_factory=list)  # from the second token on
    error: KVRelayError | None = None
    allocation: Allocation | None = None
    num_computed: int = 0  # tokens whose KV is in the pool
    num_cached: int = 0  # of those, the ones that its first admission found in the cache

    # A step and a transfer each keep the blocks from being freed, even once it has finished.
    in_step: bool = False
    lent: bool = False

    starved: bool = False  # running, but there is no block for its next token
    paused_until: float | None = None  # by an injected fault
    added_at: float = 0.0
    admitted_at: float | None = None  # for the first time
    first_token_at: float | None = None
    progressed_at: float = 0.0

    def goes_before(self, other: "Sequence") -> bool:
        """In the queue. One that was preempted keeps its place, since its answer has begun."""
        return self.priority < other.priority and other.admitted_at is None

    @property
    def blocks(self) -> Allocation:
        assert self.allocation is not None, "the sequence holds no blocks"
        return self.allocation

    @property
    def tables(self) -> list[BlockTable]:
        return self.blocks.tables

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_pending(self) -> int:
        """Tokens to compute before the next can be sampled."""
        return len(self.tokens) - self.num_computed

    @property
    def max_kv_tokens(self) -> int:
        """The most KV that it can come to need. The last token sampled is never computed."""
        if self.kind is SequenceKind.CONTEXT:
            return len(self.tokens)
        return self.num_prompt_tokens + self.params.max_tokens - 1

    @property
    def is_decoding(self) -> bool:
        return (
            self.num_pending == 1
            and self.num_output_tokens > 0
            and self.kind is not SequenceKind.CONTEXT
        )

    @property
    def needs_scores(self) -> bool:
        """If so it must compute all of its prompt, since a cached block has no logits."""
        return self.params.prompt_logprobs is not None and not self.output

    @property
    def awaits_transfer(self) -> bool:
        """Once a transfer has come it is a plain sequence, which preemption recomputes."""
        return self.kind in (SequenceKind.INCOMING, SequenceKind.RESAMPLED)

    @property
    def queue_seconds(self) -> float | None:
        return None if self.admitted_at is None else self.admitted_at - self.added_at

    @property
    def prefill_seconds(self) -> float | None:
        if self.admitted_at is None or self.first_token_at is None:
            return None
        return self.first_token_at - self.admitted_at

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.num_output_tokens and self.tokens[-1] in self.params.stop_token_ids:
            return "stop"
        return "length" if self.num_output_tokens >= self.params.max_tokens else None
