import fcntl
from pathlib import Path

import pytest

from kvrelay.testing import wait_until
from tests.vllm.servers import TIMEOUT, rotate, usage, vllm_cluster


@pytest.fixture(scope="session")
def running():
    """Starting vLLM takes most of a minute, so every test shares these four servers."""
    recompute = {"cache_transceiver_config": {"kv_load_failure_policy": "recompute"}}
    with vllm_cluster(
        ctx=[{}, {"tensor_parallel_size": 2}],
        gen=[{}, recompute],
        max_retries=0,
        context_servers={
            "router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"},
            "max_num_tokens": 200,
        },
        cache_transceiver_config={
            "kv_transfer_timeout_ms": 1000 * TIMEOUT,
            "max_lease_ms": 120_000,
        },
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    """The first of each role is in rotation. Afterwards every block must be free, says vLLM."""
    rotate(running, running.ctx[0], running.gen[0])
    yield running
    for server in running.workers:
        if not server.running:
            server.restart()
    running.clear_faults()
    running.wait_clean()
    wait_until(lambda: not any(map(usage, running.workers)), "vLLM's cache usage to be 0")


@pytest.fixture
def card_lock():
    """Tests share the GPU, but one that measures needs it to itself."""
    with Path(__file__).open() as file:
        yield lambda kind: fcntl.flock(file, kind)


@pytest.fixture
def shared_card(card_lock):
    card_lock(fcntl.LOCK_SH)
