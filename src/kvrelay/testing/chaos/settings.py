"""The cluster that chaos starts when it is not given one."""

from pathlib import Path
from typing import Any

from kvrelay.core.config import ROLES, ClusterConfig, load_config
from kvrelay.testing.cluster import Cluster
from kvrelay.testing.models import default_model

# A request meets more than its own fault. The outages of other requests cut it off too, and three
# can overlap: one of a ctx, one of a gen, and one of the coordinator or the host.
_RETRIES = 4


def chaos_cluster(
    config: Path | None = None, *, ctx: int = 2, gen: int = 2, **settings: Any
) -> Cluster:
    """A cluster to run chaos on, not yet started.

    With a `config` file, what the file leaves at its default is changed to suit a short run.
    """
    if config is None:
        # 4 KiB of KV a token, so that a transfer lasts long enough to be struck.
        model = settings.pop("model", None) or default_model(num_key_value_heads=4, head_dim=64)
        cache = {"max_tokens": 4096, "tokens_per_block": 16}
        small = {"device": "cpu", "num_threads": 1, "max_num_tokens": 128, "kv_cache_config": cache}
        routing = {"context_servers": {"router": {"type": "kv_cache_aware"}}}  # so that ctx pulls
        settings = {**small, **routing, **settings, "model": str(model)}
    loaded = load_config(config, settings)
    _suit_to_chaos(loaded)
    loaded.max_retries = settings.get("max_retries", loaded.max_retries)  # even if the default
    return Cluster(loaded, ctx=ctx, gen=gen)


def _suit_to_chaos(config: ClusterConfig) -> None:
    def unless_set(struct: Any, **values: Any) -> None:
        defaults = type(struct)()
        for key, value in values.items():
            if getattr(struct, key) == getattr(defaults, key):
                setattr(struct, key, value)

    config.enable_fault_injection = True
    unless_set(config, max_retries=_RETRIES, worker_timeout_ms=2000)
    unless_set(config.context_servers.router, enable_prefix_pulls="always")
    for section in map(config.section, ROLES):
        section.enable_fault_injection = section.kv_cache_config.poison_freed_blocks = True
        unless_set(section, dtype="float32")
        unless_set(section.cache_transceiver_config, kv_transfer_timeout_ms=1000)
