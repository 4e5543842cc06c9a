"""The shape of a KV pool, and which shapes can be converted into which."""

from collections.abc import Iterator, Sequence
from typing import Annotated

from msgspec import Meta, Struct

from kvrelay.core.errors import ConfigError

Positive = Annotated[int, Meta(gt=0)]


class GroupLayout(Struct, frozen=True):
    """Layers that have one attention window, and so share their blocks."""

    layers: Positive
    heads: Positive  # of the whole model, however ranks divide them
    head_dim: Positive
    parts: Positive = 2  # K and V; a latent head has one
    window: Positive | None = None
    dtype: str | None = None  # where it is not the layout's

    def first_needed(self, position: int) -> int:
        """The earliest token that the query at `position` attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def token_elements(self, heads: int) -> int:
        return self.layers * self.parts * heads * self.head_dim


class KVLayout(Struct, frozen=True):
    dtype: str  # torch's name, such as "bfloat16"
    tokens_per_block: Positive
    groups: tuple[GroupLayout, ...]

    def mismatch(self, other: "KVLayout") -> str | None:
        """Why KV cannot move between the two, or None. Block sizes and ranks always convert."""
        return describe_mismatch(self._fixed_fields(other))

    def _fixed_fields(self, other: "KVLayout") -> Iterator[tuple[str, object, object]]:
        yield "dtype", self.dtype, other.dtype
        yield "windows", [g.window for g in self.groups], [g.window for g in other.groups]
        for ours, theirs in zip(self.groups, other.groups, strict=False):
            for name in GroupLayout.__struct_fields__:
                yield name, getattr(ours, name), getattr(theirs, name)


class BlockTable(Struct, frozen=True, array_like=True):
    """One group's blocks for one sequence. `blocks[0]` is the one that contains token `start`."""

    blocks: Sequence[int]
    start: int = 0


class Addressing(Struct, array_like=True, frozen=True):
    """Where a pool's rows are, in bytes: all that a kernel needs, and no tensor."""

    planes: list[int]  # block 0 of each layer's K and V
    blocks: int
    heads: int
    tokens_per_block: int
    row_bytes: int
    block_stride: int
    head_stride: int
    token_stride: int
    width: int  # of the unit that rows are aligned to


def describe_mismatch(fields: Iterator[tuple[str, object, object]]) -> str | None:
    return next((f"{name} differs: {a!r} and {b!r}" for name, a, b in fields if a != b), None)


def blocks_for(tokens: int, tokens_per_block: int) -> int:
    return -(-tokens // tokens_per_block)


def heads_of(rank: int, ranks: int, heads: int) -> range:
    """The KV heads that a rank holds. Where ranks outnumber heads, neighbours hold the same one."""
    if heads % ranks and ranks % heads:
        raise ConfigError(f"{heads} KV heads cannot be divided over {ranks} ranks")
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))
