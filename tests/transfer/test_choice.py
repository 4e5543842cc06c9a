"""Which transports a link tries, on hosts whose adapters and libraries a test makes up."""

import pytest
import torch
from msgspec.structs import replace

from kvrelay.transfer import Pool
from kvrelay.transfer.data.choice import choose_backend, methods
from kvrelay.transfer.data.server import PoolServer
from kvrelay.transfer.protocol.messages import Terms
from kvrelay.transfer.transport import environment, nixl
from kvrelay.transfer.transport.ucx import transport as ucx
from tests.transfer.pair import Pair

ADAPTER = {"mlx5_0": "mlx5_core"}


@pytest.fixture
def host(monkeypatch):
    def host(adapters=ADAPTER, has_verbs=False, has_nixl=True):
        monkeypatch.setattr(environment, "rdma_adapters", lambda: adapters)
        monkeypatch.setattr(ucx, "usable_adapters", lambda: list(adapters) * has_verbs)
        monkeypatch.setattr(nixl, "package", lambda: "nixl_cu13" if has_nixl else None)
        monkeypatch.setattr(nixl, "warm_up", lambda: None)

    return host


@pytest.mark.parametrize(
    ("theirs", "ours", "backend", "between_hosts", "on_one_host"),
    [
        ({}, {}, "DEFAULT", "nixl tcp", "cma nixl tcp"),
        ({"has_verbs": True}, {"has_verbs": True}, "DEFAULT", "ucx nixl tcp", "cma ucx nixl tcp"),
        ({"has_verbs": True}, {}, "DEFAULT", "nixl tcp", "cma nixl tcp"),
        ({"has_nixl": False}, {}, "DEFAULT", "tcp", "cma tcp"),
        ({"adapters": {}}, {}, "DEFAULT", "tcp", "cma tcp"),
        ({}, {}, "UCX", "tcp", "cma tcp"),
        ({}, {}, "NIXL", "nixl tcp", "nixl cma tcp"),
        ({"adapters": {}}, {"adapters": {}}, "NIXL", "tcp", "nixl cma tcp"),
    ],
)
def test_whichever_library_reaches_both_adapters_comes_before_tcp(
    host, theirs, ours, backend, between_hosts, on_one_host
):
    def terms_of(facts):
        host(**facts)
        return Terms(choose_backend(backend), 1 << 20, True, True, False)

    pool = Pool(torch.zeros(2, 1, 2, 1, 4, 8))
    server = PoolServer(pool, terms := terms_of(theirs), "127.0.0.1", range(1), None)
    server.close()
    terms &= terms_of(ours)
    elsewhere = replace(server.description, host_id="another")
    for sender, expected in (elsewhere, between_hosts), (server.description, on_one_host):
        tried = dict.fromkeys(m.transport.name for m in methods(pool, sender, {}, {}, terms))
        assert " ".join(tried) == expected


@pytest.mark.parametrize(("tls", "idle"), [("tcp", ["mlx5_0"]), ("all", None)])
async def test_a_link_that_falls_to_tcp_names_the_idle_adapters(host, monkeypatch, tls, idle):
    host(has_nixl=False)
    monkeypatch.setenv("UCX_TLS", tls)
    async with Pair() as pair:
        await pair.assert_serves()
        assert pair.receiver.links()[0].get("idle_adapters") == idle
