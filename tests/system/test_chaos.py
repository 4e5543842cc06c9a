import json

import pytest

from kvrelay.cli import main
from kvrelay.testing import Cluster
from kvrelay.testing.chaos import KINDS, run_chaos
from kvrelay.testing.chaos import run as chaos_run
from kvrelay.testing.chaos.answers import Case
from tests.system.support import fresh_prompt, timeout_ms

pytestmark = pytest.mark.kvrelay(**timeout_ms(500))


def chaos(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["chaos", "--json", *arguments])
    return exit.value.code, json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_short_run_of_every_kind_in_both_styles(capsys):
    # How many succeed depends on the machine's load, so it is the soak run that demands 99%.
    code, report = chaos(capsys, "--requests=124", "--rate=0.25", "--seed=1", "--min-success=0.8")
    assert (code, report["problems"]) == (0, [])
    assert [report[key] for key in ("requests", "wrong", "hung", "leaked_blocks")] == [124, 0, 0, 0]
    assert report["faults"] > 0.8 * len(KINDS)
    assert report["kinds"]["ctx:kill"]["requests"] == report["kinds"]["gen:freeze"]["requests"] == 1
    assert report["mid_transfer"] > 9


@pytest.fixture
def url(kvrelay_cluster, monkeypatch):
    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", kvrelay_cluster.coordinator.secret)
    return f"--url={kvrelay_cluster.url}"


def test_a_tenth_of_a_users_transfers_dropped_through_faults_alone(capsys, kvrelay_cluster, url):
    kvrelay_cluster.inject("gen.decode", "error", request_id="the user's own rule")
    code, report = chaos(capsys, url, "--requests=40", "--kinds=ctx.send:drop", "--rate=0.1")
    assert (code, report["faults"], report["kinds"]["ctx.send:drop"]["requests"]) == (0, 4, 4)
    assert [len(server.faults()) for server in kvrelay_cluster.servers] == [0, 0, 1]


def test_a_run_in_which_no_fault_fires_fails(capsys, url):
    code, report = chaos(capsys, url, "--requests=4", "--rate=0")
    assert (code, report["ok"]) == (1, 4)
    assert "no fault fired" in report["problems"][0]


def test_a_run_in_which_too_few_succeed_fails(kvrelay_cluster):
    kvrelay_cluster.inject("gen.pull", "error")
    report = run_chaos(kvrelay_cluster, requests=4, rate=0.5, kinds=["ctx.prefill:error"])
    assert (report.total("failed"), report.faults) == (4, 2)
    assert "only 0 of 4 succeeded" in report.problems()[0]


def test_a_wrong_token_is_noticed(kvrelay_cluster, monkeypatch):
    prompt = fresh_prompt(40)
    right = kvrelay_cluster.reference(prompt)
    other = Case(prompt, [*right.tokens[:-1], right.tokens[-1] ^ 1], right.text)
    monkeypatch.setattr(chaos_run, "make_cases", lambda *_: [other])
    report = run_chaos(kvrelay_cluster, requests=6, rate=0, concurrency=6)
    assert report.total("wrong") == report.total("requests") > 0


def test_a_hung_request_and_a_leaked_block_are_noticed(kvrelay_cluster, url):
    kvrelay_cluster.inject("gen.decode", "delay", ms=600_000)
    stuck = kvrelay_cluster.gen[0].send(fresh_prompt(100))
    report = run_chaos(Cluster.attach(kvrelay_cluster.url), requests=1, rate=0, patience=0.3)
    stuck.disconnect()
    assert (report.total("hung"), report.leaked_blocks) == (1, 4)
