"""Learns what the engine's steps cost from those that it serves with."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import astuple

from kvrelay.core.costs import USUAL_COSTS, StepCosts, WorkReport
from kvrelay.node.regression import regress

_STEPS_OF_A_SIZE = 5
_REFIT_SECONDS = 1
_MOST_UNREAD = 1024  # steps, for while no coordinator asks
_SHARE_SECONDS = 2  # how far back the shares of time look
# Where steps leave a cost open, the usual one decides it. Each guess counts as this much of a step.
_GUESS_WEIGHT = 0.02
_LEAST_MULTIPLE = 0.001  # of a guess, since nothing is free
_MOST_PREFILL_STEPS = 5  # what a step without a CUDA graph may cost, in steps with one


class StepShape(NamedTuple):
    """How many of each thing in `StepCosts` a step has."""

    sequences: int = 0
    context_tokens: int = 0
    prompt_tokens: int = 0
    token_pairs: float = 0
    prefill_steps: int = 0

    @classmethod
    def of(cls, rows: Iterable[tuple[int, int]]) -> "StepShape":
        """A row is a sequence's tokens so far, and its tokens in this step."""
        sequences = context = prompt = pairs = 0
        for start, count in rows:
            if count == 1:
                sequences, context = sequences + 1, context + start
            else:
                prompt, pairs = prompt + count, pairs + count * (2 * start + count)
        return cls(sequences, context, prompt, pairs / 2, int(prompt > 0))


class TimedStep(NamedTuple):
    seconds: float
    shape: StepShape


class StepTimes:
    """It keeps the last few steps of each size, so a worker that only decodes still knows what a
    prefill costs. The middle one of them counts, since a step that compiles a kernel is no guide.
    """

    def __init__(self) -> None:
        self._unread = deque[tuple[TimedStep, float]](maxlen=_MOST_UNREAD)
        self._by_size = defaultdict[tuple[int, ...], deque[TimedStep]](
            lambda: deque(maxlen=_STEPS_OF_A_SIZE)
        )
        self._costs: StepCosts | None = None
        self._has_news, self._fitted_at = False, -math.inf
        self._last = StepShape()
        self._prefill = self._decode = self._shares_at = 0.0

    def add(self, step: TimedStep, now: float) -> None:
        """On any thread, as the step ends."""
        self._unread.append((step, now))

    def report(self, now: float) -> WorkReport:
        while self._unread:
            self._count(*self._unread.popleft())
        if self._has_news and now > self._fitted_at + _REFIT_SECONDS:
            self._has_news, self._fitted_at, self._costs = False, now, self._fit()
        self._fade(now)
        return WorkReport(
            self._costs, round(self._prefill, 3), round(self._decode, 3), *self._last[:2]
        )

    def _count(self, step: TimedStep, now: float) -> None:
        shape, costs = step.shape, self._costs or USUAL_COSTS
        self._by_size[shape.sequences.bit_length(), shape.prompt_tokens.bit_length()].append(step)
        self._last, self._has_news = shape, True
        prefill = shape.prefill_steps * costs.per_prefill_step
        prefill += shape.prompt_tokens * costs.per_prompt_token
        prefill += shape.token_pairs * costs.per_token_pair
        decode = shape.sequences and costs.step + costs.decode(*shape[:2])
        for_prefill = prefill / (prefill + decode) if decode else 1
        self._fade(now)
        share = -math.expm1(-step.seconds / _SHARE_SECONDS)
        self._prefill += share * for_prefill
        self._decode += share * (1 - for_prefill)

    def _fade(self, now: float) -> None:
        kept, self._shares_at = math.exp(min(0, self._shares_at - now) / _SHARE_SECONDS), now
        self._prefill, self._decode = kept * self._prefill, kept * self._decode

    def _fit(self) -> StepCosts | None:
        sizes = [sorted(steps) for steps in self._by_size.values() if len(steps) > 1]
        if not (steps := [each[(len(each) - 1) // 2] for each in sizes]):
            return None
        rows, usual = [(1, *step.shape) for step in steps], astuple(USUAL_COSTS)
        slowness = min(
            step.seconds / sum(count * cost for count, cost in zip(row, usual, strict=True))
            for step, row in zip(steps, rows, strict=True)
        )
        # Each cost is found as a multiple of its guess, and one made-up step says that it is 1.
        # That of a prefill step is said to be 0, with a guess so large that it gives way first.
        guesses = [cost * slowness for cost in usual[:-1]]
        guesses.append(_MOST_PREFILL_STEPS * guesses[0])
        scaled = [[n * guess for n, guess in zip(row, guesses, strict=True)] for row in rows]
        made_up = [[_GUESS_WEIGHT * (a == b) for a in range(len(usual))] for b in range(len(usual))]
        multiples = regress(
            [*scaled, *made_up],
            [*(step.seconds for step in steps), *[1] * len(made_up)],
            explained=[*[0] * len(steps), *[1 - _GUESS_WEIGHT] * (len(made_up) - 1), 1],
        )
        costs = (
            guess * max(_LEAST_MULTIPLE, n) for guess, n in zip(guesses, multiples, strict=True)
        )
        return StepCosts(**dict(zip(StepCosts.__struct_fields__, costs, strict=True)))
