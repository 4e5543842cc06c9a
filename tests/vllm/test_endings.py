"""However a vLLM worker ends, it leaves no client waiting and no process running."""

import psutil
import pytest

from kvrelay.testing import wait_until
from tests.vllm.servers import fresh_prompt, rotate, vllm_cluster


@pytest.fixture(scope="module")
def servers():
    with vllm_cluster(gen=2, drain_timeout_ms=500, max_seq_len=4096) as cluster:
        yield cluster


def processes_of(server):
    found = psutil.Process(server.pid).children(recursive=True)
    assert len(found) > 1, "vLLM's engine is a process of its own"
    return found


def have_ended(processes):
    return all(not p.is_running() or p.status() == psutil.STATUS_ZOMBIE for p in processes)


def test_answers_that_outlast_a_drain_go_on_elsewhere(servers):
    (ctx,), (leaving, spare) = servers.ctx, servers.gen
    rotate(servers, ctx, leaving)
    fields = {"max_tokens": 1500, "stream": True, "logit_bias": {"120": 100}, "timeout": 30}
    calls = [servers.coordinator.send(fresh_prompt(40), **fields) for _ in range(4)]
    for call in calls:
        next(call.events())
    asked = {"input": "a", "max_output_tokens": 1500, "ignore_eos": True}
    response = servers.coordinator.call("POST", "/v1/responses", asked)  # vLLM hides its abort
    wait_until(lambda: leaving.stats()["transfers"]["completed"] == 5, "its hand-off")
    rotate(servers, ctx, leaving, spare)
    processes = processes_of(leaving)

    leaving.signal(15)

    assert [call.reply().tokens for call in calls] == [[120] * 1500] * 4
    assert response.reply().ok().body["usage"]["output_tokens"] == 1500
    assert spare.stats()["transfers"]["completed"] == 5
    assert leaving.wait_exit() == 0
    wait_until(lambda: have_ended(processes), "vLLM's processes to end")


def test_a_killed_worker_takes_its_engine_along(servers):
    processes = processes_of(ctx := servers.ctx[0])
    ctx.freeze()  # so that none of them can end by itself

    ctx.kill()

    wait_until(lambda: have_ended(processes), "vLLM's processes to end")
    ctx.restart()
    servers.wait_in_rotation(ctx)
    servers.complete(fresh_prompt(40)).ok()
