"""The batch script, with stand-ins for `srun` and `kvrelay` that start no server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "deploy/slurm.sbatch"
PROGRAMS = {
    # The workers' step must outlast the coordinator, and ends when the script does.
    "srun": '[ "$1" = --label ] && exec tail -f -s 0.05 --pid=$PPID /dev/null; echo "0 a\n1 b"',
    "kvrelay": 'echo "$KVRELAY_API_KEY" >coordinators-key',
}


@pytest.mark.parametrize("given", ["", "the user's key"])
def test_the_coordinator_gets_a_key_that_others_cannot_read(tmp_path, given):
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "cluster.yaml").write_text("internal_request_auth_key: private")
    env = os.environ | {"SLURM_NTASKS": "2", "SLURM_JOB_ID": "7", "SLURMD_NODENAME": "a"}
    env |= {"PATH": f"{tmp_path}:{Path(sys.executable).parent}:{env['PATH']}"}
    with (tmp_path / "output").open("w") as output:
        command = ["bash", SCRIPT, "cluster.yaml", "1"]
        env["KVRELAY_API_KEY"] = given
        subprocess.run(command, cwd=tmp_path, env=env, stdout=output, check=True)

    key, file = (tmp_path / "coordinators-key").read_text().strip(), tmp_path / "kvrelay-7.key"
    assert key not in (tmp_path / "output").read_text()
    assert "private" not in (tmp_path / "kvrelay-7.yaml").read_text()
    if given:
        assert (key, file.exists()) == (given, False)
    else:
        assert (file.read_text().strip(), file.stat().st_mode & 0o777) == (key, 0o600)
