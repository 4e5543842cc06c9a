"""Small block managers, and the steps that a scheduler takes with one."""

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.core.config import KVCacheConfig
from kvrelay.core.layout import GroupLayout, KVLayout


def layout_of(windows=(None,), block=4):
    return KVLayout("float32", block, tuple(GroupLayout(1, 1, 1, window=w) for w in windows))


def manager_of(blocks=16, host_blocks=0, windows=(None,), block=4, chunk=64, **config):
    size = PoolSize((blocks,) * len(windows), (host_blocks,) * len(windows))
    return BlockManager(layout_of(windows, block), size, KVCacheConfig(**config), max_chunk=chunk)


def prompt(first, length):
    return list(range(first, first + length))


def serve(manager, tokens, salt=None, chunk=64, **options):
    """Prefill a prompt and free it. Gives how many of its tokens were cached."""
    allocation = manager.reserve(tokens, salt, **options)
    for position in range(allocation.num_cached, len(tokens), chunk):
        manager.advance(allocation, tokens, min(position + chunk, len(tokens)))
    manager.free(allocation)
    manager.check()
    return allocation.num_cached
