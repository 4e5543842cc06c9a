"""The shape of a KV pool, and which shapes can be converted into which."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from kvrelay.core.errors import ConfigError

Positive = Annotated[int, Meta(gt=0)]
Count = Annotated[int, Meta(ge=0)]

_FIXED_FIELDS = "layers", "heads", "head_dim", "parts", "window", "dtype"


class GroupLayout(Struct, frozen=True):
    """Layers that have one attention window, and so share their blocks."""

    layers: Positive  # these two are the whole model's, however ranks divide them
    heads: Positive
    head_dim: Positive
    parts: Positive = 2  # K and V; a latent head has one
    window: Positive | None = None
    dtype: str | None = None  # where it is not the layout's
    tokens_per_block: Positive | None = None  # likewise
    stages: tuple[Count, ...] = ()  # in a pipeline, how many of the layers each stage holds
    optional: bool = False  # it moves only if the peer has it too. Such groups come last

    def layers_by_stage(self) -> list[range]:
        ends = accumulate(self.stages or [self.layers], initial=0)
        return [range(*bounds) for bounds in pairwise(ends)]

    def first_needed(self, position: int) -> int:
        """The earliest token that the query at `position` attends to."""
        return 0 if self.window is None else max(0, position - self.window + 1)

    def token_elements(self, heads: int) -> int:
        return self.layers * self.parts * heads * self.head_dim


class KVLayout(Struct, frozen=True):
    dtype: str  # torch's name, such as "bfloat16"
    tokens_per_block: Positive
    groups: tuple[GroupLayout, ...]

    @property
    def stages(self) -> int:
        return max((len(group.stages) for group in self.groups), default=0) or 1

    def block_size(self, group: int) -> int:
        return self.groups[group].tokens_per_block or self.tokens_per_block

    def mismatch(self, other: "KVLayout") -> str | None:
        """Why KV cannot move between the two, or None. Block sizes and ranks always convert."""
        dtypes = iter([("dtype", self.dtype, other.dtype)])
        return describe_mismatch(dtypes) or _groups_mismatch(self._required(), other._required())

    def common_groups(self, other: "KVLayout") -> int:
        """How many groups move between two that do not mismatch: the optional ones all, or none."""
        differ = _groups_mismatch(self.groups, other.groups)
        return len(self._required() if differ else self.groups)

    def _required(self) -> list[GroupLayout]:
        return [group for group in self.groups if not group.optional]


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

    def of_layers(self, first: int, layers: int, parts: int) -> "Addressing":
        return replace(self, planes=self.planes[first * parts : (first + layers) * parts])


def describe_mismatch(fields: Iterator[tuple[str, object, object]]) -> str | None:
    return next((f"{name} differs: {a!r} and {b!r}" for name, a, b in fields if a != b), None)


def _groups_mismatch(ours: Sequence[GroupLayout], theirs: Sequence[GroupLayout]) -> str | None:
    def fields() -> Iterator[tuple[str, object, object]]:
        yield "windows", [group.window for group in ours], [group.window for group in theirs]
        for one, other in zip(ours, theirs, strict=True):
            for name in _FIXED_FIELDS:
                yield name, getattr(one, name), getattr(other, name)

    return describe_mismatch(fields())


def blocks_for(tokens: int, tokens_per_block: int) -> int:
    return -(-tokens // tokens_per_block)


def blocks_between(start: int, stop: int, tokens_per_block: int) -> int:
    """How many blocks of a sequence hold its tokens from `start` up to `stop`."""
    return blocks_for(stop, tokens_per_block) - start // tokens_per_block if start < stop else 0


def heads_of(rank: int, ranks: int, heads: int) -> range:
    """The KV heads that a rank holds. Where ranks outnumber heads, neighbours hold the same one."""
    if heads % ranks and ranks % heads:
        raise ConfigError(f"{heads} KV heads cannot be divided over {ranks} ranks")
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks))
