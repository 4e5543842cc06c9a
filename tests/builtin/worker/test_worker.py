"""A worker in the test's own process, where its memory and its parts are within reach."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from kvrelay.builtin.cache.manager import BlockManager
from kvrelay.builtin.engine.scheduler import Scheduler
from kvrelay.builtin.model.runner import Runner
from kvrelay.builtin.text.tokenizer import Tokenizer
from kvrelay.builtin.worker import handoff
from kvrelay.builtin.worker.worker import BuiltinWorker
from kvrelay.http.sockets import listen
from kvrelay.node.engine import Abilities
from kvrelay.testing import Server
from kvrelay.transfer import Receiver

pytestmark = pytest.mark.kvrelay(secure=False)

PROMPT = list(range(100))


@asynccontextmanager
async def worker_here(cluster, role):
    config = cluster.config.section(role)
    abilities = Abilities(config=config, roles=(role,), max_batch_size=config.max_batch_size)
    runner = Runner(config, sides=abilities.sides)
    worker = BuiltinWorker(cluster.config, abilities, Tokenizer(), runner, asyncio.to_thread)
    try:
        await worker.start(listener := listen(config, 0))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield worker, runner, Server(role, role, url, url)
    finally:
        assert await worker.shutdown()


async def test_one_corrupted_block_changes_the_answer(kvrelay_cluster):
    cluster = kvrelay_cluster

    def hand_off(corrupt):
        salt = f"corrupt: {corrupt}"
        ticket = cluster.context_only(PROMPT, on=ctx, cache_salt=salt)
        if corrupt:
            (lease,) = worker._node.transceivers.sender._protocol.leases.values()
            runner.pool.tensors[0].data[lease.tables[0].blocks[1]] *= -1
        return cluster.generation_only(PROMPT, ticket, cache_salt=salt).tokens

    async with worker_here(cluster, "ctx") as (worker, runner, ctx):
        intact, corrupted = [await asyncio.to_thread(hand_off, bad) for bad in (False, True)]
    assert intact == cluster.gen[0].complete(PROMPT).tokens != corrupted


async def test_shutdown_returns_leases_before_the_pool_and_can_be_repeated(kvrelay_cluster):
    async with worker_here(kvrelay_cluster, "ctx") as (worker, runner, ctx):
        await asyncio.to_thread(kvrelay_cluster.context_only, PROMPT, on=ctx)
        assert worker.counts().blocks["held"] == 4
        assert await worker.shutdown()
        assert (worker.counts().blocks["held"], runner.pool.tensors) == (0, [])
        assert not ctx.is_healthy()


async def test_health_fails_only_once_stuck_blocks_starve_the_pool(kvrelay_cluster, monkeypatch):
    async with worker_here(kvrelay_cluster, "gen") as (_, _, gen):
        for stuck, status in (3, 200), (128, 503):
            monkeypatch.setattr(Receiver, "stuck", stuck)
            assert (await asyncio.to_thread(gen.get, "/health")).status == status
            assert (await asyncio.to_thread(gen.stats))["stuck_blocks"] == stuck


class Panic(BaseException):
    """As a Rust library raises."""


def raising(error):
    def broken(*_, **__):
        raise error

    return broken


async def assert_has_failed(worker, server):
    assert "IndexError" in str(await asyncio.wait_for(worker.failure, 30))
    health = await asyncio.to_thread(server.get, "/health")
    assert (health.status, "IndexError" in health.error["message"]) == (503, True)
    assert (await asyncio.to_thread(server.complete, PROMPT)).status == 500


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (BlockManager, "reserve_incoming"),  # when the engine wakes
        (BlockManager, "advance"),  # in the transfer's callback
        (BlockManager, "grow"),  # while a step is planned
        (Scheduler, "finish"),  # after a step
        (BlockManager, "free"),  # and again while the engine stops
    ],
)
async def test_an_exception_in_the_engine_fails_the_worker_and_its_requests(
    kvrelay_cluster, monkeypatch, owner, method
):
    async with worker_here(kvrelay_cluster, "gen") as (worker, _, gen):
        monkeypatch.setattr(owner, method, raising(IndexError()))
        gen_leg = await asyncio.to_thread(hand_off_to, gen, kvrelay_cluster)
        await assert_has_failed(worker, gen)
        if method != "free":  # which comes after the last token
            assert (gen_leg.status, "IndexError" in gen_leg.error["message"]) == (500, True)
        if method not in ("free", "finish"):  # else the blocks go with the process
            assert await asyncio.to_thread(gen.is_clean)


def hand_off_to(gen, cluster):
    return cluster.generation_only(PROMPT, cluster.context_only(PROMPT), on=gen, timeout=30)


async def test_an_exception_in_a_background_task_fails_the_worker(kvrelay_cluster, monkeypatch):
    async def feed(*_):
        raise IndexError

    monkeypatch.setattr(handoff, "_feed", feed)
    leg = {"request_type": "context_only", "schedule_style": "generation_first"}
    async with worker_here(kvrelay_cluster, "ctx") as (worker, _, ctx):
        await asyncio.to_thread(ctx.inject, "ctx.prefill", "drop")
        await asyncio.to_thread(ctx.complete, PROMPT, disaggregated_params=leg)
        await assert_has_failed(worker, ctx)
    assert worker.counts().blocks["held"] == worker.counts().blocks["active"] == 0


async def test_an_exception_in_a_callback_fails_the_worker_but_a_connections_does_not(
    kvrelay_cluster,
):
    loop = asyncio.get_running_loop()
    async with worker_here(kvrelay_cluster, "gen") as (worker, _, gen):
        ours, theirs = socket.socketpair()
        with theirs:
            protocol = type("Broken", (asyncio.Protocol,), {"data_received": raising(ValueError())})
            await loop.connect_accepted_socket(protocol, ours)
            theirs.sendall(b"x")
            assert await asyncio.to_thread(theirs.recv, 1) == b""
        assert not worker.failure.done()
        loop.call_soon(raising(IndexError()))
        await assert_has_failed(worker, gen)


async def test_a_panic_in_a_step_fails_only_its_requests(kvrelay_cluster, monkeypatch):
    async with worker_here(kvrelay_cluster, "gen") as (_, runner, gen):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "_read", raising(Panic()))
            assert (await asyncio.to_thread(gen.complete, PROMPT, timeout=30)).status == 500
        assert (await asyncio.to_thread(gen.complete, PROMPT)).status == 200
        assert await asyncio.to_thread(gen.is_clean)
