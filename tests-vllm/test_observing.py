"""What an operator's tools get from real vLLM servers: traces, and the metrics that alerts name."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from servers import fresh_prompt, pair

from kvrelay.launch.polling import get
from kvrelay.testing import wait_until
from tests.operations.receiver import Receiver

ALERTS = (Path(__file__).parents[1] / "configs" / "alerts.yaml").read_text()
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
        pages = [get(f"http://{target}/metrics", secret, 30)[1] for target in group["targets"]]
        families = [family for page in pages for family in text_string_to_metric_families(page)]
        assert named <= {sample.name for family in families for sample in family.samples}
