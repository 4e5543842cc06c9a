import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError
from kvrelay.integrations.vllm import launch
from kvrelay.integrations.vllm.layout import Cache
from kvrelay.integrations.vllm.settings import read_settings

EXAMPLE = Path(__file__).parents[2] / "configs/vllm.yaml"
PARALLELISM = [
    "pipeline_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
    "nnodes",
]


def read(transfer=(), parallel=(), kinds=("FullAttentionSpec",), sleep=False, **spec):
    usual = {"kv_role": "kv_consumer", "kv_port": 1, "kv_connector_extra_config": {}}
    vllm_config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(**usual | dict(transfer)),
        parallel_config=SimpleNamespace(**dict.fromkeys(PARALLELISM, 1) | dict(parallel)),
        model_config=SimpleNamespace(enable_sleep_mode=sleep, max_model_len=100),
        scheduler_config=SimpleNamespace(max_num_seqs=8),
        kv_events_config=None,
        lora_config=None,
    )
    spec = {"tokens_per_state": 1, "num_heads": 2, "num_kv_heads": 2} | spec
    groups = [SimpleNamespace(kv_cache_spec=type(kind, (), spec)()) for kind in kinds]
    return read_settings(vllm_config, SimpleNamespace(kv_cache_groups=groups))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"parallel": {name: 2}}, f"{name} is 2") for name in PARALLELISM),
        ({"transfer": {"kv_role": "kv_both"}}, "not kv_both"),
        ({"transfer": {"kv_connector_extra_config": {"timeout": 1}}}, "no key timeout"),
        ({"transfer": {"kv_connector_extra_config": {"staging_mib": 0}}}, "staging_mib"),
        ({"sleep": True}, "enable_sleep_mode"),
        ({"kinds": ["MambaSpec"]}, "MambaSpec"),
        ({"kinds": ["FullAttentionSpec"] * 2}, "one group"),
        ({"kinds": ["SlidingWindowSpec"], "sliding_window": 99}, "--max-model-len to 99"),
        ({"tokens_per_state": 4}, "packs tokens"),
    ],
)
def test_what_cannot_be_moved_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        read(**settings)


def test_a_window_that_no_prompt_outgrows_is_accepted():
    assert read(kinds=["SlidingWindowSpec"], sliding_window=100).role == "gen"


def test_layers_of_different_shapes_are_refused():
    layers = [torch.zeros(4, 2, 16, 8), torch.zeros(4, 2, 16, 16)]
    with pytest.raises(ConfigError, match="differ in shape"):
        Cache(layers, tokens_per_block=16, heads=2, backend="FLASH_ATTN")


def test_a_section_reaches_the_connector_through_vllms_flags(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    given = {"kv_transfer_timeout_ms": 1234, "kv_load_failure_policy": "recompute"}
    section = load_config(EXAMPLE, {"cache_transceiver_config": given}).generation_servers

    flags = dict(a.split("=", 1) for a in launch.arguments(section, "gen", 8002) if "=" in a)

    transfer = json.loads(flags["--kv-transfer-config"])
    settings = read(transfer)
    assert (settings.role, settings.side_port) == ("gen", 9002)
    assert settings.config.cache_transceiver_config.kv_transfer_timeout_ms == 1234
    assert transfer["kv_load_failure_policy"] == "recompute"
    with pytest.raises(ConfigError, match="port 8003"):
        launch.arguments(section, "gen", 8003)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context_servers": {"engine": "kvrelay"}}, "are for `engine: vllm`"),
        ({"context_servers": {"engine": "kvrelay", "admin_urls": []}}, "the same engine"),
        ({"context_servers": {"admin_urls": ["a:1", "a:2"]}}, "one side port for each"),
        ({"schedule_style": "generation_first"}, "context_first"),
        ({"disagg_cluster": {"cluster_uri": "etcd://a:1"}}, "do not register"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(EXAMPLE, settings)
