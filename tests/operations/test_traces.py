"""Traces, as a receiver gets them. A coordinator that stops sends all that it still has."""

import asyncio
import subprocess
import sys

import pytest

from kvrelay.core.config import load_config
from kvrelay.core.errors import BadRequest, ConfigError, TransferError
from kvrelay.http.server import json_response
from kvrelay.launch.host import reserve_port
from tests.coordinator.stage import Stage, hang, until
from tests.operations.receiver import Receiver

TRACE, CLIENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
REQUEST = "POST /v1/completions"


@pytest.fixture
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture
async def stage():
    async with Stage() as stage:
        yield stage


def sending_to(endpoint):
    return {"otlp_config": {"otlp_traces_endpoint": endpoint}}


async def traces(stage, receiver):
    stage.stop.set()
    await stage.running
    return receiver.trees()


@pytest.mark.parametrize("style", ["context_first", "generation_first"])
def test_a_request_is_one_trace_with_a_span_for_each_stage(cluster, receiver, style):
    coordinator, untraced = cluster.coordinator, {"otlp_config": {"otlp_traces_endpoint": None}}
    coordinator.restart(schedule_style=style, num_workers=2, **sending_to(receiver.grpc_url))
    try:
        cluster.wait_ready()
        reply = cluster.complete("a private matter", request_id="mine", return_timings=True).ok()
        assert coordinator.terminate() == 0
    finally:
        coordinator.restart(schedule_style="context_first", num_workers=1, **untraced)

    [request] = receiver.trees()
    assert request.outline() == {
        REQUEST: [
            "routing",
            {"ctx leg": ["ctx queue", "prefill"]},
            {"gen leg": ["gen queue", "transfer", "decode"]},
        ]
    }
    _, ctx, gen = request.children
    stages = {span.name: span for span in ctx.children + gen.children}
    timings = reply.body["choices"][0]["timings"]
    assert stages["prefill"].ms == pytest.approx(timings["prefill_ms"])
    assert stages["transfer"].ms == pytest.approx(timings["transfer_ms"])
    assert stages["transfer"].attributes["kvrelay.bytes"] == timings["transfer_bytes"]
    assert stages["prefill"].end <= stages["transfer"].end <= stages["decode"].start
    assert stages["decode"].end == gen.end <= request.end
    assert request.attributes["kvrelay.request_id"] == "mine"
    assert f"http://{ctx.attributes['kvrelay.worker']}" == cluster.ctx[0].url
    assert gen.attributes["gen_ai.usage.output_tokens"] == len(reply.tokens)
    assert receiver.services == {"kvrelay"}
    assert b"private" not in receiver.received


async def test_choices_and_retries_stay_in_the_clients_trace(stage, receiver, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "ours")
    await stage.start(**sending_to(receiver.http_url))

    async def fail_once(job):
        stage.gen[0].script.clear()
        raise TransferError("lost")

    stage.gen[0].script[0] = fail_once
    headers = {"traceparent": f"00-{TRACE}-{CLIENT}-01"}
    assert (await stage.complete(n=2, headers=headers)).attempts == 2

    [request] = await traces(stage, receiver)
    assert (request.trace, request.parent, request.failed) == (TRACE, CLIENT, False)
    decodes = [span for span in request.children if span.name == "gen leg"]
    assert {span.attributes["kvrelay.choice"] for span in decodes} == {0, 1}
    attempts = sorted((span.attributes["kvrelay.attempt"], span.failed) for span in decodes)
    assert attempts == [(1, False), (1, True), (2, False)]
    assert receiver.services == {"ours"}


async def test_a_failure_or_a_refusal_is_an_error_and_a_clients_own_doing_is_not(stage, receiver):
    await stage.start(max_concurrent_requests=1, **sending_to(receiver.http_url))
    [gen] = stage.gen
    gen.script = {2: TransferError("it quotes a private matter")}
    assert (await stage.complete(stream=True)).status == 200
    gen.script = {0: BadRequest("no")}
    await stage.complete()
    gen.script, gen.jobs = {0: hang}, []
    leaving = asyncio.create_task(stage.complete())
    await until(lambda: gen.jobs)
    await stage.complete()
    leaving.cancel()
    await until(lambda: gen.cancelled)

    requests = await traces(stage, receiver)
    assert [(span.failed, span.attributes.get("error.type")) for span in requests] == [
        (True, "kv_transfer_failed"),
        (False, "invalid_request"),
        (False, None),
        (True, "overloaded"),
    ]
    assert requests[2].attributes["kvrelay.cancelled"]
    assert b"private" not in receiver.received


async def test_vllm_is_told_of_its_leg_and_the_transfer_comes_from_its_side_port(stage, receiver):
    await stage.start_vllm(**sending_to(receiver.grpc_url))
    [ctx], [gen] = stage.ctx, stage.gen

    async def slowly(request):
        await asyncio.sleep(0.01)
        return json_response({"choices": []})

    gen.answers = [slowly]
    await stage.complete(headers={"TraceParent": f"00-{TRACE}-{CLIENT}-01", "tracestate": "a=b"})

    async def is_timed():
        return "transfer_ms" in (await stage.get("/perf_metrics"))[0]["timings"]

    await until(is_timed)
    [request] = await traces(stage, receiver)
    legs = [{"ctx leg": ["prefill"]}, {"gen leg": ["transfer", "decode"]}]
    assert request.outline() == {REQUEST: ["routing", *legs]}
    for server, leg in zip((ctx, gen), request.children[1:], strict=True):
        assert server.legs[0].headers.getall("traceparent") == [f"00-{TRACE}-{leg.id}-01"]
        assert server.legs[0].headers["tracestate"] == "a=b"
    transfer, decode = request.children[2].children
    assert (transfer.ms, transfer.end <= decode.start) == (2, True)


async def test_the_clients_sampling_is_kept_and_a_broken_header_starts_a_trace(stage, receiver):
    await stage.start_vllm(**sending_to(receiver.http_url))
    for header in f"00-{TRACE}-{CLIENT}-00", "nonsense":
        assert (await stage.complete(headers={"traceparent": header})).status == 200
    [request] = await traces(stage, receiver)
    assert (request.parent, request.trace != TRACE) == ("", True)
    assert stage.gen[0].legs[0].headers["traceparent"].endswith("-00")


@pytest.mark.parametrize("endpoint", ["http://[::1", "http://127.0.0.1:port"])
def test_a_broken_address_is_refused_by_name(endpoint):
    with pytest.raises(ConfigError, match="otlp_traces_endpoint is not an address"):
        load_config(None, sending_to(endpoint))


async def test_requests_are_served_without_a_receiver(stage, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "0.1")
    with reserve_port() as silent:
        await stage.start(**sending_to(f"http://127.0.0.1:{silent.getsockname()[1]}"))
        assert (await stage.complete()).tokens == [11, 12, 13, 14]
        stage.stop.set()
        await stage.running


async def test_without_the_extra_the_log_says_what_to_install(stage, receiver, monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "kvrelay.coordinator.observe.tracing.otlp", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry", None)
    await stage.start(**sending_to(receiver.http_url))
    assert (await stage.complete()).status == 200
    assert "pip install '.[otlp]'" in caplog.text


def test_nothing_of_opentelemetry_is_loaded_while_tracing_is_off():
    program = """
import sys
from kvrelay.coordinator.service import Coordinator
from kvrelay.core.config import load_config
Coordinator(load_config(), [])
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "kvrelay.coordinator.observe.tracing" in loaded
    assert not {"opentelemetry", "grpc"} & set(loaded)
