"""The drawn workloads of vLLM's test get one plain SGLang server's log probabilities."""

import math
import os
import time
from collections import Counter

from kvrelay.testing import default_model
from tests.sglang.kinds import ASCII
from tests.sglang.servers import sglang_cluster, update, with_plain_server
from tests.vllm.test_differential import distance
from tests.vllm.updates import write_adapter
from tests.vllm.workloads import ADAPTER, Answer, Workload, World

ROUNDING = 0.002
MODEL = {"num_hidden_layers": 3, "head_dim": 64}
SCORES = {"logprobs": 5, "timeout": 600} | ASCII  # SGLang names a token by its text
BY_CACHE = {"router": {"type": "kv_cache_aware"}}
WITH_ADAPTERS = (
    *("--enable-lora", "--lora-backend=torch_native", "--max-lora-rank=8"),
    *("--lora-target-modules", "k_proj", "v_proj", "q_proj"),
)


def load_adapter(server, name, folder):
    return server.post("/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})


def ask(server, prompt, fields, adapter):
    own = {name: value for name, value in fields.items() if name != "model"}
    return server.complete(prompt, **SCORES | own, lora_path=adapter if "model" in fields else None)


class SglangWorkload(Workload):
    """The same traffic, while an operator does what SGLang has routes for."""

    def _roll_out(self, rng):
        self._become(World(1 - self._world.weights, self._world.adapter))
        for server in rng.sample(self._cluster.workers, len(self._cluster.workers)):
            update(server, self._weights[self._world.weights])
            time.sleep(rng.choice([0, 0.6]))  # the coordinator may or may not have heard of it
            self._revisit(rng, 3)

    def _swap_adapter(self, rng):
        """One server after another, so that for a while the name stands for two adapters."""
        old = self._world.adapter
        self._become(World(self._world.weights, 0 if old is None else 1 - old))
        for server in rng.sample(self._cluster.workers, len(self._cluster.workers)):
            # A request that comes between the two makes SGLang load the old one again.
            while load_adapter(server, ADAPTER, self._adapters[self._world.adapter]).status != 200:
                server.post("/unload_lora_adapter", {"lora_name": ADAPTER}, timeout=600).ok()
            self._ask("new adapter", self._fresh(rng, 70), {"model": ADAPTER})

    def _reset(self, rng):
        for server in self._cluster.workers:
            time.sleep(rng.random() / 4)
            server.post("/flush_cache")  # which a busy server refuses

    def _ask(self, shape, prompt, fields):
        reply = ask(self._cluster.coordinator, prompt, fields, ADAPTER)
        if reply.status != 200 and not reply.error:  # SGLang's own errors are not wrapped
            reply.body = {"error": reply.body}
        self.answers.append(Answer(shape, self._during, prompt, fields, reply, self._worlds, False))
        kept = {name: fields[name] for name in ("model", "cache_salt") if name in fields}
        self._history.append((prompt, kept))
        return reply


def test_drawn_workloads(tmp_path):
    """No decoder answers by itself, so a request may fail while its servers differ."""
    weights = [default_model(seed=seed, **MODEL) for seed in (0, 1)]
    layers = [f"model.layers.{n}" for n in range(MODEL["num_hidden_layers"])]
    adapters = [write_adapter(tmp_path / str(n), layers, 64, 128, n) for n in (0, 1)]
    cluster = sglang_cluster(
        flags=WITH_ADAPTERS,
        model=str(weights[0]),
        max_retries=2,
        kv_cache_config={"max_tokens": 3072, "tokens_per_block": 16},
        cache_transceiver_config={"kv_transfer_timeout_ms": 60_000},
        context_servers=BY_CACHE,
        generation_servers=BY_CACHE,
    )
    with with_plain_server(cluster) as plain:
        seed = int(os.environ.get("KVRELAY_TEST_SEED", 0))
        workload = SglangWorkload(cluster, seed, weights, adapters)
        workload.run(130)
        cluster.wait_clean()
        served = [answer for answer in workload.answers if not answer.reply.error]
        gaps = compare(served, plain, weights, adapters)

    failed = [answer for answer in workload.answers if answer.reply.error]
    print(len(served), "served, with at most", max(gaps), "between log probabilities")
    print(workload.drawn, Counter((a.during, str(a.reply.error)[:150]) for a in failed))
    assert max(gaps) <= ROUNDING
    assert {answer.during for answer in failed} <= {"_roll_out", "_swap_adapter"}
    assert len(failed) < len(served) / 3


def compare(answers, plain, weights, adapters):
    """For each answer, its distance from the nearest that the plain server could have given."""
    gaps = [math.inf] * len(answers)
    for index, folder in enumerate(adapters):
        load_adapter(plain, f"adapter {index}", folder).ok()
    for index, folder in enumerate(weights):
        update(plain, folder)
        for number, answer in enumerate(answers):
            for world in answer.worlds:
                has_adapter = world.adapter is not None or "model" not in answer.fields
                if world.weights == index and has_adapter and gaps[number] > ROUNDING:
                    reference = ask(plain, answer.prompt, answer.fields, f"adapter {world.adapter}")
                    gaps[number] = min(gaps[number], distance(answer, reference.ok()))
    return gaps
