"""A link that is full is not silent. The two sides are in network namespaces of their own."""

import time

import pytest
import torch

from kvrelay.transfer import (
    BlockingReceiver,
    BlockingSender,
    BlockTable,
    Pool,
    TransceiverConfig,
)
from tests.deployment.network import Network

MIB_BLOCK = 2, 2, 8, 32, 256  # of int32


def hand_off_at_once(prompts, *, timeout_ms, packed):
    """Each prompt is so many MiB, and the link carries 40 Mbit/s. Gives the errors."""
    source = torch.randint(1 << 30, (sum(prompts), *MIB_BLOCK), dtype=torch.int32)
    target = torch.zeros_like(source)
    if packed:
        target = target.transpose(3, 4).contiguous().transpose(3, 4)
    settings = {"config": TransceiverConfig(kv_transfer_timeout_ms=timeout_ms), "secret": "secret"}
    with Network() as network:
        ctx, gen = network.add_host(), network.add_host()
        network.throttle(ctx, megabits=40)
        with ctx.entered():
            sender = network.enter_context(
                BlockingSender(Pool(source), host=ctx.address, **settings)
            )
        with gen.entered():
            receiver = network.enter_context(BlockingReceiver(Pool(target), **settings))
        claims, began = [], time.monotonic()
        for blocks in torch.arange(len(source)).split(prompts):
            prompt = {"num_tokens": 32 * len(blocks), "digest": b"", "free": list}
            tables = [BlockTable(blocks.tolist())]
            claims.append(receiver.claim(sender.offer(tables, **prompt).ticket))
            claims[-1].pull(tables, **prompt)
        errors = [error for claim in claims if (error := claim.promise.exception())]
    assert errors or torch.equal(source, target)
    assert errors or time.monotonic() - began > 1.5 * timeout_ms / 1000, "the link was not slow"
    return errors


@pytest.mark.parametrize(
    ("prompts", "packed"), [([1] * 16, True), ([16], False)], ids=["a queue", "one long read"]
)
def test_load_alone_fails_no_transfer(monkeypatch, prompts, packed):
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.setenv("UCX_NET_DEVICES", "eth0")
    assert not hand_off_at_once(prompts, timeout_ms=2000, packed=packed)
