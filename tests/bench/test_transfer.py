import json

import pytest

from kvrelay.bench import kernels, transfer
from kvrelay.bench.transfer.case import Case
from kvrelay.bench.transfer.workload import BenchMemory, blocks
from kvrelay.core.errors import ConfigError, KVRelayError


def last_json(capsys):
    return json.loads(capsys.readouterr().out.splitlines()[-1])


def test_the_transfer_benchmark_reports_each_row_and_draws_them(capsys, tmp_path):
    picture = tmp_path / "rates.png"
    transfer.command(total_mib=[4], transfers=[1, 16], repeats=1, plot=picture, as_json=True)
    rows = last_json(capsys)["rows"]
    assert {(row["piece_kib"], row["placement"]) for row in rows} == {
        (kib, placement) for kib in (32, 256, 4096) for placement in ("scattered", "contiguous")
    }
    assert all(row["kvrelay_gbps"] > 0 and row["copy_gbps"] > 0 for row in rows)
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_over_tcp_it_times_bare_sockets_too_and_a_busy_sender_from_the_claim(capsys, monkeypatch):
    monkeypatch.setattr(
        "kvrelay.transfer.transport.nixl.package", lambda: None
    )  # NIXL is slow here
    options = {"tcp": True, "from_claim": True, "busy_sender": True, "contiguous": False}
    transfer.command(total_mib=[1], piece_kib=[128], repeats=1, as_json=True, **options)
    rows = last_json(capsys)["rows"]
    conditions = [("pull", "idle"), ("claim", "idle"), ("claim", "busy")]
    assert [(row["clock"], row["sender"]) for row in rows] == conditions
    assert all(row["transport"] == "tcp" and row["socket_gbps"] > 0 for row in rows)


@pytest.mark.parametrize("wrong_bits", [0, 1])
def test_its_check_sees_one_wrong_bit(wrong_bits):
    case = Case(256, 32, "scattered", 1)
    source, target = (BenchMemory([case], "cpu", is_source=side) for side in (True, False))
    failures = 0
    try:
        with target.checked(case, True):
            (ours,), (theirs,) = blocks(case, is_source=False), blocks(case, is_source=True)
            target.words.view(8, -1)[ours] = source.words.view(8, -1)[theirs]
            target.words[-1] ^= wrong_bits
    except KVRelayError:
        failures += 1
    assert failures == wrong_bits


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"piece_kib": [48]}, "multiple of 32"),
        ({"total_mib": [1], "piece_kib": [4096]}, "too small"),
        ({"device": "tpu"}, "cpu or cuda"),
    ],
)
def test_it_refuses_what_it_cannot_measure(options, cause):
    with pytest.raises(ConfigError, match=cause):
        transfer.command(**options)


def test_the_kernel_benchmark_covers_each_layout(capsys):
    kernels.command(total_mib=16, repeats=1, as_json=True)
    rows = last_json(capsys)["rows"]
    assert [row["pool"] for row in rows] == [shape.name for shape in kernels.SHAPES]
    assert all(row["gather_gbps"] > 0 and row["scatter_gbps"] > 0 for row in rows)
