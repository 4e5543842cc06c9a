import pytest

from kvrelay.core.config import WorkerConfig
from kvrelay.launch import host


def shared(monkeypatch, gpus, *workers):
    monkeypatch.setattr(host, "count_gpus", lambda: gpus)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda pid: range(16))
    workers = [WorkerConfig(**settings) for settings in workers]
    host.share_host(workers)
    return [
        (w.device, w.num_threads, pytest.approx(w.kv_cache_config.free_gpu_memory_fraction))
        for w in workers
    ]


def test_cores_are_split_by_rank_and_a_setting_is_kept(monkeypatch):
    plan = shared(monkeypatch, 0, {}, {"tensor_parallel_size": 2}, {"num_threads": 7})
    assert plan == [("cpu", 4, 0.9), ("cpu", 4, 0.9), ("cpu", 7, 0.9)]


def test_workers_on_one_gpu_split_its_memory(monkeypatch):
    plan = shared(monkeypatch, 1, {}, {"device": "cuda"}, {"device": "cpu"})
    assert plan == [("cuda:0", 5, 0.45), ("cuda:0", 5, 0.45), ("cpu", 5, 0.9)]


def test_workers_spread_over_the_gpus(monkeypatch):
    plan = shared(monkeypatch, 3, {"tensor_parallel_size": 2}, {}, {})
    assert plan == [("cuda:0", 4, 0.45), ("cuda:2", 4, 0.9), ("cuda:0", 4, 0.45)]
