"""The caller's own KV tensors, described so that blocks can be moved in and out of them."""

from collections.abc import Sequence

import torch

from kvrelay.core.layout import GroupLayout, KVLayout
from kvrelay.kernels.paged import Paged


class Pool:
    """One rank's KV memory, with one argument for each group of layers that share block numbers.

    A group is one tensor `[blocks, layers, parts, heads, tokens, dim]`, or a list with one tensor
    `[blocks, parts, heads, tokens, dim]` for each layer. `parts` is 2 for K and V, or 1 for a
    latent head. Pass a permuted view for any other order in memory; only the single contiguous
    tensor can be moved without a gather or a scatter.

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
        if len({(g.dtype, g.device, g.tokens_per_block) for g in self.groups}) != 1:
            raise ValueError("a pool needs groups with one dtype, one device and one block size")
        first = self.groups[0]
        self.device = first.device
        described = zip(
            self.groups,
            heads or [group.heads for group in self.groups],
            windows or [None] * len(groups),
            strict=True,
        )
        self.layout = KVLayout(
            dtype=str(first.dtype).removeprefix("torch."),
            tokens_per_block=first.tokens_per_block,
            groups=tuple(GroupLayout(g.layers, n, g.head_dim, g.parts, w) for g, n, w in described),
        )
