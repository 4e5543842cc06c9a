"""When nobody can tell a worker that a hand-off is over, its timeout does."""

import time

import pytest

from kvrelay.launch import launcher
from kvrelay.testing import wait_until
from tests.system.support import (
    count,
    fresh_prompt,
    generation_leg,
    held,
    pool,
    stall_mid_transfer,
    timeout_ms,
)

T = 1.0
BLOCKS = 32

pytestmark = pytest.mark.kvrelay(
    max_retries=0,
    worker_timeout_ms=30_000,  # so that only the workers' own clocks can end anything
    generation_servers={"max_batch_size": 2},
    **timeout_ms(1000, max_lease_ms=120_000),
    **pool(16 * BLOCKS),
)


def lease_and_leave(cluster, prompts):
    """Nothing is sent while the leases run out, not even /stats: only a timer can end them."""
    (ctx,) = cluster.ctx
    before, start = count(ctx, "timed_out"), time.monotonic()
    tickets = [cluster.context_only(prompt) for prompt in prompts]
    leased = time.monotonic()
    blocks = held(ctx)
    if time.monotonic() < start + T:  # a busy machine may have let the first run out already
        assert blocks == sum(len(prompt) // 16 for prompt in prompts)
    time.sleep(max(0, leased + T + 0.25 - time.monotonic()))
    stats = ctx.stats()
    assert stats["blocks"]["free"] + stats["blocks"]["cached"] == stats["blocks"]["total"] == BLOCKS
    assert stats["transfers"]["timed_out"] == before + len(prompts)
    return tickets


def test_an_uncollected_lease_is_freed_at_the_timeout_and_its_ticket_is_dead(cluster):
    prompt = fresh_prompt(96)
    (ticket,) = lease_and_leave(cluster, [prompt])
    before = count(cluster.gen[0], "timed_out")
    reply = cluster.generation_only(prompt, ticket)
    assert (reply.status, reply.code) == (504, "kv_transfer_timeout")
    assert count(cluster.gen[0], "timed_out") == before + 1


def test_a_pool_full_of_uncollected_leases_empties_every_time(cluster):
    for _ in range(5):
        lease_and_leave(cluster, [fresh_prompt(16 * BLOCKS // 4) for _ in range(4)])


def test_a_request_waits_for_a_full_pool_to_time_out(cluster):
    before = count(cluster.ctx[0], "timed_out")
    cluster.context_only(fresh_prompt(16 * BLOCKS))
    cluster.complete(fresh_prompt(100)).ok()
    assert count(cluster.ctx[0], "timed_out") == before + 1


@pytest.mark.parametrize("point", ["ctx.send", "ctx.commit"])
def test_gen_times_out_when_ctx_says_nothing(cluster, point):
    (gen,) = cluster.gen
    before = count(gen, "timed_out")
    cluster.inject(point, "drop", count=1)
    start = time.monotonic()
    reply = cluster.complete(fresh_prompt(100))
    assert time.monotonic() - start >= T
    assert (reply.status, reply.code) == (504, "kv_transfer_timeout")
    assert (held(gen), count(gen, "timed_out")) == (0, before + 1)


def test_gen_frees_its_blocks_at_the_timeout_when_ctx_freezes(cluster):
    call, ctx, gen = stall_mid_transfer(cluster, fresh_prompt(96))
    ctx.freeze()
    time.sleep(T + 0.25)
    assert gen.is_clean()
    ctx.thaw()
    assert call.reply().status == 504


def test_a_request_lost_between_its_legs_fails_clearly(cluster):
    before = count(cluster.ctx[0], "timed_out")
    cluster.inject("coordinator.handoff", "drop", count=1)
    reply = cluster.complete(fresh_prompt(100))
    assert (reply.status, reply.code) == (504, "kv_transfer_timeout")
    wait_until(lambda: count(cluster.ctx[0], "timed_out") == before + 1)


def test_queueing_on_gen_for_several_timeouts_fails_no_transfer(cluster):
    prompts = [fresh_prompt(40) for _ in range(6)]
    expected = [cluster.reference(prompt).tokens for prompt in prompts]
    before = [count(worker, "timed_out") for worker in cluster.workers]
    cluster.inject("gen.decode", "delay", ms=3000 * T, count=2)  # both of gen's seats
    calls = [cluster.coordinator.send(prompt, return_timings=True) for prompt in prompts]
    replies = [call.reply() for call in calls]
    assert [reply.tokens for reply in replies] == expected
    assert max(r.body["choices"][0]["timings"]["gen_queue_ms"] for r in replies) > 2000 * T
    assert [count(worker, "timed_out") for worker in cluster.workers] == before


def test_a_gen_frozen_past_the_timeout_never_uses_what_ctx_has_reused(cluster):
    (ctx,), (gen,) = cluster.ctx, cluster.gen
    prompt = fresh_prompt(400)
    ticket = cluster.context_only(prompt)
    # The rest of the sends go out while gen is frozen, and are still open when it thaws.
    cluster.inject("ctx.chunk", "delay", ms=500 * T, count=1)
    call = gen.send(prompt, **generation_leg(ticket))
    wait_until(lambda: cluster.fired("ctx.chunk") or ctx.is_clean())
    gen.freeze()
    wait_until(ctx.is_clean, "the lease to end")
    for _ in range(3):
        cluster.reference(fresh_prompt(400))
    gen.thaw()
    reply = call.reply()
    if reply.status == 200:  # a busy machine froze it too late
        assert reply.tokens == cluster.reference(prompt).tokens
    else:
        assert reply.code in ("kv_transfer_timeout", "kv_transfer_failed")


SKEWED_CLOCKS = """
import itertools, sys, time, uvloop
steps = itertools.cycle([3600, -7200, 0])
wall, monotonic, counter, loop = time.time, time.monotonic, time.perf_counter, uvloop.Loop.time
time.time = lambda: wall() + next(steps)
time.time_ns = lambda: int(time.time() * 1e9)
time.monotonic = lambda: monotonic() + {ahead}
time.perf_counter = lambda: counter() + {ahead}
uvloop.Loop.time = lambda self: loop(self) + {ahead}
from kvrelay.cli import main
main({arguments})
"""


def test_clocks_hours_apart_and_a_jumping_wall_clock_change_nothing(cluster, monkeypatch):
    fork, hours = launcher.fork, iter([1, 2])

    def skewed(_, arguments, **options):
        program = SKEWED_CLOCKS.format(ahead=3600 * next(hours), arguments=arguments)
        return fork("builtins:exec", program, {}, **options)

    with monkeypatch.context() as patch:
        patch.setattr(launcher, "fork", skewed)
        for worker in cluster.workers:
            worker.kill()
        cluster.start()
    prompt = fresh_prompt(96)
    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
    lease_and_leave(cluster, [fresh_prompt(96)])
