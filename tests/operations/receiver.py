"""An OTLP receiver, made of OpenTelemetry's own service and message definitions."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service
from opentelemetry.proto.trace.v1.trace_pb2 import Status


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict
    children: list = field(default_factory=list)

    @property
    def ms(self):
        return (self.end - self.start) / 1e6

    def outline(self):
        return {self.name: [c.outline() for c in self.children]} if self.children else self.name


class Receiver(service.TraceServiceServicer):
    def __init__(self):
        self.received, self.services = b"", set()
        self._spans = []
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        service.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http_url = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

    def __enter__(self):
        self._grpc.start()
        threading.Thread(target=self._http.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None)
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, context):  # noqa: N802
        self.received += request.SerializeToString()
        for source in request.resource_spans:
            self.services.add(_values(source.resource.attributes)["service.name"])
            self._spans += [span for scope in source.scope_spans for span in scope.spans]
        return messages.ExportTraceServiceResponse()

    def trees(self):
        """The spans whose parents did not come here, oldest first, with their descendants."""
        spans = sorted(map(_read, self._spans), key=lambda span: (span.start, span.end))
        by_id = {(span.trace, span.id): span for span in spans}
        roots = []
        for span in spans:
            parent = by_id.get((span.trace, span.parent))
            (parent.children if parent else roots).append(span)
        return roots


def _read(span):
    ids = (id.hex() for id in (span.trace_id, span.span_id, span.parent_span_id))
    times = span.start_time_unix_nano, span.end_time_unix_nano
    failed = span.status.code == Status.STATUS_CODE_ERROR
    return Span(span.name, *ids, *times, failed, _values(span.attributes))


def _values(attributes):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}
