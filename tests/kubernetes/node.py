"""Stands in for the scheduler and the kubelet, since there are no images to run.

A pod is a process in network and mount namespaces of its own, and an image is a virtual
environment. All else comes from the pod's spec: its command, variables, files, probes and how it
is stopped. Its resources and its security context are not applied.
"""

import base64
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from http.client import HTTPException
from urllib.request import HTTPSHandler, ProxyHandler, build_opener

from kvrelay.launch import launcher

_NAME = "node"


class Node:
    def __init__(self, plane, network):
        self.plane, self.network = plane, network
        self.pods = {}
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self):
        self.plane.call("POST", "/api/v1/nodes", {"metadata": {"name": _NAME}})
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.process.signal(signal.SIGKILL)

    def _watch(self):
        while not self._done.wait(0.3):
            for pod in self.plane.get("/api/v1/pods")["items"]:
                metadata = pod["metadata"]
                if "nodeName" not in pod["spec"]:
                    self.pods[metadata["name"]] = Pod(pod, self.plane, self.network.add_host())
                elif "deletionTimestamp" in metadata:
                    self.pods[metadata["name"]].deleted.set()


class Pod:
    """It is never restarted: a process that ends by itself, or is not alive, has `failed`."""

    def __init__(self, pod, plane, host):
        self._plane, self._spec, self.host = plane, pod["spec"], host
        (self._container,) = self._spec["containers"]
        self.name, self.namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        self._api = f"/api/v1/namespaces/{self.namespace}"
        self._path = f"{self._api}/pods/{self.name}"
        self._folder = plane.folder / self.name
        self.log = self._folder / "log"
        self.deleted, self.failed = threading.Event(), None
        self._secrets = {}
        self._enter = [*host.prefix, "--mount"]

        binding = {"metadata": {"name": self.name}, "target": {"name": _NAME}}
        plane.call("POST", f"{self._path}/binding", binding)
        self._mount()
        self._env = env = self._environment()
        words = [*self._container["command"], *self._container["args"]]
        with self.log.open("w") as log:
            command = [*self._enter, *(_expand(word, env) for word in words)]
            self.process = launcher.execute(command, env=env, output=log.fileno())
        threading.Thread(target=self._live, daemon=True).start()

    def _mount(self):
        (etc := self._folder / "etc").mkdir(parents=True)
        for name in "passwd", "ld.so.cache":
            shutil.copy(f"/etc/{name}", etc)
        (etc / "resolv.conf").write_text(f"nameserver {self._plane.address}\n")
        hosts = f"127.0.0.1 localhost\n{self.host.address} {socket.gethostname()}\n"
        (etc / "hosts").write_text(hosts)
        volumes = {volume["name"]: volume for volume in self._spec["volumes"]}
        for mount in self._container["volumeMounts"]:
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if "configMap" in volume:
                (folder := etc / path.removeprefix("/etc/")).mkdir()
                files = self._plane.get(f"{self._api}/configmaps/{volume['configMap']['name']}")
                for name, text in files["data"].items():
                    (folder / name).write_text(text)
            elif "secret" in volume:
                (folder := etc / path.removeprefix("/etc/")).mkdir()
                self._secrets[folder] = volume["secret"]["secretName"]
            else:
                assert "emptyDir" in volume
                self._run("mount", "-t", "tmpfs", "tmpfs", path)
        self.update_secrets()
        self._run("mount", "--bind", etc, "/etc")

    def update_secrets(self):
        """As the kubelet does now and then: it swaps one link, through which all files lead."""
        for folder, name in self._secrets.items():
            (version := folder / f"..{os.urandom(4).hex()}").mkdir()
            for key, data in self._plane.get(f"{self._api}/secrets/{name}")["data"].items():
                (version / key).write_bytes(base64.b64decode(data))
                with suppress(FileExistsError):
                    (folder / key).symlink_to(f"..data/{key}")
            old = (folder / "..data").resolve()
            (folder / "..new").symlink_to(version.name)
            (folder / "..new").replace(folder / "..data")
            shutil.rmtree(old, ignore_errors=True)

    def _environment(self):
        env = {"PATH": f"{self._container['image']}/bin:{os.environ['PATH']}"}
        env["HOME"] = str(self._folder)
        for variable in self._container["env"]:
            name, source = variable["name"], variable.get("valueFrom", {})
            if reference := source.get("secretKeyRef"):
                data = self._plane.get(f"{self._api}/secrets/{reference['name']}")["data"]
                if reference["key"] in data or not reference["optional"]:
                    env[name] = base64.b64decode(data[reference["key"]]).decode()
            elif source:
                assert source["fieldRef"]["fieldPath"] == "status.podIP"
                env[name] = self.host.address
            else:
                env[name] = _expand(variable.get("value", ""), env)
        return env

    def _live(self):
        probes = {key: self._container[f"{key}Probe"] for key in ("liveness", "readiness")}
        failures, is_ready = dict.fromkeys(probes, 0), False
        self._report(is_ready)
        while self._wait() and not self._passes(self._container["startupProbe"]):
            pass
        while self._wait():
            for key, probe in probes.items():
                failures[key] = 0 if self._passes(probe) else failures[key] + 1
            over = {key for key in probes if failures[key] >= probes[key]["failureThreshold"]}
            if "liveness" in over:
                self.failed = "it failed its liveness probe"
            was_ready = is_ready
            is_ready = "readiness" not in over if was_ready else not failures["readiness"]
            if is_ready != was_ready:
                self._report(is_ready)
        if not self.process.running:
            self.failed = f"it exited by itself, with {self.process.wait()}"
        self.deleted.wait()
        self._stop()

    def _wait(self):
        period = self._container["readinessProbe"]["periodSeconds"]
        return not self.deleted.wait(period) and self.process.running

    def _passes(self, probe):
        if "exec" in probe:
            limit = "timeout", str(probe["timeoutSeconds"])
            command = [*self._enter, *limit, *probe["exec"]["command"]]
            return not subprocess.run(command, env=self._env).returncode
        ports = {port["name"]: port["containerPort"] for port in self._container["ports"]}
        asked, timeout = probe["httpGet"], probe["timeoutSeconds"]
        url = f"{asked['scheme']}://{self.host.address}:{ports[asked['port']]}{asked['path']}"
        unchecked = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # as the kubelet's is
        unchecked.check_hostname, unchecked.verify_mode = False, ssl.CERT_NONE
        direct = build_opener(ProxyHandler({}), HTTPSHandler(context=unchecked))
        with suppress(OSError, HTTPException), direct.open(url, timeout=timeout):
            return True
        return False

    def _report(self, is_ready):
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        condition = {"type": "Ready", "status": str(is_ready), "lastTransitionTime": now}
        status = {"phase": "Running", "podIP": self.host.address, "conditions": [condition]}
        self._plane.call("PATCH", f"{self._path}/status", {"status": status})

    def _stop(self):
        deadline = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
        if hook := self._container.get("lifecycle", {}).get("preStop"):
            self._run(*hook["exec"]["command"])
        self.process.signal(signal.SIGTERM)
        if (code := self.process.wait(deadline - time.monotonic())) != 0:
            self.failed = self.failed or f"SIGTERM ended it with {code}"
        self.process.signal(signal.SIGKILL)
        with suppress(OSError):  # after the last test, the control plane is gone
            self._plane.call("DELETE", f"{self._path}?gracePeriodSeconds=0")

    def _run(self, *command):
        subprocess.run([*self._enter, *command], check=True)


def _expand(text, env):
    return re.sub(r"\$\((\w+)\)", lambda found: env.get(found[1], found[0]), text)
