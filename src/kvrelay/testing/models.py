"""Tiny random models that need no network."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Any

import msgspec

from kvrelay.core.errors import ConfigError
from kvrelay.launch import launcher

_SPECIAL_TOKENS = ["<|end|>", "<|start|>"]
_EOS = 256
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|start|>{{ message['role'] }}\n{{ message['content'] }}<|end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

_COMMON = {
    "vocab_size": 256 + len(_SPECIAL_TOKENS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": _EOS,
    "pad_token_id": None,
    # With tied embeddings, or the usual small weights, a random model repeats its last token
    # whatever its KV holds, and no comparison of outputs could fail.
    "tie_word_embeddings": False,
    "initializer_range": 0.2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 128}
_MIXED_WINDOWS = {
    **_GROUPED,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 12,
}

# Family: transformers' model type, and its settings beyond the common ones.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _GROUPED),
    "qwen3": ("qwen3", _GROUPED),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 24}),
    "gemma": ("gemma3_text", _MIXED_WINDOWS),
    "gemma2": ("gemma2", {**_MIXED_WINDOWS, "attn_logit_softcapping": 5.0}),
    "gpt2": ("gpt2", {}),
}


def default_model(**variation: Any) -> Path:
    """The folder of the model that a `Cluster` serves, or of a `variation` as for `tiny_model`."""
    return Path(_made(msgspec.json.encode(variation, order="sorted").decode()).name) / "tiny"


@functools.cache
def _made(variation: str) -> tempfile.TemporaryDirectory[str]:
    """Once, and in a fork, so that the caller need not import torch."""
    folder = tempfile.TemporaryDirectory("-kvrelay")
    with tempfile.TemporaryFile("w+") as log:
        arguments = f"{folder.name}/tiny", variation
        maker = launcher.fork(f"{__name__}:_make", *arguments, env=os.environ, output=log.fileno())
        if maker.wait():
            log.seek(0)
            raise ConfigError(f"cannot make the test model:\n{log.read()}")
    return folder


def _make(folder: str, variation: str) -> None:
    tiny_model(folder, **msgspec.json.decode(variation))


def tiny_model(folder: str | Path, family: str = "llama", *, seed: int = 0, **config: Any) -> Path:
    """Write a random model, with a tokenizer and a chat template, and return its folder.

    `family` is a key of `FAMILIES` or any other transformers model type, and `config` overrides
    its settings. Token ids 0 to 255 are the bytes of UTF-8, and 256 ends a sequence.
    """
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    model_type, settings = FAMILIES.get(family, (family, _GROUPED))
    model_config = AutoConfig.for_model(model_type, **{**_COMMON, **settings, **config})
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(model_config)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):  # these start as zeros, which would hide a mistake
                torch.nn.init.normal_(parameter, std=0.2)
    model.save_pretrained(folder)
    _write_tokenizer(folder)
    return Path(folder)


def _write_tokenizer(folder: str | Path) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=_SPECIAL_TOKENS[0], chat_template=_CHAT_TEMPLATE
    ).save_pretrained(folder)
