"""vLLM's settings that decide what KV it computes from given weights."""

from typing import Any

import torch

from kvrelay.node.kv_settings import named_settings, rope_lengths_passed

_OF_MODEL = "quantization", "quantization_config", "code_revision"
_OF_MEDIA = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method"),
)
_TUNING = "max_model_len (whether it turns attn_temperature_tuning on)"
_LONG_ROPE = "max_model_len (which lengths of the rotary embedding it passes)"


def kv_settings(vllm_config: Any, model: torch.nn.Module) -> dict[str, str]:
    config = vllm_config.model_config
    facts = {name: getattr(config, name) for name in _OF_MODEL}
    facts |= {name: getattr(config.multimodal_config, name, None) or None for name in _OF_MEDIA}
    facts["dtype"] = str(config.dtype)
    facts["use_non_causal"] = vllm_config.attention_config.use_non_causal or None
    tuned = (vars(module).get("attn_temperature_tuning") for module in model.modules())
    facts[_TUNING] = any(tuned) or None
    hf_config = config.hf_config.to_dict()
    facts[_LONG_ROPE] = rope_lengths_passed(hf_config, config.max_model_len) or None
    return named_settings(hf_config, facts)
