"""One cluster with TLS, as its clients, its operators and strangers meet it."""

import json
import socket
import ssl
from pathlib import Path

import pytest

from kvrelay.cli import main
from kvrelay.core.errors import KVRelayError
from kvrelay.http import known_servers
from kvrelay.loadgen.client import ClientLoad, measure
from kvrelay.testing import Call, Cluster, wait_until
from kvrelay.testing.certificates import Authority
from tests.tls.probes import certificate_of, coordinator_without_tls, status_as_client, without_tls

AUTHORITY = Authority()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    tls = AUTHORITY.issue(tmp_path_factory.mktemp("tls"))
    with Cluster(tls=tls, num_workers=2, env={"UCX_TLS": "tcp"}) as cluster:
        yield cluster


@pytest.mark.parametrize("stream", [False, True])
def test_answers_are_one_servers(cluster, stream):
    prompt = f"A prompt of several blocks, {stream}. " * 5
    assert cluster.complete(prompt, stream=stream).tokens == cluster.reference(prompt).tokens


def test_a_client_that_leaves_frees_its_blocks(cluster):
    before = cluster.gen[0].stats()["tokens"]["generated"]
    call = cluster.coordinator.send("Go on", stream=True, max_tokens=2000)
    next(call.events())
    call.disconnect()
    cluster.wait_clean()
    assert cluster.gen[0].stats()["tokens"]["generated"] - before < 2000


def test_clients_need_no_certificate_and_workers_take_only_members(cluster, tmp_path):
    tls, worker = cluster.config.tls, cluster.ctx[0]
    assert status_as_client(cluster.url, tls) == 200
    callers = tls, None, Authority().issue(tmp_path), AUTHORITY.issue(tmp_path / "old", days=-1)
    assert [status_as_client(worker.url, tls, shown) for shown in callers] == [200, *[None] * 3]
    for cause in "it has shown no certificate", "its certificate is refused: certificate has expir":
        wait_until(lambda: f"from 127.0.0.1: {cause}" in worker.log())  # noqa: B023


def test_a_caller_in_the_clear_is_told_why_it_is_not_served(cluster):
    for server in cluster.servers:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        reply = Call("POST", url, {"prompt": "x" * 1_000_000}, {}, timeout=30).reply()
        assert (reply.status, reply.code) == (426, "tls_required")
    with coordinator_without_tls(cluster) as coordinator:
        cause = f"127.0.0.1:{cluster.gen[0].port} speaks only TLS"
        wait_until(lambda: cause in coordinator.log(), "the cause")


def test_a_worker_without_tls_is_refused_by_name(cluster):
    worker, launch = cluster.gen[0], cluster.gen[0].launch
    secure, launch.config = launch.config, without_tls(launch.config)
    try:
        worker.kill()
        worker.start()
        cause = f"gen 127.0.0.1:{worker.port}: it does not speak TLS"
        wait_until(lambda: any(cause in (m["problem"] or "") for m in cluster.members()), cause)
    finally:
        launch.config = secure
        worker.restart()
        cluster.wait_ready()


def test_a_renewal_reaches_every_port_and_cuts_no_stream(cluster):
    tls, call = cluster.config.tls, cluster.coordinator.send("Go", stream=True, max_tokens=100)
    next(call.events())
    AUTHORITY.issue(Path(tls.cert_file).parent)
    renewed = ssl.PEM_cert_to_DER_cert(Path(tls.cert_file).read_text())
    assert {certificate_of(server.url, tls) for server in cluster.servers} == {renewed}
    assert len(call.reply().tokens) == 100


def test_a_silent_caller_does_not_hold_up_a_shutdown(cluster):
    with socket.create_connection(("127.0.0.1", cluster.coordinator.port)):
        assert cluster.coordinator.terminate(timeout=20) == 0
    cluster.start()


async def test_load_is_generated_for_coordinators_and_workers(cluster):
    urls, load = [cluster.url, cluster.ctx[0].url], ClientLoad(2, 1, 8, 2)
    samples, _ = await measure(urls, cluster.ctx[0].secret, load)
    assert [sample.error for sample in samples] == [None, None]


def test_commands_find_the_certificates_in_the_file(cluster, monkeypatch, capsys):
    file, secret = str(cluster.coordinator.launch.config_file), cluster.ctx[0].secret
    monkeypatch.setattr(known_servers, "_known", {})  # as in another process
    monkeypatch.setenv("SSL_CERT_FILE", cluster.config.tls.ca_file)
    with pytest.raises(KVRelayError, match="set KVRELAY_CLUSTER_FILE"):
        Cluster.attach(cluster.url, secret=secret)
    monkeypatch.delenv("SSL_CERT_FILE")

    def status(*flags):
        with pytest.raises(SystemExit):
            main(["status", "--json", *flags])
        return "".join(capsys.readouterr())

    assert "speaks only TLS" in status("--url", f"127.0.0.1:{cluster.coordinator.port}")
    assert "certificate verify failed" in status("--url", cluster.url)
    assert json.loads(status("-c", file))["tls"]

    monkeypatch.setattr(known_servers, "_known", {})
    monkeypatch.setenv("KVRELAY_CLUSTER_FILE", file)
    assert Cluster.attach(cluster.url, secret=secret).gen[0].stats()["role"] == "gen"
