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


def check_blocks(manager):
    """Every block is in exactly one state."""
    for group in manager._groups:
        digest_of, on_device = group._digest_of, group.on_device
        blocks = [*free_blocks(group.free), *group.cached, *group.users]
        assert sorted(blocks) == list(range(group.num_blocks))
        host_blocks = [*free_blocks(group._free_on_host), *group.on_host.values()]
        assert sorted(host_blocks) == list(range(group.num_host_blocks))
        assert digest_of == {b: d for d, copies in on_device.items() for b in copies}
        assert group.cached.keys() <= digest_of.keys() <= {*group.cached, *group.users}
        assert all(on_device[digest_of[block]] == [block] for block in group.cached)
        assert on_device.keys().isdisjoint(group.on_host)


def free_blocks(allocator):
    return [block for start, stop in allocator._stop_of.items() for block in range(start, stop)]


def serve(manager, tokens, salt=None, chunk=64, **options):
    """Prefill a prompt and free it. Gives how many of its tokens were cached."""
    allocation = manager.reserve(tokens, salt, **options)
    for position in range(allocation.num_cached, len(tokens), chunk):
        manager.advance(allocation, tokens, min(position + chunk, len(tokens)))
    manager.free(allocation)
    check_blocks(manager)
    return allocation.num_cached
