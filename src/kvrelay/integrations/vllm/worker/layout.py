"""vLLM's per-layer tensors as a Pool, with nothing copied."""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import blocks_for
from kvrelay.integrations.vllm.groups import Kind
from kvrelay.integrations.vllm.step import NULL_BLOCK
from kvrelay.integrations.vllm.worker.layers import Form, Layer
from kvrelay.node.orders import Blocks
from kvrelay.transfer import BlockTable, Pool


class Cache:
    """One rank's KV cache: for each layer, `[blocks, heads, tokens, content]` in any stride order.

    `layers` has what each of the engine's ranks holds, stage by stage, and `tensors` this rank's.
    """

    def __init__(
        self,
        tensors: Mapping[str, torch.Tensor],
        layers: Sequence[Sequence[Layer]],
        *,
        rank: int,
        stages: int,
        num_blocks: int,
    ) -> None:
        by_stage = layers[:: len(layers) // stages]
        everything = [layer for stage in by_stage for layer in stage]
        forms = dict.fromkeys(layer.form for layer in everything)
        self._forms = sorted(forms, key=lambda form: (form.is_draft, form.group))
        self.num_blocks = num_blocks
        self._own = [(layer.form, tensors[layer.name]) for layer in layers[rank]]
        self.has_drafter = any(form.is_draft for form, _ in self._own)
        device = next(iter(tensors.values())).device

        def memory(form: Form) -> torch.Tensor | list[torch.Tensor]:
            held = [tensors[layer.name][:, None] for layer in layers[rank] if layer.form == form]
            shape = form.shape[0], 0, 1, *form.shape[1:]
            return held or torch.empty(shape, dtype=form.dtype, device=device)

        def split(form: Form) -> list[int]:
            return [sum(layer.form == form for layer in stage) for stage in by_stage]

        try:
            self.pool = Pool(
                *map(memory, self._forms),
                windows=[form.window for form in self._forms],
                heads=[form.heads for form in self._forms],
                stages=[split(form) for form in self._forms] if stages > 1 else None,
                optional=sum(form.is_draft for form in self._forms),
            )
        except ValueError as error:
            raise ConfigError(f"kvrelay cannot move this KV cache: {error}") from None
        for form in self._forms:
            if form.kind is not Kind.STATE and form.shape[2] * self._split(form) != form.block_size:
                raise ConfigError(f"blocks of {form.block_size} tokens cannot lie in {form.shape}")
        self.format = _format(self._forms, layers)  # two caches pair only if theirs are equal

    def tables(self, blocks: Blocks, num_tokens: int, start: int = 0) -> list[BlockTable]:
        """What a request keeps of its first `num_tokens`, from token `start` on."""
        return [self._table(form, blocks[form.group], num_tokens, start) for form in self._forms]

    def zero_tail(self, blocks: Blocks, num_tokens: int) -> None:
        """A load fills only the kernel blocks that hold tokens, and vLLM zeroes none for it.

        The rest of its last block may have been a recurrent state, whose bytes read as NaN.
        """
        for form, tensor in self._own:
            last, rest = divmod(num_tokens, form.block_size)
            split, filled = self._split(form), blocks_for(rest, form.shape[2])
            if form.kind is not Kind.STATE and 0 < filled < split:
                first = blocks[form.group][last] * split
                tensor[first + filled : first + split].zero_()

    def _table(self, form: Form, blocks: list[int], num_tokens: int, start: int) -> BlockTable:
        size = form.block_size
        if form.kind is Kind.STATE:  # a row for the last token alone
            last = num_tokens - 1
            state = blocks[last // size : last // size + 1]
            return BlockTable(state, last if state != [NULL_BLOCK] else num_tokens)
        numbers = np.array(blocks[: blocks_for(num_tokens, size)], np.int32)
        if form.kind is Kind.WINDOW and len(dropped := np.flatnonzero(numbers == NULL_BLOCK)):
            start = max(start, size * (int(dropped[-1]) + 1))
        if (split := self._split(form)) > 1:
            numbers = np.add.outer(numbers * split, np.arange(split)).ravel()
        return BlockTable(numbers[start * split // size :], start)  # type: ignore[arg-type]

    def _split(self, form: Form) -> int:
        """How many of a kernel's blocks make one of the scheduler's."""
        return form.shape[0] // self.num_blocks


def _format(forms: Sequence[Form], layers: Sequence[Sequence[Layer]]) -> str:
    """Whatever a draft model's KV holds, the answer stays the same, so that is left out."""
    forms = [form for form in forms if not form.is_draft]
    own = [layer for rank in layers for layer in rank if not layer.form.is_draft]
    parts = list(dict.fromkeys(form.encoding for form in forms))
    if len(forms) > 1:
        places = {(layer.name, forms.index(layer.form)) for layer in own}
        parts.append(f"layers grouped {_digest(places)}")
    if scales := {(layer.name, *scale) for layer in own for scale in layer.scales}:
        parts.append(f"scales {_digest(scales)}")
    return ", ".join(parts)


def _digest(facts: set[tuple[str, int]] | set[tuple[str, str, float]]) -> str:
    return hashlib.blake2b(repr(sorted(facts)).encode(), digest_size=8).hexdigest()
