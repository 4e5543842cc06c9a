"""Orders of events that are too rare to leave to the random runs."""

import asyncio

import pytest

from tests.simulation.requests import Request
from tests.simulation.workers import LoopWorld, T, Worker

FULL = (None,)


class Pair:
    def __init__(self):
        self.world = LoopWorld()
        self.ctx = Worker(self.world, "ctx", FULL, block_size=4, pool_tokens=16)
        self.gen = Worker(self.world, "gen", FULL, block_size=4, pool_tokens=32)

    def begin(self, prompt, style, max_tokens=3):
        """Take a request as far as it goes without a step."""
        request = Request(str(len(self.ctx.loop.tasks)), prompt, max_tokens, style, FULL)
        request.attempt(self.ctx, self.gen)
        self._relay(request)
        return request

    def step(self, request):
        for worker in self.ctx, self.gen:
            if worker.step:
                worker.finish_step()
        self._relay(request)

    def finish(self, request):
        while self.ctx.step or self.gen.step:
            self.step(request)
        return request

    def _relay(self, request):
        self.world.advance(0)
        if request.ticket:
            request.hand_off()
            self.world.advance(0)
        self.world.run()


@pytest.fixture
def pair():
    yield (pair := Pair())
    for worker in pair.ctx, pair.gen:
        worker.check()
        assert worker.is_clean()
        worker.end()


def test_a_prefix_is_not_sent_before_it_has_come_back_from_the_host_tier(pair):
    for prompt in [1] * 9, [2] * 13:  # the second pushes the first out
        pair.finish(pair.begin(prompt, "context_first"))
    pair.gen.blocks.reset()
    pair.gen.engine.wake()
    pair.finish(pair.begin([3], "context_first"))
    request = pair.finish(pair.begin([1] * 9, "generation_first"))
    assert pair.ctx.scheduler.tokens.reused > 0
    assert request.tokens == request.expected


def test_each_chunk_travels_during_the_next_and_keeps_gens_clock_alive(pair):
    request = pair.begin(list(range(16)), "generation_first")
    (claim,), arrived = pair.gen.side.transfers(), []
    while not claim.promise.done():
        pair.world.run_for(0.8 * T)
        pair.step(request)
        arrived.append(claim.cursors[0])
    assert arrived == [1, 3, 4]  # blocks, after chunks of 7 tokens
    assert pair.finish(request).tokens == request.expected


def test_a_reader_that_stops_reading_holds_no_blocks_and_loses_no_token(pair):
    request, reading = Request("slow", [1, 2], 20, "plain", FULL), asyncio.Event()
    receive = request.receive

    async def receive_slowly(delta):
        await reading.wait()
        await receive(delta)

    request.receive = receive_slowly
    request.attempt(pair.gen, pair.gen)
    pair.world.advance(0)
    pair.finish(request)
    assert (pair.gen.is_clean(), request.tokens) == (True, [])
    reading.set()
    pair.world.advance(0)
    assert request.tokens == request.expected
