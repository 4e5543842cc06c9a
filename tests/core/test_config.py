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
        ("- a list\n", "must hold `key: value` settings"),
        ("cache_transceiver_config: {max_lease_ms: 5}", "shorter than kv_transfer_timeout_ms"),
    ],
)
def test_a_mistake_is_named(load, content, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        load(content)


def test_tensorrt_llms_own_keys_get_one_warning(load, caplog):
    assert load(CLEAN + "backend: pytorch\ncache_transceiver_config: {backend: UCX}") == load(CLEAN)
    (warning,) = caplog.messages
    assert warning.endswith("backend, cache_transceiver_config.backend")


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
