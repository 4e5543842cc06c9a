"""Load alone fails no request: each is served, or is refused at once."""

import asyncio
import errno
import resource
from collections import Counter

import pytest

from kvrelay.core.config import load_config
from kvrelay.core.errors import BadRequest, TransferError
from kvrelay.core.events import Load
from kvrelay.http.sockets import max_open_requests
from tests.coordinator.stage import hang, until

SMALL = {"max_batch_size": 2, "max_queue_size": 18}
PREFILLED_AHEAD = 2 * 2 + 2  # a batch, its successors, and two for the one ctx


def hold(gen):
    go_on = asyncio.Event()
    gen.script[0] = lambda job: go_on.wait()
    return go_on


def send(stage, count):
    return [asyncio.create_task(stage.complete([number])) for number in range(count)]


async def queue_reaches(stage, length):
    async def has_reached():
        return f"coordinator_queued_requests {length}.0" in await stage.get("/metrics")

    await until(has_reached)


async def test_a_burst_waits_here_as_far_as_the_gens_can_queue_and_the_rest_is_refused(stage):
    await stage.start(gen=[SMALL])
    go_on, burst = hold(stage.gen[0]), send(stage, 200)

    await until(lambda: sum(task.done() for task in burst) == 180)
    await until(lambda: len(stage.gen[0].jobs) == PREFILLED_AHEAD)
    assert len(stage.ctx[0].jobs) == PREFILLED_AHEAD
    go_on.set()

    answers = await asyncio.gather(*burst)
    assert Counter(answer.status for answer in answers) == {200: 20, 429: 180}
    assert len(stage.ctx[0].jobs) == 20


async def test_nothing_more_is_prefilled_for_a_gen_whose_pool_is_full(stage):
    await stage.start(gen=[{"max_batch_size": 64, "load": Load(5), "waiting": 2}])
    go_on, burst = hold(stage.gen[0]), send(stage, 30)

    await queue_reaches(stage, 30 - 3 - 2)
    stage.gen[0].become(load=Load(), waiting=0)

    await until(lambda: len(stage.ctx[0].jobs) == 30)
    go_on.set()
    assert {answer.status for answer in await asyncio.gather(*burst)} == {200}


async def test_a_wait_for_room_ends_with_the_client_at_its_timeout_or_with_the_last_gen(stage):
    await stage.start(gen=[SMALL], cache_transceiver_config={"queue_timeout_ms": 1000})
    stage.gen[0].script[0] = hang
    running = send(stage, PREFILLED_AHEAD)
    await until(lambda: len(stage.gen[0].jobs) == PREFILLED_AHEAD)
    leaving, staying = send(stage, 2)
    await queue_reaches(stage, 2)

    leaving.cancel()
    await queue_reaches(stage, 1)
    assert "queue_timeout_ms" in (await staying).error["message"]
    [last] = send(stage, 1)
    await queue_reaches(stage, 1)
    stage.gen[0].become(state="draining")

    assert (await last).status == 503
    assert len(stage.ctx[0].jobs) == PREFILLED_AHEAD
    for task in running:
        task.cancel()


async def test_clients_that_do_not_read_take_no_room(stage):
    await stage.start(gen=[SMALL])
    stage.gen[0].padding = "x" * 500_000
    unread = [await stage.send(stream=True, max_tokens=9999) for _ in range(PREFILLED_AHEAD)]
    assert (await stage.complete(max_tokens=1)).status == 200
    for response in unread:
        response.close()


async def test_no_worker_gets_more_connections_than_it_takes(stage):
    await stage.start(ctx=[{"max_batch_size": 1, "max_queue_size": 2}])
    go_on, burst = hold(stage.ctx[0]), send(stage, 10)
    await until(lambda: sum(task.done() for task in burst) == 7)
    go_on.set()
    assert Counter(answer.status for answer in await asyncio.gather(*burst)) == {200: 3, 429: 7}


async def test_a_retry_goes_back_to_the_gen_that_failed_it_if_the_others_are_full(stage):
    await stage.start(gen=[{"max_batch_size": 1, "max_queue_size": 0}, {}])
    full, other = stage.gen
    go_on, [occupant] = hold(full), send(stage, 1)
    await until(lambda: full.jobs)

    async def fail_once(job):
        other.script.clear()
        raise TransferError("lost")

    other.script[0] = fail_once
    answer = await stage.complete()

    assert (answer.status, answer.attempts, len(other.jobs)) == (200, 2, 2)
    go_on.set()
    await occupant


async def test_without_descriptors_releases_get_through_and_no_worker_is_blamed(stage, monkeypatch):
    await stage.start()
    await stage.complete()  # which leaves one connection for each leg

    async def exhausted(*_, **__):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(asyncio.get_running_loop(), "create_connection", exhausted)
    stage.gen[0].script[0] = BadRequest("no")

    assert (await stage.complete()).status == 400
    await until(lambda: len(stage.ctx[0].released) == 1)
    stage.gen[0].script[0] = hang
    refused = await stage.complete(n=2)

    assert (refused.status, "Too many open files" in refused.error["message"]) == (429, True)


async def test_a_release_that_fails_is_tried_again(stage):
    await stage.start()
    stage.ctx[0].releases_to_drop, stage.gen[0].script[0] = 2, BadRequest("no")
    await stage.complete()
    await until(lambda: stage.ctx[0].released)


@pytest.mark.parametrize(("files", "requests"), [(1024, 256), (4096, 1792), (20_000, 8192)])
def test_no_more_is_admitted_than_there_are_descriptors_for(monkeypatch, files, requests):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (files, files))
    assert max_open_requests(load_config())[0] == requests


async def test_a_burst_that_is_routed_by_cache_is_tokenized_a_few_at_a_time(stage):
    await stage.start(context_servers={"router": {"type": "kv_cache_aware"}})
    [ctx] = stage.ctx
    ctx.may_tokenize.clear()
    burst = [asyncio.create_task(stage.complete("text")) for _ in range(70)]

    async def all_are_open():
        return "coordinator_open_requests 70.0" in await stage.get("/metrics")

    await until(all_are_open)
    await until(lambda: ctx.tokenized >= 64)
    assert ctx.tokenized == 64
    ctx.may_tokenize.set()
    assert {answer.status for answer in await asyncio.gather(*burst)} == {200}
