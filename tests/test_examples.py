import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("hand_off.py", ["are free again", "786432 bytes over", "first token", "intact: True"]),
        ("blocking.py", ["sender: freed", "139264 bytes over", "intact: True"]),
        ("timeout.py", ["sender: timed out after", "its blocks are safe to reuse"]),
    ],
)
def test_an_example_runs(name, lines):
    run = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [line for line in lines if line not in run.stdout] == []
