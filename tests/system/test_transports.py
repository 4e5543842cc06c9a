import time

import psutil
import pytest

from kvrelay.testing import default_model
from tests.system.support import assert_recovered, fresh_prompt


def handed_off(cluster, length=1000):
    """The link that gen reports after a hand-off large enough for a rendezvous."""
    prompt = fresh_prompt(length)
    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
    (link,) = cluster.gen[0].stats()["links"]
    return link


def test_two_processes_on_one_host_read_each_others_memory(kvrelay_cluster):
    link = handed_off(kvrelay_cluster)
    assert link["transport"] == "cma"
    assert link["gbps"] > 0


def test_an_idle_cluster_uses_under_2_percent_of_a_core(kvrelay_cluster):
    handed_off(kvrelay_cluster)
    processes = [psutil.Process(server.pid) for server in kvrelay_cluster.servers]
    time.sleep(0.2)
    for process in processes:
        process.cpu_percent()
    time.sleep(2.5)
    assert max(process.cpu_percent() for process in processes) < 2
    assert_recovered(kvrelay_cluster)


def test_tcp_works_shows_in_the_status_and_can_be_refused(start_kvrelay):
    cluster = start_kvrelay(env={"UCX_TLS": "tcp"}, max_retries=0)
    link = handed_off(cluster)
    assert link["transport"] == "tcp"
    assert link["gbps"] > 0
    workers = cluster.coordinator.get("/cluster_info?details=1").body["workers"]
    assert [w["stats"]["links"][0]["transport"] for w in workers] == ["tcp", "tcp"]

    cluster.gen[0].restart(cache_transceiver_config={"allow_tcp": False})
    cluster.wait_ready()
    assert "allow_tcp" in cluster.complete(fresh_prompt(1000)).error["message"]
    cluster.wait_clean()


@pytest.mark.gpu
def test_three_processes_share_a_gpu(start_kvrelay):
    cluster = start_kvrelay(
        model=default_model(num_key_value_heads=4, head_dim=64),
        device="cuda",
        cache_transceiver_config={"kv_transfer_timeout_ms": 5000},
    )
    assert handed_off(cluster, 2000)["transport"] == "cuda_ipc"
    prompts = [fresh_prompt(length) for length in (1, 31, 32, 33, 500, 1000)]
    calls = [cluster.coordinator.send(prompt) for prompt in prompts]
    assert [c.reply().tokens for c in calls] == [cluster.reference(p).tokens for p in prompts]
    assert cluster.gen[0].stats()["tokens"]["prefilled"] == 0

    cluster.context_only(fresh_prompt(100))
    cluster.wait_clean()
    cluster.ctx[0].restart()
    assert_recovered(cluster)
    assert [server.terminate() for server in cluster.servers] == [0, 0, 0]
