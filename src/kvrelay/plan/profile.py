"""What one worker and one link cost: a few coefficients, fitted to measured times."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import numpy

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import Positive, blocks_for

Seconds = Annotated[float, msgspec.Meta(ge=0, le=3600)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A step is one forward pass. It costs `step`, and more for each thing that is in it."""

    pool_tokens: Positive
    max_batch_size: Positive
    max_num_tokens: Positive
    longest_prompt: Positive  # that was measured
    step: Seconds
    per_sequence: Seconds  # that decodes
    per_context_token: Seconds  # of those sequences
    per_prompt_token: Seconds
    per_token_pair: Seconds  # a prompt token, and an earlier one that it attends to
    request: Seconds  # of a plain request, outside its steps
    hand_off: Seconds  # of a request that is handed off, outside its steps
    per_moved_token: Seconds

    def decode(self, sequences: int, context_tokens: int) -> float:
        return sequences * self.per_sequence + context_tokens * self.per_context_token

    def prefill(self, start: int, stop: int) -> float:
        return (stop - start) * self.per_prompt_token + (
            stop**2 - start**2
        ) / 2 * self.per_token_pair

    def lone_prefill(self, tokens: int) -> float:
        return blocks_for(tokens, self.max_num_tokens) * self.step + self.prefill(0, tokens)

    def save(self, path: Path) -> None:
        try:
            path.write_bytes(msgspec.json.format(msgspec.json.encode(self)) + b"\n")
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error.strerror}") from None

    @classmethod
    def load(cls, path: Path) -> "Profile":
        try:
            return msgspec.json.decode(path.read_text("utf-8-sig"), type=cls, strict=False)
        except (OSError, UnicodeError, msgspec.DecodeError) as error:
            raise ConfigError(f"cannot read the profile {path}: {error}") from None


class Limits(NamedTuple):
    pool_tokens: int
    max_batch_size: int
    max_num_tokens: int


class PromptTime(NamedTuple):
    tokens: int
    seconds: float


class StepTime(NamedTuple):
    sequences: int
    context_tokens: int
    seconds: float


def fit(
    limits: Limits,
    steps: Sequence[StepTime],
    prefills: Sequence[PromptTime],
    hand_offs: Sequence[PromptTime],
) -> Profile:
    """`prefills` are times to the first token, and `hand_offs` are the part outside the prefill."""
    step, per_sequence, per_context_token = _regress(
        [(1, s.sequences, s.context_tokens) for s in steps], [s.seconds for s in steps]
    )
    request, per_prompt_token, per_token_pair = _regress(
        [(1, p.tokens, p.tokens**2 / 2) for p in prefills],
        [p.seconds for p in prefills],
        explained=[step * blocks_for(p.tokens, limits.max_num_tokens) for p in prefills],
    )
    hand_off, per_moved_token = _regress(
        [(1, h.tokens) for h in hand_offs], [h.seconds for h in hand_offs]
    )
    return Profile(
        **limits._asdict(),
        longest_prompt=max(p.tokens for p in prefills),
        step=step,
        per_sequence=per_sequence,
        per_context_token=per_context_token,
        per_prompt_token=per_prompt_token,
        per_token_pair=per_token_pair,
        request=request,
        hand_off=hand_off,
        per_moved_token=per_moved_token,
    )


def _regress(
    rows: Sequence[Sequence[float]], seconds: Sequence[float], explained: Sequence[float] = (0,)
) -> list[float]:
    """The coefficients with the least relative error. Noise must not make one negative."""
    times = numpy.array(seconds)
    terms, wanted = numpy.array(rows) / times[:, None], 1 - numpy.array(explained) / times
    candidates = []
    for is_used in itertools.product([False, True], repeat=terms.shape[1]):
        coefficients, used = numpy.zeros(terms.shape[1]), list(is_used)
        coefficients[used] = numpy.linalg.lstsq(terms[:, used], wanted, rcond=None)[0]
        if (coefficients >= 0).all():
            candidates.append(coefficients)
    best = min(candidates, key=lambda c: float(numpy.linalg.norm(terms @ c - wanted)))
    return [float(coefficient) for coefficient in best]
