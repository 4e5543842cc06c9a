import json
import re
import signal
import subprocess
import sys

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from kvrelay.cli.status.view import bar, view
from kvrelay.coordinator.observe import overview
from kvrelay.coordinator.observe.cluster_info import ClusterDetails
from kvrelay.launch.host import reserve_port
from kvrelay.testing import wait_until
from tests.operations.conftest import KEY


def address(server):
    return server.url.removeprefix("http://")


def test_it_shows_pools_links_and_leases(kvrelay, cluster):
    ctx, fast, slow = map(address, cluster.workers)
    ticket = cluster.context_only(range(80, 150), request_id="[bold]:smile:")
    code, output = kvrelay("status", "--url", f"{cluster.url}/v1/")
    cluster.ctx[0].delete(f"/transfers/{ticket['transfer_id']}").ok()
    assert code == 0
    assert re.search(rf"ctx {ctx} +serving +█░+·+ +3 +0 ", output)
    assert re.search(rf"{ctx} → {fast} +(?!tcp)\w+ +[\d.]+ +[\d.]+ [kM]B", output)
    assert re.search(rf"{ctx} → {slow} +tcp \(slow\)", output)
    assert f"! KV moves over TCP on the link from {ctx} to {slow}," in output
    assert re.search(rf"ctx {ctx} +\[bold\]:smile: +unclaimed +3 +[\d.]+ s", output)


def test_json_and_a_file_that_names_the_coordinator(kvrelay, cluster):
    code, output = kvrelay("status", "--json", "-c", cluster.coordinator.launch.config_file)
    info = json.loads(output)
    assert (code, len(info["workers"])) == (0, 3)
    assert [link["slow"] for link in info["links"]] == [False, True]


def test_degraded_routing_is_made_plain(kvrelay, cluster):
    def is_degraded():
        return "routing is degraded: ctx" in kvrelay("status", "--url", cluster.url)[1]

    assert not is_degraded()
    cluster.inject("events.publish", "drop")
    cluster.complete(range(90, 160)).ok()
    wait_until(is_degraded)
    cluster.clear_faults()
    wait_until(lambda: not is_degraded())


def test_a_cluster_that_cannot_serve_fails_the_command(kvrelay, cluster):
    cluster.ctx[0].post("/drain").ok()
    wait_until(lambda: cluster.coordinator.get("/health").status == 503)
    code, output = kvrelay("status", "--url", cluster.url)
    assert code == 1
    assert "not serving: no live ctx worker" in output
    assert "draining" in output


def test_watch_goes_on_until_ctrl_c(cluster, monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", KEY)
    command = [sys.executable, "-m", "kvrelay", "status", "--watch", "--json", "--url", cluster.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        readings = [watch.stdout.readline() for _ in range(2)]
        watch.send_signal(signal.SIGINT)
        assert (watch.communicate()[1], watch.returncode) == (b"", 0)
    assert [len(json.loads(reading)["workers"]) for reading in readings] == [3, 3]


@pytest.mark.parametrize(
    ("url", "key", "cause"),
    [
        ("{coordinator}", "wrong", "set KVRELAY_API_KEY"),
        ("{coordinator}", "wrong\nkey", "cannot be sent"),
        ("{worker}", KEY, "is no kvrelay coordinator"),
        ("{closed}", KEY, "refused"),
        ("127.0.0.1:port", KEY, "--url http://127.0.0.1:port: Port"),
        ("ftp://{closed}", KEY, "http or https"),
    ],
)
def test_a_mistake_gets_its_cause(kvrelay, cluster, monkeypatch, url, key, cause):
    monkeypatch.setenv("KVRELAY_API_KEY", key)
    with reserve_port() as holder:
        closed = f"127.0.0.1:{holder.getsockname()[1]}"
        url = url.format(coordinator=cluster.url, worker=cluster.ctx[0].url, closed=closed)
        code, output = kvrelay("status", "--url", url)
    assert code == 1
    assert cause in output
    assert "wrong" not in output


def test_workers_that_tell_little_are_shown_all_the_same(cluster):
    body = cluster.coordinator.get("/cluster_info?details=1").body
    down, silent, stuck = body["workers"]
    down.update(state="down", problem="gone\x1b[2J", stats=None, transfers=None)
    silent.update(stats=None, transfers=None)
    unused = {"epoch": "gone", "transport": None, "mapped": False, "bytes": 0, "gbps": None}
    stuck["stats"].update(links=[{"peer": "127.0.0.1:9", **unused}], stuck_blocks=2)
    info = msgspec.convert(body, ClusterDetails)
    info.links = overview.links(info.workers)
    info.warnings = list(overview.warnings(info))
    console = Console(width=200, color_system=None)
    with console.capture() as capture:
        console.print(view(cluster.url, info))
    for line in "is down: gone\ufffd[2J", "does not answer", "2 blocks stuck", "127.0.0.1:9 → ":
        assert line in capture.get()


def test_tcp_beside_an_rdma_adapter_is_a_warning(cluster):
    body = cluster.coordinator.get("/cluster_info?details=1").body
    assert not any("RDMA" in warning for warning in body["warnings"])
    body["workers"][-1]["stats"]["links"][0]["idle_adapters"] = ["mlx5_0"]
    warnings = "\n".join(overview.warnings(msgspec.convert(body, ClusterDetails)))
    assert "moves KV over TCP, though its host has RDMA (mlx5_0)" in warnings


@given(st.lists(st.integers(0, 10**6), min_size=4, max_size=4).filter(any))
def test_a_bar_has_one_width_and_hides_no_state(counts):
    drawn = bar(dict(zip(["held", "active", "cached", "free"], counts, strict=True))).plain
    assert len(drawn) == 16
    for cell, count in zip("█▓░·", counts, strict=True):
        assert (cell in drawn) == (count > 0)
        assert abs(drawn.count(cell) - 16 * count / sum(counts)) < 4
