"""vLLM's cache groups, read alike from the classes of each version that is supported.

The layers of a cache group share their block numbers, and vLLM drops the same blocks from all.
"""

from dataclasses import dataclass
from enum import Enum
from typing import Any

from kvrelay.core.errors import ConfigError


class Kind(Enum):
    """What a group keeps of a prompt."""

    FULL = "every token"
    WINDOW = "the latest tokens"
    STATE = "one recurrent state"


# By the name of the group's spec in vLLM 0.32, and of its manager in 0.36. Their subclasses keep
# other things, such as a ring of tokens, so only these very classes count.
_KINDS = {
    "FullAttention": Kind.FULL,
    "MLAAttention": Kind.FULL,
    "SlidingWindow": Kind.WINDOW,
    "ChunkedLocalAttention": Kind.WINDOW,
    "Mamba": Kind.STATE,
}


@dataclass(frozen=True)
class CacheGroup:
    kind: Kind
    block_size: int
    window: int | None  # in tokens, with those that vLLM keeps for a draft model
    specs: dict[str, Any]  # of the layers that this process knows, by name


def read_groups(kv_cache_config: Any) -> list[CacheGroup]:
    """Raises ConfigError for a cache that cannot be moved."""
    if not kv_cache_config.kv_cache_groups:
        raise ConfigError("this model has no KV cache to move")
    return [_read(group) for group in kv_cache_config.kv_cache_groups]


def _read(group: Any) -> CacheGroup:
    if hasattr(group, "manager_config"):  # vLLM 0.36 keeps the policy apart from the layers' specs
        name, policy = group.manager_cls.__name__, group.manager_config.params
        specs, block_size = group.kv_cache_specs, group.block_size
    else:
        shared = group.kv_cache_spec
        each = getattr(shared, "kv_cache_specs", {})  # where the layers differ in shape
        specs = {layer: each.get(layer, shared) for layer in group.layer_names}
        policy = next(iter(each.values()), shared)
        name, block_size = type(policy).__name__, shared.block_size
    kind = _KINDS.get(name.removesuffix("Spec").removesuffix("Manager"))
    if kind is None:
        raise ConfigError(f"kvrelay cannot move the KV cache of vLLM's {name}")
    if group.host_resident or not group.enable_kv_transfer:
        raise ConfigError("kvrelay cannot move a KV cache that lies partly in host memory")
    for layer, spec in specs.items() if kind is not Kind.STATE else ():
        if spec.tokens_per_state != 1 or spec.num_heads != spec.num_kv_heads:
            raise ConfigError(
                f"kvrelay cannot move {layer}, whose KV packs tokens or heads together"
            )
    return CacheGroup(kind, block_size, _window(policy) if kind is Kind.WINDOW else None, specs)


def _window(policy: Any) -> int:
    if hasattr(policy, "sliding_window"):
        return int(policy.sliding_window + policy.extra_retained_tokens)
    return int(policy.attention_chunk_size)
