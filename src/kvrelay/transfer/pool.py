"""The caller's own KV tensors, described so that blocks can be moved in and out of them."""

import copy
from collections.abc import Sequence
from typing import TypeGuard, TypeVar

import torch
from msgspec.structs import replace

from kvrelay.core.layout import GroupLayout, KVLayout, heads_of
from kvrelay.kernels.paged import Paged
from kvrelay.transfer.geometry.overlap import aliases, overlapping
from kvrelay.transfer.transport.interface import Region

T = TypeVar("T")


class Pool:
    """One rank's KV memory, with one argument for each group of layers that share block numbers.

    A group is one tensor `[blocks, layers, parts, heads, tokens, dim]`, or a list with one tensor
    `[blocks, parts, heads, tokens, dim]` for each layer. `parts` is 2 for K and V, or 1 for a
    latent head. Pass a permuted view for any other order in memory. Groups may differ in dtype and
    in block size. They may share memory, but the blocks of one group may not.

    `windows` gives each group's attention window, and `heads` the whole model's KV heads where
    this rank holds only some. In a pipeline, `stages` says for each group how many of its layers
    each stage holds; a stage without any passes a tensor of 0 layers. The last `optional` groups
    move only between two sides that both have them.
    """

    def __init__(
        self,
        *groups: torch.Tensor | Sequence[torch.Tensor],
        windows: Sequence[int | None] | None = None,
        heads: Sequence[int] | None = None,
        stages: Sequence[Sequence[int]] | None = None,
        optional: int = 0,
    ) -> None:
        self._memory = groups
        self.groups = [Paged(_blank(memory) if _is_absent(memory) else memory) for memory in groups]
        if len({group.device for group in self.groups}) != 1:
            raise ValueError("a pool needs groups on one device")
        if not 0 <= optional < len(groups):
            raise ValueError("a pool needs a group that is not optional")
        first = self.groups[0]
        self.device = first.device
        self.gpu = first.device.index if first.device.type == "cuda" else None
        described = zip(
            self.groups,
            heads or [group.heads for group in self.groups],
            windows or [None] * len(groups),
            stages or [()] * len(groups),
            strict=True,
        )
        layouts = (
            GroupLayout(
                layers=sum(split) or group.layers,
                heads=all_heads,
                head_dim=group.head_dim,
                parts=group.parts,
                window=window,
                dtype=_unless_equal(_name(group.dtype), _name(first.dtype)),
                tokens_per_block=_unless_equal(group.tokens_per_block, first.tokens_per_block),
                stages=tuple(split),
                optional=index >= len(groups) - optional,
            )
            for index, (group, all_heads, window, split) in enumerate(described)
        )
        self.layout = KVLayout(_name(first.dtype), first.tokens_per_block, tuple(layouts))
        self.token_bytes = sum(  # on all ranks together
            layout.token_elements(layout.heads) * group.dtype.itemsize
            for layout, group in zip(self.layout.groups, self.groups, strict=True)
        )
        held = {index: memory for index, memory in enumerate(groups) if not _is_absent(memory)}
        addressing = {index: self.groups[index].addressing for index in held}
        for index, group in addressing.items():
            if what := overlapping(group):
                raise ValueError(
                    f"the {what} of group {index} overlap in memory, as in an expanded tensor "
                    "or one that is passed twice, so one would overwrite another"
                )
        self.aliases = list(aliases(addressing))
        self._tensors = [
            t for g in held.values() for t in ([g] if isinstance(g, torch.Tensor) else g)
        ]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self._ranges: dict[tuple[int, int, int], Paged] = {}
        self.regions = self._find_regions()

    def layers(self, group: int, first: int, count: int) -> Paged:
        """Some of the layers that this rank holds of a group."""
        memory, whole = self._memory[group], self.groups[group]
        if _is_absent(memory) or first + count > whole.layers:
            raise ValueError(f"this rank has no layer {first + count - 1} of group {group}")
        if count == whole.layers:
            return whole
        if (key := (group, first, count)) not in self._ranges:
            wanted = slice(first, first + count)
            part = memory[:, wanted] if isinstance(memory, torch.Tensor) else memory[wanted]
            self._ranges.setdefault(key, Paged(part))
        return self._ranges[key]

    def with_group(self, memory: torch.Tensor) -> "Pool":
        """A pool of this one's groups and then that one, which is a region of its own."""
        extra, both = Pool(memory), copy.copy(self)
        (layout,), size = extra.layout.groups, extra.layout.tokens_per_block
        layout = replace(layout, dtype=extra.layout.dtype, tokens_per_block=size)
        both.layout = replace(self.layout, groups=(*self.layout.groups, layout))
        both._memory, both.groups = (*self._memory, memory), self.groups + extra.groups
        both.regions = self.regions + extra.regions
        return both

    def check_first_rank(self, ranks: int) -> None:
        """Raises ValueError unless it holds what rank 0 of that many should."""
        stages = self.layout.stages
        if ranks % stages:
            raise ValueError(f"{ranks} ranks cannot be divided over {stages} stages")
        for group, paged, memory in zip(self.layout.groups, self.groups, self._memory, strict=True):
            if paged.heads != (share := len(heads_of(0, ranks // stages, group.heads))):
                raise ValueError(f"a rank should hold {share} KV heads, not {paged.heads}")
            held = 0 if _is_absent(memory) else paged.layers
            if held != (share := len(group.layers_by_stage()[0])):
                raise ValueError(f"the first stage should hold {share} layers, not {held}")

    def check_unmoved(self) -> None:
        """Transfers go by address, so they would read and write memory that is no longer ours."""
        if list(map(torch.Tensor.data_ptr, self._tensors)) != self._addresses:
            raise ValueError(
                "a tensor of the pool has moved, as `share_memory_` and `resize_` make it do: "
                "call those before making the Pool"
            )

    def _find_regions(self) -> list[Region]:
        """The tensors' storages. In host memory, those that touch are one."""
        storages = {tensor.untyped_storage() for tensor in self._tensors}
        regions: list[Region] = []
        for start, nbytes in sorted((storage.data_ptr(), storage.nbytes()) for storage in storages):
            if regions and start - regions[-1].address < regions[-1].nbytes + (self.gpu is None):
                last = regions.pop()
                start, nbytes = last.address, max(last.nbytes, start + nbytes - last.address)
            regions.append(Region(start, nbytes, self.gpu))
        return regions


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _unless_equal(value: T, usual: T) -> T | None:
    return None if value == usual else value


def _is_absent(memory: object) -> TypeGuard[torch.Tensor]:
    return isinstance(memory, torch.Tensor) and memory.dim() == 6 and not memory.shape[1]


def _blank(absent: torch.Tensor) -> torch.Tensor:
    """One layer of that shape in a single row of memory. No route leads to it."""
    blocks, _, *rest = absent.shape
    return absent.new_empty(rest[-1]).expand(blocks, 1, *rest)
