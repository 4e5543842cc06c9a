import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError
from kvrelay.integrations.vllm import launch
from kvrelay.integrations.vllm.settings import check_version, read_settings
from tests.integrations.engines import cache_groups, spec

EXAMPLE = Path(__file__).parents[2] / "configs/vllm.yaml"
CONTEXT_PARALLELISM = ["decode_context_parallel_size", "prefill_context_parallel_size"]


def read(transfer=(), parallel=(), sleep=False, specs=None, outer=(), **others):
    usual = {"kv_role": "kv_consumer", "kv_port": 1, "kv_connector_extra_config": {}}
    usual |= {"kv_load_failure_policy": "fail", "kv_connector": "KVRelayConnector"}
    ranks = dict.fromkeys([*CONTEXT_PARALLELISM, "data_parallel_size"], 1)
    ranks |= {"data_parallel_index": 0, "distributed_executor_backend": "uni"}
    vllm_config = SimpleNamespace(
        kv_transfer_config=SimpleNamespace(**usual | dict(transfer)),
        parallel_config=SimpleNamespace(**ranks | dict(parallel)),
        model_config=SimpleNamespace(
            enable_sleep_mode=sleep,
            max_model_len=100,
            get_vocab_size=lambda: 256,
            logits_processors=others.get("logits_processors"),
            is_diffusion=False,
            return_sampling_mask=False,
        ),
        watermark_config=None,
        use_v2_model_runner=True,
        scheduler_config=SimpleNamespace(max_num_seqs=8, max_num_batched_tokens=64),
        cache_config=SimpleNamespace(enable_prefix_caching=True),
        lora_config=None,
        speculative_config=others.get("speculation"),
        aux_output_config=SimpleNamespace(enabled=others.get("routed_experts")),
    )
    outer = SimpleNamespace(**vars(vllm_config.kv_transfer_config) | dict(outer))
    return read_settings(vllm_config, cache_groups(*specs or [spec()], names=[0, 1]), outer)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({"parallel": {name: 2}}, f"{name} is 2") for name in CONTEXT_PARALLELISM),
        ({"transfer": {"kv_connector_extra_config": {"timeout": 1}}}, "no key timeout"),
        ({"transfer": {"kv_connector_extra_config": {"staging_mib": 0}}}, "staging_mib"),
        ({"routed_experts": True}, "--enable-return-routed-experts"),
        ({"outer": {"kv_connector": "MultiConnector", "kv_role": "kv_producer"}}, "kv_both"),
        ({"sleep": True}, "enable_sleep_mode"),
        ({"specs": [spec(), spec("CrossAttentionSpec")]}, "CrossAttentionSpec"),
        ({"specs": [spec(tokens_per_state=4)]}, "packs tokens"),
        ({"specs": [spec(), spec("MambaSpec")], "speculation": "ngram"}, "speculative decoding"),
    ],
)
def test_what_cannot_be_moved_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        read(**settings)


@pytest.mark.parametrize(("inner", "outer"), [("fail", "recompute"), ("recompute", "fail")])
def test_the_failure_policy_that_counts_is_the_outer_one(inner, outer):
    ours = {"kv_role": "kv_both", "kv_load_failure_policy": inner}
    assert read(ours, outer={"kv_load_failure_policy": outer}).borrows == (outer == "recompute")


def test_a_data_parallel_rank_has_its_own_ports_and_tells_of_its_full_layers():
    specs = [spec("SlidingWindowSpec", sliding_window=8), spec(block_size=32)]

    settings = read({"kv_port": 9000}, {"data_parallel_index": 2}, specs=specs)

    assert settings.side_port == 9002
    assert (settings.indexed_group, settings.indexed_block_size) == (1, 32)


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.32.0+cpu", False), ("0.36.1", False), ("0.37.0", True), ("dev", True)],
)
def test_an_untested_version_gets_a_warning(version, warns, caplog):
    check_version(version)

    assert (f"not been tested with vLLM {version}" in caplog.text) == warns


def test_a_section_reaches_the_connector_through_vllms_flags(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    given = {"kv_transfer_timeout_ms": 1234, "kv_load_failure_policy": "recompute"}
    section = load_config(EXAMPLE, {"cache_transceiver_config": given}).generation_servers

    flags = dict(a.split("=", 1) for a in launch.arguments(section, "gen", 8002) if "=" in a)

    transfer = json.loads(flags["--kv-transfer-config"])
    settings = read(transfer)
    assert (settings.roles, settings.side_port) == (("gen",), 9002)
    assert settings.config.cache_transceiver_config.kv_transfer_timeout_ms == 1234
    assert transfer["kv_load_failure_policy"] == "recompute"
    with pytest.raises(ConfigError, match="port 8003"):
        launch.arguments(section, "gen", 8003)


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ({}, []),
        ({"max_batch_size": 64}, ["--max-num-seqs=64"]),
        ({"max_num_tokens": 2048}, ["--max-num-batched-tokens=2048"]),
    ],
)
def test_vllm_chooses_the_limits_that_the_file_does_not_set(given, passed):
    flags = launch.arguments(load_config(EXAMPLE, given).generation_servers, "gen", 8002)
    assert [flag for flag in flags if flag.startswith("--max-num-")] == passed


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"context_servers": {"engine": "kvrelay"}}, "are for `engine: vllm`"),
        ({"context_servers": {"engine": "kvrelay", "admin_urls": []}}, "the same engine"),
        ({"context_servers": {"admin_urls": ["a:1", "a:2"]}}, "one side port for each"),
        ({"context_servers": {"urls": ["dns://a:1"]}}, "one dns:// name"),
    ],
)
def test_a_cluster_that_cannot_work_is_refused(settings, cause):
    with pytest.raises(ConfigError, match=cause):
        load_config(EXAMPLE, settings)


def test_a_rank_is_lone_only_in_the_schedulers_process_and_beside_no_other_connector():
    assert read().has_lone_rank
    assert not read(parallel={"distributed_executor_backend": "mp"}).has_lone_rank
    assert not read(outer={"kv_connector": "MultiConnector"}).has_lone_rank
