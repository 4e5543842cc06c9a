import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvrelay.bench.serve import summarize
from kvrelay.bench.serve_load import Load, Sample, measure
from kvrelay.cli import main
from kvrelay.testing import default_model


def test_the_same_workers_plainly_and_in_both_styles(capsys):
    sizes = ["--requests=3", "--input-tokens=64", "--output-tokens=4"]
    with pytest.raises(SystemExit) as exit:
        main(["bench", "serve", f"--model={default_model()}", "--device=cpu", "--json", *sizes])
    rows = json.loads(capsys.readouterr().out.splitlines()[-1])["rows"]
    assert exit.value.code == 0
    assert [row["mode"] for row in rows] == ["plain", "context_first", "generation_first"]
    assert [row["handoff_ms"] is None for row in rows] == [True, False, False]
    assert all(0 < row["ttft_ms"]["p50"] <= row["ttft_ms"]["p99"] for row in rows)
    assert 0 < rows[2]["after_prefill_percent"]["p50"] < 100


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
        load = Load(requests=2, concurrency=2, input_tokens=5, output_tokens=3, extensions=False)
        samples, _ = await measure([f"http://127.0.0.1:{server.port}"], None, load, lambda: None)
    assert [(s.error, s.tokens, len(s.gaps)) for s in samples] == [(None, 3, 2)] * 2
    assert all(sample.ttft >= 19 for sample in samples)


def test_failed_requests_are_counted_and_not_timed():
    timings = {"after_prefill_ms": 2, "prefill_ms": 150, "ctx_queue_ms": 40}
    row = summarize([Sample(200, [10, 30], 3, timings), Sample(error="503")], seconds=0.5)
    assert (row["failed"], row["tokens_per_second"], row["gap_ms"]["p50"]) == (1, 6, 20)
    assert row["after_prefill_percent"] == {"p50": 1, "p99": 1}
    assert row["outside_prefill_ms"] == {"p50": 10, "p99": 10}
