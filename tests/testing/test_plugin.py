import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvrelay.core.errors import KVRelayError
from kvrelay.testing import Cluster, plugin

DOCS = Path(__file__).parents[2] / "docs" / "testing.md"


def test_importing_the_plugin_is_cheap():
    program = "import sys, kvrelay.testing.plugin; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "transformers", "aiohttp", "numpy"} & set(modules)


def test_the_manuals_example_passes_and_a_failure_shows_the_logs(tmp_path, capsys):
    example = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    failing = """

def test_that_fails(start_kvrelay):
    cluster = start_kvrelay(gen=0)
    cluster.reference("Hello")
    cluster.ctx[0].freeze()
    print("pid", cluster.ctx[0].pid)
    assert False
"""
    (tmp_path / "test_of_a_user.py").write_text(example + failing)
    options = [
        "-p",
        "no:kvrelay",
        "-p",
        "no:asyncio",
        "-p",
        "no:timeout",
        "--import-mode=importlib",
    ]
    pytest.main([str(tmp_path), *options], plugins=[plugin])

    output = capsys.readouterr().out
    assert "1 failed, 1 passed" in output
    assert re.search(r"--- ctx0\n(.*\n)*.* serving ", output)
    assert not psutil.pid_exists(int(re.search(r"^pid (.*)", output, re.MULTILINE)[1]))


def test_a_worker_that_cannot_start_says_why_and_leaves_no_process(tmp_path):
    cluster = Cluster(gen=[{"model": str(tmp_path)}])
    with pytest.raises(KVRelayError, match=f"(?s)gen0 exited with code 1.*{tmp_path}") as failure:
        cluster.start()
    assert "Traceback" not in str(failure.value)
    assert not any(server.running for server in cluster.servers)
