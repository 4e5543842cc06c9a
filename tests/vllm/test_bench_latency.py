"""`kvrelay bench latency` and `bench drain`, on servers that they start themselves."""

import json

import pytest
import yaml

from kvrelay.bench.latency.drain import WAYS
from kvrelay.testing import default_model
from tests.vllm.servers import kvrelay

PEERS = {"NIXL pull, router", "NIXL push, router", "NIXL push, both legs"}
SIZES = (
    *("--length=100", "--length=5000", "--history=600", "--history=30000", "--turn-tokens=128"),
    *("--streams=2", "--clients=3", "--input-tokens=100", "--output-tokens=8"),
    *("--rounds=1", "--load-rounds=1"),
)


@pytest.fixture
def file(tmp_path):
    settings = {
        "engine": "vllm",
        "model": str(default_model(head_dim=64)),
        "device": "cpu",
        "dtype": "float32",
        "enable_cuda_graphs": False,
        "max_seq_len": 4096,
        "kv_cache_config": {"max_tokens": 16384},
        "worker_timeout_ms": 60_000,  # a starting server takes whole cores from the others
        "context_servers": {"router": {"type": "kv_cache_aware"}},
    }
    (file := tmp_path / "cluster.yaml").write_text(yaml.safe_dump(settings))
    return file


def test_a_drain_is_measured_in_every_way(file):
    sizes = "--streams=2", "--input-tokens=200", "--output-tokens=1000", "--rounds=1"

    *table, last = kvrelay("bench", "drain", f"--config={file}", *sizes, "--json")

    print(*table, sep="\n")
    rows = json.loads(last)
    assert [(row["way"], row["moved"]) for row in rows] == [(way, 2) for way in WAYS]
    assert all(row["longest_gap_ms"] > row["usual_gap_ms"] for row in rows)


def test_every_part_is_measured_for_every_set_up(file):
    *tables, last = kvrelay("bench", "latency", f"--config={file}", *SIZES, "--json")

    print(*tables, sep="\n")
    result = json.loads(last)
    rows = {(row["figure"], row["size"]): row for row in result["rows"]}
    assert list(rows) == [
        *(("later_turn", 600), ("later_turn_computed", 600)),
        *(("first_token", 100), ("second_token", 100)),
        *(("busy_first_token", 100), ("busy_loaded", 100)),
        *(("requests_per_s", 3), ("p99_gap", 3)),
    ]
    for (figure, _), row in rows.items():
        others = {"no pulls"} if figure.startswith("later_turn") else PEERS
        flexible = set() if figure in ("requests_per_s", "p99_gap") else {"flexible"}
        assert set(row["medians"]) == {"plain", "kvrelay"} | flexible | others
    # One server has the last answer cached, and a ctx that does not pull computes it again.
    computed = rows["later_turn_computed", 600]["medians"]
    assert 128 <= computed["plain"] < 192
    assert 256 <= computed["no pulls"] < 320
    assert [note.partition(":")[0] for note in result["notes"]] == [
        "skipped a history of 30,000 tokens",
        "skipped a prompt of 5,000 tokens",
    ]
