"""A worker in the test's own process, where its memory and its parts are within reach."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from kvrelay.api import Tokenizer, listen
from kvrelay.engine.runner import Runner
from kvrelay.testing import Server
from kvrelay.transfer import Receiver
from kvrelay.worker.worker import Worker

pytestmark = pytest.mark.kvrelay(secure=False)

PROMPT = list(range(100))


@asynccontextmanager
async def worker_here(cluster, role):
    config = cluster.config.section(role)
    runner = Runner(config)
    worker = Worker(cluster.config, role, Tokenizer(), runner, asyncio.to_thread)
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
            (lease,) = worker._transceivers.sender._protocol.leases.values()
            runner.pool.tensors[0].data[lease.tables[0].blocks[1]] *= -1
        return cluster.generation_only(PROMPT, ticket, cache_salt=salt).tokens

    async with worker_here(cluster, "ctx") as (worker, runner, ctx):
        intact, corrupted = [await asyncio.to_thread(hand_off, bad) for bad in (False, True)]
    assert intact == cluster.gen[0].complete(PROMPT).tokens != corrupted


async def test_shutdown_returns_leases_before_the_pool_and_can_be_repeated(kvrelay_cluster):
    async with worker_here(kvrelay_cluster, "ctx") as (worker, runner, ctx):
        await asyncio.to_thread(kvrelay_cluster.context_only, PROMPT, on=ctx)
        assert worker._stats().blocks["held"] == 4
        assert await worker.shutdown()
        assert (worker._stats().blocks["held"], runner.pool.tensors) == (0, [])
        assert not ctx.is_healthy()


async def test_health_fails_only_once_stuck_blocks_starve_the_pool(kvrelay_cluster, monkeypatch):
    async with worker_here(kvrelay_cluster, "gen") as (_, _, gen):
        for stuck, status in (3, 200), (128, 503):
            monkeypatch.setattr(Receiver, "stuck", stuck)
            assert (await asyncio.to_thread(gen.get, "/health")).status == status
            assert (await asyncio.to_thread(gen.stats))["stuck_blocks"] == stuck
