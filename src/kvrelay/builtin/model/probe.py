"""Finds a model's KV layout by running it, and refuses a model that would come out wrong."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from kvrelay.builtin.model.model import ATTENTION, AttentionCall, Model, attention
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import GroupLayout, KVLayout

_PROBE = f"{ATTENTION}_probe"
_TOKENS = 8
_OWN_ATTENTION = "it does not leave attention to transformers' attention interface"
_HARMLESS_TENSORS = ("position_ids", "cache_position")


class LayerPlace(NamedTuple):
    """Where in the pool one call for attention keeps its KV."""

    group: int
    layer: int


class _Mask(NamedTuple):
    """Stands in for the mask, which is the only place where some models state their window."""

    allows: Callable[..., Tensor]
    window: int | None


def find_layout(model: Model, cache: KVCacheConfig) -> tuple[KVLayout, list[LayerPlace]]:
    """The pool that the model needs, and the place in it of each call for attention, in order."""
    try:
        calls = _probe(model)
        windows = [_window(call.mask, model.device) for call in calls]
    except (ConfigError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # whatever the model's own code makes of our inputs
        kind = model.module.config.model_type
        raise ConfigError(f"the model {model.name!r} ({kind}) is not supported: {error}") from error
    limits = itertools.cycle(cache.max_attention_window or [None])
    positions = getattr(model.settings, "max_position_embeddings", None)
    shapes = []
    for call, own, limit in zip(calls, windows, limits, strict=False):
        # A window that no sequence can outgrow is none, and must not split the pool.
        window = min((w for w in (own, limit) if w and w < (positions or w + 1)), default=None)
        shapes.append((call.kv_heads, call.operands.key.shape[-1], window))
    kinds = sorted(dict.fromkeys(shapes), key=lambda shape: shape[2] or 0)
    groups = tuple(
        GroupLayout(shapes.count((heads, head_dim, window)), heads, head_dim, window=window)
        for heads, head_dim, window in kinds
    )
    places = [LayerPlace(kinds.index(s), shapes[:i].count(s)) for i, s in enumerate(shapes)]
    dtype = str(calls[0].operands.key.dtype).removeprefix("torch.")
    return KVLayout(dtype, cache.tokens_per_block, groups), places


def longest_sequence(model: Model, wanted: int | None) -> int:
    """`max_seq_len`, which is the model's own limit unless a lower one is wanted."""
    limit: int | None = getattr(model.settings, "max_position_embeddings", None)
    reason = "its max_position_embeddings"
    for rope in _rope_settings(model.settings):
        if rope.get("rope_type") == "longrope":
            limit = rope["original_max_position_embeddings"]
            reason = "beyond that, longrope rotates every token by the longest one in its batch"
    if wanted and limit and wanted > limit:
        raise ConfigError(f"max_seq_len is {wanted}, but {model.name!r} takes {limit}: {reason}")
    if not (longest := wanted or limit):
        raise ConfigError(f"{model.name!r} states no longest sequence: set max_seq_len")
    return longest


def without_context(call: AttentionCall) -> Tensor:
    """A stand-in for attention in which each token's output depends on that token alone."""
    query, key, value = call.operands[:3]
    return torch.tanh(query + (key + value).repeat_interleave(query.shape[1] // key.shape[1], 1))


def _probe(model: Model) -> list[AttentionCall]:
    _check_settings(model.settings)
    calls: list[AttentionCall] = []

    def record(call: AttentionCall) -> Tensor:
        _check(call)
        calls.append(call)
        return without_context(call)

    order = torch.arange(_TOKENS, device=model.device)
    tokens = (order * 7 + 3) % model.vocab_size
    # With a padding mask given, transformers does not look for packed sequences.
    unpadded = torch.ones_like(order)[None]
    model.module.config._attn_implementation = _PROBE
    try:
        forwards = model.forward(tokens, order, order, record, attention_mask=unpadded)
    except (TypeError, AttributeError) as error:  # such as arithmetic on a _Mask
        raise ValueError(f"{_OWN_ATTENTION} ({error})") from error
    model.module.config._attn_implementation = ATTENTION
    if not calls:
        raise ValueError(_OWN_ATTENTION)

    # A step lays many sequences side by side, so only attention and position_ids may tell a token
    # where it is. Then, without attention, the order of the tokens cannot matter.
    backwards = model.forward(tokens.flip(0), order.flip(0), order.flip(0), without_context)
    if not forwards.isfinite().all():
        raise ValueError(f"its logits are not finite in {forwards.dtype}")
    tolerance = 1e-4 if calls[0].operands.key.dtype == torch.float32 else 5e-2
    if (forwards - backwards).float().norm() > tolerance * forwards.float().norm():
        raise ValueError("it mixes tokens outside attention, or ignores position_ids")
    if len(model.forward(tokens, order, order[:1], without_context)) != 1:
        raise ValueError("it ignores logits_to_keep")
    return calls


def _check_settings(settings: Any) -> None:
    """What a probe of a few tokens could miss, since it may only show in a long sequence."""
    kinds = set(getattr(settings, "layer_types", None) or ())
    if unknown := sorted(kinds - {"full_attention", "sliding_attention"}):
        raise ValueError(f"it has {unknown[0]} layers, and the pool serves full and sliding ones")
    if getattr(settings, "attn_temperature_tuning", False):
        raise ValueError("attn_temperature_tuning ignores position_ids")


def _check(call: AttentionCall) -> None:
    query, key, value = call.operands[:3]
    if len(key) != len(query) or key.shape != value.shape or query.shape[2] != key.shape[2]:
        raise ValueError("its keys and values are not one pair for each token and head")
    for name, extra in call.extras.items():
        if isinstance(extra, Tensor) and name not in _HARMLESS_TENSORS:
            raise ValueError(f"its attention takes {name}")


def _window(mask: object, device: torch.device) -> int | None:
    if not isinstance(mask, _Mask):
        raise ValueError("it makes its own attention mask")
    reach = mask.window or _TOKENS - 1
    queries = torch.tensor([0, reach - 1, reach, reach], device=device)
    keys = torch.tensor([1, 0, 0, 1], device=device)
    zero = torch.zeros_like(keys)
    if mask.allows(zero, zero, queries, keys).tolist() != [False, True, not mask.window, True]:
        raise ValueError("its attention is neither causal nor a sliding window")
    return mask.window


def _rope_settings(settings: Any) -> Iterator[dict[str, Any]]:
    rope = getattr(settings, "rope_parameters", None) or {}
    yield rope
    yield from (by_layer for by_layer in rope.values() if isinstance(by_layer, dict))


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(mask_function, local_size)


AttentionInterface.register(_PROBE, attention)
AttentionMaskInterface.register(_PROBE, _mask)
