"""Streams outlive their decoders, which are drained, stopped and killed at random points."""

import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.testing import wait_until
from tests.vllm.kinds import ROUNDING, content_of
from tests.vllm.servers import DEVICE, fresh_prompt, kvrelay, pair, rotate, usage

pytestmark = pytest.mark.usefixtures("shared_card")
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOP_K, TOKENS = 4, 700
COUNTED = {"return_token_ids": True, "stream_options": {"include_usage": True}}


@pytest.fixture(scope="module")
def running():
    settings = {"dtype": "float32", "max_batch_size": 32, "max_retries": 3, "max_num_tokens": 1024}
    settings |= {"perf_metrics_max_requests": 1000}
    cached = {"router": {"type": "kv_cache_aware"}}
    pool = {"max_tokens": 32768} if DEVICE == "cpu" else {}
    with pair(
        more_gens=[{}],
        cache_bytes=512 << 20,
        served_model_name="base",
        context_servers=cached,
        kv_cache_config=pool,
        **settings,
    ) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    running.clear_faults()
    running.wait_clean()
    wait_until(lambda: not any(map(usage, running.workers)), "vLLM's cache usage to be 0")


def moves(cluster, outcome):
    families = text_string_to_metric_families(cluster.coordinator.get("/metrics").ok().body)
    samples = [s for family in families for s in family.samples if s.name.endswith("moves_total")]
    return sum(s.value for s in samples if s.labels["outcome"] == outcome)


def command(cluster, *arguments):
    return kvrelay(*arguments, "--url", cluster.url)


def address(server):
    return server.url.removeprefix("http://")


def begin(cluster, bodies, on):
    """Returns the calls once each has had some of its answer from `on`, and both gens serve."""
    rotate(cluster, *cluster.ctx, on)
    calls = [cluster.coordinator.call("POST", path, body, timeout=300) for path, body in bodies]
    for call in calls:
        events = call.events()
        for _ in range(4):
            next(events)
    rotate(cluster, *cluster.workers)
    return calls


def long_stream(path=COMPLETIONS, **fields):
    text = bytes(fresh_prompt(random.randrange(40, 200))).decode()
    body = {"model": "base", "stream": True, "ignore_eos": True, "temperature": 0}
    if path == "/v1/responses":
        return path, body | {"input": text, "max_output_tokens": TOKENS} | fields
    prompt = {"prompt": text} if path == COMPLETIONS else {"messages": [user(text)]}
    return path, body | prompt | {"max_tokens": TOKENS} | fields


def user(text):
    return {"role": "user", "content": text}


def test_a_drain_moves_greedy_streams_with_their_kv_and_they_equal_the_unbroken_ones(cluster):
    old, new = cluster.gen
    bodies = [long_stream(path, **COUNTED) for path in [COMPLETIONS, CHAT] * 2]
    bodies += [long_stream("/v1/responses")] * 2 * (DEVICE == "cpu")
    before, computed = moves(cluster, "pulled"), new.stats()["tokens"]["prefilled"]
    calls = begin(cluster, bodies, on=old)

    old.post("/drain").ok()

    replies = [call.reply().ok() for call in calls]
    assert moves(cluster, "pulled") - before == len(bodies)
    assert new.stats()["tokens"]["prefilled"] - computed <= 32 * len(bodies)  # a block of each
    for (path, body), reply in zip(bodies, replies, strict=True):
        check_greedy(new, path, body, reply)


def test_a_stream_stays_if_its_move_fails(cluster):
    old, new = cluster.gen
    before, body = moves(cluster, "failed"), long_stream(**COUNTED)
    [call] = begin(cluster, [body], on=old)
    old.inject("ctx.send", "error")

    old.post("/drain").ok()

    check_greedy(new, *body, call.reply().ok())
    assert moves(cluster, "failed") > before


def test_the_commands_drain_a_decoder_empty_its_cache_and_put_it_back(cluster):
    old, _ = cluster.gen
    calls = begin(cluster, [long_stream(temperature=1) for _ in range(4)], on=old)

    assert command(cluster, "drain", address(old))[-1].endswith("is empty")

    assert old.is_clean()
    assert old.stats()["blocks"]["cached"]
    assert command(cluster, "reset-cache", address(old)) == [f"{address(old)}: emptied"]
    wait_until(lambda: not old.stats()["blocks"]["cached"], "the cache to be empty")
    command(cluster, "drain", address(old), "--undo")
    assert {member["state"] for member in cluster.members()} == {"serving"}
    assert [call.reply().ok().finish_reason for call in calls] == ["length"] * 4


def check_greedy(server, path, body, reply):
    if DEVICE == "cpu":
        unbroken = server.post(path, body, timeout=300).ok()
        assert content_of(reply) == content_of(unbroken)
    else:  # where a long answer meets ties, which another batch rounds otherwise
        check_sampled(server, reply, top_k=1)


def check_sampled(scorer, reply, top_k=TOP_K):
    """Each token is among the `top_k` likeliest after those before it, and the text is theirs."""
    first = reply.events[0]
    prompt = first.get("prompt_token_ids") or first["choices"][0]["prompt_token_ids"]
    assert len(reply.tokens) == reply.events[-2]["usage"]["completion_tokens"] == TOKENS
    whole = {"prompt": prompt + reply.tokens, "max_tokens": 1, "prompt_logprobs": top_k}
    [choice] = scorer.post(COMPLETIONS, whole, timeout=300).ok().body["choices"]
    for token, scores in zip(reply.tokens, choice["prompt_logprobs"][len(prompt) :], strict=True):
        least = min(score["logprob"] for score in scores.values() if score["rank"] <= top_k)
        assert scores[str(token)]["logprob"] >= least - ROUNDING
    text = bytes(token for token in reply.tokens if token < 256).decode(errors="replace")
    assert reply.text.replace("\ufffd", "") == text.replace("\ufffd", "")


def test_200_sampled_streams_survive_drains_sigterms_and_kills(cluster):
    rng, replies = random.Random(0), []
    sampled = {"temperature": 1.5, "top_k": TOP_K} | COUNTED
    moved = moves(cluster, "pulled")
    for number, fault in enumerate(["drain"] * 4 + ["kill", "drain", "SIGTERM", "kill"]):
        old = cluster.gen[number % 2]
        bodies = [long_stream(rng.choice([CHAT, COMPLETIONS]), **sampled) for _ in range(25)]
        calls = begin(cluster, bodies, on=old)
        with ThreadPoolExecutor(len(calls)) as threads:
            reading = [threads.submit(call.reply) for call in calls]
            time.sleep(rng.uniform(0, 0.5))
            if fault == "drain":
                old.post("/drain").ok()
            elif fault == "kill":
                old.kill()
            else:
                old.signal(signal.SIGTERM)
            replies += [each.result().ok() for each in reading]
        if fault != "drain":
            old.wait_exit(120)
            old.restart()
            cluster.wait_ready()
    timelines = cluster.coordinator.get("/perf_metrics").ok().body
    resumed = sum(timeline["attempts"] > 1 for timeline in timelines)
    moved = moves(cluster, "pulled") - moved
    print(f"of {len(replies)} streams, {moved:.0f} were moved and {resumed} resumed")
    assert (moved >= 100, resumed >= 40) == (True, True)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda reply: check_sampled(cluster.gen[0], reply), replies))
