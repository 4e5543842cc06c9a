"""What the chart's manifests say, followed without starting the workers."""

import json
import re
import subprocess
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from kvrelay.core.config import load_config
from kvrelay.testing import wait_until
from tests.kubernetes.release import CHART, ROOT

RANKS = {"config": {"data_parallel_size": 2, "generation_servers": {"data_parallel_size": 3}}}


@pytest.fixture
def render(release, tmp_path):
    def render(values):
        (file := tmp_path / "values.yaml").write_text(yaml.safe_dump(values))
        images = "--set=images.coordinator=a,images.worker=b"
        text = release.helm("template", "chat", CHART, images, f"--values={file}")
        return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(text)}

    return render


def pod_of(objects, role):
    return objects["Deployment", f"chat-{role}"]["spec"]["template"]["spec"]


def test_no_rank_opens_an_event_socket_and_each_is_scraped_with_the_secret(render):
    objects = render(RANKS | {"podMonitor": {"enabled": True}})
    config = load_config(
        None, yaml.safe_load(objects["ConfigMap", "chat-config"]["data"]["cluster.yaml"])
    )
    scraped = {
        endpoint["port"]: endpoint["authorization"]["credentials"]["key"]
        for endpoint in objects["PodMonitor", "chat-metrics"]["spec"]["podMetricsEndpoints"]
    }
    for role, ranks in ("ctx", 2), ("gen", 3):
        assert not config.section(role).kv_cache_config.kv_events_config.enable_kv_cache_events
        ports = pod_of(objects, role)["containers"][0]["ports"]
        assert [port["containerPort"] for port in ports] == [8000, *range(9000, 9000 + ranks)]
        assert {scraped[port["name"]] for port in ports} == {"KVRELAY_CLUSTER_SECRET"}


@pytest.mark.parametrize(
    ("config", "roles"),
    [
        ({}, "flexible"),
        ({"engine": "kvrelay", "max_seq_len": 512}, "flexible"),
        ({"roles": "fixed"}, "fixed"),
        ({"engine": "sglang"}, "fixed"),
        ({"conditional_disagg_config": {"max_local_prefill_length": 9}}, "fixed"),
        ({"generation_servers": {"max_seq_len": 512}}, "fixed"),
        ({"generation_servers": {"engine_args": ["--tool-call-parser=hermes"]}}, "fixed"),
        ({"engine_args": ['--kv-transfer-config={"kv_connector": "NixlConnector"}']}, "fixed"),
    ],
)
def test_roles_are_flexible_wherever_any_worker_may_answer(render, config, roles):
    file = render({"config": config})["ConfigMap", "chat-config"]["data"]["cluster.yaml"]
    assert load_config(None, yaml.safe_load(file)).roles == roles


def test_a_vllm_worker_is_not_alive_while_its_server_or_any_rank_is_unhealthy(render, node):
    class Health(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503 if self.server.server_port == unhealthy else 200)
            self.end_headers()
            self.wfile.write(why)

    probe = pod_of(render(RANKS | {"tls": {"enabled": False}}), "gen")["containers"][0][
        "livenessProbe"
    ]["exec"]["command"]
    ports = 8000, 9000, 9001, 9002
    with node.network.add_host().entered(), ExitStack() as servers:
        for port in ports:
            server = servers.enter_context(HTTPServer(("127.0.0.1", port), Health))
            threading.Thread(target=server.serve_forever).start()
            servers.callback(server.shutdown)
        why = b"the engine has made no progress"
        for unhealthy in None, *ports:
            assert bool(subprocess.run(probe).returncode) == bool(unhealthy)
        why = b"the worker is draining"
        assert not subprocess.run(probe).returncode


def test_only_coordinators_get_the_tenants_keys_and_no_pod_the_authoritys(render):
    objects = render({"tenantKeysSecret": "teams", "config": {"tls": {"trusted_fabric": True}}})

    def secrets(role):
        volumes = pod_of(objects, role)["volumes"]
        return {volume["secret"]["secretName"] for volume in volumes if "secret" in volume}

    assert (secrets("coordinator"), secrets("gen")) == ({"chat-tls", "teams"}, {"chat-tls"})
    file = yaml.safe_load(objects["ConfigMap", "chat-config"]["data"]["cluster.yaml"])
    assert load_config(None, file).context_servers.tls.trusted_fabric


def test_values_that_were_stored_before_there_was_tls_get_it(render):
    """A null takes the chart's default away, as `helm upgrade --reuse-values` does."""
    objects = render({"tls": None, "tenantKeysSecret": None, "podMonitor": {"enabled": True}})
    assert ("Secret", "chat-tls") in objects
    assert "cert_file" in objects["ConfigMap", "chat-config"]["data"]["cluster.yaml"]


def test_the_manuals_recipe_for_locking_memory_needs_the_standard_that_it_names(render, node):
    (recipe,) = re.findall(
        r"```yaml\n([^`]*IPC_LOCK[^`]*)```", (ROOT / "docs/deployment.md").read_text()
    )
    objects = render(yaml.safe_load(recipe))
    assert pod_of(objects, "coordinator")["containers"][0]["securityContext"]["runAsNonRoot"]
    spec = pod_of(objects, "gen")
    context = spec["containers"][0]["securityContext"]
    assert (context["runAsUser"], context["runAsNonRoot"]) == (0, False)
    assert context["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}

    def admit(standard):
        labels = {"pod-security.kubernetes.io/enforce": standard}
        metadata = {"name": standard, "labels": labels}
        node.plane.call("POST", "/api/v1/namespaces", {"metadata": metadata})
        accounts = f"/api/v1/namespaces/{standard}/serviceaccounts"
        wait_until(lambda: node.plane.get(accounts)["items"], "the default service account")
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "gen"}, "spec": spec}
        create = "kubectl", "create", "--dry-run=server", f"--namespace={standard}", "--filename=-"
        node.plane.run(*create, stdin=json.dumps(pod))

    admit("privileged")
    with pytest.raises(AssertionError, match="IPC_LOCK"):
        admit("baseline")
