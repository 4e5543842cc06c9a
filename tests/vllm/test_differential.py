"""Drawn workloads get one plain server's log probabilities, whatever changes while they run.

Tokens alone would miss a misplaced block in a long prompt. KVRELAY_TEST_SEED picks the draws.
"""

import math
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.testing import default_model
from tests.vllm.servers import DEVICE, loaded_tokens, metric, pair, with_plain_server
from tests.vllm.updates import WITH_ADAPTERS, WITH_YARN, load_adapter, update, write_adapter
from tests.vllm.workloads import SCORES, Workload

# The most by which rounding moves a log probability. It depends on how a prompt is cut into steps.
if DEVICE == "cpu":
    DTYPE, ROUNDING, SCALE, LONG_RUN = "float32", 0.002, 1, 2000
    MODEL = {"num_hidden_layers": 3, "hidden_size": 64, "head_dim": 64}
else:
    DTYPE, ROUNDING, SCALE, LONG_RUN = "float16", 0.05, 4, 1000
    MODEL = {"num_hidden_layers": 16, "hidden_size": 1024, "head_dim": 128}
    MODEL |= {"initializer_range": 0.03}

RUNS = {"short": (1, 130), "medium": (2, 300), "long": (2, LONG_RUN)}  # servers of a role, requests
RUNS["flexible"] = RUNS["medium"]
FLEXIBLE = {"roles": "flexible", "gap_ms": 20}  # without that target, few prompts would be split


@pytest.mark.timeout(5400)
@pytest.mark.usefixtures("shared_card")
@pytest.mark.parametrize("run", RUNS)
def test_drawn_workloads(run, tmp_path):
    count, requests = RUNS[run]
    weights = [default_model(seed=seed, **MODEL) for seed in (0, 1)]
    layers = [f"model.layers.{n}" for n in range(MODEL["num_hidden_layers"])]
    shape = MODEL["hidden_size"], 2 * MODEL["head_dim"]
    deviation = 0.3 if DEVICE == "cpu" else 0.08
    adapters = [write_adapter(tmp_path / str(n), layers, *shape, n, deviation) for n in (0, 1)]
    own = {"engine_args": [*WITH_ADAPTERS]}
    misfit = {"engine_args": [*WITH_ADAPTERS, WITH_YARN]}  # it must never answer
    cluster = pair(
        own,
        own,
        count,
        more_gens=[misfit] * (count - 1),
        cache_bytes=512 << 20,
        model=str(weights[0]),
        served_model_name="base",
        dtype=DTYPE,
        max_seq_len=1024 * SCALE,
        max_num_tokens=1024 * SCALE,
        max_retries=2,
        kv_cache_config={"max_tokens": 2048 * SCALE},
        cache_transceiver_config={"kv_transfer_timeout_ms": 60_000},
        context_servers={"router": {"type": "kv_cache_aware", "enable_prefix_pulls": "always"}},
        **FLEXIBLE if run == "flexible" else {},
    )
    with with_plain_server(cluster) as plain:
        seed = int(os.environ.get("KVRELAY_TEST_SEED", 0))
        workload = Workload(cluster, seed, weights, adapters, SCALE)
        workload.run(requests)
        cluster.wait_clean()
        gaps = compare(workload.answers, plain, weights, adapters)
        facts = describe(cluster, workload, gaps)

    print(facts)
    wrong = [(a, gap) for a, gap in zip(workload.answers, gaps, strict=True) if gap > ROUNDING]
    kinds = Counter(f"{a.shape} during {a.during.lstrip('_')}" for a, _ in wrong)
    errors = {str(a.reply.error) for a, _ in wrong if a.reply.error}
    assert not wrong, f"{len(wrong)} answers differ: {dict(kinds)} {errors or ''}"
    assert facts["share of prompt tokens that were handed off"] > (
        0.05 if run == "flexible" else 0.25
    )


def compare(answers, plain, weights, adapters):
    """For each answer, its distance from the nearest that the plain server could have given."""
    gaps = [math.inf] * len(answers)

    def measure(number, world):
        answer = answers[number]
        fields = {name: value for name, value in answer.fields.items() if name != "stream"}
        if "model" in fields:
            fields["model"] = f"adapter {world.adapter}"
        if gaps[number] > ROUNDING:
            reference = plain.complete(answer.prompt, **SCORES | fields)
            gaps[number] = min(gaps[number], distance(answer, reference))

    for index, folder in enumerate(adapters):
        load_adapter(plain, f"adapter {index}", folder)
    for index, folder in enumerate(weights):
        update(plain, folder)
        jobs = [(n, w) for n, a in enumerate(answers) for w in a.worlds if w.weights == index]
        with ThreadPoolExecutor(12) as threads:
            list(threads.map(lambda job: measure(*job), jobs))
    return gaps


def distance(answer, reference):
    """The largest difference of a log probability, as far as the two chose the same tokens."""
    reply = answer.reply
    if reply.error or reference.error:
        return 0 if reply.status == reference.status == 404 else math.inf
    is_cut = answer.may_abort and reply.finish_reason == "abort"
    if len(reply.tokens) != len(reference.tokens) and not is_cut:
        return math.inf
    worst = 0
    steps = zip(
        reply.tokens, reference.tokens, likeliest(reply), likeliest(reference), strict=False
    )
    for our_token, their_token, ours, theirs in steps:
        for one, other in (ours, theirs), (theirs, ours):
            floor = min(other.values())  # a token that is not listed is at most this likely
            for token, score in one.items():
                worst = max(worst, abs(score - other[token]) if token in other else score - floor)
        if our_token != their_token:  # at a tie, or else `worst` shows it
            break
    return worst


def likeliest(reply):
    """For each token of the answer, the likeliest candidates and their log probabilities."""
    parts = [part for part in (reply.body, *reply.events) if isinstance(part, dict)]
    scores = [choice["logprobs"] for part in parts for choice in part["choices"]]
    tops = [top for each in scores if each for top in each["top_logprobs"]]
    assert len(tops) == len(reply.tokens)
    return tops


def describe(cluster, workload, gaps):
    """What the run came to, which shows that it reached what it is meant to."""
    answers, right = workload.answers, sorted(gap for gap in gaps if gap <= ROUNDING)
    served = [answer for answer in answers if not answer.reply.error]
    loaded = sum(map(loaded_tokens, cluster.gen)) / sum(len(answer.prompt) for answer in served)
    return {
        "requests": len(answers),
        "unknown adapter": len(answers) - len(served),
        "retried": sum(answer.reply.attempts > 1 for answer in served),
        "aborted by a pause": sum(answer.reply.finish_reason == "abort" for answer in served),
        "median and largest rounding": (right[len(right) // 2], right[-1]) if right else None,
        "least differences beyond it": sorted(gap for gap in gaps if gap > ROUNDING)[:5],
        "share of prompt tokens that were handed off": round(loaded, 2),
        "tokens pulled": sum(ctx.stats()["tokens"]["pulled"] for ctx in cluster.ctx),
        "preemptions": sum(metric(server, "num_preemptions_total") for server in cluster.workers),
        "rounds": {name.lstrip("_"): count for name, count in workload.drawn.items()},
    }
