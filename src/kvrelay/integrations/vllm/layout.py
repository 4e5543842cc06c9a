"""vLLM's per-layer tensors as a Pool, with nothing copied."""

from collections.abc import Iterable, Sequence

import torch

from kvrelay.core.errors import ConfigError
from kvrelay.transfer import BlockTable, Pool

# These keep a token's K and V, or its latent, in the token's own row. So they pair with each other,
# across block sizes and stride orders. Other back ends arrange a block's bytes as they please.
_ROW_BACKENDS = frozenset(
    [
        "FLASH_ATTN",
        "FLASHINFER",
        "TRITON_ATTN",
        "CUTLASS_MLA",
        "FLASH_ATTN_MLA",
        "FLASHINFER_MLA",
        "FLASHMLA",
        "TRITON_MLA",
    ]
)


class Cache:
    """One rank's KV cache: for each layer, `[blocks, heads, tokens, content]` in any stride order.

    `tokens_per_block` is the scheduler's, of which a kernel may see several smaller blocks.
    `heads` counts the whole model's. `encoding` names all else that decides what the bytes mean.
    """

    def __init__(
        self,
        layers: Iterable[torch.Tensor],
        *,
        tokens_per_block: int,
        heads: int,
        backend: str,
        encoding: str = "",
    ) -> None:
        distinct = {layer.data_ptr(): layer for layer in layers}  # layers may share their KV
        try:
            self.pool = Pool([layer[:, None] for layer in distinct.values()], heads=[heads])
        except ValueError as error:
            raise ConfigError(f"kvrelay cannot move this KV cache: {error}") from None
        self._size = self.pool.layout.tokens_per_block
        self._split, rest = divmod(tokens_per_block, self._size)
        if rest:
            raise ConfigError(f"blocks of {self._size} do not divide blocks of {tokens_per_block}")
        self.format = "rows"  # two caches pair only if theirs are equal
        if encoding or backend not in _ROW_BACKENDS:
            first = next(iter(distinct.values()))
            order = "NHC" if first.stride(1) < first.stride(2) else "HNC"
            parts = backend, encoding, f"{order} blocks of {self._size}"
            self.format = " ".join(filter(None, parts))

    def table(self, blocks: Sequence[int], start: int = 0) -> BlockTable:
        """All of a request's blocks, by the scheduler's numbers, from token `start` on."""
        if (split := self._split) > 1:
            blocks = [block * split + part for block in blocks for part in range(split)]
        return BlockTable(blocks[start // self._size :], start)
