"""Finds the profile that best explains measured times."""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.core.layout import blocks_for
from kvrelay.node.regression import regress
from kvrelay.plan.profile import Profile


class Limits(NamedTuple):
    pool_tokens: int
    max_batch_size: int
    max_num_tokens: int


class PromptTime(NamedTuple):
    tokens: int
    seconds: float
    prompts: int = 1  # of so many tokens each, which were sent at once


class StepTime(NamedTuple):
    sequences: int
    context_tokens: int
    seconds: float


def fit(
    limits: Limits,
    steps: Sequence[StepTime],
    prefills: Sequence[PromptTime],
    hand_offs: Sequence[PromptTime],
    least_prefill_step: float,
) -> Profile:
    """`prefills` are times to the first token on a ctx, and `hand_offs` through a coordinator.

    Only the ctx can tell how much of a short prompt's time is its step: `least_prefill_step`.
    """
    step, per_sequence, per_context_token = regress(
        [(1, s.sequences, s.context_tokens) for s in steps], [s.seconds for s in steps]
    )
    most = max(prefills, key=lambda each: each.prompts * each.tokens)
    hidden = (least_prefill_step - step) * most.prompts * most.tokens / most.seconds

    def counted(tokens: int) -> int:
        """A GPU computes up to `hidden` tokens while their step is still being launched."""
        return tokens if tokens > hidden else 0

    def constants(tokens: int) -> float:
        each = step if tokens > hidden else least_prefill_step
        return each * blocks_for(tokens, limits.max_num_tokens)

    request, per_prompt_token, per_token_pair = regress(
        [(1, counted(prompts * n), counted(prompts * n) * n / 2) for n, _, prompts in prefills],
        [p.seconds for p in prefills],
        explained=[constants(prompts * n) for n, _, prompts in prefills],
    )
    hand_off, per_moved_token = regress(
        [(1, n) for n, *_ in hand_offs],
        [h.seconds for h in hand_offs],
        explained=[
            constants(n) + counted(n) * (per_prompt_token + n / 2 * per_token_pair)
            for n, *_ in hand_offs
        ],
    )
    return Profile(
        **limits._asdict(),
        longest_prompt=max(p.tokens for p in prefills),
        step=step,
        per_sequence=per_sequence,
        per_context_token=per_context_token,
        per_prompt_token=per_prompt_token,
        per_token_pair=per_token_pair,
        least_prefill_step=least_prefill_step,
        request=request,
        hand_off=hand_off,
        per_moved_token=per_moved_token,
    )
