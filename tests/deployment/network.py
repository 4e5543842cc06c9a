"""Hosts as network namespaces on one bridge. None of them touches the machine's own network."""

import ctypes
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from kvrelay.launch import launcher
from kvrelay.testing import wait_until

_setns = ctypes.CDLL(None).setns

# UCX finds its devices in /sys, which shows the network of whoever mounted it.
_HOLD = "mount -t sysfs sysfs /sys && ip link set lo up && exec sleep infinity"
_RUN_INSIDE = """
import ctypes, os, kvrelay.cli
for kind in "net", "mnt":
    assert ctypes.CDLL(None).setns(os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY), 0) == 0
kvrelay.cli.main(arguments)
"""


class Host:
    """Its namespaces have no name, so they end with the process that holds them."""

    def __init__(self, address):
        self.address = address
        command = ["unshare", "--net", "--mount", "sh", "-c", _HOLD]
        self.holder = launcher.execute(command, env=os.environ, output=2)
        wait_until(lambda: Path(f"/proc/{self.holder.pid}/comm").read_text() == "sleep\n")
        self.prefix = ["nsenter", "--net", "--target", str(self.holder.pid)]

    def run(self, script):
        subprocess.run([*self.prefix, "sh", "-ec", script], check=True)

    def bytes_sent(self):
        counter = Path(f"/proc/{self.holder.pid}/root/sys/class/net/eth0/statistics/tx_bytes")
        return int(counter.read_text())

    def kvrelay(self, arguments, env, output):
        variables = {"pid": self.holder.pid, "arguments": arguments}
        return launcher.fork("builtins:exec", _RUN_INSIDE, variables, env=env, output=output)

    @contextmanager
    def entered(self):
        """This thread, and those that it starts, connect from here."""
        home, here = Path("/proc/thread-self/ns/net"), Path(f"/proc/{self.holder.pid}/ns/net")
        with home.open() as before, here.open() as inside:
            assert _setns(inside.fileno(), 0) == 0
            try:
                yield
            finally:
                assert _setns(before.fileno(), 0) == 0


class Network(ExitStack):
    def __init__(self):
        if not all(map(shutil.which, ["ip", "tc", "unshare", "nsenter"])):
            pytest.skip("needs iproute2 and util-linux")
        if os.geteuid() or subprocess.run(["unshare", "--net", "--mount", "true"]).returncode:
            pytest.skip("needs root, to make network namespaces")
        super().__init__()
        self._hosts = []
        self.switch = self._new_host()
        # Without a MAC of its own, a bridge borrows a port's, and loses it when that is cut off.
        self.switch.run(
            "ip link add switch address 02:00:00:00:00:fe type bridge; ip link set switch up;"
            f"ip address add {self.switch.address}/24 dev switch"
        )

    def add_host(self):
        host = self._new_host()
        port, pid = self._port(host), host.holder.pid
        self.switch.run(
            f"ip link add {port} type veth peer name eth0 netns {pid};"
            f"ip link set {port} master switch up"
        )
        host.run(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        return host

    def cut_off(self, host):
        """Its packets vanish, and nothing tells either side."""
        self.switch.run(f"ip link set {self._port(host)} nomaster")

    def reconnect(self, host):
        self.switch.run(f"ip link set {self._port(host)} master switch")

    def throttle(self, host, megabits=1):
        limit = f"rate {megabits}mbit burst {5 * megabits}kb latency 100ms"
        host.run(f"tc qdisc add dev eth0 root tbf {limit}")

    def unthrottle(self, host):
        host.run("tc qdisc delete dev eth0 root")

    def _new_host(self):
        self._hosts.append(host := Host(f"10.77.0.{len(self._hosts) + 1}"))
        self.callback(host.holder.signal, signal.SIGKILL)
        return host

    def _port(self, host):
        return f"port{self._hosts.index(host)}"
