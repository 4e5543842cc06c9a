import gzip
import json
import lzma

import pytest

from kvrelay.bench import index
from kvrelay.bench.router.command import command
from kvrelay.bench.router.peers import routers
from kvrelay.bench.router.replay import rate_for_load, replay
from kvrelay.core.errors import ConfigError
from kvrelay.loadgen.request import TraceRequest
from kvrelay.loadgen.traces import load_trace

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type"


def line(timestamp, *ids):
    return json.dumps({"timestamp": timestamp, "input_length": 512 * len(ids), "hash_ids": ids})


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_replay_matches_a_worked_example():
    trace = [TraceRequest(0, 1024, [1, 2]), TraceRequest(500, 2048, [1, 2, 3, 4])]
    outcome = replay(trace, routers(32)["round_robin"], 1, 4096, rate=1024)
    assert outcome[:2] == pytest.approx((1 / 3, (1 + 1.5) / 2))


def test_a_pull_takes_its_time_and_saves_the_prefill():
    trace = [TraceRequest(0, 1024, [1, 2]), TraceRequest(2000, 2048, [1, 2, 3, 4])]
    outcome = replay(trace, routers(32)["round_robin"], 2, 4096, rate=1024, pull_rate=4096)
    assert (outcome.hit_rate, outcome.pulled) == (1 / 3, 1 / 3)
    assert outcome.ttft_mean_s == pytest.approx((1 + 0.25 + 1) / 2)


def test_a_hot_prefix_is_spread_and_a_cold_one_is_not():
    for workload, least_hits in ("hot", 0.99), ("documents", 1.02):
        trace = load_trace(workload)[:500]
        rate = rate_for_load(trace, 8, 256_000, 0.8)
        ours, dynamo = (
            replay(trace, routers(32)[name], 8, 256_000, rate)
            for name in ("kv_cache_aware", "dynamo")
        )
        assert ours.hit_rate >= least_hits * dynamo.hit_rate
        assert ours.ttft_mean_s <= 1.25 * dynamo.ttft_mean_s


def test_reports_and_plots_a_trace_as_people_save_it(tmp_path, capsys):
    text = "\ufeff" + "\r\n".join([line(9000, 1, 2, 3), "", line(0, 1, 2), line(4000, 7)])
    (tmp_path / "t.jsonl.xz").write_bytes(lzma.compress(text.encode()))
    command(str(tmp_path / "t.jsonl.xz"), 3, plot=tmp_path / "plot.png", as_json=True)
    hit_rates = {row["policy"]: row["hit_rate"] for row in last_json(capsys)["rows"]}
    assert (hit_rates["round_robin"], hit_rates["kv_cache_aware"]) == (0, 1 / 3)
    assert hit_rates["round_robin + pulls"] == 1 / 3
    assert {"trtllm", "dynamo", "dynamo + pulls"} < hit_rates.keys()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_qwen_bailians_ids_are_of_16_tokens_and_its_times_are_seconds(tmp_path, capsys):
    rows = [
        {"chat_id": chat, "timestamp": time, "input_length": 1024, "hash_ids": [0, 1, *own]}
        for chat, time, own in [(0, 0.0, range(100, 162)), (1, 61.5, range(200, 262))]
    ]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command(str(tmp_path / "t.jsonl"), workers=1, as_json=True)
    first, *_, last = capsys.readouterr().out.splitlines()
    assert first == "read 2 requests over 61.5 s, in blocks of 16 tokens"
    assert {row["hit_rate"] for row in json.loads(last)["rows"]} == {32 / 2048}


def test_other_block_sizes_are_worked_out_or_given(tmp_path):
    def load(length, **options):
        ids = [-(2**63), "9f2c", 2**64 - 1, 7, 7]
        rows = ({"timestamp": time, "input_length": length, "hash_ids": ids} for time in (0, 2, 4))
        (tmp_path / "t").write_text("\n".join(map(json.dumps, rows)))
        last = load_trace(str(tmp_path / "t"), **options)[-1]
        return last.timestamp, last.block_tokens, len(set(last.tokens()))

    assert load(300) == (4, 64, 4)
    assert load(500, block_tokens=100, time_unit="s", limit=2) == (2000, 100, 4)


@pytest.mark.parametrize(
    "text",
    [
        f"{AZURE}\n2023-11-16 18:17:03.9799600,1500,10\n2023-11-16 18:17:06.4799600,2000,8\n",
        f"{AZURE}\n2024-05-10 00:00:00+00:00,1500,5\n2024-05-10T02:00:02.5+02:00,2000,6",
        f"{BURSTGPT}\n5,GPT-4,1500,1,1501,API log\n6,GPT-4,0,0,0,API log\n7.5,GPT-4,2000,0,2000,",
        '\ufeffMy trace;\r\n;\r\n"Request tokens"; timestamp\r\n2000.0;2.5\r\n;\r\n1.5E+03;0\r\n',
    ],
)
def test_azures_and_burstgpts_files_load_and_share_nothing(tmp_path, text):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(text.encode()))
    first, second = trace = load_trace(str(tmp_path / "t.csv.gz"))
    assert second.timestamp - first.timestamp == pytest.approx(2500)
    assert [len(request.tokens()) for request in trace] == [1500, 2000]
    assert bool(first.output_length) == ("My trace" not in text)
    assert replay(trace, routers(32)["kv_cache_aware"], 1, 4096, rate=1000).hit_rate == 0


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line(0, 1), "{}"], "line 2: Object missing required field"),
        ([line(0, 1).replace("512", "9999")], "an id for each 512 tokens"),
        ([line(0, 1, 2), line(1, 1, 2).replace("1024", "32")], "line 2: .* an id for each 512"),
        ([line(t, 1, 2).replace("1024", "40") for t in (0, 1)], "16 or 32 tokens: give --block"),
        (["version https://git-lfs.github.com/spec/v1"], "expected a JSON object, or a header"),
        ([AZURE, "11/16/2023 18:17,5,1"], "line 2: '11/16/2023 18:17' is neither"),
        ([AZURE, "2023-11-16 18:17:03,1.000,1"], "'1.000' is not a number of tokens"),
        ([AZURE, "2023-11-16 18:17:03,1,024,1"], "4 values for 3 columns"),
        ([], "needs requests at two times"),
        ([line(0, 1), line(1, 1, 2, 3)], "1,536 tokens does not fit"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, lines, message):
    (tmp_path / "trace").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match=message):
        command(str(tmp_path / "trace"), capacity_tokens=1024)


def test_the_index_benchmark_checks_its_answers_and_counts_its_blocks(capsys):
    index.command(workers=3, blocks=60, prompt_blocks=10, peer=False, as_json=True)
    assert last_json(capsys)["blocks"] == 3 * 2 + 6 * 8
