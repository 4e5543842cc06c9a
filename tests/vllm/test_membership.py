"""Real vLLM servers join and leave by etcd under load. scripts/test-kubernetes does it by DNS."""

import pytest

from kvrelay.launch.host import reserve_port
from kvrelay.testing import wait_until
from tests.deployment.conftest import etcd  # noqa: F401
from tests.deployment.traffic import steady_traffic
from tests.vllm.servers import fresh_prompt, vllm_cluster


@pytest.fixture
def cluster(etcd):  # noqa: F811
    with reserve_port() as holder:
        etcd.start(address := f"127.0.0.1:{holder.getsockname()[1]}")
    membership = {"cluster_uri": f"etcd://{address}"}
    cluster = vllm_cluster(ctx=2, gen=2, max_retries=0, disagg_cluster=membership)
    yield cluster
    print(cluster.logs())
    cluster.stop()


def test_every_server_is_replaced_and_no_request_fails(cluster):
    old, new = zip(cluster.ctx, cluster.gen, strict=True)
    for server in cluster.coordinator, *old:
        server.start()
    cluster.wait_in_rotation(*old, timeout=600)

    def ask():  # sampled, so that a stream that was cut could not be resumed
        fields = {"stream": True, "max_tokens": 60, "temperature": 1, "ignore_eos": True}
        cluster.complete(fresh_prompt(100), **fields).ok()

    with steady_traffic(ask) as traffic:
        for server in new:
            server.start()
        cluster.wait_in_rotation(*new, timeout=600)
        traffic.wait_for(10)
        assert [server.terminate(timeout=120) for server in old] == [0, 0]
        wait_until(lambda: len(cluster.members()) == 2, "the old servers to be forgotten")
        traffic.wait_for(10)
    assert all(server.stats()["transfers"]["completed"] >= 10 for server in new)
