"""Dynamo's own indexer reads a worker's ZMQ events.

DYNAMO_PYTHON names an interpreter that has ai-dynamo-runtime. The indexer listens on every
interface, so the test runs itself again in a network namespace that has only loopback.
"""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from kvrelay.testing import wait_until
from kvrelay.testing.client import UNREACHABLE, Call

DYNAMO_PYTHON = os.environ.get("DYNAMO_PYTHON")
ENDPOINTS = {"endpoint": "tcp://127.0.0.1:5557", "replay_endpoint": "tcp://127.0.0.1:5567"}


def ask_indexer(path, **body):
    with contextlib.suppress(*UNREACHABLE):
        url = f"http://127.0.0.1:8090{path}"
        return Call("POST", url, {"model_name": "tiny", **body}, {}, 10).reply().ok()


def score(tokens, **fields):
    return ask_indexer("/query", token_ids=tokens, **fields).body["scores"].get("7", {}).get("0", 0)


@pytest.mark.skipif(not DYNAMO_PYTHON or os.geteuid(), reason="needs DYNAMO_PYTHON, and root")
def test_dynamos_indexer_scores_a_prompt(request, start_kvrelay, fresh):
    if "IN_NAMESPACE" not in os.environ:
        script = 'ip link set lo up && IN_NAMESPACE=1 exec "$@"'
        pytest_again = [sys.executable, "-m", "pytest", "-q", __file__]
        subprocess.run(["unshare", "-n", "sh", "-c", script, "sh", *pytest_again], check=True)
        return
    assert [name for _, name in socket.if_nameindex()] == ["lo"]

    events = {"enable_kv_cache_events": True, **ENDPOINTS}
    cache = {"max_tokens": 512, "host_cache_size": 1 << 20, "kv_events_config": events}
    ctx = start_kvrelay(kv_cache_config=cache).ctx[0]
    early, late, salted = fresh(200), fresh(100), fresh(70)
    ctx.complete(early, max_tokens=1).ok()  # before the indexer is there, so it must be replayed

    indexer = subprocess.Popen([DYNAMO_PYTHON, "-m", "dynamo.indexer", "--port", "8090"])
    request.addfinalizer(lambda: (indexer.kill(), indexer.wait()))
    wait_until(lambda: ask_indexer("/register", instance_id=7, block_size=32, **ENDPOINTS))
    wait_until(lambda: ctx.complete(fresh(33), max_tokens=1).ok() and score(early) == 192)
    ctx.complete(late, max_tokens=1).ok()
    wait_until(lambda: score(late) == 96)
    assert (score(early[:70] + late), score(fresh(100))) == (64, 0)

    ctx.complete(salted, max_tokens=1, cache_salt="tenant").ok()
    wait_until(lambda: score(salted, cache_salt="tenant") == 64)
    assert score(salted) == 0

    ctx.complete(fresh(500), max_tokens=1).ok()  # sends the rest to the host tier
    wait_until(lambda: score(early) == 0)
    assert ask_indexer("/query", token_ids=early).body["instances"]["7"]["cpu"] == 192
    ctx.complete(early, max_tokens=1).ok()
    wait_until(lambda: score(early) == 192)
    ctx.post("/reset_prefix_cache").ok()
    wait_until(lambda: score(early) == 0)
