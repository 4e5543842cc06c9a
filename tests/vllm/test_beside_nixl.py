"""Prints the decoder's wait on a GPU, with kvrelay's connector and with NixlConnector."""

import fcntl
import json
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack

import pytest

from kvrelay.launch.host import reserve_ports
from kvrelay.testing import default_model, wait_until
from kvrelay.transfer.transport.environment import UCX_DEFAULTS
from tests.vllm.servers import (
    DEVICE,
    fresh_prompt,
    loaded_tokens,
    metric,
    on_a_shared_card,
    vllm_cluster,
)

# 128 KiB a token, with few weights.
KV_OF_LLAMA_3_8B = {
    "num_hidden_layers": 32,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_size": 256,
    "max_position_embeddings": 16384,
    "initializer_range": 0.03,
}
LENGTHS = 256, 2048, 8192
LINKS = {"cuda_ipc": {}, "tcp": {"UCX_TLS": "tcp,cuda_copy,self"}}  # one decoder for each
MOST_REQUESTS, MOST_SECONDS = 20, 1.5  # for each length in a turn
TURNS = [
    ("kvrelay", "cuda_ipc", "context_first"),
    ("nixl", "cuda_ipc", "context_first"),
    ("kvrelay", "tcp", "context_first"),
    ("kvrelay", "tcp", "generation_first"),
]
SLOW_TURN = "nixl", "tcp", "context_first"


def start(connector, held):
    """The servers differ in their connector alone, and NIXL gets kvrelay's UCX settings."""

    def section(role):
        theirs = json.dumps({"kv_connector": "NixlConnector", "kv_role": role})
        flags = [f"--kv-transfer-config={theirs}"] if connector == "nixl" else []
        return on_a_shared_card({"engine_args": flags}, cache_bytes=3 << 30)

    cluster = vllm_cluster(
        UCX_DEFAULTS | {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"},
        gen=len(LINKS),
        model=str(default_model(**KV_OF_LLAMA_3_8B)),
        device=DEVICE,
        dtype="bfloat16",
        max_seq_len=LENGTHS[-1] + 16,
        max_batch_size=16,
        kv_cache_config={"tokens_per_block": 16, "max_tokens": None},  # vLLM's default
        context_servers=section("kv_producer"),
        generation_servers=section("kv_consumer"),
    )
    held.callback(cluster.stop)
    for server, env in zip(cluster.workers, [{}, *LINKS.values()], strict=True):
        server.start(env=env | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(reserve_ports(1, held))})
    return cluster


def route_over(cluster, link, style):
    """Returns the decoder that is now the coordinator's only one."""
    at, section = list(LINKS).index(link), cluster.config.generation_servers
    only = {"urls": section.urls[at : at + 1], "admin_urls": section.admin_urls[at : at + 1]}
    cluster.coordinator.restart(schedule_style=style, generation_servers=only)
    cluster.wait_in_rotation(cluster.ctx[0], cluster.gen[at])
    return cluster.gen[at]


def measure(cluster, gen, length):
    """Of one client's requests: each one's wait in the decoder, and its time to the token."""
    deadline, samples = time.monotonic() + MOST_SECONDS, []
    while len(samples) < MOST_REQUESTS and time.monotonic() < deadline:
        waited, loaded = metric(gen, "request_queue_time_seconds_sum"), loaded_tokens(gen)
        prompt, began = fresh_prompt(length), time.perf_counter()
        cluster.complete(prompt, max_tokens=1, return_token_ids=False).ok()
        took = time.perf_counter() - began
        wait_until(lambda least=loaded + length - 1: loaded_tokens(gen) >= least, "the load")
        samples.append((metric(gen, "request_queue_time_seconds_sum") - waited, took))
    return samples


def print_table(samples):
    print("\nconnector, link, style: tokens: wait in the decoder, mean and median; first token")
    for (turn, length), pairs in samples.items():
        waits, times = ([1000 * seconds for seconds in each] for each in zip(*pairs, strict=True))
        figures = statistics.mean(waits), statistics.median(waits), statistics.median(times)
        cells = " ".join(f"{figure:8.1f}" for figure in figures)
        print(f"{', '.join(turn):36} {length:5} {cells} ms, of {len(pairs)}")


@pytest.mark.skipif(DEVICE == "cpu", reason="test_tools.py has the comparison for a CPU")
def test_the_decoders_wait_beside_nixl(card_lock):
    samples = defaultdict(list)
    with ExitStack() as held:
        clusters = {connector: start(connector, held) for connector in ("kvrelay", "nixl")}
        for cluster in clusters.values():
            held.enter_context(cluster)
            for _ in range(2 * len(LINKS)):  # each decoder connects
                cluster.complete(fresh_prompt(LENGTHS[0]), timeout=600).ok()
        card_lock(fcntl.LOCK_EX)
        held.callback(print_table, samples)
        for turn in *TURNS, *reversed(TURNS), SLOW_TURN:  # mirrored, to cancel a drift
            cluster = clusters[turn[0]]
            gen = route_over(cluster, *turn[1:])
            for length in LENGTHS:
                if turn != SLOW_TURN:
                    cluster.complete(fresh_prompt(length), max_tokens=1).ok()
                samples[turn, length] += measure(cluster, gen, length)
        for name, gen in zip(LINKS, clusters["kvrelay"].gen, strict=True):
            assert [link["transport"] for link in gen.stats()["links"]] == [name]
