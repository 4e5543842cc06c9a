import os

import pytest

from kvrelay.builtin.model.host import ranks_on_host, thread_share
from kvrelay.core.config import ClusterConfig, WorkerConfig


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, 3),
        ({"hostname": "localhost"}, 3),
        ({"hostname": "a"}, 5),
        ({"hostname": "0.0.0.0", "advertised_hostname": "b"}, 1),
        ({"hostname": "0.0.0.0"}, 5),
        ({"hostname": "unlisted"}, 1),
    ],
)
def test_ranks_are_counted_by_host(own, expected):
    cluster = ClusterConfig(
        context_servers=WorkerConfig(urls=["127.0.0.1:1", "a:1", "b:1"], **own),
        generation_servers=WorkerConfig(urls=["localhost:2", "a:2", "a:3"], tensor_parallel_size=2),
    )
    assert ranks_on_host(cluster, "ctx") == expected


def test_cores_are_divided_but_every_rank_has_a_thread(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert [thread_share(ranks) for ranks in (1, 3, 16, 40)] == [16, 5, 1, 1]
