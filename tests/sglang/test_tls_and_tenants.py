"""A pair that speaks only TLS, and that two tenants share."""

import pytest

from kvrelay.core.network import bearer
from tests.sglang.kinds import CHAT, COMPLETIONS, GENERATE, LONG, chat, completion, generate
from tests.sglang.servers import sglang_cluster

REQUESTS = {
    COMPLETIONS: completion(LONG)[1],
    CHAT: chat(LONG)[1],
    GENERATE: generate(text=f"another {LONG}")[1],
}


@pytest.fixture(scope="module")
def guarded():
    tenants = {name: {"api_key_env": name} for name in "AB"}
    with sglang_cluster(tls=True, tenants=tenants, env={"A": "key-a", "B": "key-b"}) as cluster:
        yield cluster


@pytest.mark.parametrize("path", REQUESTS)
def test_a_tenant_finds_only_its_own_prefixes_cached(guarded, path):
    def is_cached(key):
        reply = guarded.coordinator.post(path, REQUESTS[path], headers=bearer(key)).ok().body
        counts = reply.get("meta_info") or reply["usage"]["prompt_tokens_details"] or {}
        return bool(counts.get("cached_tokens"))

    assert all(server.url.startswith("https:") for server in guarded.servers)
    assert [is_cached(key) for key in ("key-a", "key-a", "key-b")] == [False, True, False]


def test_a_tenant_cannot_name_its_request(guarded):
    reply = guarded.coordinator.post(*completion(rid="a"), headers=bearer("key-a"))
    assert (reply.status, "rid would be shared" in reply.error["message"]) == (400, True)
