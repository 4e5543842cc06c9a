"""Scripted vLLM servers change their state, weights and adapters at drawn moments of each leg."""

import asyncio
import os
import random

import pytest

from kvrelay.http.server import json_response
from tests.coordinator.scripted_vllm import DONE
from tests.coordinator.stage import until
from tests.coordinator.test_vllm import BY_CACHE, chunk

PLACING = {
    "fixed": {},
    "by cache": BY_CACHE,
    "conditional": {"conditional_disagg_config": {"max_local_prefill_length": 100}},
    "flexible": {"roles": "flexible", "gap_ms": 5},
}
SERVER = {"has_both_roles": True, "adapters": ["poet"], "max_batch_size": 8, "max_queue_size": 4}


def change(server, rng):
    match rng.randrange(8):
        case 0:
            server.pause()
        case 1:
            server.state = "draining"
        case 2:
            del server.cards[1:]
        case 3:
            server.resume("v2")
        case _:
            server.resume("v1")
            del server.cards[1:]
            server.load_adapter("poet", rng.choice(["/old", "/old", "/new"]))


@pytest.mark.parametrize("style", ["context_first", "generation_first", "auto"])
@pytest.mark.parametrize("placing", PLACING)
async def test_every_request_ends_as_designed_and_leaves_no_load(stage, placing, style, caplog):
    rng = random.Random(f"{placing} {style} {os.environ.get('KVRELAY_TEST_SEED', 0)}")
    timeouts = {"cache_transceiver_config": {"queue_timeout_ms": 200}}
    settings = {"schedule_style": style, "max_retries": 2} | timeouts | PLACING[placing]
    await stage.start_vllm([SERVER] * 2, [SERVER] * 2, **settings)
    servers = stage.ctx + stage.gen

    async def drawn_answer(request):
        if rng.random() < 0.2:
            change(rng.choice(servers), rng)
        await asyncio.sleep(rng.choice([0, 0, 0.01, 0.06]))  # the longest outlasts a heartbeat
        if status := rng.choice([*[None] * 8, 404, 404, 429, 500, 503]):
            return json_response({}, status)
        if b'"stream":' not in request.body:
            return None
        return rng.choice([[chunk("ab"), chunk("cd", "length"), DONE], [chunk("ab")]])

    async def client():
        for _ in range(8):
            prompt = list(range(rng.choice([10, 3000])))
            fields = rng.choice([{}, {"stream": True}])
            answers.append(
                await stage.complete(prompt, model=rng.choice(["base", "poet"]), **fields)
            )
            change(rng.choice(servers), rng)

    answers = []
    for server in servers:
        server.answers = [drawn_answer] * 10_000
    await asyncio.gather(*(client() for _ in range(12)))

    assert not [record.getMessage() for record in caplog.records if record.exc_info]
    assert any(answer.status == 200 and answer.attempts > 1 for answer in answers)
    members = stage.coordinator._fleet.members.values()
    await until(lambda: not any(member.requests for member in members))
    assert {(m.tokens, m.promised_tokens, m.workload.streams) for m in members} == {(0, 0, 0)}
