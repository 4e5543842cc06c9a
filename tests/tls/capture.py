"""A cluster on hosts of its own, and every packet that any of them sends or gets."""

import os
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

import msgspec
import numpy as np
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvrelay.http.known_servers import call_as_member
from kvrelay.testing import Server, wait_until
from kvrelay.testing.certificates import Authority
from tests.deployment.network import Network

MARKERS = {
    "prompt": "The merger closes on Tuesday.",
    "salt": "salt-of-the-finance-team",
    "secret": "secret-of-the-cluster",
    "key": "key-of-the-client",
}
EVERYTHING = {*MARKERS, "KV"}
_ALL_PROTOCOLS, _SO_RCVBUFFORCE, _SOL_PACKET, _PACKET_STATISTICS = socket.htons(3), 33, 263, 6


def readable_on_the_wire(folder, model, *, secure, env=None, **settings):
    """Which of `EVERYTHING` a capture holds, from the servers' start to the end of a hand-off."""
    with Network() as network, network.switch.entered():
        hosts = {role: network.add_host() for role in ("coordinator", "ctx", "gen")}
        with _capturing(hosts.values()) as packets, ExitStack() as running:
            settings["model"] = str(model)
            coordinator, _, gen = _start(hosts, running, folder, secure, env or {}, settings)
            reply = coordinator.complete(8 * MARKERS["prompt"], cache_salt=MARKERS["salt"])
            assert len(reply.tokens) == 8
            (link,) = gen.stats()["links"]
    assert link["transport"] == "tcp"
    traffic = b"".join(packets)
    assert len(traffic) > link["bytes"] > 0
    found = {name for name, marker in MARKERS.items() if marker.encode() in traffic}
    return found | ({"KV"} if _holds_kv(traffic, model) else set())


def _start(hosts, running, folder, secure, env, settings):
    """Each host's certificate has only its own address."""
    env = os.environ | env | {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
    env |= {"KVRELAY_CLUSTER_SECRET": MARKERS["secret"], "KVRELAY_API_KEY": MARKERS["key"]}
    settings |= {"device": "cpu", "dtype": "float32", "num_threads": 1}
    has_side_port, authority, servers = "engine" in settings, Authority(), []
    for role, key in ("ctx", "context_servers"), ("gen", "generation_servers"):
        settings[key] = {"urls": [f"{hosts[role].address}:8000"]}
        settings[key]["admin_urls"] = [f"{hosts[role].address}:9000"] * has_side_port
    for role, host in hosts.items():
        tls = authority.issue(folder / role, [host.address]) if secure else None
        own = settings | {"hostname": host.address, "tls": msgspec.to_builtins(tls)}
        (file := folder / f"{role}.yaml").write_text(yaml.safe_dump(own))
        ports = 8000, 9000 if has_side_port and role != "coordinator" else 8000
        urls = [f"{'https' if secure else 'http'}://{host.address}:{port}" for port in ports]
        call_as_member(urls, tls)
        servers.append(server := Server(role, role, *urls, MARKERS["secret"], MARKERS["key"]))
        with (log := folder / f"{role}.log").open("w") as output:
            server.process = host.kvrelay([role, "-c", str(file)], env, output.fileno())
        running.callback(lambda log=log: print(log.read_text()[-3000:]))  # shown after a failure
        running.callback(server.kill)
    wait_until(
        lambda: servers[0].is_healthy() or not all(server.process.running for server in servers),
        "the cluster",
        timeout=900,
    )
    return servers


@contextmanager
def _capturing(hosts):
    """On each host's interfaces, its loopback among them."""
    packets, done = [], threading.Event()

    def drain(tap):
        while True:
            with suppress(TimeoutError):
                packets.append(tap.recv(1 << 17))
                continue
            if done.is_set():
                return

    with ExitStack() as held:
        taps = []
        for host in hosts:
            with host.entered():
                tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, _ALL_PROTOCOLS)
            taps.append(held.enter_context(tap))
            tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
            tap.settimeout(0.1)
            (thread := threading.Thread(target=drain, args=[tap])).start()
            held.callback(thread.join)
            held.callback(done.set)
        yield packets
        for tap in taps:
            _, dropped = struct.unpack("II", tap.getsockopt(_SOL_PACKET, _PACKET_STATISTICS, 8))
            assert not dropped


@torch.no_grad()
def _holds_kv(traffic, model):
    """Whether it has most of the first layer's values for the prompt, in any engine's order."""
    tokens = AutoTokenizer.from_pretrained(model)(MARKERS["prompt"], return_tensors="pt").input_ids
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).model
    layer = network.layers[0]
    values = layer.self_attn.v_proj(layer.input_layernorm(network.embed_tokens(tokens)))
    wanted = np.unique(values.numpy().view(np.int32))
    words = (np.frombuffer(traffic, np.int32, len(traffic) // 4 - 1, at) for at in range(4))
    seen, rounding = np.sort(np.concatenate(list(words))), 16  # in units of the last place
    is_seen = seen.searchsorted(wanted + rounding) > seen.searchsorted(wanted - rounding)
    print(f"{is_seen.mean():.1%} of {len(wanted)} values are in {len(traffic)} bytes")
    assert not 0.4 < is_seen.mean() < 0.8  # random bytes match half a percent for each MB
    return is_seen.mean() >= 0.8
