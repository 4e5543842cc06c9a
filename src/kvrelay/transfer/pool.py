"""The caller's own KV tensors, described so that blocks can be moved in and out of them."""

from collections.abc import Sequence

import torch

from kvrelay.core.layout import GroupLayout, KVLayout
from kvrelay.kernels.paged import Paged
from kvrelay.transfer.transport.interface import Region


class Pool:
    """One rank's KV memory, with one argument for each group of layers that share block numbers.

    A group is one tensor `[blocks, layers, parts, heads, tokens, dim]`, or a list with one tensor
    `[blocks, parts, heads, tokens, dim]` for each layer. `parts` is 2 for K and V, or 1 for a
    latent head. Pass a permuted view for any other order in memory. Groups may differ in dtype.

    `windows` gives each group's attention window, and `heads` the whole model's KV heads where
    this rank holds only some.
    """

    def __init__(
        self,
        *groups: torch.Tensor | Sequence[torch.Tensor],
        windows: Sequence[int | None] | None = None,
        heads: Sequence[int] | None = None,
    ) -> None:
        self.groups = [Paged(memory) for memory in groups]
        if len({(g.device, g.tokens_per_block) for g in self.groups}) != 1:
            raise ValueError("a pool needs groups with one device and one block size")
        first = self.groups[0]
        self.device = first.device
        self.gpu = first.device.index if first.device.type == "cuda" else None
        described = zip(
            self.groups,
            heads or [group.heads for group in self.groups],
            windows or [None] * len(groups),
            [None if group.dtype == first.dtype else _name(group.dtype) for group in self.groups],
            strict=True,
        )
        self.layout = KVLayout(
            dtype=_name(first.dtype),
            tokens_per_block=first.tokens_per_block,
            groups=tuple(
                GroupLayout(g.layers, n, g.head_dim, g.parts, window, dtype)
                for g, n, window, dtype in described
            ),
        )
        self._tensors = [t for g in groups for t in ([g] if isinstance(g, torch.Tensor) else g)]
        self._addresses = list(map(torch.Tensor.data_ptr, self._tensors))
        self.regions = self._find_regions()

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
