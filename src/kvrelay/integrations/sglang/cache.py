"""SGLang's KV pool, as a kvrelay pool."""

from typing import Any

import torch

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import BlockTable, blocks_for
from kvrelay.node.orders import Blocks
from kvrelay.transfer import Pool


class PagedCache:
    """A block is one of SGLang's pages. Windowed layers may have pages of their own."""

    def __init__(self, scheduler: Any, queue: Any) -> None:
        whole, kv_args = queue.token_to_kv_pool, queue.kv_manager.kv_args
        config, self.page_size = scheduler.model_config, int(whole.page_size)
        parts = [(whole, config.get_num_kv_heads(1), None)]
        self.window = 0  # how many of a prompt's last tokens the decoder wants of those layers
        if type(whole).__name__ == "SWAKVPool":
            self.window = scheduler.sliding_window_size
            parts = [
                (whole.full_kv_pool, config.get_num_kv_heads(1), None),
                (whole.swa_kv_pool, config.get_swa_num_kv_heads(1), self.window),
            ]
        if others := [kind.value for kind in kv_args.state_types if kind.value != "swa"]:
            raise ConfigError(f"kvrelay does not move the {others[0]} state that this model keeps")
        groups = [(*group, window) for *part, window in parts for group in self._groups(*part)]
        layers, heads, self._windows = zip(*groups, strict=True)
        self.pool = Pool(*layers, heads=heads, windows=self._windows)
        # The first token, with its log probabilities, is a row of each of these.
        self.rows = {
            name: table.view(torch.uint8).numpy()
            for name, table in vars(queue.metadata_buffers).items()
            if isinstance(table, torch.Tensor)
        }

    def _groups(self, part: Any, heads: int) -> list[tuple[list[torch.Tensor], int]]:
        """A layer's K and V may be allocated apart, so each counts as a layer of one part."""
        match type(part).__name__:
            case "MHATokenToKVPool" if part.kv_cache_layout.lower() == "nhd":
                buffers = [*part.k_buffer, *part.v_buffer]
            case "MLATokenToKVPool":
                buffers, heads = part.kv_buffer, 1
            case kind:
                raise ConfigError(f"kvrelay does not move a {kind} of this model and these flags")
        by_shape: dict[torch.Size, list[torch.Tensor]] = {}
        for rows in buffers:
            whole_pages = rows[: len(rows) - len(rows) % self.page_size].view(part.dtype)
            pages = whole_pages.unflatten(0, (-1, 1, self.page_size)).transpose(2, 3)
            by_shape.setdefault(pages.shape, []).append(pages)
        return [(layers, heads) for layers in by_shape.values()]

    def blocks(self, pages: list[int], state_indices: Any) -> Blocks:
        """A window's pages come only with the prompt's end."""
        last = state_indices[0].tolist() if self.window and state_indices else []
        return tuple(last if window else list(pages) for window in self._windows)

    def tables(self, blocks: Blocks, num_tokens: int, start: int = 0) -> list[BlockTable]:
        count, size = blocks_for(num_tokens, self.page_size), self.page_size
        return [
            BlockTable(pages, (count - len(pages)) * size if window else start)
            for pages, window in zip(blocks, self._windows, strict=True)
        ]

    def movable(self, pages: int, num_tokens: int) -> int:
        """How many tokens of an unfinished prefill may go: none that a window needs."""
        return self.page_size * min(pages, max(0, num_tokens - self.window) // self.page_size)

    def read_row(self, row: int | None) -> bytes:
        return b"".join(table[row].tobytes() for table in self.rows.values())

    def write_row(self, row: int, payload: bytes) -> None:
        rest = memoryview(payload)
        for table in self.rows.values():
            table[row], rest = rest[: table.shape[1]], rest[table.shape[1] :]
