"""A coordinator, two ctx, two gen and etcd, each on a host of its own, with KV over TCP."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import yaml

from kvrelay.testing import Server, default_model, wait_until
from tests.deployment.network import Network

SECRET = "between-hosts"
PORT = 8000
ENV = {"KVRELAY_CLUSTER_SECRET": SECRET, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}


class Site:
    def __init__(self, network, etcd, folder):
        self.network, self.folder, self.hosts = network, folder, {}
        self.env, self.scheme = os.environ | ENV, "http"
        host = network.add_host()
        etcd.start(f"{host.address}:2379", host.prefix)
        self.settings = {
            "model": str(default_model()),
            "device": "cpu",
            "num_threads": 1,
            "hostname": "0.0.0.0",
            "allow_insecure_bind": True,  # the coordinator has no API key
            "disagg_cluster": {"cluster_uri": f"etcd://{host.address}:2379"},
            "kv_cache_config": {"max_tokens": 8192, "poison_freed_blocks": True},
            "cache_transceiver_config": {
                "kv_transfer_timeout_ms": 3000,
                "control_port": 8100,
                "ucx_port_range": "8200-8299",
            },
        }

    def start(self, role):
        host = self.network.add_host()
        name, url = f"{role}-{host.address}", f"{self.scheme}://{host.address}:{PORT}"
        config = self.folder / f"{name}.yaml"
        config.write_text(yaml.safe_dump(self.settings | {"advertised_hostname": host.address}))
        server = Server(role, name, url, url, SECRET)
        with (self.folder / f"{name}.log").open("w") as log:
            arguments = [role, "-c", str(config), "--port", str(PORT)]
            server.process = host.kvrelay(arguments, self.env, log.fileno())
        self.network.callback(server.kill)
        self.hosts[server] = host
        return server

    def wait_for(self, coordinator, workers):
        def known():
            members = coordinator.get("/cluster_info").body["workers"]
            return {(f"{self.scheme}://{member['url']}", member["state"]) for member in members}

        wait_until(coordinator.is_healthy, "the coordinator", 120)
        wait_until(lambda: known() == {(w.url, "serving") for w in workers}, "the workers", 120)


@pytest.fixture
def site(etcd, tmp_path):
    with Network() as network, network.switch.entered():
        yield Site(network, etcd, tmp_path)
    for log in sorted(tmp_path.glob("*-*.log")):  # shown if the test has failed
        print("---", log.name, *log.read_text().splitlines()[-20:], sep="\n")


@contextmanager
def under_load(coordinator, reference):
    """Every request must be answered right. Gives a function that waits for more of them."""
    done, served = threading.Event(), []

    def client(prompt, stream):
        expected = reference[prompt]
        while not done.is_set():
            reply = coordinator.complete(prompt, stream=stream, cache_salt=os.urandom(4).hex())
            assert reply.tokens == expected
            served.append(prompt)

    def more():
        goal = len(served) + 12
        wait_until(lambda: len(served) >= goal or any(c.done() for c in clients), "traffic", 120)

    with ThreadPoolExecutor(len(reference)) as threads:
        clients = [threads.submit(client, p, bool(n % 2)) for n, p in enumerate(reference)]
        try:
            yield more
        finally:
            done.set()
    for finished in clients:
        finished.result()


def test_workers_come_and_go_and_a_partition_ends_in_a_retry(site):
    coordinator, old = site.start("coordinator"), [site.start("ctx"), site.start("gen")]
    site.wait_for(coordinator, old)
    prompts = [letter * 100 for letter in "abcd"]
    with under_load(coordinator, {p: old[0].complete(p).tokens for p in prompts}) as more:
        more()
        workers = [site.start("ctx"), site.start("gen")]
        site.wait_for(coordinator, old + workers)
        more()
        assert [worker.terminate() for worker in old] == [0, 0]
        site.wait_for(coordinator, workers)
        workers += [site.start("ctx"), site.start("gen")]
        site.wait_for(coordinator, workers)
        more()
    assert all(worker.stats()["transfers"]["completed"] for worker in workers)
    assert {link["transport"] for link in workers[1].stats()["links"]} == {"tcp"}

    prompt = "A long prompt, whose KV is half way when the network parts. " * 20
    expected = workers[0].complete(prompt, cache_salt="reference").tokens
    senders = {ctx: site.hosts[ctx].bytes_sent() for ctx in workers if ctx.role == "ctx"}
    for ctx in senders:
        site.network.throttle(site.hosts[ctx])
    call = coordinator.send(prompt)

    def sending():  # 600 kB in all, and seconds at this rate
        return [
            ctx
            for ctx, before in senders.items()
            if site.hosts[ctx].bytes_sent() > before + 100_000
        ]

    [cut] = wait_until(sending, "KV on the wire")
    site.network.cut_off(site.hosts[cut])
    for ctx in senders:
        site.network.unthrottle(site.hosts[ctx])
    reply = call.reply()
    assert (reply.tokens, reply.attempts) == (expected, 2)
    for worker in workers:
        with site.hosts[worker].entered():
            wait_until(worker.is_clean, f"{worker.name} to be clean while the partition lasts")

    site.network.reconnect(site.hosts[cut])
    site.wait_for(coordinator, workers)
    completed = cut.stats()["transfers"]["completed"]
    for salt in "1234":
        assert coordinator.complete(prompt, cache_salt=salt).tokens == expected
    assert cut.stats()["transfers"]["completed"] > completed
