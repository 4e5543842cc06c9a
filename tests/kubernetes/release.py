"""One installation of the chart, in a namespace of its own, and a client of its Service."""

import base64
import functools
import os
import random
import time
from pathlib import Path

import yaml

from kvrelay.core.config import TlsConfig
from kvrelay.core.network import bearer
from kvrelay.http.known_servers import call_as_member
from kvrelay.testing import Call, default_model, wait_until

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/kvrelay"
IMAGES = {
    "coordinator": ROOT / ".venv-coordinator",
    "kvrelay": ROOT / ".venv",
    "vllm": ROOT / ".venv-vllm",
}
_WORKER_ENV = {
    "PYTHONPATH": str(ROOT / "src"),
    "UCX_TLS": "tcp",  # as between real pods, which share no PID namespace
    "VLLM_CPU_KVCACHE_SPACE": 1,
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": 1,
    "TORCH_COMPILE_DISABLE": 1,
}


class Release:
    def __init__(self, node):
        self._node, self._plane = node, node.plane
        self.name = self.namespace = f"chat-{os.urandom(3).hex()}"
        # The API server then refuses any pod that the strictest Pod Security Standard forbids.
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": self.namespace, "labels": labels}
        self._plane.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        self._files = []
        self.scheme, self.tls_secret = "https", f"{self.name}-tls"

    def install(self, engine, **values):
        config = {
            "model": str(default_model(head_dim=64)),
            "engine": engine,
            "device": "cpu",
            "num_threads": 1,
            "max_seq_len": 1024,
            "enable_cuda_graphs": False,
            "kv_cache_config": {"max_tokens": 8192},
            "max_retries": 0,  # or a retry could hide a request that was cut off
            "worker_timeout_ms": 20_000,  # a starting server takes whole cores from the others
        }
        self._add_values(
            config=config,
            images={"coordinator": str(IMAGES["coordinator"]), "worker": str(IMAGES[engine])},
            coordinator={"replicas": 1, "stopDelaySeconds": 5},
            ctx={"env": _WORKER_ENV},
            gen={"env": _WORKER_ENV},
            dnsCacheSeconds=1,
        )
        self.upgrade(**values)

    def upgrade(self, **values):
        self._add_values(**values)
        self.helm("upgrade", "--install", self.name, CHART, *self._files)

    def helm(self, *arguments):
        return self._plane.run("helm", f"--namespace={self.namespace}", *arguments)

    def get(self, api, path):
        return self._plane.get(f"{api}/namespaces/{self.namespace}/{path}")

    def secret(self, key, name=None):
        data = self.get("/api/v1", f"secrets/{name or f'{self.name}-keys'}")["data"]
        return base64.b64decode(data[key]).decode()

    @functools.cached_property
    def key(self):
        """Read once, as a client would."""
        return self.secret("KVRELAY_API_KEY")

    @functools.cached_property
    def tls(self):
        """Likewise."""
        files = {"cert_file": "tls.crt", "key_file": "tls.key", "ca_file": "ca.crt"}
        paths = {key: self._plane.folder / f"{self.name}-{name}" for key, name in files.items()}
        for key, path in paths.items():
            path.write_text(self.secret(files[key], self.tls_secret))
        return TlsConfig(**{key: str(path) for key, path in paths.items()})

    @property
    def pods(self):
        """All that it has ever had."""
        return [pod for pod in list(self._node.pods.values()) if pod.namespace == self.namespace]

    def wait_for(self, condition, what):
        def check():
            assert {pod.name: pod.failed for pod in self.pods if pod.failed} == {}
            return condition()

        wait_until(lambda: check() or time.sleep(0.5), what, timeout=900)

    def wait_settled(self, **replicas):
        """Until the only pods are the newest, and the coordinator has just those workers."""
        wanted = {"coordinator": 1, "ctx": 1, "gen": 1} | replicas

        def is_rolled_out(role):
            deployment = self.get("/apis/apps/v1", f"deployments/{self.name}-{role}")
            status = deployment["status"]
            counts = {status.get(k) for k in ("replicas", "updatedReplicas", "availableReplicas")}
            is_seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
            return is_seen and counts == {wanted[role]}

        def is_settled():
            running = sum(pod.process.running for pod in self.pods)
            if not all(map(is_rolled_out, wanted)) or running != sum(wanted.values()):
                return False
            states = [worker["state"] for worker in self.info()["workers"]]
            return states == ["serving"] * (wanted["ctx"] + wanted["gen"])

        self.wait_for(is_settled, f"the pods {wanted}")

    def call(self, method, path, body=None, key=None):
        """Through the Service, as kube-proxy would send it: to any endpoint that is ready."""
        query = f"labelSelector=kubernetes.io/service-name={self.name}-coordinator"
        ready = [
            f"{self.scheme}://{endpoint['addresses'][0]}:{part['ports'][0]['port']}"
            for part in self.get("/apis/discovery.k8s.io/v1", f"endpointslices?{query}")["items"]
            for endpoint in part["endpoints"] or ()
            if endpoint["conditions"]["ready"]
        ]
        call_as_member(ready, self.tls if self.scheme == "https" else None)
        headers = bearer(key or self.key)
        return Call(method, random.choice(ready) + path, body, headers, timeout=300).reply()

    def info(self):
        return self.call("GET", "/cluster_info?details=1").ok().body

    def ask(self):
        """Sampled, so that a stream that was cut could not be resumed."""
        body = {"prompt": random.choices(range(32, 127), k=100), "max_tokens": 60, "stream": True}
        reply = self.call("POST", "/v1/completions", body | {"temperature": 1, "ignore_eos": True})
        assert reply.ok().finish_reason == "length"

    def _add_values(self, **values):
        file = self._plane.folder / f"{self.name}-{len(self._files)}.yaml"
        file.write_text(yaml.safe_dump(values))
        self._files.append(f"--values={file}")
