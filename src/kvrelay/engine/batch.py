"""What the scheduler asks of the model in one step."""

from collections.abc import Sequence

import msgspec

from kvrelay.cache import PoolOp
from kvrelay.core.layout import BlockTable
from kvrelay.core.sampling import SamplingParams

__all__ = ["Batch", "Row", "Sample"]


class Sample(msgspec.Struct, frozen=True):
    """A request for the token that follows `tokens`, which are read but never copied or kept."""

    params: SamplingParams
    tokens: Sequence[int]  # the prompt, then the output so far
    num_prompt_tokens: int


class Row(msgspec.Struct, frozen=True):
    """One sequence's share of a step: a chunk of its prompt, or the one token that it decodes.

    `tables` has one entry for each group of the layout. Each must reach the row's last token, and
    back to token 0, or in a window group to `position - window + 1`.
    """

    tokens: Sequence[int]
    position: int  # of tokens[0]; the KV of the tokens before it is in the pool
    tables: Sequence[BlockTable]
    sample: Sample | None = None


class Batch(msgspec.Struct, frozen=True):
    """One step: the pool operations in order, then one forward pass. Either part may be empty."""

    rows: Sequence[Row] = ()
    ops: Sequence[PoolOp] = ()
