import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from kvrelay.launch import launcher
from kvrelay.launch.host import reserve_port
from kvrelay.testing import wait_until


@pytest.fixture
def output(tmp_path):
    with (tmp_path / "output").open("w+") as file:
        yield file


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_program_gets_its_environment_and_reports_its_exit_code(output):
    argv = ["/bin/sh", "-c", "echo $WORD; echo twice >&2; exit 3"]
    assert launcher.execute(argv, env={"WORD": "once"}, output=output.fileno()).wait() == 3
    output.seek(0)
    assert output.read() == "once\ntwice\n"


def test_a_fork_has_torch_but_neither_cuda_nor_ucx_nor_threads(output):
    program = """
import os, sys
assert not sys.modules["torch"].cuda.is_initialized()
assert "libucx" not in sys.modules
print(os.environ["WORD"], len(os.listdir(f"/proc/{os.getppid()}/task")))
sys.exit(4)
"""
    fork = launcher.fork("builtins:exec", program, env={"WORD": "own"}, output=output.fileno())
    code = fork.wait()
    output.seek(0)
    assert (code, output.read()) == (4, "own 1\n")


def test_a_signal_shows_in_the_exit_code(output):
    process = launcher.execute(["sleep", "600"], env=os.environ, output=output.fileno())
    assert process.running
    process.signal(signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL


def test_frozen_children_and_their_own_children_die_with_the_owner():
    program = """
import os, signal, sys
from kvrelay.launch import launcher
argv = ["/bin/sh", "-c", "sleep 600 & echo $$ $!; kill -STOP $$"]
launcher.execute(argv, env=os.environ, output=1).wait()
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as owner:
        pids = [int(pid) for pid in owner.stdout.readline().split()]
        assert [is_gone(pid) for pid in pids] == [False, False]
        owner.kill()
    wait_until(lambda: all(map(is_gone, pids)), "the orphans to die")


def test_a_server_can_listen_on_a_reserved_port():
    with reserve_port() as holder:
        address = holder.getsockname()
        with socket.create_server(address), socket.create_connection(address) as client:
            assert client.getpeername() == address
