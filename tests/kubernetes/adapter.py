"""Stands in for Prometheus and its adapter: serves the coordinators' metrics to Kubernetes' HPA."""

import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from prometheus_client.parser import text_string_to_metric_families

_GROUP, _VERSION = "external.metrics.k8s.io", "v1beta1"
_API = f"{_GROUP}/{_VERSION}"


@contextmanager
def external_metrics(plane, release):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            if not url.path.startswith(f"/apis/{_API}"):
                self.send_error(404)
                return
            body = {"kind": "APIResourceList", "groupVersion": _API, "resources": []}
            if selector := parse_qs(url.query).get("labelSelector"):
                items = _samples(release, url.path.rpartition("/")[2], selector[0])
                body = {"kind": "ExternalMetricValueList", "apiVersion": _API, "items": items}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(plane.certificate, plane.key)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        _register(plane, server.server_port)
        try:
            yield
        finally:
            plane.run("kubectl", "delete", "apiservice", f"{_VERSION}.{_GROUP}")
            server.shutdown()


def _samples(release, name, selector):
    wanted = dict(pair.split("=") for pair in selector.split(","))
    families = text_string_to_metric_families(release.call("GET", "/metrics").ok().body)
    return [
        {"metricName": name, "value": str(sample.value)}
        for family in families
        for sample in family.samples
        if (sample.name, sample.labels | {"release": release.name}) == (name, wanted)
    ]


def _register(plane, port):
    place = {"namespace": "default", "name": "adapter"}
    service = {"type": "ExternalName", "externalName": "localhost"}
    api = {
        "group": _GROUP,
        "version": _VERSION,
        "service": place | {"port": port},
        "insecureSkipTLSVerify": True,
        "groupPriorityMinimum": 1,
        "versionPriority": 1,
    }
    plane.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": place, "spec": service},
        {
            "apiVersion": "apiregistration.k8s.io/v1",
            "kind": "APIService",
            "metadata": {"name": f"{_VERSION}.{_GROUP}"},
            "spec": api,
        },
    )
