import codecs
import re
from pathlib import Path

import msgspec
import pytest

from kvrelay.core.config import ClusterConfig, api_key, load_config
from kvrelay.core.errors import ConfigError

CLEAN = """\
model: tiny
port: 8000
kv_cache_config:
  max_tokens: 8192
  tokens_per_block: 32
context_servers:
  urls: ["localhost:8001"]
generation_servers:
  urls: ["localhost:8002"]
  kv_cache_config: {tokens_per_block: 16}
"""


@pytest.fixture
def load(tmp_path):
    def load(content, **overrides):
        path = tmp_path / "cluster.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, overrides)

    return load


def test_sections_inherit_key_by_key_and_flags_beat_both(load):
    config = load(CLEAN)
    ctx, gen = config.context_servers.kv_cache_config, config.generation_servers.kv_cache_config
    assert (ctx.max_tokens, ctx.tokens_per_block) == (8192, 32)
    assert (gen.max_tokens, gen.tokens_per_block) == (8192, 16)
    flagged = load(CLEAN, kv_cache_config={"tokens_per_block": 4})
    assert flagged.generation_servers.kv_cache_config.tokens_per_block == 4


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("8192", '"8192"').replace("8000", "'8000'"),
        CLEAN.replace("localhost:8001", "http://localhost:8001/"),
        CLEAN.replace("8192", "08192").replace("32", "032").replace("16", "0x10"),
        CLEAN.replace("8192", "8_192").replace("8000", "08000"),
        CLEAN + "log_level: INFO",
        CLEAN.rstrip(),
        "---\n# a comment\n" + CLEAN + "served_model_name:\n",
    ],
)
def test_a_file_as_people_save_it_loads_the_same(load, saved):
    assert load(saved) == load(CLEAN)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("max_tokens", "max_token"), "nearest is kv_cache_config.max_tokens"),
        (CLEAN.replace("8192", "lots"), "kv_cache_config.max_tokens"),
        (CLEAN.replace("8192", "0"), "kv_cache_config.max_tokens"),
        (CLEAN + "port: 1\n", "repeats the key port"),
        (CLEAN.replace("localhost:8001", "localhost"), "not host:port"),
        (CLEAN.replace("  max_tokens", "\tmax_tokens"), "line 4"),
        (CLEAN.replace("{tokens", "{<<: {a: 1, a: 2}, tokens"), "line 10 repeats the key a"),
        ("model: 2026-13-45", "month must be in"),
        ("urls:\n" + "- " * 600, "nested too deeply"),
        ("disagg_cluster: {cluster_uri: 'http://localhost:8000'}", "give etcd://HOST:PORT"),
        ("- a list\n", "must hold `key: value` settings"),
        ("cache_transceiver_config: {max_lease_ms: 5}", "shorter than kv_transfer_timeout_ms"),
    ],
)
def test_a_mistake_is_named(load, content, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        load(content)


@pytest.mark.parametrize(
    ("content", "overrides", "place"),
    [
        ("max_batch_size: lots", {}, "max_batch_size"),
        ("log_level: loud\ncontext_servers: {max_batch_size: 1}", {}, "log_level"),
        ("urls: [8001]", {}, "urls[0]"),
        (CLEAN.replace("8192", "0"), {}, "kv_cache_config.max_tokens"),
        (CLEAN.replace("16", "0"), {}, "generation_servers.kv_cache_config.tokens_per_block"),
        ("dtype: int4\ncontext_servers: {dtype: float32}", {}, "dtype"),
        ("dtype: float32\ncontext_servers: {dtype: int4}", {}, "context_servers.dtype"),
        ("context_servers: {device: cpu}", {"device": "tpu"}, "device"),
        ("cache_transceiver_config: {max_lease_ms: 5}", {}, "cache_transceiver_config"),
        ("context_servers: {urls: [nowhere]}", {}, "context_servers"),
        ("urls: [nowhere]", {}, None),
    ],
)
def test_a_bad_value_is_reported_where_it_was_written(load, content, overrides, place):
    with pytest.raises(ConfigError) as raised:
        load(content, **overrides)
    assert re.findall(r"\(at (.*)\)$", str(raised.value)) == ([place] if place else [])


def test_merge_keys_chain_and_each_link_may_override(load):
    config = load("""
        context_servers:
          kv_cache_config: &ctx
            <<: &base {max_tokens: 100, tokens_per_block: 4, host_cache_size: 7}
            max_tokens: 200
        generation_servers:
          kv_cache_config: {<<: [*ctx, *base], tokens_per_block: 8}
        kv_cache_config: {<<: *ctx}
    """)
    caches = (config.section(role).kv_cache_config for role in ("ctx", "gen"))
    assert [(c.max_tokens, c.tokens_per_block, c.host_cache_size) for c in caches] == [
        (200, 4, 7),
        (200, 8, 7),
    ]


@pytest.mark.parametrize("null", ["null", "~", ""])
def test_null_in_a_section_unsets_what_it_inherits(load, null):
    content = f"""
        max_seq_len: 100
        kv_cache_config: {{host_cache_size: 7, max_tokens: 200}}
        generation_servers:
          max_seq_len: {null}
          kv_cache_config:
            host_cache_size: {null}
    """
    ctx, gen = map(load(content, max_seq_len=None).section, ("ctx", "gen"))
    assert (ctx.max_seq_len, ctx.kv_cache_config.host_cache_size) == (100, 7)
    assert (gen.max_seq_len, gen.kv_cache_config.host_cache_size) == (None, None)
    assert gen.kv_cache_config.max_tokens == 200


@pytest.mark.parametrize(
    ("key", "written", "meant", "warns"),
    [
        ("drain_timeout_ms", "060000", 60_000, False),
        ("drain_timeout_ms", "1:00", 60_000, True),
        ("drain_timeout_ms", "0:01.5", 1500, True),
        ("served_model_name", "089", "089", False),
        ("drain_timeout_ms", "1:00:00", 3_600_000, True),
        ("max_retries", "1:00", 60, True),
    ],
)
def test_numbers_are_decimal_and_times_are_times(load, caplog, key, written, meant, warns):
    assert getattr(load(f"{key}: {written}"), key) == meant
    assert caplog.messages == [f"line 1: reading `{key}: {written}` as {meant}"] * warns


@pytest.mark.parametrize(
    ("shared", "gen", "seconds"),
    [
        ({}, {}, 300),
        ({"kv_transfer_timeout_ms": 1000}, {}, 241),
        ({"kv_transfer_timeout_ms": 1000, "queue_timeout_ms": 2000}, {}, 5),
        ({}, {"queue_timeout_ms": 600_000}, 660),
        ({"max_lease_ms": 70_000}, {"queue_timeout_ms": 600_000}, 70),
    ],
)
def test_a_lease_outlasts_gens_queue_unless_told_otherwise(shared, gen, seconds):
    key = "cache_transceiver_config"
    config = load_config(None, {key: shared, "generation_servers": {key: gen}})
    assert config.context_servers.cache_transceiver_config.max_lease == seconds


def test_tensorrt_llms_values_become_ours(load, caplog):
    config = load("""
        load_format: DUMMY
        context_servers:
          num_instances: 2
          router: {type: conversation, match_threshold: 0.5}
          kv_cache_config:
            kv_events_config: {enable_kv_cache_events: true, publisher: "null"}
        generation_servers:
          load_format: 0
          router: {type: Load_Balancing}
          cp_config: {cp_type: HELIX}
    """)
    sections = config.context_servers, config.generation_servers
    assert [(s.load_format, s.router.type, s.num_to_start) for s in sections] == [
        ("dummy", "kv_cache_aware", 2),
        ("auto", "load_balancing", 1),
    ]
    assert not config.context_servers.kv_cache_config.kv_events_config.enable_kv_cache_events
    assert "using kv_cache_aware for TensorRT-LLM's conversation" in caplog.text


def test_tensorrt_llms_own_keys_get_one_warning(load, caplog):
    foreign = "backend: pytorch\ncache_transceiver_config: {max_tokens_in_buffer: 8}"
    assert load(CLEAN + foreign) == load(CLEAN)
    (warning,) = caplog.messages
    assert warning.endswith("backend, cache_transceiver_config.max_tokens_in_buffer")


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("lora_config: {lora_dir: [/adapters/a]}", "--lora-modules"),
        ("generation_servers: {enable_lora: true}", "generation_servers.enable_lora"),
        ("kv_cache_config: {dtype: fp8}", "engine: vllm"),
        ("kv_cache_config: {sink_token_length: 4}", "remove it"),
        ("pytorch_backend_config: {kv_cache_dtype: fp8}", "kv_cache_config.dtype"),
        ("model_kwargs: {num_hidden_layers: 2}", "config.json"),
        ("tokenizer_mode: deepseek_v32", "`tokenizer`"),
        ("post_processor_hook: guards.Filter", "proxy"),
        ("env_overrides: {CUDA_VISIBLE_DEVICES: 3}", "environment"),
        ("{engine: vllm, reasoning_parser: qwen3}", "--reasoning-parser"),
        ("{engine: vllm, kv_cache_config: {max_attention_window: [8]}}", "--hf-overrides"),
        ("context_servers: {tokenizer: other}", "the same tokenizer"),
        ("{internal_request_auth_key: a, context_servers: {internal_request_auth_key: b}}", "same"),
    ],
)
def test_a_key_that_would_change_answers_or_access_is_not_ignored(load, setting, remedy):
    with pytest.raises(ConfigError, match=re.escape(remedy)):
        load(setting)


@pytest.mark.parametrize(
    "setting",
    [
        "{lora_config: null, enable_lora: false, model_kwargs: {}, revision: null}",
        "{enable_lora: 'False', tokenizer_mode: auto, reasoning_parser: qwen3}",
        "kv_cache_config: {dtype: auto, sink_token_length: 0, mamba_ssm_cache_dtype: auto}",
        "kv_cache_config: {dtype: AUTO}",
        "pytorch_backend_config: {kv_cache_dtype: auto, use_cuda_graph: true}",
        "env_overrides: {TRTLLM_ENABLE_PDL: 1}",
        "router: {custom_tokenizer: deepseek_v32}",
        "generation_config: auto",
    ],
)
def test_values_that_change_nothing_load(load, setting):
    assert load(setting) == load("")


def test_keys_that_choose_the_answers_are_kept(load):
    gen = load("""
        engine: vllm
        revision: 0123456
        tokenizer: other
        tokenizer_revision: 2025-01-09
        generation_config: trtllm
        kv_cache_config: {dtype: fp8}
    """).generation_servers
    assert (gen.revision, gen.tokenizer, gen.tokenizer_revision) == (
        "0123456",
        "other",
        "2025-01-09",
    )
    assert (gen.use_generation_config, gen.kv_cache_config.dtype) == (False, "fp8")


def test_the_environments_secret_beats_the_files(load, monkeypatch):
    config = load("internal_request_auth_key: 1234")
    monkeypatch.delenv("KVRELAY_CLUSTER_SECRET", raising=False)
    assert config.secret_variables() == {"KVRELAY_CLUSTER_SECRET": "1234"}
    monkeypatch.setenv("KVRELAY_CLUSTER_SECRET", "another")
    assert config.secret_variables() == {}


def test_a_secret_read_from_a_file_loses_its_newline(monkeypatch):
    monkeypatch.setenv("KVRELAY_API_KEY", "key\n")
    assert api_key() == "key"


def test_every_setting_is_documented():
    def keys(value):
        for key, inner in value.items():
            yield from keys(inner) if isinstance(inner, dict) else [key]

    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    settings = set(keys(msgspec.to_builtins(ClusterConfig())))
    assert [key for key in settings if not re.search(rf"[`.]{key}\b", manual)] == []
