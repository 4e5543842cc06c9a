"""The section `tenants` and its key files, as people write them, and their reload."""

import re
import signal
from collections import Counter

import pytest
import yaml

from kvrelay.coordinator.dialects import DIALECTS
from kvrelay.coordinator.processes import check_tenants
from kvrelay.coordinator.tenants.registry import Tenants
from kvrelay.core.config import load_config
from kvrelay.core.errors import ConfigError
from kvrelay.core.network import bearer
from kvrelay.testing import wait_until


def tenants_of(**section):
    return Tenants(load_config(None, {"tenants": section}))


@pytest.mark.parametrize(
    "saved",
    [b"old\nnew==", b"\xef\xbb\xbfold\r\nnew==\r\n", b"# since May\n\n  old \n\tnew==\n\n"],
)
def test_a_file_of_keys_works_however_it_was_saved(tmp_path, monkeypatch, saved):
    (file := tmp_path / "keys").write_bytes(saved)
    monkeypatch.setenv("KEY", "third\n")
    tenants = tenants_of(a={"api_key_file": str(file), "api_key_env": ["KEY"]})
    owners = [tenants.owner_of(key) for key in (b"old", b"new==", b"third", b"", b"# since May")]
    assert owners == ["a", "a", "a", None, None]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        (b"one hidden", "line 1, is not a key"),
        (b'one\n"hidden"', "line 2, is not a key"),
        (b"KEY=hidden", "line 1, is not a key"),
        ("hidden".encode("utf-16"), "is not UTF-8 text"),
        (b"hidden\n" * 20_000, "too long"),
        (b"hidden-of-b", "tenants.b has the same key as tenants.a"),
        (b"hidden-root", "tenants.a has the same key as KVRELAY_API_KEY"),
        (None, "cannot be read: No such file"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_refused_without_quoting_a_key(tmp_path, monkeypatch, saved, problem):
    monkeypatch.setenv("KEY", "hidden-of-b")
    monkeypatch.setenv("KVRELAY_API_KEY", "hidden-root")
    if saved:
        (tmp_path / "keys").write_bytes(saved)
    with pytest.raises(ConfigError, match=problem) as refusal:
        tenants_of(a={"api_key_file": str(tmp_path / "keys")}, b={"api_key_env": "KEY"})
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    ("section", "problem"),
    [
        ({"a": {"api_key_env": "UNSET_KEY"}}, "tenants.a.api_key_env: UNSET_KEY is not set"),
        ({"a": {"api_key_env": "sk-hidden"}}, "its variable is not set"),
        ({"a": {"api_key_env": "K", "weight": 0}}, "(at tenants.a.weight)"),
        ({"a": {"api_key_env": "K", "wieght": 1}}, "the nearest is tenants.a.weight"),
        ({"a": {"weight": 1}}, "needs api_key_env or api_key_file (at tenants.a)"),
        ({"a": None}, "tenants.a must hold settings"),
        ({"a b": {"api_key_env": "K"}}, "'a b' is no name for a tenant"),
        ({"operator": {"api_key_env": "K"}}, "pick another name"),
        ({str(n): {"api_key_env": "K"} for n in range(1025)}, "1024 tenants at most"),
    ],
)
def test_a_mistake_in_the_section_is_named(section, problem):
    with pytest.raises(ConfigError, match=re.escape(problem)):
        tenants_of(**section)


def test_an_engine_that_names_no_salt_cannot_have_tenants(monkeypatch):
    monkeypatch.setattr(DIALECTS["kvrelay"], "salt_field", None)
    check_tenants(load_config())
    with pytest.raises(ConfigError, match="cannot keep tenants' caches apart"):
        check_tenants(load_config(None, {"tenants": {"a": {"api_key_env": "K"}}}))


def test_two_processes_share_caches_limits_counts_and_reloads(start_kvrelay, tmp_path):
    (file := tmp_path / "keys").write_text("old\n")
    section = {"a": {"api_key_file": str(file), "max_concurrent_requests": 3}}
    cluster = start_kvrelay(tenants=section, num_workers=2, env={"KEY": "b"})
    coordinator, logged = cluster.coordinator, Counter()
    config_file = coordinator.launch.config_file
    settings = yaml.safe_load(config_file.read_text())

    def send(key, **fields):
        body = {"prompt": [*range(1, 100)], "max_tokens": 2} | fields
        return coordinator.call("POST", "/v1/completions", body, headers=bearer(key))

    def cached(key):
        """None if the key is refused. Each connection reaches either process."""
        replies = [send(key).reply() for _ in range(6)]
        if {reply.status for reply in replies} == {401}:
            return None
        return [r.ok().body["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies]

    def reload(keys, tenants, expected):
        file.write_text(keys)
        config_file.write_text(yaml.safe_dump(settings | {"tenants": tenants}))
        coordinator.signal(signal.SIGHUP)
        logged[expected] += 2
        wait_until(lambda: coordinator.log().count(expected) == logged[expected], expected)

    cold, warm = [0] + [96] * 5, [96] * 6
    assert (cached("old"), cached("new"), cached("b")) == (cold, None, None)
    reload("old\nnew\n", both := section | {"b": {"api_key_env": "KEY"}}, "reloaded: ctx")
    assert (cached("old"), cached("new"), cached("b")) == (warm, warm, cold)
    reload("not a key", section, "not reloaded")
    reload("new", {}, "not reloaded")
    assert (cached("old"), cached("b"), cached(None)) == (warm, warm, None)
    reload("new", {"a": both["a"]}, "reloaded: ctx")
    assert (cached("old"), cached("new"), cached("b")) == (None, warm, None)

    report = coordinator.get("/tenants").ok().body["a"]
    assert (report["outcomes"], report["prompt_tokens"]) == ({"ok": 30}, 30 * 99)
    cluster.inject("coordinator.handoff", "delay", ms=60_000)
    calls = []
    for opened in 1, 2, 3:
        calls.append(send("new"))
        wait_until(lambda n=opened: coordinator.get("/tenants").body["a"]["open"] == n)
    assert {send("new").reply().status for _ in range(8)} == {429}
    for call in calls:
        call.close()
    wait_until(lambda: not coordinator.get("/tenants").body["a"]["open"])
