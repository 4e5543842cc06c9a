import pytest

from kvrelay.testing import wait_until
from tests.operations.browser import CHROMIUM, Browser
from tests.operations.conftest import KEY

MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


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
    stages = page.each("#requests tbody tr:first-child .timeline i", "node.title.split(':')[0]")
    assert stages[2:] == ["routing", "ctx queue", "prefill", "decode", "transfer", "gen queue"]
    heights = page.each("#pools polygon.held", "node.getBBox().height")
    assert heights[0] * cluster.ctx[0].stats()["blocks"]["total"] >= 2.99  # the lease's 3 blocks


def test_it_says_when_it_has_lost_the_coordinator_and_comes_back(page):
    page.log_in(KEY)
    page.wait_for("#state", "serving")
    page.call("Network.setBlockedURLs", urls=["*cluster_info*"])
    page.wait_for("#warnings", "does not answer")
    page.call("Network.setBlockedURLs", urls=[])
    page.wait_for("#state", "serving")


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    def background(scheme):
        page.prefer(scheme)
        return page.each("body", "getComputedStyle(node).backgroundColor")

    page.resize(390, 800)
    page.log_in(KEY)
    wait_until(lambda: page.each(".timeline"))
    assert page.run("document.documentElement.scrollWidth") == 390
    assert background("light") != background("dark")
