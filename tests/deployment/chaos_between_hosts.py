"""Chaos on each back end, with every process in a network namespace of its own.

It is too slow for scripts/test, whose pattern this file's name escapes. scripts/test-hosts runs it.
"""

import json
import subprocess
import sys

import pytest

from tests.deployment.test_hosts import site  # noqa: F401


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("backend", "tls", "transport"), [("UCX", "tcp", "tcp"), ("NIXL", "all", "nixl")]
)
def test_no_fault_leaks_hangs_or_yields_a_wrong_token(site, backend, tls, transport):  # noqa: F811
    site.env["UCX_TLS"] = tls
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
