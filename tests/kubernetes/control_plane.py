"""Kubernetes' own API server, controllers and DNS, on the switch of a private network."""

import json
import os
import secrets
import signal
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, suppress

import yaml

from kvrelay.launch import launcher
from kvrelay.testing import wait_until

_CONTROLLERS = "deployment,replicaset,endpointslice,serviceaccount,garbagecollector,disruption"
_URL = "https://127.0.0.1:6443"


class ControlPlane(ExitStack):
    """Use it from a thread that has entered `switch`."""

    def __init__(self, switch, folder):
        super().__init__()
        self.address, self.folder = switch.address, folder
        self._switch, self._token = switch, secrets.token_hex()
        self.certificate, self.key = folder / "tls.crt", folder / "tls.key"
        self._kubeconfig = folder / "kubeconfig"
        self._env = {"PATH": os.environ["PATH"], "KUBECONFIG": str(self._kubeconfig)}
        self._env["HOME"] = str(folder)

    def start(self):
        self._write_credentials()
        self._start(
            "etcd",
            f"--data-dir={self.folder}/etcd",
            "--listen-client-urls=http://0.0.0.0:2379",
            f"--advertise-client-urls=http://{self.address}:2379",
        )
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            f"--advertise-address={self.address}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--token-auth-file={self.folder}/tokens.csv",
            f"--service-account-key-file={self.key}",
            f"--service-account-signing-key-file={self.key}",
            f"--service-account-issuer={_URL}",
            "--service-cluster-ip-range=10.78.0.0/24",
        )
        wait_until(self._is_ready, "the API server", timeout=300)
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self._kubeconfig}",
            f"--controllers={_CONTROLLERS},horizontalpodautoscaling",
            "--horizontal-pod-autoscaler-sync-period=2s",
            "--leader-elect=false",
            "--secure-port=0",
        )
        zone = f"kubernetes cluster.local {{\nkubeconfig {self._kubeconfig} test\nttl 1\n}}"
        (self.folder / "Corefile").write_text(f".:53 {{\n{zone}\n}}\n")
        self._start("coredns", f"-conf={self.folder}/Corefile")
        return self

    def call(self, method, path, body=None):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": f"application/{kind}"}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(_URL + path, data, headers, method=method)
        with self._opener.open(request, timeout=60) as response:
            return json.load(response)

    def get(self, path):
        return self.call("GET", path)

    def run(self, *command, stdin=None):
        """Run helm or kubectl. A failure is an assertion that quotes it."""
        done = subprocess.run(command, input=stdin, env=self._env, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def apply(self, *objects):
        self.run("kubectl", "apply", "--filename=-", stdin=yaml.safe_dump_all(objects))

    def _is_ready(self):
        with suppress(OSError):
            return self.get("/api/v1/namespaces/default")

    def _write_credentials(self):
        request = "openssl", "req", "-x509", "-newkey=rsa:2048", "-nodes", "-subj=/CN=test"
        names = "-addext", "subjectAltName=IP:127.0.0.1"
        self.run(*request, *names, "-keyout", self.key, "-out", self.certificate)
        context = ssl.create_default_context(cafile=self.certificate)
        self._opener = urllib.request.build_opener(
            urllib.request.HTTPSHandler(context=context), urllib.request.ProxyHandler({})
        )
        (self.folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        cluster = {"server": _URL, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.write_text(yaml.safe_dump(config))

    def _start(self, program, *arguments):
        with (self.folder / f"{program}.log").open("w") as log:
            command = *self._switch.prefix, program, *arguments
            process = launcher.execute(command, env=self._env, output=log.fileno())
        self.callback(process.signal, signal.SIGKILL)
