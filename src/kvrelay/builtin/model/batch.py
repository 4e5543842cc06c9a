"""What the scheduler asks of the model in one step."""

from collections.abc import Sequence
from typing import Protocol

import msgspec

from kvrelay.builtin.cache.ops import PoolOp
from kvrelay.core.errors import KVRelayError
from kvrelay.core.layout import BlockTable
from kvrelay.core.sampling import SamplingParams


class Constraint(Protocol):
    """Limits the tokens that a sequence may pick. It is called on the model's thread."""

    @property
    def error(self) -> KVRelayError | None:
        """Why the last mask means nothing, and the sequence must end."""

    def allowed(self, tokens: Sequence[int], num_prompt_tokens: int) -> bytes:
        """One bit for each token that may come next, from the lowest bit of the first byte."""


class Score(msgspec.Struct, frozen=True):
    """A request for the log probabilities of the prompt's tokens that follow those of a row."""

    targets: Sequence[int]
    alternatives: int


class TokenRequest(msgspec.Struct, frozen=True):
    """A request for the token that follows `tokens`, which are read but never copied or kept."""

    params: SamplingParams
    tokens: Sequence[int]  # the prompt, then the output so far
    num_prompt_tokens: int
    constraint: Constraint | None = None


class Row(msgspec.Struct, frozen=True):
    """One sequence's share of a step: a chunk of its prompt, or the one token that it decodes.

    `tables` has one entry for each group of the layout. Each must reach the row's last token, and
    back to token 0, or in a window group to `position - window + 1`.
    """

    tokens: Sequence[int]
    position: int  # of tokens[0]; the KV of the tokens before it is in the pool
    tables: Sequence[BlockTable]
    sample: TokenRequest | None = None
    score: Score | None = None

    @property
    def num_logits(self) -> int:
        """How many of its last tokens need logits, if it is sampled or scored."""
        return len(self.tokens) if self.score else 1


class Batch(msgspec.Struct, frozen=True):
    """One step: the pool operations in order, then one forward pass. Either part may be empty."""

    rows: Sequence[Row] = ()
    ops: Sequence[PoolOp] = ()
