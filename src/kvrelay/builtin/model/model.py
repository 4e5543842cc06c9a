"""A Hugging Face model whose attention is ours."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface

from kvrelay.builtin.model.fusion import fuse_norms
from kvrelay.builtin.model.sharding import Shard
from kvrelay.builtin.model.weights import open_model, place_weights, sampling_defaults
from kvrelay.core.config import WorkerConfig
from kvrelay.kernels.attention import Operands

ATTENTION = "kvrelay"


class AttentionCall(NamedTuple):
    """One layer's call for attention."""

    operands: Operands  # of this rank's heads
    kv_heads: int  # in the whole model
    mask: object
    extras: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]


class Model:
    """One rank's share of a causal language model, on its device."""

    def __init__(self, config: WorkerConfig, device: torch.device, rank: int = 0) -> None:
        self.name, self.device = config.model, device
        self.module = open_model(config, device, ATTENTION)
        self.sampling_defaults = sampling_defaults(self.module, config)
        self._shard = Shard(self.module, rank, config.tensor_parallel_size)
        self.fingerprint = place_weights(self.module, config, device, self._shard.share)
        if device.type == "cuda":
            fuse_norms(self.module)
        self.settings = self.module.config.get_text_config()
        self.vocab_size: int = self.module.get_input_embeddings().weight.shape[0]
        eos = self.module.generation_config.eos_token_id
        listed = [eos] if isinstance(eos, int) else eos or []
        self.eos_token_ids = frozenset(token for token in listed if token < self.vocab_size)

    def forward(
        self, tokens: Tensor, positions: Tensor, keep: Tensor, attend: Attend, **inputs: Any
    ) -> Tensor:
        """The logits after the tokens at the indices `keep`. All sequences lie in one flat row."""
        output = self.module(
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=keep,
            use_cache=False,
            kvrelay=(self._shard, attend),
            **inputs,
        )
        logits: Tensor = output.logits[0]
        return logits

    def weight_bytes(self) -> int:
        """Of all but the input embeddings, of which a step reads only a few rows."""
        named = self.module.named_parameters(remove_duplicate=False)
        total: int = sum(parameter.nbytes for _, parameter in named)
        return total - int(self.module.get_input_embeddings().weight.nbytes)

    def unload(self) -> None:
        for parameter in self.module.parameters():
            parameter.data = parameter.new_empty(0)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    kvrelay: tuple[Shard, Attend] | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: `[1, heads, tokens, dim]` in, tokens before heads out."""
    if kvrelay is None:
        raise ValueError("its layers do not pass keyword arguments on to attention")
    shard, attend = kvrelay
    head_dim, value_dim = key.shape[-1], value.shape[-1]
    if value_dim < head_dim:  # expanded latent attention: the pool has one size for K and V
        value = pad(value, (0, head_dim - value_dim))
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    scale = head_dim**-0.5 if scaling is None else scaling
    operands = Operands(query, key, value, scale, softcap, s_aux)
    kv_heads = shard.kv_heads.get(module, key.shape[1])
    if shard.ranks == 1:
        output = attend(AttentionCall(operands, kv_heads, attention_mask, extras))
    else:
        call = AttentionCall(shard.own_heads(module, operands), kv_heads, attention_mask, extras)
        output = shard.expected_heads(module, attend(call))
    return output[None, :, :, :value_dim].contiguous(), None


AttentionInterface.register(ATTENTION, attention)
