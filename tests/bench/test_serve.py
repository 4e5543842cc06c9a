import asyncio
import json

import pytest
import typer
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvrelay.bench.serve.command import command
from kvrelay.bench.serve.decoders import DecoderWaits
from kvrelay.bench.serve.report import summarize
from kvrelay.cli import main
from kvrelay.loadgen.client import ClientLoad, LatencySample, measure
from kvrelay.loadgen.latency import LatencyTargets
from kvrelay.testing import default_model


def test_the_same_workers_plainly_and_in_both_styles_and_without_pulls(capsys, tmp_path):
    router = "{type: kv_cache_aware, enable_prefix_pulls: always}"
    (tmp_path / "c.yaml").write_text(f"context_servers: {{router: {router}}}")
    sizes = ["--requests=2", "--turns=2", "--input-tokens=64", "--output-tokens=40"]
    sizes += [f"--config={tmp_path / 'c.yaml'}"]
    with pytest.raises(SystemExit) as exit:
        main(["bench", "serve", f"--model={default_model()}", "--device=cpu", "--json", *sizes])
    rows = json.loads(capsys.readouterr().out.splitlines()[-1])["rows"]
    assert exit.value.code == 0
    assert [row["mode"] for row in rows] == [
        "plain",
        "context_first",
        "generation_first",
        "no_pulls",
    ]
    assert [row["handoff_ms"] is None for row in rows] == [True, False, False, False]
    assert [row["prompt_tokens"]["pulled"] for row in rows] == [0, 64, 64, 0]
    assert [row["prompt_tokens"]["computed"] for row in rows] == [272, 272, 272, 336]
    assert all(0 < row["ttft_ms"]["p50"] <= row["ttft_ms"]["p99"] for row in rows)
    assert 0 < rows[2]["after_prefill_percent"]["p50"] < 100


async def test_a_trace_is_replayed_at_its_times_with_its_lengths_and_prefixes(tmp_path, capsys):
    seen = []

    async def completions(request):
        seen.append(body := await request.json())
        if len(body["prompt"]) == 20:
            return web.Response(status=429)
        return web.Response(text='data: {"choices": [{"text": "a"}]}\n\n')

    rows = [(0, 32, 5, [1, 2]), (2000, 48, 7, [1, 2, 3]), (2000, 20, 1, [4, 5])]
    keys = "timestamp", "input_length", "output_length", "hash_ids"
    (tmp_path / "t").write_text(
        "\n".join(json.dumps(dict(zip(keys, r, strict=True))) for r in rows)
    )
    app = web.Application()
    app.add_routes([web.post("/v1/completions", completions)])
    async with TestServer(app) as server:
        options = {"trace": str(tmp_path / "t"), "speed": 10, "ttft_ms": 60_000, "as_json": True}
        url = [f"127.0.0.1:{server.port}"]
        with pytest.raises(typer.Exit):
            await asyncio.to_thread(command, url=url, model="m", **options)
    first, second = (next(b for b in seen if b["max_tokens"] == n)["prompt"] for n in (5, 7))
    assert (len(second), second[:32]) == (48, first)
    (row,) = json.loads(capsys.readouterr().out.splitlines()[-1])["rows"]
    assert (row["failed"], row["within_targets"]) == (1, 2 / 3)
    assert 0 < row["goodput"] <= 2 / 0.19


def test_goodput_counts_the_requests_that_meet_both_targets():
    samples = [
        LatencySample(90, [10, 30], 3),
        LatencySample(110, [1], 2),
        LatencySample(90, [21], 2),
        LatencySample(error="x"),
    ]
    row = summarize(samples, seconds=2, targets=LatencyTargets(ttft=0.1, tpot=0.02))
    assert (row["within_targets"], row["goodput"]) == (0.25, 0.5)


async def test_a_server_that_has_only_openais_api():
    async def models(request):
        return web.json_response({"data": [{"id": "theirs"}]})

    async def completions(request):
        body = await request.json()
        assert (body["model"], "ignore_eos" in body) == ("theirs", False)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for text, reason in ("a", None), ("b", None), ("c", None), ("", "stop"):
            await asyncio.sleep(0.02)
            event = {"choices": [{"text": text, "finish_reason": reason}]}
            await response.write(f"data: {json.dumps(event)}\r\n\r\n".encode())
        await response.write(b"data: [DONE]\r\n\r\n")
        return response

    app = web.Application()
    app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
    async with TestServer(app) as server:
        load = ClientLoad(
            requests=2, concurrency=2, input_tokens=5, output_tokens=3, extensions=False
        )
        samples, _ = await measure([f"http://127.0.0.1:{server.port}"], None, load)
    assert [(s.error, s.tokens, len(s.gaps)) for s in samples] == [(None, 3, 2)] * 2
    assert all(sample.ttft >= 19 for sample in samples)


def test_failed_requests_are_counted_and_not_timed():
    timings = {"after_prefill_ms": 2, "prefill_ms": 150, "ctx_queue_ms": 40}
    row = summarize(
        [LatencySample(200, [10, 30], 3, timings), LatencySample(error="503")], seconds=0.5
    )
    assert (row["failed"], row["tokens_per_second"], row["gap_ms"]["p50"]) == (1, 6, 20)
    assert row["after_prefill_percent"] == {"p50": 1, "p99": 1}
    assert row["outside_prefill_ms"] == {"p50": 10, "p99": 10}


async def test_an_engines_own_metric_gives_the_wait_since_the_warm_up():
    metric, seen = "vllm:request_queue_time_seconds", {"count": 2, "sum": 9}

    async def info(request):
        gen = {"role": "gen", "state": "serving", "engine": "vllm", "admin_url": None}
        return web.json_response({"workers": [gen | {"url": request.host}]})

    async def metrics(request):
        samples = (f"{metric}_{part} {value}\n" for part, value in seen.items())
        return web.Response(text=f"# TYPE {metric} histogram\n" + "".join(samples))

    def measure_waits(url):
        waits = DecoderWaits([url], None)
        waits.restart()
        assert dict(waits.means_ms()) == {"vllm_wait_ms": None}
        seen.update(count=6, sum=10)
        return dict(waits.means_ms())

    app = web.Application()
    routes = {"/cluster_info": info, "/metrics": metrics, "/health": metrics}
    app.add_routes([web.get(path, handler) for path, handler in routes.items()])
    async with TestServer(app) as server:
        means = await asyncio.to_thread(measure_waits, f"127.0.0.1:{server.port}")
    assert means == {"vllm_wait_ms": 250}
