"""With a spare worker of each role, a client never notices a fault."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.testing import wait_until
from tests.system.support import (
    count,
    fresh_prompt,
    generation_leg,
    references,
    stall_mid_transfer,
    timeout_ms,
)

pytestmark = pytest.mark.kvrelay(ctx=2, gen=2, max_retries=2, **timeout_ms(2500))


def state(cluster, worker):
    return next(m["state"] for m in cluster.members() if worker.url.endswith(m["url"]))


def assert_pair_works(cluster, ctx, gen):
    prompt = fresh_prompt(200)
    reply = cluster.generation_only(prompt, cluster.context_only(prompt, on=ctx), on=gen)
    assert reply.tokens == cluster.reference(prompt).tokens


def test_dropping_one_of_32_transfers_touches_no_other(cluster):
    prompts = [fresh_prompt(100) for _ in range(32)]
    expected = references(cluster, prompts)
    dropped, _, _ = stall_mid_transfer(cluster, prompts[0])
    others = [cluster.coordinator.send(prompt) for prompt in prompts[1:]]
    replies = [call.reply() for call in (dropped, *others)]
    assert [reply.tokens for reply in replies] == expected
    assert [reply.attempts for reply in replies] == [2] + [1] * 31


def test_a_frozen_gen_holds_up_no_other_and_returns_by_itself(cluster):
    (ctx, _), (frozen, other) = cluster.ctx, cluster.gen
    prompts = [fresh_prompt(1000) for _ in range(4)]
    tickets = [cluster.context_only(prompt) for prompt in prompts]
    ctx.inject("ctx.send", "delay", ms=300, count=len(prompts))
    calls = [frozen.send(p, **generation_leg(t)) for p, t in zip(prompts, tickets, strict=True)]
    wait_until(lambda: cluster.fired("ctx.send") == len(prompts))
    frozen.freeze()

    def hand_off_to_the_other():
        assert_pair_works(cluster, ctx, other)
        return state(cluster, frozen) == "down"

    wait_until(hand_off_to_the_other, "the frozen gen to leave the rotation")
    wait_until(ctx.is_clean)
    assert cluster.complete(fresh_prompt(50)).ok().attempts == 1
    frozen.thaw()
    cluster.wait_in_rotation(frozen)
    for call in calls:
        call.reply()


@pytest.mark.parametrize("role", ["ctx", "gen"])
def test_a_worker_killed_mid_transfer_is_replaced_and_its_peer_serves_on(cluster, role):
    prompt = fresh_prompt(200)
    call, ctx, gen = stall_mid_transfer(cluster, prompt)
    victim, survivor = (ctx, gen) if role == "ctx" else (gen, ctx)
    pid = survivor.pid
    victim.kill()
    reply = call.reply()
    victim.restart()
    assert (reply.tokens, reply.attempts) == (cluster.reference(prompt).tokens, 2)

    assert_pair_works(cluster, ctx, gen)
    victim.restart()  # idle, this time
    assert_pair_works(cluster, ctx, gen)
    assert (survivor.pid, survivor.running) == (pid, True)


def test_a_stream_goes_on_when_its_gen_dies(cluster):
    prompt = fresh_prompt(100)
    expected = cluster.reference(prompt, max_tokens=30)
    cluster.inject("gen.decode", "delay", ms=100)
    call = cluster.coordinator.send(prompt, max_tokens=30, stream=True)
    events = call.events()
    for _ in range(3):
        next(events)
    (victim,) = (gen for gen in cluster.gen if not gen.is_clean())
    victim.kill()
    cluster.clear_faults()
    reply = call.reply()
    assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
    victim.restart()


def test_a_drained_worker_gets_nothing_until_it_is_back(cluster):
    drained = cluster.gen[0]
    drained.post("/drain").ok()
    wait_until(lambda: state(cluster, drained) == "draining")
    before = count(drained, "completed")
    for _ in range(4):
        assert cluster.complete(fresh_prompt(50)).ok().attempts == 1
    assert count(drained, "completed") == before
    drained.delete("/drain").ok()
    wait_until(lambda: cluster.complete(fresh_prompt(50)) and count(drained, "completed") > before)


def test_a_rolling_restart_under_load_fails_no_request(cluster):
    prompts = [fresh_prompt(100) for _ in range(4)]
    expected = references(cluster, prompts)
    cluster.coordinator.restart(max_retries=0)  # a retry must not be what saves a request
    cluster.wait_ready()
    done = threading.Event()

    def client(index):
        sent = 0
        while not done.wait(0.05):  # which leaves the restarts some of the cores
            sent += 1
            fields = {"stream": bool(index % 2), "cache_salt": str(sent)}
            assert cluster.complete(prompts[index], **fields).tokens == expected[index]
        return sent

    with ThreadPoolExecutor() as threads:
        clients = [threads.submit(client, index) for index in range(len(prompts))]
        try:
            for worker in cluster.workers:
                assert worker.terminate() == 0
                worker.restart()
                cluster.wait_in_rotation(worker)
        finally:
            done.set()
    assert all(client.result() > 1 for client in clients)
    cluster.coordinator.restart(max_retries=2)


def test_sigterm_in_mid_transfer_finishes_the_request_and_exits_0(cluster):
    prompt = fresh_prompt(200)
    expected = cluster.reference(prompt).tokens
    call, ctx, gen = stall_mid_transfer(cluster, prompt, "delay", ms=700)
    servers = cluster.coordinator, ctx, gen
    for server in servers:
        server.signal(signal.SIGTERM)
    reply = call.reply()
    assert (reply.tokens, reply.attempts) == (expected, 1)
    assert [server.wait_exit() for server in servers] == [0, 0, 0]
    assert "Traceback" not in cluster.logs()
    cluster.start()
