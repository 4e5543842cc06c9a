"""Neither the dashboard nor `kvrelay status` may look healthy while clients go unanswered."""

import re
import signal

import pytest

from kvrelay.cli.status.command import _readings
from kvrelay.core.ticket import new_id
from kvrelay.testing import Cluster, wait_until


@pytest.fixture(scope="module")
def _troubled():
    settings = {
        "max_concurrent_requests": 2,
        "max_retries": 0,
        "perf_metrics_max_requests": 20,
        "cache_transceiver_config": {"kv_transfer_timeout_ms": 1500},
    }
    with Cluster(gen=[{}, {"dtype": "bfloat16"}], **settings) as cluster:
        yield cluster


@pytest.fixture
def cluster(_troubled):
    """Each test has a new coordinator, which remembers no request."""
    yield _troubled
    _troubled.coordinator.kill()
    _troubled.reset()


@pytest.fixture
def page(browser, cluster):
    with browser.open(f"{cluster.url}/dashboard") as page:
        page.wait_for("#state", "serving")
        yield page
        assert page.events("Runtime.exceptionThrown") == []


@pytest.fixture
def status(kvrelay, cluster):
    return lambda: kvrelay("status", "--url", cluster.url)


def figure(page, name):
    return dict(zip(page.each("#figures dt"), page.each("#figures b"), strict=True))[name]


def tone(page):
    return page.each("#state", "node.classList[1]")[0]


def test_a_coordinator_that_drains_is_stopping(page, cluster, status):
    cluster.inject("gen.decode", "drop")
    call = cluster.coordinator.send("x", stream=True)
    next(call.events())
    cluster.coordinator.signal(signal.SIGTERM)
    wait_until(lambda: cluster.coordinator.get("/health").status == 503)
    assert cluster.complete("x").status == 503
    code, output = status()
    assert code == 1
    assert "stopping: new requests get 503" in output
    page.wait_for("#failures", "this coordinator is stopping")
    assert (page.each("#state"), tone(page)) == (["stopping"], "bad")
    call.close()


def test_refusals_are_counted_and_warned_of(page, cluster, status):
    cluster.ctx[0].freeze()  # so that the first two are still open when the others come
    calls = [cluster.coordinator.send("x") for _ in range(12)]
    wait_until(lambda: cluster.coordinator.get("/outcomes").body["refused"] == 10)
    cluster.ctx[0].thaw()
    assert sorted(call.reply().status for call in calls) == [200] * 2 + [429] * 10
    warning = "10 of 12 requests in the last minute got 429"
    page.wait_for("#warnings", warning)
    assert (figure(page, "Refused"), figure(page, "Answered"), tone(page)) == ("10", "2", "warn")
    assert "max_concurrent_requests" in page.each("#failures .cause")[0]
    assert warning in status()[1]


def test_a_timeout_that_only_the_worker_saw_is_listed(page, cluster, status):
    cluster.inject("coordinator.handoff", "drop", count=1)
    call = cluster.coordinator.send("x", request_id="impatient")
    wait_until(lambda: cluster.fired("coordinator.handoff"))
    call.close()
    page.wait_for("#failures tr", "impatient")
    [row] = [row for row in page.each("#failures tr") if "impatient" in row]
    assert re.search("ctx :.*kv_transfer_timeout .*worker's report", row)
    assert re.fullmatch(r"seen by workers alone \d", *page.each("#causes .pill"))
    assert re.search(r"! ctx \S+ lost .* in the last minute: .*timeout", status()[1])


def test_an_unpaired_worker_is_not_counted_and_old_data_shows_its_age(page, cluster, status):
    assert figure(page, "Workers serving") == "2 of 3"
    assert re.search(r"2 of 3 workers serving.*gen \S+ +unpaired", status()[1], re.S)
    cluster.coordinator.freeze()
    assert "cannot reach a coordinator" in str(next(_readings(cluster.url)))  # as --watch shows it
    page.wait_for("#state", "no answer")
    # Less than the ten seconds that the page's own request waits.
    assert re.fullmatch(r"data from [2-9] s ago", page.each("#age")[0])
    cluster.coordinator.thaw()
    page.wait_for("#state", "serving")


def test_every_failure_is_counted_once_however_few_are_kept(page, cluster):
    def timeouts_on_ctx():
        return cluster.ctx[0].stats()["transfers"]["timed_out"]

    before = timeouts_on_ctx()
    cluster.inject("coordinator.handoff", "drop")
    for _ in range(2):
        calls = [cluster.coordinator.send("x", request_id=f"lost-{new_id()}") for _ in range(2)]
        assert [call.reply().status for call in calls] == [504, 504]
    wait_until(lambda: timeouts_on_ctx() == before + 4)  # so it reports the same four
    for _ in range(600):
        assert cluster.complete("x", temperature=-1).status == 400
    page.wait_for("#causes", "invalid_request 600")
    assert page.each("#causes .pill")[:2] == ["invalid_request 600", "kv_transfer_timeout 4"]
    assert sum(name.startswith("lost-") for name in page.each("#failures td.id")) == 4


@pytest.mark.parametrize(
    ("role", "point", "end", "code"),
    [
        ("gen", "gen.decode", "kill", "kv_transfer_failed"),
        ("ctx", "ctx.prefill", "kill", "kv_transfer_failed"),
        ("gen", "gen.decode", "freeze", "kv_transfer_timeout"),
    ],
)
def test_a_lost_worker_is_the_cause_whatever_the_code(
    page, cluster, status, role, point, end, code
):
    victim = getattr(cluster, role)[0]
    victim.inject(point, "drop")
    call = cluster.coordinator.send("x", stream=True)
    wait_until(lambda: victim.faults()[0]["fired"])
    getattr(victim, end)()
    assert call.reply().code == code
    page.wait_for("#failures .cause", f"worker_lost {role} 127.0.0.1:{victim.port} ")
    page.wait_for("#causes", "worker_lost 1")
    assert "1 of 1 requests in the last minute failed (worker_lost: 1)" in status()[1]
    assert 'failures_total{cause="worker_lost"} 1.0' in cluster.coordinator.get("/metrics").body


def test_any_process_of_a_coordinator_answers_for_the_failures_and_requests_of_all(cluster):
    coordinator = cluster.coordinator
    coordinator.restart(num_workers=2)
    try:
        for _ in range(20):
            assert cluster.complete("x", temperature=-1).status == 400
        assert coordinator.get("/failures").body == {"invalid_request": 20}
        serving = r'coordinator_workers\S*state="serving"} [12]'
        wait_until(lambda: len(re.findall(serving, coordinator.get("/metrics").body)) == 4)
        cluster.inject("gen.decode", "drop")
        call = coordinator.send("x", stream=True)
        next(call.events())
        [running] = coordinator.get("/perf_metrics?running=1").body
        assert (running["outcome"], running["stages"][-1]["name"]) == ("running", "decode")
        call.close()
    finally:
        coordinator.restart(num_workers=1)


def test_a_failure_outlasts_a_flood_of_bad_requests(page, cluster, status):
    cluster.inject("ctx.send", "error", count=1)
    assert cluster.complete("x", request_id="the real one").status == 502
    page.wait_for("#state", "failing")
    assert (tone(page), status()[0]) == ("bad", 1)

    for fields in [{"max_tokens": 10**6}, {"temperature": -1}] * 30:  # by a worker, and before one
        assert cluster.complete("x", **fields).status == 400
    cluster.complete("x").ok()
    page.wait_for("#warnings", "60 of 62 requests in the last minute could not be accepted")
    assert "the real one" in page.each("#failures td.id")
    assert (figure(page, "Failed"), tone(page), status()[0]) == ("1", "warn", 0)
