"""vLLM's settings that decide what KV it computes from given weights."""

from typing import Any

import torch

from kvrelay.node.kv_settings import named_settings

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


def kv_settings(vllm_config: Any, model: torch.nn.Module) -> dict[str, str]:
    config = vllm_config.model_config
    facts = {name: getattr(config, name) for name in _OF_MODEL}
    facts |= {name: getattr(config.multimodal_config, name, None) or None for name in _OF_MEDIA}
    facts["dtype"] = str(config.dtype)
    facts["use_non_causal"] = vllm_config.attention_config.use_non_causal or None
    for attribute, name in _OF_LAYERS.items():
        facts[name] = any(vars(module).get(attribute) for module in model.modules()) or None
    return named_settings(config.hf_config.to_dict(), facts)
