"""A hand-off between vLLM servers never leaks, hangs or corrupts."""

import time

import pytest

from kvrelay.testing import wait_until
from tests.vllm.servers import TIMEOUT, computed_tokens, fresh_prompt, rotate, usage


def counted(server, kind):
    return server.stats()["transfers"][kind]


def wait_for_lease(ctx):
    wait_until(lambda: ctx.stats()["blocks"]["held"] and usage(ctx), "ctx to hold a lease")


def test_an_uncollected_hand_off_is_freed_at_its_timeout_with_no_other_traffic(cluster):
    ctx = cluster.ctx[0]
    timed_out = counted(ctx, "timed_out")

    cluster.context_only(fresh_prompt(100))
    prefilled = time.monotonic()

    wait_for_lease(ctx)
    wait_until(lambda: usage(ctx) == 0, "vLLM to free the blocks")
    assert TIMEOUT - 1 < time.monotonic() - prefilled < TIMEOUT + 1
    assert counted(ctx, "timed_out") == timed_out + 1


@pytest.mark.parametrize("point", ["coordinator.handoff", "gen.pull", "ctx.chunk"])
def test_a_client_that_leaves_frees_the_blocks_at_once(cluster, point):
    ctx, gen = cluster.ctx[0], cluster.gen[0]
    cancelled = counted(ctx, "cancelled")
    cluster.inject(point, "delay", ms=60_000)
    call = cluster.coordinator.send(fresh_prompt(100))
    wait_for_lease(ctx)
    wait_until(lambda: cluster.fired(point))

    call.disconnect()

    wait_until(lambda: usage(ctx) == usage(gen) == 0, "vLLM to free the blocks", TIMEOUT / 2)
    assert counted(ctx, "cancelled") == cancelled + 1


def test_a_request_that_only_the_decoder_refuses_frees_the_blocks_at_once(cluster):
    cancelled = counted(cluster.ctx[0], "cancelled")

    reply = cluster.complete(fresh_prompt(100), max_tokens=5000)

    assert reply.status == 400
    assert "1024" in reply.error["message"]
    cluster.wait_clean()
    assert counted(cluster.ctx[0], "cancelled") == cancelled + 1


@pytest.mark.parametrize(
    ("point", "action", "status", "code"),
    [
        ("ctx.send", "drop", 504, "kv_transfer_timeout"),
        ("ctx.commit", "drop", 504, "kv_transfer_timeout"),
        ("ctx.chunk", "error", 502, "kv_transfer_failed"),
    ],
)
def test_a_lost_transfer_fails_or_is_recomputed_as_configured(cluster, point, action, status, code):
    prompt, recomputing = fresh_prompt(100), cluster.gen[1]
    cluster.inject(point, action)

    failed = cluster.complete(prompt)
    assert (failed.status, failed.code) == (status, code)

    rotate(cluster, cluster.ctx[0], recomputing)
    prefilled = recomputing.stats()["tokens"]["prefilled"]
    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
    assert recomputing.stats()["tokens"]["prefilled"] - prefilled == 100

    # Nothing of the failed load may have entered the prefix cache.
    assert cluster.gen[0].complete(prompt).tokens == cluster.reference(prompt).tokens


def test_a_ticket_works_once_and_only_for_its_prompt(cluster):
    prompt, other = fresh_prompt(100), fresh_prompt(100)
    ticket = cluster.context_only(prompt)

    assert cluster.generation_only(other, ticket).status == 500
    assert cluster.generation_only(prompt, ticket, cache_salt="another").status == 500
    assert cluster.generation_only(prompt, ticket).tokens == cluster.reference(prompt).tokens
    assert cluster.generation_only(prompt, ticket).status == 500


def test_an_expired_ticket_gives_no_answer_from_its_reused_blocks(cluster):
    prompt, (strict, recomputing) = fresh_prompt(100), cluster.gen
    ticket = cluster.context_only(prompt)
    cluster.wait_clean()
    for _ in range(9):  # more than the pool holds
        cluster.reference(fresh_prompt(1000), max_tokens=1)
    computed = computed_tokens(recomputing)

    assert cluster.generation_only(prompt, ticket, on=strict).status == 500
    again = cluster.generation_only(prompt, ticket, on=recomputing)

    assert again.tokens == cluster.reference(prompt).tokens
    assert computed_tokens(recomputing) > computed


@pytest.mark.parametrize(
    "change", [{"transfer_id": "made-up"}, {"signature": ""}, {"port": "x"}, {"epoch": None}]
)
def test_an_altered_ticket_is_refused_and_counted(cluster, change):
    prompt, gen = fresh_prompt(40), cluster.gen[0]
    ticket, failed = cluster.context_only(prompt), counted(gen, "failed")

    assert cluster.generation_only(prompt, ticket | change).status == 500

    assert counted(gen, "failed") == failed + 1
    assert cluster.generation_only(prompt, ticket).status == 200


@pytest.mark.parametrize("role", ["ctx", "gen"])
def test_a_server_is_killed_mid_transfer_and_replaced(cluster, role):
    victim, survivor = (cluster.ctx[0], cluster.gen[0])[:: 1 if role == "ctx" else -1]
    prompt, pid = fresh_prompt(100), survivor.pid
    cluster.inject("ctx.chunk", "delay", ms=60_000, count=1)
    call = cluster.coordinator.send(prompt)
    wait_until(lambda: cluster.fired("ctx.chunk"))

    victim.kill()

    assert call.reply().code == "kv_transfer_failed"
    wait_until(lambda: survivor.is_clean() and usage(survivor) == 0, "the survivor's blocks")
    victim.restart()
    cluster.wait_in_rotation(victim)
    assert cluster.complete(prompt).tokens == cluster.reference(prompt).tokens
    assert survivor.pid == pid
    assert survivor.running
