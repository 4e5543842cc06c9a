"""Pools with known contents, and plain indexing to read them back."""

import torch

from kvrelay.core.layout import heads_of
from kvrelay.transfer import Pool


class Memory:
    """One side's tensors: one for each rank and group."""

    def __init__(
        self,
        *,
        tokens=4,
        ranks=1,
        heads=2,
        windows=(None,),
        blocks=32,
        dim=8,
        device="cpu",
        nhd=False,
    ):
        self.heads, self.ranks, self.tokens = heads, ranks, tokens
        held = len(heads_of(0, ranks, heads))
        shape = (blocks, 2, 2, tokens, held, dim) if nhd else (blocks, 2, 2, held, tokens, dim)
        self.tensors = [
            [torch.full(shape, torch.nan, device=device).transpose(3, 3 + nhd) for _ in windows]
            for _ in range(ranks)
        ]
        totals = [heads] * len(windows)
        self.pools = [Pool(*groups, windows=windows, heads=totals) for groups in self.tensors]

    def kv(self, num_tokens, seed=0):
        """Random KV for a prompt, as [tokens, layers, parts, heads, dim]."""
        shape = num_tokens, 2, 2, self.heads, self.tensors[0][0].shape[-1]
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    def write(self, table, kv, group=0):
        for tensor, heads in self._shards(group):
            blocks, slots = self._slots(table, len(kv))
            tensor[blocks, :, :, :, slots] = kv[table.start :, :, :, heads].to(tensor.device)

    def holds(self, table, kv, group=0):
        blocks, slots = self._slots(table, len(kv))
        return all(
            torch.equal(tensor[blocks, :, :, :, slots].cpu(), kv[table.start :, :, :, heads])
            for tensor, heads in self._shards(group)
        )

    def written_blocks(self, group=0):
        touched = ~torch.stack([tensor for tensor, _ in self._shards(group)], 1).isnan()
        return set(touched.flatten(1).any(1).nonzero().flatten().tolist())

    def _shards(self, group):
        for rank, groups in enumerate(self.tensors):
            heads = heads_of(rank, self.ranks, self.heads)
            yield groups[group], slice(heads.start, heads.stop)

    def _slots(self, table, num_tokens):
        tokens = torch.arange(table.start, num_tokens)
        index = tokens // self.tokens - table.start // self.tokens
        return torch.tensor(list(table.blocks), dtype=torch.long)[index], tokens % self.tokens
