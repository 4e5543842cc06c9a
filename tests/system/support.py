import itertools
import random
from concurrent.futures import ThreadPoolExecutor

from kvrelay.testing import wait_until

_seeds = itertools.count()


def fresh_prompt(length):
    """No two share a first block, so each is prefilled and transferred whole."""
    seed = next(_seeds)
    return [seed % 256, seed // 256 % 256, *random.Random(seed).choices(range(256), k=length)][
        :length
    ]


def timeout_ms(milliseconds, **others):
    return {"cache_transceiver_config": {"kv_transfer_timeout_ms": milliseconds, **others}}


def pool(tokens, block=16):
    return {"kv_cache_config": {"max_tokens": tokens, "tokens_per_block": block}}


def held(worker):
    return worker.stats()["blocks"]["held"]


def count(worker, outcome):
    return worker.stats()["transfers"][outcome]


def assert_recovered(cluster):
    """How every scenario ends: all workers clean, and a fresh request served by a hand-off."""
    cluster.clear_faults()
    cluster.wait_clean()
    cluster.wait_ready()
    prompt = fresh_prompt(70)
    reply = cluster.complete(prompt, return_timings=True)
    assert reply.tokens == cluster.reference(prompt).tokens
    assert reply.body["choices"][0]["timings"]["transfer_bytes"] > 0


def references(cluster, prompts):
    with ThreadPoolExecutor(8) as threads:
        return [reply.tokens for reply in threads.map(cluster.reference, prompts)]


def stall_mid_transfer(cluster, prompt, action="drop", **rule):
    """Send a request and stop its transfer after the first block. Returns the call, ctx and gen."""
    request_id = f"stalled-{next(_seeds)}"
    cluster.inject("ctx.chunk", action, request_id=request_id, count=1, **rule)
    call = cluster.coordinator.send(prompt, request_id=request_id)

    def sender():
        ours = (ctx for ctx in cluster.ctx if ctx.running)
        rules = ((ctx, rule) for ctx in ours for rule in ctx.faults())
        return next((c for c, r in rules if r["request_id"] == request_id and r["fired"]), None)

    ctx = wait_until(sender, "the transfer to stall")
    for other in cluster.servers_at("ctx.chunk"):
        other.delete(f"/faults?request_id={request_id}").ok()  # or it would stall a retry too
    (gen,) = (g for g in cluster.gen if any(t["request_id"] == request_id for t in g.transfers()))
    return call, ctx, gen


def generation_leg(ticket):
    return {"disaggregated_params": {**ticket, "request_type": "generation_only"}}
