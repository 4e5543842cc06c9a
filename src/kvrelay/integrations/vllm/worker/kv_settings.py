"""The settings that decide what KV a server computes from given weights, by name."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from kvrelay.node.weights import digest

# Any other key of a model's config.json counts, so one that nobody here has heard of does.
_LEAVE_KV_UNCHANGED = {
    *("_name_or_path", "_commit_hash", "transformers_version", "use_cache", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "attention_dropout"),
    *("dtype", "torch_dtype"),  # the checkpoint's, where the layout has the server's
}
# These rotary embeddings turn a position alike, however many positions there are.
_LENGTH_FREE_ROPE = {"default", "linear", "llama3"}
_OF_MODEL = "quantization", "quantization_config", "code_revision"
_OF_MEDIA = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
# Attributes that a model's layers derive from --max-model-len.
_OF_LAYERS = {
    "use_long_rope": "max_model_len (whether it is long enough for LongRoPE's long factors)",
    "attn_temperature_tuning": "max_model_len (whether it turns attn_temperature_tuning on)",
}
_LONGEST_VALUE = 80


def kv_settings(vllm_config: Any, model: torch.nn.Module) -> dict[str, str]:
    config = vllm_config.model_config
    facts = dict(_flatten(config.hf_config.to_dict()))
    if _LENGTH_FREE_ROPE.issuperset(v for name, v in facts.items() if name.endswith("rope_type")):
        facts = {k: v for k, v in facts.items() if k.split(".")[-1] != "max_position_embeddings"}
    facts |= {name: getattr(config, name) for name in _OF_MODEL}
    facts |= {name: getattr(config.multimodal_config, name, None) or None for name in _OF_MEDIA}
    facts["dtype"] = str(config.dtype)
    facts["use_non_causal"] = vllm_config.attention_config.use_non_causal or None
    for attribute, name in _OF_LAYERS.items():
        facts[name] = any(vars(module).get(attribute) for module in model.modules()) or None
    return {name: _spelt(value) for name, value in facts.items() if value is not None}


def _flatten(config: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if key in _LEAVE_KV_UNCHANGED:
            continue
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _spelt(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
    return text if len(text) <= _LONGEST_VALUE else f"a value with the digest {digest(text)}"
