import ctypes
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from kvrelay.builtin.cache import pool as pool_module
from kvrelay.builtin.cache.ops import Copy, Offload, Onboard, Poison
from kvrelay.builtin.cache.pool import KVPool
from kvrelay.builtin.cache.quota import PoolSize
from kvrelay.core.errors import ConfigError
from kvrelay.core.layout import GroupLayout, KVLayout
from tests.builtin.cache.managers import manager_of, prompt

MIB = 1 << 20
LAYOUT = KVLayout("bfloat16", 32, (GroupLayout(layers=8, heads=8, head_dim=128),))  # 1 MiB a block


def pool_of(device, blocks=6, host_blocks=3):
    return KVPool(LAYOUT, PoolSize((blocks,), (host_blocks,)), [8], device)


def collect_on_another_thread(garbage):
    """Make a cycle of the list's contents, and leave it to a thread that has never used CUDA."""
    gc.disable()
    cycle = garbage.copy()
    cycle.append(cycle)
    del garbage[:], cycle
    collector = threading.Thread(target=gc.collect)
    collector.start(), collector.join()
    gc.enable()


def assert_ops_work(pool):
    (tensor,) = pool.tensors
    before = tensor.normal_().clone()
    pool.apply(
        [
            Offload(0, [0, 1, 3], [1, 2, 0]),
            Poison(0, [0, 1, 3]),
            Copy(0, [2], [1]),
            Onboard(0, [0, 1, 2], [2, 4, 5]),
        ]
    )
    assert tensor[[0, 3]].isnan().all()
    assert torch.equal(tensor[[1, 2, 4, 5]], before[[2, 3, 0, 1]])


def test_applies_ops_in_order(device):
    pool = pool_of(device)
    assert_ops_work(pool)
    pool.shutdown()


def test_shutdown_is_repeatable_and_quiet(device, caplog):
    pool = pool_of(device)
    tensor = weakref.ref(pool.tensors[0])
    pool.shutdown(), pool.shutdown()
    assert tensor() is None
    del pool
    assert not caplog.text


def test_a_pool_collected_with_its_sequences_frees_them_and_names_the_calls(device, caplog):
    manager, garbage = manager_of(), [pool_of(device)]
    garbage.append(manager.reserve(prompt(0, 9), None))
    tensor = weakref.ref(garbage[0].tensors[0])
    collect_on_another_thread(garbage)
    assert (tensor(), manager.counts().free) == (None, 16)
    assert "KVPool.shutdown()" in caplog.text
    assert "BlockManager.free()" in caplog.text


@pytest.fixture
def failing_pools(monkeypatch):
    """Makes pools that take themselves for a GPU's, whose every CUDA call fails with `message`."""
    monkeypatch.setattr(pool_module, "_kept", [])
    pool_module._report_driver_gone.cache_clear()

    def make(message, count):
        def fail(*_):
            raise RuntimeError(f"CUDA error: {message}")

        pools = [pool_of("cpu") for _ in range(count)]
        for pool in pools:
            pool._memory.device = torch.device("cuda", 0)
        monkeypatch.setattr(torch.cuda, "device", fail)
        return pools, [weakref.ref(pool.tensors[0]) for pool in pools]

    return make


def test_with_the_driver_gone_pools_keep_their_memory_and_say_so_once(failing_pools, caplog):
    pools, tensors = failing_pools("driver shutting down", 3)
    pools[0].shutdown()
    collect_on_another_thread(pools)
    assert all(tensor() is not None for tensor in tensors)
    assert len(caplog.messages) == 1
    assert "driver has shut down; keeping" in caplog.text


def test_any_other_error_in_teardown_shows(failing_pools, caplog):
    pools, tensors = failing_pools("an illegal memory access was encountered", 2)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        pools[0].shutdown()
    collect_on_another_thread(pools)
    assert all(tensor() is not None for tensor in tensors)
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "illegal memory access" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("has_context", [False, True])
def test_collection_leaves_a_foreign_threads_context_as_it_was(has_context, caplog):
    driver, garbage = ctypes.CDLL("libcuda.so.1"), [pool_of("cuda")]

    def current():
        context = ctypes.c_void_p()
        assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    def collect():
        own = ctypes.c_void_p()
        if has_context:  # not the primary one, which torch uses
            assert driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
        garbage.clear()
        gc.collect()
        after = current()
        if has_context:
            driver.cuCtxDestroy_v2(own)
        return own.value, after

    with ThreadPoolExecutor(1) as thread:
        before, after = thread.submit(collect).result()
    assert after == before
    assert "freed its memory" in caplog.text
    assert_ops_work(later := pool_of("cuda"))
    later.shutdown()


def test_a_pool_that_cannot_be_allocated_names_the_settings(device):
    with pytest.raises(ConfigError, match="lower max_tokens"):
        pool_of(device, blocks=2**30)


@pytest.mark.gpu
@pytest.mark.parametrize("end", [lambda pools: pools[0].shutdown(), collect_on_another_thread])
def test_device_and_pinned_memory_come_back(end):
    def in_use():
        # Not the card's free memory, which other test processes change.
        return torch.cuda.memory_reserved(), psutil.Process().memory_info().rss

    assert_ops_work(warm := pool_of("cuda"))
    warm.shutdown()
    before = in_use()
    pools = [pool_of("cuda", blocks=2048, host_blocks=1024)]
    assert pools[0]._memory.on_host[0].is_pinned()
    assert all(now > then + 1000 * MIB for now, then in zip(in_use(), before, strict=True))
    end(pools)
    assert all(now < then + 64 * MIB for now, then in zip(in_use(), before, strict=True))
    assert_ops_work(later := pool_of("cuda"))
    later.shutdown()
