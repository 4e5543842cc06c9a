"""The section, its files, and their renewal."""

import asyncio
import shutil
import socket
from pathlib import Path

import msgspec
import pytest
import uvloop
import yaml
from cryptography.hazmat.primitives import serialization

from kvrelay.cli.doctor import settings
from kvrelay.core.config import ProcessConfig, load_config
from kvrelay.core.errors import ConfigError
from kvrelay.core.tls import credentials, dialling
from kvrelay.http import site
from kvrelay.http.client import CannotConnect, Client
from kvrelay.http.server import HttpServer
from kvrelay.http.sockets import listen
from kvrelay.testing.certificates import Authority

FILES = {"cert_file": "a", "key_file": "b", "ca_file": "c"}


def lock(file):
    key = serialization.load_pem_private_key(Path(file).read_bytes(), None)
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    Path(file).write_bytes(key.private_bytes(*form, serialization.BestAvailableEncryption(b"x")))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda tls, _: Path(tls.ca_file).unlink(), "ca.crt: No such file"),
        (lambda tls, _: Path(tls.key_file).unlink(), "tls.key: No such file"),
        (lambda tls, _: Path(tls.cert_file).write_text("text"), "give PEM"),
        (lambda tls, _: lock(tls.key_file), "without a password"),
        (lambda tls, other: shutil.copy(other.key_file, tls.key_file), "do not belong together"),
        (lambda tls, other: shutil.copy(other.ca_file, tls.ca_file), "unable to get local issuer"),
    ],
)
def test_bad_files_stop_a_start_by_name(tls, tmp_path, spoil, complaint):
    spoil(tls, Authority().issue(tmp_path / "other"))
    with pytest.raises(ConfigError, match=complaint):
        listen(ProcessConfig(tls=tls), 0)


def test_files_that_windows_has_saved_load(tls):
    for file in map(Path, [tls.cert_file, tls.key_file, tls.ca_file]):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    assert ("DNS", "kvrelay") in credentials(tls).certificate["subjectAltName"]


def test_half_a_renewal_leaves_the_old_certificate_in_use(authority, tls, tmp_path, caplog):
    old, new = credentials(tls), authority.issue(tmp_path / "new", ["renewed"])
    shutil.copy(new.cert_file, tls.cert_file)
    assert credentials(tls) is credentials(tls) is old
    assert caplog.text.count("keeping the certificate") == 1
    shutil.copy(new.key_file, tls.key_file)
    assert credentials(tls).certificate["subjectAltName"] == (("DNS", "renewed"),)


@pytest.mark.parametrize(
    ("written", "complaint"),
    [
        ({"tls": {"cert_file": "a", "key_file": "b"}}, "ca_file"),
        ({"tls": True}, "at tls"),
        ({"tls": FILES | {"cert": "a"}}, "the nearest is tls.cert_file"),
        ({"context_servers": {"tls": FILES}}, "for every process or for none"),
        ({"tls": FILES, "context_servers": {"tls": None}}, "for every process or for none"),
        ({"context_servers": {"urls": ["https://a:1"]}}, "needs the section `tls`"),
    ],
)
def test_no_file_turns_tls_half_on(written, complaint):
    with pytest.raises(ConfigError, match=complaint):
        load_config(None, written)


def test_a_section_may_have_files_of_its_own():
    own = {"tls": {"cert_file": "ctx"}, "urls": ["https://a:1"]}
    ctx = load_config(None, {"tls": FILES, "context_servers": own}).context_servers
    assert (ctx.tls.cert_file, ctx.tls.ca_file, ctx.urls) == ("ctx", "c", ["a:1"])


@pytest.mark.parametrize(("endpoint", "is_on"), [("tcp://*:5557", False), ("ipc:///run/kv", True)])
def test_events_for_other_routers_stay_off_the_network(endpoint, is_on, caplog):
    cache = {"kv_events_config": {"enable_kv_cache_events": True, "endpoint": endpoint}}
    ctx = load_config(None, {"tls": FILES, "kv_cache_config": cache}).context_servers
    assert ctx.kv_cache_config.kv_events_config.enable_kv_cache_events == is_on
    assert ("in the clear" in caplog.text) != is_on


@pytest.mark.parametrize(
    ("days", "authority_days", "found"),
    [
        (90, 90, []),
        (10, 90, [("warning", "tls.crt expires on")]),
        (90, 10, [("warning", "ca.crt expires on")]),
        (-1, 90, [("problem", "certificate has expired")]),
    ],
)
def test_doctor_warns_of_what_will_expire(tmp_path, days, authority_days, found):
    tls = Authority(authority_days).issue(tmp_path, days=days)
    (file := tmp_path / "cluster.yaml").write_text(yaml.dump({"tls": msgspec.to_builtins(tls)}))
    findings = [f for f in settings.check(file) if f.subject == "TLS" and f.level != "ok"]
    for finding, (level, words) in zip(findings, found, strict=True):
        assert (finding.level, words in finding.text) == (level, True)


async def serving(config):
    server, listener = HttpServer(config), listen(config, 0)
    await server.start(listener)
    return server, listener.getsockname()[1]


async def test_a_worker_without_tls_is_refused_by_name(tls):
    server, port = await serving(ProcessConfig())
    with pytest.raises(CannotConnect, match="to the ctx: it does not speak TLS"):
        await Client(f"127.0.0.1:{port}", "the ctx", {}, 30, tls=tls).fetch("GET", "/live", 30)
    await server.stop()


def test_an_idle_connection_gives_way_without_its_peers_goodbye(tls, monkeypatch):
    monkeypatch.setattr(site, "max_connections", lambda: 1)
    monkeypatch.setattr(site, "_SPARE_AFTER_SECONDS", 0)

    def ask(port):
        plain = socket.create_connection(("127.0.0.1", port), 15)  # asyncio would wait for 30 s
        secure = dialling(tls).wrap_socket(plain, server_hostname="127.0.0.1")
        secure.sendall(b"GET /live HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b" 200 " in secure.recv(100)
        return secure

    async def run():
        server, port = await serving(ProcessConfig(tls=tls))
        with await asyncio.to_thread(ask, port), await asyncio.to_thread(ask, port):
            await server.stop()

    uvloop.run(run())
