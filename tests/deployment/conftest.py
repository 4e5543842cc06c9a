import os
import re
import shutil
import signal

import pytest
import yaml

from kvrelay.launch import launcher
from kvrelay.testing import wait_until


class Etcd:
    """A real server. Each start begins with no data, which is the hardest way to come back."""

    def __init__(self, folder):
        self._folder = folder
        self.process = None

    def start(self, address, prefix=(), scheme="http", **settings):
        """`settings` are those of etcd's config file."""
        shutil.rmtree(self._folder / "etcd", ignore_errors=True)
        usual = {
            "data-dir": str(self._folder / "etcd"),
            "listen-client-urls": f"{scheme}://{address}",
            "advertise-client-urls": f"{scheme}://{address}",
            "listen-peer-urls": "http://127.0.0.1:0",
            "heartbeat-interval": 10,
            "election-timeout": 100,
            "enable-grpc-gateway": True,
        }
        (file := self._folder / "etcd.yaml").write_text(yaml.safe_dump(usual | settings))
        command = [*prefix, "etcd", "--config-file", str(file)]
        with (log := self._folder / "etcd.log").open("w") as output:
            self.process = launcher.execute(command, env=os.environ, output=output.fileno())
        wait_until(lambda: re.search("serving.* client", log.read_text()), "etcd to start")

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
