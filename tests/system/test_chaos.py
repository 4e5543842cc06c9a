import json
import re

import pytest

from kvrelay.cli import main
from kvrelay.core.errors import KVRelayError
from kvrelay.testing import Cluster
from kvrelay.testing.chaos import run as chaos_run
from kvrelay.testing.chaos import run_chaos
from kvrelay.testing.chaos.answers import ChaosCase, make_cases
from kvrelay.testing.chaos.schedule import (
    KINDS,
    LEAVES,
    LENDER_FAULTS,
    LENDER_OUTAGES,
    ORDEALS,
    make_schedule,
)
from tests.system.support import fresh_prompt, timeout_ms

pytestmark = pytest.mark.kvrelay(**timeout_ms(500))


def chaos(capsys, *arguments):
    with pytest.raises(SystemExit) as exit:
        main(["chaos", "--json", *arguments])
    return exit.value.code, json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_short_run_of_every_kind_in_both_styles(capsys):
    # How many succeed depends on the machine's load, so it is the soak run that demands 99.9%.
    options = "--requests=108", "--rate=0.47", "--burst=40", "--seed=1", "--min-success=0.8"
    code, report = chaos(capsys, *options)
    assert (code, report["problems"]) == (0, [])
    assert [report[key] for key in ("requests", "wrong", "hung", "leaked_blocks")] == [108, 0, 0, 0]
    # A lender's fault needs a pull, which the other outages often prevent. The next test has those.
    expected = set(KINDS) - {*LENDER_FAULTS, *LENDER_OUTAGES}
    assert len(expected & report["kinds"].keys()) > 0.8 * len(expected)
    for kind in "ctx:kill", "gen:freeze", "coordinator:kill", "coordinator:freeze", "load:starve":
        assert report["kinds"][kind]["requests"] >= 1
    assert report["kinds"].keys() >= {*LEAVES, *ORDEALS} - report["left_out"].keys()
    assert report["extra"]["requests"] >= 40
    assert report["resent"] > 0
    assert report["mid_transfer"] > 9


def test_a_struck_lender_fails_no_request(capsys):
    options = "--requests=10", "--rate=1", "--kinds=lender", "--concurrency=1", "--seed=2"
    code, report = chaos(capsys, *options)
    assert (code, report["problems"], report["ok"]) == (0, [], 10)
    assert report["kinds"].keys() & LENDER_FAULTS
    assert report["kinds"].keys() & LENDER_OUTAGES


def test_streams_outlive_a_gen_that_is_drained_or_killed(capsys):
    options = "--requests=2", "--rate=1", "--kinds=stream", "--concurrency=1", "--seed=0"
    code, report = chaos(capsys, *options)
    assert (code, report["problems"], report["extra"]["ok"]) == (0, [], 12)


def test_a_long_answer_may_part_from_the_reference_only_at_a_tie():
    case = ChaosCase([], [1, 2, 3], "", ties=[1])
    answers = [1, 2], [1, 9, 9], [1, 2, 9], [9], [1, 2, 3, 4]
    assert list(map(case.may_begin_with, answers)) == [True, True, False, False, False]


@pytest.fixture
def url(kvrelay_cluster, monkeypatch):
    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", kvrelay_cluster.coordinator.secret)
    return f"--url={kvrelay_cluster.url}"


def test_a_tenth_of_a_users_transfers_dropped_through_faults_alone(capsys, kvrelay_cluster, url):
    kvrelay_cluster.inject("gen.decode", "error", request_id="the user's own rule")
    options = "--requests=40", "--kinds=ctx.send:drop", "--rate=0.1", "--concurrency=4", "--seed=1"
    code, report = chaos(capsys, url, *options)
    assert (code, report["faults"], report["kinds"]["ctx.send:drop"]["requests"]) == (0, 4, 4)
    assert [len(server.faults()) for server in kvrelay_cluster.servers] == [0, 0, 1]


def test_a_users_cluster_with_retries_must_serve_its_faulted_requests(capsys, kvrelay_cluster, url):
    options = url, "--requests=4", "--rate=0.25", "--kinds=ctx.prefill:error", "--concurrency=1"
    kvrelay_cluster.inject("gen.pull", "error", count=2)  # both attempts of the first request
    code, report = chaos(capsys, *options, "--seed=1")
    assert (code, report["problems"]) == (1, ["only 3 of 4 succeeded; 99% must"])

    kvrelay_cluster.coordinator.restart(max_retries=0)
    try:
        code, report = chaos(capsys, *options)
    finally:
        kvrelay_cluster.coordinator.restart(max_retries=1)
    assert (code, report["failed"]) == (0, 1)


def test_a_fault_strikes_a_request_no_more_often_than_it_is_retried(start_kvrelay):
    cluster = start_kvrelay(ctx=2, max_retries=1)
    report = run_chaos(cluster, requests=20, rate=1, kinds=["ctx.prefill:error"])
    assert (report.min_success, report.problems(), report.total("ok")) == (0.99, [], 20)


def test_a_later_turn_holds_the_answer_and_finds_the_earlier_one_cached(kvrelay_cluster):
    first = (tuple(fresh_prompt(70)),)
    second = (*first, (1, 2, 3))
    cases = make_cases(kvrelay_cluster, [second, first], margin=0)
    assert cases[second].prompt == [*first[0], *cases[first].tokens, 1, 2, 3]

    run_chaos(kvrelay_cluster, requests=30, rate=0, seed=3)
    timelines = kvrelay_cluster.coordinator.get("/perf_metrics").body[-30:]
    by_number = {int(t["request_id"].rpartition("-")[2]): t for t in timelines}
    turns = [r.number for r, _ in make_schedule(3, 30, 0, KINDS) if r.follows is not None]
    assert turns
    assert all(by_number[number]["prompt_tokens"]["reused"] >= 32 for number in turns)


def test_only_the_servers_that_get_a_rule_need_fault_injection(capsys, kvrelay_cluster, url):
    kvrelay_cluster.coordinator.restart(enable_fault_injection=False)
    try:
        code, report = chaos(capsys, url, "--requests=4", "--kinds=ctx.send:error", "--rate=0.5")
        assert (code, report["faults"]) == (0, 2)
        with pytest.raises(KVRelayError, match=f"cannot use {kvrelay_cluster.url}/faults"):
            run_chaos(kvrelay_cluster, requests=4, kinds=["coordinator.handoff"])
    finally:
        kvrelay_cluster.coordinator.restart(enable_fault_injection=True)


def test_a_429_is_a_failure_unless_chaos_caused_the_overload(kvrelay_cluster):
    kvrelay_cluster.coordinator.restart(max_concurrent_requests=2)
    try:
        calm = run_chaos(kvrelay_cluster, requests=8, rate=0)
        burst = run_chaos(kvrelay_cluster, requests=1, rate=1, kinds=["burst"], burst=30)
    finally:
        kvrelay_cluster.coordinator.restart(max_concurrent_requests=8192)
    assert calm.total("refused") == 0 < calm.errors["overloaded"]
    assert burst.extra["refused"] > 0
    assert (burst.extra["ok"] + burst.extra["refused"], burst.problems()) == (30, [])


def test_a_kind_that_the_cluster_cannot_have_is_left_out_with_the_reason(kvrelay_cluster):
    report = run_chaos(kvrelay_cluster, requests=1, rate=1, kinds=["gen:swap", "ctx.send:error"])
    assert report.left_out == {"gen:swap": "the only gen cannot be taken off the list"}
    assert list(report.kinds) == ["ctx.send:error"]
    with pytest.raises(KVRelayError, match="need pulls"):
        run_chaos(kvrelay_cluster, kinds=["lender"])


def test_a_run_in_which_no_fault_fires_fails(capsys, url):
    code, report = chaos(capsys, url, "--requests=4", "--rate=0")
    assert (code, report["ok"]) == (1, 4)
    assert "no fault fired" in report["problems"][0]


def test_a_run_in_which_too_few_succeed_fails_and_prints_each_attempt(capsys, kvrelay_cluster, url):
    kvrelay_cluster.inject("gen.pull", "error")
    with pytest.raises(SystemExit, match="1"):
        main(["chaos", url, "--requests=4", "--rate=0.5", "--kinds=ctx.prefill:error"])
    output = capsys.readouterr().out
    assert "PROBLEM: only 0 of 4 succeeded" in output
    both_attempts = (
        r"\(ctx.prefill:error\) failed with kv_transfer_failed\n"
        r"  attempt 1 ended at \d+ ms, ctx0: injected fault at ctx.prefill\n"
        r"  attempt 2 ended at \d+ ms, ctx0 to gen0: injected fault at gen.pull\n"
    )
    assert len(re.findall(both_attempts, output)) == 2
    assert output.count("(no fault) failed with kv_transfer_failed") == 2


def test_a_wrong_token_is_noticed(kvrelay_cluster, monkeypatch):
    prompt = fresh_prompt(40)
    right = kvrelay_cluster.reference(prompt)
    other = ChaosCase(prompt, [*right.tokens[:-1], right.tokens[-1] ^ 1], right.text)
    monkeypatch.setattr(chaos_run, "make_cases", lambda *_: {(): other})
    report = run_chaos(kvrelay_cluster, requests=6, rate=0, concurrency=6)
    assert report.total("wrong") == report.total("requests") > 0


def test_a_hung_request_and_a_leaked_block_are_noticed(kvrelay_cluster, url):
    kvrelay_cluster.inject("gen.decode", "delay", ms=600_000)
    stuck = kvrelay_cluster.gen[0].send(fresh_prompt(100))
    report = run_chaos(Cluster.attach(kvrelay_cluster.url), requests=1, rate=0, patience=0.3)
    stuck.disconnect()
    assert (report.total("hung"), report.leaked_blocks) == (1, 4)
