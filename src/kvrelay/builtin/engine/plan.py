"""A step in the making: the sequences that are in it, and what is left of its token budget."""

import math
from dataclasses import dataclass, field

from kvrelay.builtin.engine.sequence import Sequence
from kvrelay.builtin.model.batch import Row, Score, TokenRequest
from kvrelay.core.faults import FaultRule, Faults, Point

_SCORED_PER_STEP = 256  # each takes a row of logits, which is most of a megabyte


@dataclass(slots=True)
class StepPlan:
    budget: int
    started_at: float
    faults: Faults
    sequences: list[Sequence] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    score_budget: int = _SCORED_PER_STEP

    def take(self, sequence: Sequence) -> None:
        """Add as many of its pending tokens as the budget allows. Raises an injected error."""
        budget = min(self.budget, self.score_budget) if sequence.needs_scores else self.budget
        if not budget or self._is_paused(sequence):
            return
        start, tokens = sequence.num_computed, sequence.tokens
        end = min(len(tokens), start + budget)
        sample = score = None
        if end == len(tokens):
            sample = TokenRequest(
                sequence.params, tokens, sequence.num_prompt_tokens, sequence.constraint
            )
        if sequence.needs_scores and (targets := tokens[start + 1 : end + 1]):
            score = Score(targets, sequence.params.prompt_logprobs or 0)
            self.score_budget -= end - start
        self.rows.append(Row(tokens[start:end], start, sequence.tables, sample, score))
        self.sequences.append(sequence)
        self.budget -= end - start
        sequence.in_step, sequence.paused_until = True, None

    def _is_paused(self, sequence: Sequence) -> bool:
        """The fault points. A rule fires before each step, and holds back only its own sequence."""
        if sequence.paused_until is None and self.faults.rules:
            point: Point = "gen.decode" if sequence.is_decoding else "ctx.prefill"
            match self.faults.fire(point, sequence.request_id):
                case FaultRule(action="delay", ms=ms):
                    sequence.paused_until = self.started_at + ms / 1000
                case FaultRule(action="drop"):
                    sequence.paused_until = math.inf
                case FaultRule(action="error") as rule:
                    raise rule.error()
        return sequence.paused_until is not None and self.started_at < sequence.paused_until
