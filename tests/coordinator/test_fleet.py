import asyncio
import subprocess
import sys

import pytest
from msgspec.structs import replace

from tests.coordinator.stage import LAYOUT, hang, until

OTHERS = {
    "protocol version differs: 2 and 1": {"protocol": 2},
    "model differs: 'other' and 'weights'": {"model": "other"},
    "dtype differs: 'float16' and 'float32'": {
        "model": "other",
        "layout": replace(LAYOUT, dtype="float16"),
    },
}


@pytest.mark.parametrize("difference", OTHERS)
async def test_a_mismatched_worker_is_named_and_the_others_serve(stage, difference):
    await stage.start(gen=[OTHERS[difference], {"layout": replace(LAYOUT, tokens_per_block=16)}])
    odd, matching = stage.gen
    assert [(await stage.complete()).status for _ in range(3)] == [200] * 3
    assert not odd.jobs
    assert difference in (await stage.member(odd))["problem"]

    await matching.die()
    await stage.sees(matching, "down")
    refused = await stage.complete()
    assert refused.status == 503
    assert difference.partition(":")[0] in refused.error["message"]


async def test_two_versions_serve_side_by_side(stage):
    await stage.start(ctx=[{}, {"protocol": 2}], gen=[{"protocol": 2}, {}])
    for _ in range(4):
        await stage.complete()
    for ctx, gen in zip(stage.ctx, reversed(stage.gen), strict=True):
        assert [job.leg.ticket.port for job in gen.jobs] == [ctx.port] * 2


async def test_a_dead_worker_leaves_and_returns(stage):
    await stage.start()
    await stage.gen[0].die()
    await stage.sees(stage.gen[0], "down")
    assert (await stage.get("/health"))["error"]["message"] == "no live gen worker"
    assert (await stage.complete()).status == 503
    assert not stage.ctx[0].jobs
    await stage.gen[0].start()
    await stage.sees(stage.gen[0], "serving")
    assert (await stage.complete()).status == 200


async def test_a_frozen_workers_legs_move_on_long_before_the_transfer_timeout(stage):
    await stage.start(gen=[{}, {}], worker_timeout_ms=1000)
    frozen = stage.gen[0]
    frozen.script[0], frozen.silent = hang, True
    async with asyncio.timeout(30):
        answer = await stage.complete()
    assert (answer.status, answer.attempts) == (200, 2)
    assert (await stage.member(frozen))["state"] == "down"
    frozen.silent = False
    await stage.sees(frozen, "serving")


async def test_a_ctx_that_starts_to_drain_in_mid_prefill_still_hands_off(stage):
    await stage.start(max_retries=0)
    [ctx] = stage.ctx

    async def drain(job):
        ctx.become(state="draining")
        await stage.sees(ctx, "draining")

    ctx.script[0] = drain
    assert (await stage.complete()).status == 200
    assert (await stage.complete()).status == 503


async def test_routing_without_events_is_visibly_degraded(stage):
    await stage.start(
        ctx=[{"cached": list(range(8))}], context_servers={"router": {"type": "kv_cache_aware"}}
    )
    [ctx] = stage.ctx
    assert (await stage.member(ctx))["indexed_blocks"] == 2
    assert not (await stage.get("/cluster_info"))["routing"]["ctx"]["degraded"]
    await ctx.die()
    await stage.sees(ctx, "down")
    ctx.hash_version += 1
    await ctx.start()
    await stage.sees(ctx, "serving")
    assert (await stage.get("/cluster_info"))["routing"]["ctx"]["degraded"]
    assert "hash version" in (await stage.member(ctx))["degraded"]
    assert (await stage.complete()).status == 200


async def test_a_worker_listed_under_the_wrong_role_is_not_used(stage):
    await stage.start()
    stage.gen[0].become(role="ctx")
    await stage.sees(stage.gen[0], "down")
    assert "listed as a gen" in (await stage.member(stage.gen[0]))["problem"]


async def test_a_stopping_coordinator_finishes_what_is_open(stage):
    await stage.start(drain_timeout_ms=60_000)
    go_on = asyncio.Event()
    stage.gen[0].script[1] = lambda job: go_on.wait()
    open_request = asyncio.create_task(stage.complete(stream=True))
    await until(lambda: stage.gen[0].jobs)
    stage.stop.set()
    assert "stopping" in (await stage.get("/health"))["error"]["message"]
    assert (await stage.complete()).status == 503
    go_on.set()
    assert len((await open_request).tokens) == 4
    await stage.running


def test_a_coordinator_needs_neither_torch_nor_a_tokenizer():
    heavy = "{'torch', 'transformers'}"
    program = f"import sys, kvrelay.coordinator; assert not {heavy} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", program], check=True)
