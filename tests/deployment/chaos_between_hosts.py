"""Chaos on each back end, with every process in a network namespace of its own.

It is too slow for scripts/test, whose pattern this file's name escapes. scripts/test-hosts runs it.
"""

import json
import subprocess
import sys

import msgspec
import pytest
import yaml

from kvrelay.testing.certificates import Authority
from tests.deployment.test_hosts import site  # noqa: F401


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("backend", "allowed", "secure", "transport"),
    [("UCX", "tcp", False, "tcp"), ("UCX", "tcp", True, "tcp"), ("NIXL", "all", False, "nixl")],
)
def test_no_fault_leaks_hangs_or_yields_a_wrong_token(
    site,  # noqa: F811
    monkeypatch,
    backend,
    allowed,
    secure,
    transport,
):
    site.env["UCX_TLS"] = allowed
    if secure:
        section = {"tls": msgspec.to_builtins(Authority().issue(site.folder / "tls"))}
        (file := site.folder / "tls.yaml").write_text(yaml.safe_dump(section))
        site.settings, site.scheme = site.settings | section, "https"
        site.env["KVRELAY_CLUSTER_FILE"] = str(file)
        monkeypatch.setenv("KVRELAY_CLUSTER_FILE", str(file))
    site.settings |= {"enable_fault_injection": True, "max_retries": 2, "dtype": "float32"}
    site.settings["cache_transceiver_config"]["backend"] = backend
    coordinator = site.start("coordinator")
    site.wait_for(coordinator, [site.start(role) for role in ("ctx", "ctx", "gen", "gen")])

    options = f"--url={coordinator.url}", "--requests=200", "--rate=0.25", "--seed=1", "--json"
    command = [sys.executable, "-m", "kvrelay", "chaos", *options]
    run = subprocess.run(command, env=site.env, stdout=subprocess.PIPE, text=True)
    print(run.stdout)
    report = json.loads(run.stdout.splitlines()[-1])
    assert (report["problems"], report["transports"]) == ([], [transport])
