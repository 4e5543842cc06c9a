import json
import lzma

import pytest

from kvrelay.bench import index, router
from kvrelay.bench.router.peers import routers
from kvrelay.bench.router.replay import rate_for_load, replay
from kvrelay.bench.router.traces import Request, load_trace
from kvrelay.core.errors import ConfigError


def line(timestamp, *ids):
    return json.dumps({"timestamp": timestamp, "input_length": 512 * len(ids), "hash_ids": ids})


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_a_replay_matches_a_worked_example():
    trace = [Request(0, 1024, [1, 2]), Request(500, 2048, [1, 2, 3, 4])]
    outcome = replay(trace, routers(32)["round_robin"], 1, 4096, rate=1024)
    assert outcome[:2] == pytest.approx((1 / 3, (1 + 1.5) / 2))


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
    router.command(str(tmp_path / "t.jsonl.xz"), 3, plot=tmp_path / "plot.png", as_json=True)
    hit_rates = {row["policy"]: row["hit_rate"] for row in last_json(capsys)["rows"]}
    assert (hit_rates["round_robin"], hit_rates["kv_cache_aware"]) == (0, 1 / 3)
    assert {"trtllm", "dynamo"} < hit_rates.keys()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([line(0, 1), "{}"], "line 2: Object missing required field"),
        ([line(0, 1).replace("512", "9999")], "an id for each 512 tokens"),
        ([], "needs requests at two times"),
        ([line(0, 1), line(1, 1, 2, 3)], "1,536 tokens does not fit"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, lines, message):
    (tmp_path / "trace").write_text("\n".join(lines))
    with pytest.raises(ConfigError, match=message):
        router.command(str(tmp_path / "trace"), capacity_tokens=1024)


def test_the_index_benchmark_checks_its_answers_and_counts_its_blocks(capsys):
    index.command(workers=3, blocks=60, prompt_blocks=10, peer=False, as_json=True)
    assert last_json(capsys)["blocks"] == 3 * 2 + 6 * 8
