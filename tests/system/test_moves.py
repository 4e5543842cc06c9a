"""A built-in gen that drains moves its streams to another, with their KV."""

import signal

import pytest

from kvrelay.cli import main
from kvrelay.testing import wait_until
from tests.system.support import fresh_prompt

pytestmark = pytest.mark.kvrelay(
    gen=2, max_retries=0, context_servers={"router": {"type": "kv_cache_aware"}}
)
SAMPLED = {"temperature": 1, "seed": 3, "frequency_penalty": 0.5, "max_tokens": 120}


@pytest.fixture
def command(cluster, capsys, monkeypatch):
    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", cluster.coordinator.secret)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([*arguments, "--url", cluster.url])
        output = capsys.readouterr()
        return exit.value.code, output.out + output.err

    return run


def address(server):
    return server.url.removeprefix("http://")


def slow_streams(cluster, count):
    """They are on the first gen, where they would take a minute, and have begun."""
    old, new = cluster.gen
    new.post("/drain").ok()
    wait_until(lambda: cluster.members()[-1]["state"] == "draining")
    old.inject("gen.decode", "delay", ms=500)
    prompts = [fresh_prompt(200) for _ in range(count)]
    calls = [cluster.coordinator.send(prompt, stream=True, **SAMPLED) for prompt in prompts]
    assert [call.status for call in calls] == [200] * count
    new.delete("/drain").ok()
    cluster.wait_in_rotation(new)
    return prompts, calls


def check_unbroken(cluster, prompts, calls):
    replies = [call.reply().ok() for call in calls]
    cluster.clear_faults()
    for prompt, reply in zip(prompts, replies, strict=True):
        unbroken = cluster.gen[1].complete(prompt, **SAMPLED).ok()
        assert (reply.tokens, reply.text, reply.attempts) == (unbroken.tokens, unbroken.text, 1)


def test_drain_returns_when_the_streams_have_moved_and_undo_puts_the_worker_back(cluster, command):
    old, new = cluster.gen
    streams, before = slow_streams(cluster, 3), new.stats()["tokens"]

    code, output = command("drain", address(old))

    assert (code, output.split()[-2:]) == (0, ["is", "empty"])
    assert "work left: requests 3" in output or "has not heard" in output
    after = new.stats()["tokens"]
    assert after["pulled"] - before["pulled"] >= 3 * 192
    assert after["prefilled"] - before["prefilled"] < 3 * 64
    check_unbroken(cluster, *streams)
    assert command("drain", address(old), "--undo")[0] == 0
    assert {member["state"] for member in cluster.members()} == {"serving"}


def test_sigterm_moves_them_too(cluster):
    old, streams = cluster.gen[0], slow_streams(cluster, 2)

    old.signal(signal.SIGTERM)

    assert old.wait_exit() == 0
    old.start()
    old.wait_healthy()
    check_unbroken(cluster, *streams)


def test_reset_cache_empties_the_named_workers_or_all(cluster, command):
    for worker in cluster.workers:
        worker.complete(fresh_prompt(100)).ok()

    def cached():
        return [bool(worker.stats()["blocks"]["cached"]) for worker in cluster.workers]

    ctx = address(cluster.ctx[0])
    assert (command("reset-cache", ctx), cached()) == (
        (0, f"{ctx}: emptied\n"),
        [False, True, True],
    )
    assert (command("reset-cache")[0], cached()) == (0, [False] * 3)


def test_an_unknown_worker_and_a_wrong_secret_are_named(cluster, command, monkeypatch):
    code, output = command("drain", "127.0.0.1:1")
    assert code == 1
    assert f"no worker '127.0.0.1:1': it has {address(cluster.ctx[0])}" in output

    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", "another")
    code, output = command("drain", address(cluster.gen[0]))
    assert (code, "KVRELAY_CLUSTER_SECRET" in output) == (1, True)
