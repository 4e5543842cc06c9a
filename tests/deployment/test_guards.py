"""Each guard refuses, on real processes."""

import gzip
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.core.config import ClusterConfig, ProcessConfig
from kvrelay.core.errors import ConfigError
from kvrelay.http.sockets import listen
from kvrelay.testing import Call, wait_until

KEY = "the-clients-key"
BODY_LIMIT = 1 << 20
QUEUE = 8

pytestmark = pytest.mark.kvrelay(
    env={"KVRELAY_API_KEY": KEY},
    max_body_bytes=BODY_LIMIT,
    max_concurrent_requests=4 * QUEUE,
    max_queue_size=QUEUE,
    max_batch_size=2,
    log_level="debug",
)

PUBLIC = ["POST /v1/completions", "POST /v1/chat/completions", "GET /v1/models"]
ADMIN = ["GET /faults", "POST /faults", "DELETE /faults"]
OPERATOR = ["GET /cluster_info", "GET /perf_metrics", "GET /outcomes", "GET /metrics"]
WORKER = [*PUBLIC, *ADMIN, "GET /metrics", "GET /stats", "GET /events", "GET /transfers"]
WORKER += ["DELETE /transfers/x", "POST /drain", "DELETE /drain"]
WORKER += ["POST /kv_cache_events", "POST /reset_prefix_cache"]


def status(server, route, token):
    method, path = route.split()
    headers = {"Authorization": f"Bearer {token}"} if token is not None else {}
    return Call(method, server.url + path, None, headers, 30).reply().status


def test_routes_refuse_all_but_their_own_key(kvrelay_cluster):
    coordinator, wrong = kvrelay_cluster.coordinator, [None, "", KEY + "x", "é"]
    guarded = [(coordinator, PUBLIC + OPERATOR, wrong), (coordinator, ADMIN, [*wrong, KEY])]
    guarded += [(worker, WORKER, [*wrong, KEY]) for worker in kvrelay_cluster.workers]
    for server, routes, tokens in guarded:
        for route in routes:
            assert {status(server, route, token) for token in tokens} == {401}, (server.name, route)
        assert status(server, "GET /health", None) == status(server, "GET /live", None) == 200
    assert {status(coordinator, route, KEY) for route in OPERATOR} == {200}


def test_gen_does_not_dial_an_address_that_a_client_chose(kvrelay_cluster):
    ticket = kvrelay_cluster.context_only("hello")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        forged = ticket | {"request_type": "generation_only", "port": bait.getsockname()[1]}
        assert kvrelay_cluster.complete("hello", disaggregated_params=forged).status == 400
        assert "signature" in kvrelay_cluster.generation_only("hello", forged).error["message"]
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()
    kvrelay_cluster.generation_only("hello", ticket).ok()


def test_input_past_a_limit_is_refused(kvrelay_cluster):
    too_big = b" " * (BODY_LIMIT + 1)
    for server in kvrelay_cluster.servers:
        assert server.post("/v1/completions", too_big).code == "request_too_large"
        packed = {"headers": {"Content-Encoding": "gzip"}}
        assert server.post("/v1/completions", gzip.compress(too_big), **packed).status == 413
        assert "encoding" in server.post("/v1/completions", b"not gzip", **packed).error["message"]
        assert "JSON" in server.post("/v1/completions", b"{").error["message"]
        for prompt in "x" * 500_000, [1] * 5000:
            assert "maximum context length" in server.complete(prompt).error["message"]
        assert "cache_salt" in server.complete("x", cache_salt="s" * 1025).error["message"]
        assert "X-Request-Id" in server.complete("x", request_id="i" * 257).error["message"]
        assert (server.get("/no%0Awhere").code, server.get("/v1/completions").status) == (
            "not_found",
            405,
        )
        server.post("/v1/completions", '{"prompt": "x"}\r\n'.encode("utf-8-sig")).ok()
        server.complete("x", cache_salt="s" * 1024, request_id="i" * 256).ok()


def test_one_id_runs_through_all_logs_and_no_secret_or_prompt_does(kvrelay_cluster):
    kvrelay_cluster.complete("confidential", request_id="trace-me", cache_salt="pepper").ok()
    kvrelay_cluster.complete("confidential" * 1000)
    for server in kvrelay_cluster.servers:
        with socket.create_connection(("127.0.0.1", server.port)) as garbled:
            garbled.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {KEY}\0\r\n\r\n".encode())
            assert b" 400 " in garbled.recv(100)
        wait_until(lambda server=server: "[trace-me]" in server.log())
        for private in KEY, server.secret, "confidential", "pepper", "Traceback":
            assert private not in server.log()


def test_ten_times_the_queue_limit_leaves_memory_bounded(kvrelay_cluster):
    def flood():
        kvrelay_cluster.inject("ctx.prefill", "delay", ms=500, count=2)
        with ThreadPoolExecutor(10 * QUEUE) as clients:
            return list(clients.map(kvrelay_cluster.complete, ["x" * 100] * 10 * QUEUE))

    def memory():
        return [psutil.Process(server.pid).memory_info().rss for server in kvrelay_cluster.servers]

    flood()
    before, replies = memory(), flood()
    assert {reply.status for reply in replies} == {200, 429}
    assert all(reply.headers["Retry-After"] for reply in replies if reply.status == 429)
    assert max(now - then for now, then in zip(memory(), before, strict=True)) < 32 << 20
    kvrelay_cluster.complete("still serving").ok()


@pytest.mark.parametrize(
    ("kind", "needed", "other"),
    [
        (ProcessConfig, "KVRELAY_CLUSTER_SECRET", "KVRELAY_API_KEY"),
        (ClusterConfig, "KVRELAY_API_KEY", "KVRELAY_CLUSTER_SECRET"),
    ],
)
def test_binding_beyond_loopback_takes_a_credential_or_a_flag(monkeypatch, kind, needed, other):
    monkeypatch.delenv(needed, raising=False)
    monkeypatch.setenv(other, "guards other routes")
    monkeypatch.setattr(socket, "create_server", lambda address, **_: address)  # binds nothing
    for hostname in "0.0.0.0", "::":
        with pytest.raises(ConfigError, match=needed):
            listen(kind(hostname=hostname), 1)
    assert listen(kind(hostname="localhost"), 1) == ("127.0.0.1", 1)
    assert listen(kind(hostname="0.0.0.0", allow_insecure_bind=True), 1) == ("0.0.0.0", 1)
    monkeypatch.setenv(needed, "secret")
    assert listen(kind(hostname="0.0.0.0"), 1) == ("0.0.0.0", 1)


def test_a_port_in_use_is_named():
    with listen(ProcessConfig(), 0, shared=True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ConfigError, match=f"port {port} is already in use"):
            listen(ProcessConfig(), port)
