import json
from pathlib import Path

import pytest

from kvrelay.bench import decode
from kvrelay.core.config import load_config
from kvrelay.testing.models import tiny_model

ROOT = Path(__file__).parents[2]


def test_the_limit_counts_each_byte_that_a_step_must_read(tmp_path, capsys, device):
    model = tiny_model(tmp_path, "gemma")
    decode.command(str(model), device, batch=3, context=40, steps=2, as_json=True)
    result = json.loads(capsys.readouterr().out.splitlines()[-1])
    # One full layer, and one with a window of 24: K and V, 2 heads of 16, in float32.
    assert result["kv_bytes"] == 3 * (40 + 24) * 2 * 2 * 16 * 4
    layer = 64 * (64 + 32 + 32 + 64) + 3 * 64 * 128 + 4 * 64 + 2 * 16
    assert result["weight_bytes"] == (2 * layer + 64 + 258 * 64) * 4
    assert result["ratio"] == pytest.approx(result["step_ms"] / result["limit_ms"])


def test_the_default_shape_is_that_of_the_example():
    example = load_config(ROOT / "configs/llama-3-8b.yaml", {}).generation_servers
    shape = json.loads((ROOT / example.model / "config.json").read_text())
    assert decode.LLAMA_3_8B.items() <= shape.items()
