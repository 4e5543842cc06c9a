"""Real vLLM servers under TLS: what a capture holds, who is let in, renewal, and chaos."""

import json
import ssl
from pathlib import Path

import pytest

from kvrelay.testing import default_model, wait_until
from kvrelay.testing.certificates import Authority
from kvrelay.testing.chaos import run_chaos
from tests.tls.capture import EVERYTHING, readable_on_the_wire
from tests.tls.probes import certificate_of, coordinator_without_tls, status_as_client
from tests.vllm.servers import DEVICE, ENVIRONMENT, kvrelay, pair

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="it needs no GPU")


@pytest.mark.parametrize(("secure", "expected"), [(False, EVERYTHING), (True, set())])
def test_a_capture_holds_the_markers_only_without_tls(tmp_path, secure, expected):
    settings = {"max_seq_len": 1024, "enable_cuda_graphs": False, "worker_timeout_ms": 20_000}
    env = ENVIRONMENT | {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    model = default_model(head_dim=64)
    found = readable_on_the_wire(tmp_path, model, secure=secure, env=env, engine="vllm", **settings)
    assert found == expected


def test_only_members_are_served_through_renewals_and_chaos(tmp_path, monkeypatch):
    tls = (authority := Authority()).issue(tmp_path)
    monkeypatch.setenv("UCX_TLS", "tcp")
    with pair(count=2, max_retries=4, tls=tls) as cluster:
        urls = cluster.ctx[0].url, cluster.ctx[0].admin_url
        assert [status_as_client(url, tls) for url in urls] == [None, None]
        for _ in range(2):  # a watch on a file may end when that is first replaced
            renewed = ssl.PEM_cert_to_DER_cert(
                Path(authority.issue(tmp_path).cert_file).read_text()
            )
            wait_until(lambda: {certificate_of(url, tls) for url in urls} == {renewed})  # noqa: B023

        monkeypatch.setenv("KVRELAY_CLUSTER_FILE", str(cluster.coordinator.launch.config_file))
        arguments = "--url", cluster.url, "--requests=120", "--seed=1", "--rate=0.4", "--burst=20"
        *table, summary = kvrelay("chaos", *arguments, "--margin=0.1", "--json")
        print(*table, sep="\n")
        assert json.loads(summary)["faults"] > 20
        kills = ["ctx:kill", "gen:kill"]
        report = run_chaos(cluster, requests=100, seed=1, rate=0.02, kinds=kills, margin=0.1)
        print(json.dumps(report.summary()))
        assert not report.problems()

        assert cluster.gen[1].terminate(timeout=120) == 0
        assert "drain_timeout_ms has passed" not in cluster.gen[1].log()
        with coordinator_without_tls(cluster) as coordinator:
            wait_until(lambda: "speaks only TLS" in coordinator.log(), "the cause")
