"""The settings that decide what KV a server computes from given weights, by name."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from kvrelay.node.weights import digest

# Any other key of a model's config.json counts, so one that nobody here has heard of does.
_LEAVE_KV_UNCHANGED = {
    *("_name_or_path", "_commit_hash", "transformers_version", "use_cache", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "attention_dropout"),
    *("dtype", "torch_dtype"),  # the checkpoint's, where the layout has the server's
}
# These rotary embeddings turn a position alike, however many positions there are.
_LENGTH_FREE_ROPE = {"default", "linear", "llama3"}
_SWITCHING_ROPE = {"longrope", "dynamic"}  # these change their frequencies past a length
_LONGEST_VALUE = 80


def named_settings(model_config: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, str]:
    """Of a model's config.json, and the engine's `own`."""
    facts = dict(_flatten(model_config))
    if _LENGTH_FREE_ROPE.issuperset(_values_of("rope_type", facts)):
        facts = {k: v for k, v in facts.items() if k.split(".")[-1] != "max_position_embeddings"}
    return {name: _spelt(value) for name, value in {**facts, **own}.items() if value is not None}


def rope_lengths_passed(model_config: Mapping[str, Any], max_seq_len: int) -> list[int]:
    """For an engine that picks a rotary embedding's frequencies once, by the longest sequence.

    This goes by the configuration, since each implementation of a model keeps its choice elsewhere.
    """
    facts = dict(_flatten(model_config))
    if _SWITCHING_ROPE.isdisjoint(_values_of("rope_type", facts)):
        return []
    return sorted({n for n in _values_of("max_position_embeddings", facts) if n < max_seq_len})


def _values_of(ending: str, facts: Mapping[str, Any]) -> list[Any]:
    return [value for name, value in facts.items() if name.endswith(ending) and value is not None]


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
