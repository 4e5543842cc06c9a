import os
import shutil
import signal

import pytest

from kvrelay.testing import Call, launcher, wait_until
from kvrelay.testing.client import UNREACHABLE


class Etcd:
    """A real server. Each start begins with no data, which is the hardest way to come back."""

    def __init__(self, folder):
        self._folder = folder
        self.process = None

    def start(self, address, prefix=()):
        shutil.rmtree(self._folder / "etcd", ignore_errors=True)
        url = f"http://{address}"
        command = [*prefix, "etcd", "--data-dir", str(self._folder / "etcd")]
        command += ["--listen-client-urls", url, "--advertise-client-urls", url]
        command += ["--listen-peer-urls", "http://127.0.0.1:0"]
        command += ["--heartbeat-interval", "10", "--election-timeout", "100"]
        with (self._folder / "etcd.log").open("a") as log:
            self.process = launcher.execute(command, env=os.environ, output=log.fileno())

        def healthy():
            try:
                return Call("GET", f"{url}/health", None, {}, 5).reply().status == 200
            except UNREACHABLE:
                return False

        wait_until(healthy, "etcd to start")

    def kill(self):
        if self.process:
            self.process.signal(signal.SIGKILL)
            self.process.wait()


@pytest.fixture
def etcd(tmp_path):
    if not shutil.which("etcd"):
        pytest.skip("needs etcd: apt-get install etcd-server")
    yield (server := Etcd(tmp_path))
    server.kill()
