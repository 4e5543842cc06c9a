import re
import time

import pytest

from kvrelay.testing import wait_until
from tests.caching.observe import wait_for_true_index
from tests.operations.conftest import KEY
from tests.operations.dashboard import find, stages

MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'


@pytest.fixture
def page(browser, cluster):
    with browser.open(f"{cluster.url}/dashboard/") as page:
        yield page
        assert page.events("Runtime.exceptionThrown") == []
        assert [e for e in page.events("Log.entryAdded") if e["entry"]["source"] != "network"] == []
        asked = [event["request"]["url"] for event in page.events("Network.requestWillBeSent")]
        assert all(url.startswith(f"{cluster.url}/") and "operators" not in url for url in asked)


def test_the_page_holds_no_data_and_may_load_nothing_from_elsewhere(cluster):
    reply = cluster.coordinator.get("/dashboard", headers={"Authorization": ""}).ok()
    policy = dict(
        rule.split(" ", 1) for rule in reply.headers["Content-Security-Policy"].split("; ")
    )
    assert policy["default-src"] == "'none'"
    assert {value for name, value in policy.items() if "-src" in name} == {"'none'", "'self'"}
    assert "127.0.0.1" not in reply.body
    assert cluster.coordinator.get("/dashboard/__init__.py").status == 404


def test_nothing_shows_without_the_key(page):
    page.log_in("wrong")
    page.wait_for("#refusal", "refused")
    assert page.each("main") == []
    page.log_in(KEY)
    page.wait_for("#state", "serving")
    assert page.each("#login") == []


def test_it_follows_the_cluster_live(page, cluster):
    page.log_in(KEY)
    page.wait_for("#warnings", "KV moves over TCP")
    assert page.each(".node b") == [worker["url"] for worker in cluster.members()]
    assert page.each(".link", "node.matches('.slow')") == [False, True]
    assert all("B/s" in label for label in page.each(".label"))

    ticket = cluster.context_only(range(70, 140))
    cluster.inject("ctx.send", "error", request_id=MARKUP, count=1)
    assert cluster.complete(range(1, 100), request_id=MARKUP).ok().attempts == 2
    page.wait_for("#failures", MARKUP)
    page.wait_for("#requests", MARKUP)
    page.wait_for(".node", "1 lease, oldest")
    cluster.ctx[0].delete(f"/transfers/{ticket['transfer_id']}").ok()

    assert page.each("main img") == []
    assert "injected fault at ctx.send" in page.each("#failures .cause")[0]
    failed, *others = [
        name for name in stages(page) if name not in ("coordinator queue", "routing", "on ctx")
    ]
    assert failed == "kv_transfer_failed"
    assert others == ["ctx queue", "prefill", "gen queue", "hand-off", "transfer", "decode"]


def test_one_held_block_can_be_seen(page, cluster):
    page.log_in(KEY)
    ticket = cluster.context_only([7])
    page.wait_for("#pools .figure b", "1 held")
    pixels = page.each("#pools polygon.held", "node.getBoundingClientRect().height")
    cluster.ctx[0].delete(f"/transfers/{ticket['transfer_id']}").ok()
    assert pixels[0] >= 3
    assert pixels[1:] == [0, 0]


def test_an_older_request_is_found_by_its_id(page, cluster):
    wanted = "order/" + "0123456789" * 20
    for request_id in wanted, *"abcdefgh":
        cluster.complete([1], max_tokens=1, request_id=request_id).ok()
    page.log_in(KEY)
    page.wait_for("#requests .id", "h")
    assert page.each("#requests td.id") == list("hgfedcba")
    page.type("#search", " order/0123 ")
    assert page.each("#requests td.id") == [wanted]
    assert page.cut_off("#requests td, #requests bdi") == []
    page.type("#search", "nobody")
    page.wait_for("#requests", "No id has this in it")
    found = cluster.coordinator.get(f"/perf_metrics?request_id={wanted}").body
    assert [timeline["request_id"] for timeline in found] == [wanted]


def test_an_exact_id_comes_first_among_many_that_hold_it(page, cluster):
    for number in range(1, 151):
        reply = cluster.complete([1], max_tokens=1, request_id=f"req-{number}").ok()
    page.log_in(KEY)
    page.wait_for("#requests .id", "req-150")
    page.type("#search", "req-1")
    assert page.each("#requests td.id")[:3] == ["req-1", "req-150", "req-149"]
    assert page.each("#matches") == ["61 more match, of which 49 are shown"]
    for wanted in reply.body["id"], "chatcmpl-req-150", "REQ-150", "CMPL-Req-150":
        page.type("#search", wanted)
        assert (page.each("#requests td.id"), page.each("#matches")) == (["req-150"], [""])
    page.type("#search", "cmpl-req-1")
    assert page.each("#requests td.id")[0] == "req-1"


def test_a_stream_is_found_while_it_runs_and_its_time_has_a_name_once_it_is_left(page, cluster):
    page.log_in(KEY)
    page.wait_for("#state", "serving")
    cluster.inject("gen.decode", "drop")
    call = cluster.coordinator.send(range(1, 100), request_id="Endless", stream=True)
    assert find(page, next(call.events())["id"], "running") == "Endless"
    time.sleep(0.5)
    call.close()
    assert find(page, "endless", "cancelled") == "Endless"
    assert stages(page)["decode"] >= 500
    assert cluster.coordinator.get("/perf_metrics?running=1").body == []


@pytest.mark.parametrize(
    ("point", "stream"), [("coordinator.handoff", False), ("gen.pull", True), ("ctx.send", False)]
)
def test_a_delay_of_the_hand_off_has_a_name(page, cluster, point, stream):
    cluster.inject(point, "delay", ms=500)
    cluster.complete(range(1, 100), request_id=point, stream=stream).ok()
    page.log_in(KEY)
    page.wait_for("#state", "serving")
    find(page, point, "ok")
    shown = stages(page)
    assert shown["hand-off"] + shown["transfer"] >= 490


def test_it_says_when_it_has_lost_the_coordinator_and_comes_back(page):
    page.log_in(KEY)
    page.wait_for("#state", "serving")
    page.call("Network.setBlockedURLs", urls=["*cluster_info*"])
    page.wait_for("#warnings", "does not answer")
    page.call("Network.setBlockedURLs", urls=[])
    page.wait_for("#state", "serving")


def test_it_fits_a_phone_and_follows_the_colour_scheme(page, cluster):
    def background(scheme):
        page.prefer(scheme)
        return page.each("body", "getComputedStyle(node).backgroundColor")

    cluster.inject("ctx.send", "error", request_id="x" * 256, count=1)
    cluster.complete(range(1, 100), request_id="x" * 256).ok()
    page.resize(390, 800)
    page.log_in(KEY)
    wait_until(lambda: page.each(".timeline"))
    assert page.run("document.documentElement.scrollWidth") == 390
    assert page.each("#failures .cause")
    assert page.cut_off("header > *, li, dd, .node, .node > *, #pools > *, td, td .pill") == []
    assert background("light") != background("dark")


def test_it_shows_the_tokens_that_were_reused_pulled_and_computed(page, cluster):
    prompt = list(range(200, 100, -1))
    cluster.gen[0].complete(prompt, max_tokens=1).ok()
    wait_for_true_index(cluster)
    cluster.complete(prompt).ok()
    page.log_in(KEY)
    page.wait_for("#requests .sources", "0 tokens reused, 96 pulled from :")
    page.wait_for("#figures", "96 pulled")


def test_flexible_workers_show_their_shares_and_requests_their_placement(browser, start_kvrelay):
    cluster = start_kvrelay(roles="flexible", env={"KVRELAY_API_KEY": KEY})
    with browser.open(f"{cluster.url}/dashboard/") as page:
        page.log_in(KEY)
        cluster.complete(range(1, 20), max_tokens=200, ignore_eos=True).ok()
        page.wait_for("#requests", "whole: its prefill pauses no stream")
        shares = [re.search(r"prefill \d+% · decode \d+%", text) for text in page.each(".node")]
    assert len(shares) == 2
    assert all(shares)
