"""A sender listens beyond loopback only with a secret. Here that is in a network namespace."""

import asyncio
import socket

import pytest

from kvrelay.core.errors import ConfigError
from kvrelay.transfer import BlockingSender, BlockTable, Receiver, Sender, serve_rank
from tests.deployment.network import Network
from tests.transfer.pair import CONFIG, offer, pull
from tests.transfer.pools import Memory


@pytest.fixture
def address():
    """Of a host that nothing else can reach, where the test runs."""
    with Network() as network, network.switch.entered():
        yield network.switch.address


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", None])
@pytest.mark.parametrize("secret", [None, ""])
def test_without_a_secret_a_sender_stays_on_loopback(address, host, secret):
    with pytest.raises(ConfigError, match="beyond loopback, without a secret"):
        BlockingSender(Memory().pools[0], host=address if host is None else host, secret=secret)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2"])
def test_any_name_for_loopback_needs_none(host):
    with BlockingSender(Memory().pools[0], host=host) as sender:
        assert sender.ticket_for("id").host == host


async def start_two_ranks(host, other_host, **options):
    (first, second), (near, far) = Memory(ranks=2).pools, socket.socketpair()
    rank = asyncio.create_task(serve_rank(second, far, config=CONFIG, host=other_host))
    return await Sender.start(first, host=host, ranks=[near], **options), rank


async def test_nor_does_another_rank_leave_it(address):
    sender, rank = await start_two_ranks("127.0.0.1", address)
    async with sender:
        with pytest.raises(ConfigError, match="set rank 0's `secret`, or allow_insecure_bind"):
            await rank


@pytest.mark.parametrize("options", [{"secret": "secret"}, {"allow_insecure_bind": True}])
async def test_rank_0_opens_the_door_for_all_ranks(address, options):
    sender, rank = await start_two_ranks(address, address, **options)
    secret, table = options.get("secret"), BlockTable([0])
    async with sender, await Receiver.start(Memory().pools[0], secret=secret) as receiver:
        assert await pull(receiver, offer(sender, table, 4), table).promise
    await rank
