"""Bad requests get a clear error, hold no block, and disturb no request beside them."""

import pytest

from kvrelay.testing import wait_until
from tests.system.support import fresh_prompt

pytestmark = pytest.mark.kvrelay(max_body_bytes=100_000, max_seq_len=512)

BAD = {
    "malformed JSON": (b'{"prompt": "a", ', 400, "JSON"),
    "not an object": (b"[1, 2]", 400, "object"),
    "not UTF-8": (b'{"prompt": "\xff\xfe"}', 400, "UTF-8"),
    "no prompt": ({"max_tokens": 1}, 400, "prompt"),
    "empty prompt": ({"prompt": []}, 400, "prompt"),
    "overlong ids": ({"prompt": [1] * 513}, 400, "512"),
    "overlong text": ({"prompt": "x" * 513}, 400, "512"),
    "id too large": ({"prompt": [1, 258]}, 400, "258"),
    "id negative": ({"prompt": [1, -1]}, 400, "prompt"),
    "id past 64 bits": ({"prompt": [2**63 + 1]}, 400, "prompt"),
    "wrong type": ({"prompt": "a", "max_tokens": "many"}, 400, "max_tokens"),
    "oversized body": ({"prompt": "x" * 100_001}, 413, "100000"),
}


@pytest.mark.parametrize("role", ["coordinator", "ctx", "gen"])
def test_bad_requests_are_refused_by_name(cluster, role):
    (server,) = (server for server in cluster.servers if server.role == role)
    prompt = fresh_prompt(100)
    cluster.inject("gen.decode", "delay", ms=100)
    bystander = cluster.coordinator.send(prompt, max_tokens=40, stream=True)
    wait_until(lambda: cluster.fired("gen.decode"))

    for name, (body, status, cause) in BAD.items():
        reply = server.post("/v1/completions", body)
        assert reply.status == status, name
        assert set(reply.error) >= {"message", "type", "code"}, name
        assert cause.lower() in reply.error["message"].lower(), name

    cluster.clear_faults()
    assert bystander.reply().tokens == cluster.reference(prompt, max_tokens=40).tokens
    assert "Traceback" not in cluster.logs(1000)
