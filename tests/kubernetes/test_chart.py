import socket
import ssl
import subprocess

import pytest
import urllib3

from kvrelay.core.network import bearer
from kvrelay.core.tls import dialling
from kvrelay.testing.certificates import Authority
from tests.deployment.traffic import steady_traffic
from tests.kubernetes.adapter import external_metrics
from tests.kubernetes.release import CHART, IMAGES


def test_the_coordinators_install_is_small_and_says_what_it_lacks():
    image = IMAGES["coordinator"]
    size = subprocess.check_output(["du", "--summarize", "--block-size=1MB", image])
    print(f"{(megabytes := int(size.split()[0]))} MB")
    assert megabytes < 150
    for command in (
        "gen --port 8002",
        "up",
        "demo",
        "chaos",
        "bench serve",
        "doctor --listen --host=127.0.0.1",
    ):
        argv = [image / "bin/kvrelay", *command.split()]
        done = subprocess.run(argv, capture_output=True, text=True)
        assert (done.returncode, "this command needs torch" in done.stderr) == (1, True)
    assert b"only the coordinator" in subprocess.check_output([image / "bin/kvrelay", "doctor"])


@pytest.mark.parametrize(
    ("engine", "found_by"), [("kvrelay", "dns"), ("kvrelay", "etcd"), ("vllm", "dns")]
)
def test_an_upgrade_replaces_every_pod_and_no_request_fails(node, release, engine, found_by):
    if not IMAGES[engine].exists():
        pytest.skip("run scripts/test-vllm first")
    etcd = {"disagg_cluster": {"cluster_uri": f"etcd://{node.plane.address}:2379"}}
    release.install(engine, config=etcd if found_by == "etcd" else {"roles": "fixed"})
    release.wait_settled()
    assert release.call("GET", "/v1/models", key="wrong").status == 401
    old = release.pods

    with steady_traffic(release.ask) as traffic:
        traffic.wait_for(10)
        release.upgrade(config={"max_queue_size": 500})
        release.wait_settled()
        traffic.wait_for(10)

    assert [pod.process.wait(0) for pod in old] == [0, 0, 0]
    info = release.info()
    assert info["etcd_reachable"] == (found_by == "etcd" or None)
    assert not info["routing"]["ctx"]["degraded"]
    assert info["roles"] == ("flexible" if found_by == "etcd" else "fixed")
    for worker in info["workers"] if info["roles"] == "fixed" else ():
        assert worker["stats"]["transfers"]["completed"] >= 10
        assert worker["indexed_blocks"] or worker["role"] == "gen"

    for days in 100, 200:  # twice, since a watch on a file may end with the first
        pods = [pod for pod in release.pods if pod.process.running]
        release.upgrade(tls={"days": days})
        renewed = ssl.PEM_cert_to_DER_cert(release.secret("tls.crt", release.tls_secret))
        for pod in pods:
            pod.update_secrets()
            release.wait_for(lambda: _shown(release, pod) == renewed, "the renewal")  # noqa: B023
        release.ask()


def _shown(release, pod):
    with (
        socket.create_connection((pod.host.address, 8000)) as plain,
        dialling(release.tls).wrap_socket(plain, server_hostname="localhost") as secure,
    ):
        return secure.getpeercert(binary_form=True)


def test_kubernetes_autoscaler_follows_the_load(node, release):
    release.install(
        "kvrelay",
        config={"roles": "fixed", "autoscaling": {"requests_per_gen": 1, "window_ms": 2000}},
        autoscaling={"kind": "hpa", "scaleDownSeconds": 10},
        ctx={"maxReplicas": 1},
        gen={"maxReplicas": 2},
        tls={"enabled": False},
    )
    release.scheme = "http"
    release.wait_settled()
    with external_metrics(node.plane, release):
        with steady_traffic(release.ask) as traffic:
            release.wait_settled(gen=2)
            traffic.wait_for(20)
            assert all(w["stats"]["transfers"]["completed"] for w in release.info()["workers"])
        release.wait_settled(gen=1)


def test_keda_and_prometheus_are_pointed_at_what_exists(node, release, tmp_path):
    """Neither runs here, so this follows their objects as they would."""
    node.plane.apply(
        _definition("keda.sh", "v1alpha1", "ScaledObject"),
        _definition("keda.sh", "v1alpha1", "TriggerAuthentication"),
        _definition("monitoring.coreos.com", "v1", "PodMonitor"),
    )
    keys = {"KVRELAY_CLUSTER_SECRET": "our secret", "KVRELAY_API_KEY": "our key"}
    metadata = {"name": "ours", "namespace": release.namespace}
    node.plane.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": keys}
    )
    name = f"{release.name}-coordinator.{release.namespace}.svc.cluster.local"
    Authority().issue(tmp_path, [name])
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    metadata = metadata | {"name": "our-tls"}
    node.plane.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": files}
    )
    release.key, release.tls_secret = "our key", "our-tls"
    release.install(
        "kvrelay",
        existingSecret="ours",
        tls={"existingSecret": "our-tls"},
        autoscaling={"kind": "keda"},
        podMonitor={"enabled": True},
    )
    release.wait_settled()

    keda = "/apis/keda.sh/v1alpha1"
    for role in "ctx", "gen":
        scaled = release.get(keda, f"scaledobjects/{release.name}-{role}")["spec"]
        assert scaled["scaleTargetRef"] == {"name": f"{release.name}-{role}"}
        (trigger,) = scaled["triggers"]
        access = release.get(keda, f"triggerauthentications/{trigger['authenticationRef']['name']}")
        token, ca = access["spec"]["secretTargetRef"]
        assert (ca["parameter"], release.secret(ca["key"], ca["name"])) == ("ca", files["ca.crt"])
        path = trigger["metadata"]["url"].removeprefix(f"https://{name}.:8000")
        value = release.call("GET", path, key=release.secret(token["key"], token["name"])).ok().body
        for step in trigger["metadata"]["valueLocation"].split("."):
            value = value[step]
        assert value == 1

    monitor = release.get("/apis/monitoring.coreos.com/v1", f"podmonitors/{release.name}-metrics")
    endpoint = monitor["spec"]["podMetricsEndpoints"][0]
    token, tls = endpoint["authorization"]["credentials"], endpoint["tlsConfig"]
    given = {
        "ca_certs": tls["ca"]["secret"],
        "cert_file": tls["cert"]["secret"],
        "key_file": tls["keySecret"],
    }
    for option, source in given.items():
        (tmp_path / option).write_text(release.secret(source["key"], source["name"]))
    prometheus = urllib3.PoolManager(
        headers=bearer(release.secret(token["key"], token["name"])),
        server_hostname=tls["serverName"],
        **{option: str(tmp_path / option) for option in given},
    )
    for pod in release.pods:
        url = f"{endpoint['scheme']}://{pod.host.address}:8000/metrics"
        assert b"kvrelay_" in prometheus.request("GET", url, timeout=30).data


def _definition(group, version, kind):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("images.worker=", "set images.worker"),
        ("ctx.replica=2", "replica"),
        ("autoscaling.kind=on", "keda"),
        ("config.engine=other", "vllm"),
        ("config.tls.ca_file=ours.pem", "tls.existingSecret"),
        ("tls.enabled=false,config.tls.trusted_fabric=true", "needs tls.enabled"),
    ],
)
def test_wrong_values_are_refused_by_name(release, setting, complaint):
    with pytest.raises(AssertionError, match=complaint):
        release.helm("template", CHART, f"--set=images.coordinator=a,images.worker=b,{setting}")
