"""What an operator's tools get from real vLLM servers: traces, metrics and the dashboard."""

import re
import time
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.launch.server import get
from kvrelay.testing import wait_until
from tests.operations.browser import CHROMIUM, Browser
from tests.operations.dashboard import find, stages
from tests.operations.receiver import Receiver
from tests.vllm.servers import BLOCK, fresh_prompt, pair, rotate

ALERTS = (Path(__file__).parents[2] / "configs" / "alerts.yaml").read_text()
BUILT_IN_ONLY = "kvrelay_preemptions", "kvrelay_queue_seconds"  # their rules name vLLM's too


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def traced(receiver):
    own = {"engine_args": [f"--otlp-traces-endpoint={receiver.grpc_url}"]}
    with pair(own, own, otlp_config={"otlp_traces_endpoint": receiver.grpc_url}) as cluster:
        cluster.complete(fresh_prompt(200)).ok()
        yield cluster


def test_vllms_own_spans_join_the_coordinators_trace(traced, receiver):
    def legs():
        requests = [span for span in receiver.trees() if span.name == "POST /v1/completions"]
        found = [span for request in requests for span in request.children]
        return {span.name: {child.name for child in span.children} for span in found}

    wait_until(lambda: sum(map(len, legs().values())) >= 5, "five spans under the legs")
    assert legs() == {
        "routing": set(),
        "ctx leg": {"prefill", "llm_request"},
        "gen leg": {"transfer", "decode", "llm_request"},
    }


def test_each_worker_serves_every_metric_that_the_alerts_name(traced):
    named = set(re.findall(r"\b(?:vllm:|kvrelay_(?!coordinator))\w+", ALERTS))
    named = {name for name in named if not name.startswith(BUILT_IN_ONLY)}
    groups = traced.coordinator.get("/scrape_targets").ok().body
    assert [group["labels"]["role"] for group in groups] == ["ctx", "gen"]
    for group in groups:
        secret = traced.coordinator.secret
        urls = (f"http://{target}/metrics" for target in group["targets"])
        pages = [get(url, secret, 30).data.decode() for url in urls]
        families = [family for page in pages for family in text_string_to_metric_families(page)]
        assert named <= {sample.name for family in families for sample in family.samples}


@pytest.fixture
def page(cluster, tmp_path):
    if not CHROMIUM:
        pytest.skip("needs chromium on PATH")
    with Browser(tmp_path) as browser, browser.open(f"{cluster.url}/dashboard") as page:
        page.wait_for("#figures")
        yield page


@pytest.mark.parametrize("style", ["generation_first", "context_first"])
def test_a_stream_without_usage_is_counted_and_is_one_servers_own(cluster, style):
    def counted():
        page = cluster.coordinator.get("/metrics").body
        return {s: float(n) for s, n in re.findall(r'tokens_total{source="(\w+)"} (\S+)', page)}

    def fields(reply):
        """Of the first chunk and of the last, which alone has the fingerprint."""
        *chunks, done = reply.ok().events
        return list(chunks[0]), list(chunks[-1]), all(chunk["choices"] for chunk in chunks), done

    rotate(cluster, *cluster.workers)  # a restarted coordinator is ready once it has them all
    cluster.use_style(style)
    rotate(cluster, cluster.ctx[0], cluster.gen[0])
    prompt = fresh_prompt(2 * BLOCK + 5)
    alone, before = cluster.ctx[0].complete(prompt, stream=True), counted()

    relayed = cluster.complete(prompt, stream=True)

    assert (fields(relayed), relayed.tokens) == (fields(alone), alone.tokens)
    added = {source: count - before[source] for source, count in counted().items()}
    assert added == {"reused": 2 * BLOCK, "pulled": 0, "computed": 5}


def test_the_dashboard_finds_a_running_stream_and_names_all_of_its_time(cluster, page):
    cluster.inject("ctx.send", "delay", ms=2000, count=1)
    call = cluster.coordinator.send(
        fresh_prompt(50), request_id="Slow", stream=True, max_tokens=900
    )
    assert find(page, "slow", "running") == "Slow"
    reply_id = next(call.events())["id"]
    time.sleep(0.2)
    call.close()
    assert find(page, reply_id, "cancelled") == "Slow"
    shown = stages(page)
    assert shown["hand-off"] >= 1990
    assert shown["decode"] >= 200


def test_the_dashboard_names_a_decoder_that_is_killed_in_mid_answer(cluster, page):
    gen = cluster.gen[0]
    call = cluster.coordinator.send(
        fresh_prompt(50), request_id="cut off", stream=True, max_tokens=900
    )
    next(call.events())
    gen.kill()
    assert call.reply().error
    page.type("#search", "cut off")
    page.wait_for("#failures .cause", f"worker_lost gen 127.0.0.1:{gen.port} ")
