"""An OTLP receiver on a free port of loopback. It decodes requests with OpenTelemetry's own definitions."""

import base64
import contextlib
import gzip
import http.server
import json
import threading
import types

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

PROTOBUF = {"Content-Type": "application/x-protobuf"}


def plain(attributes):
    def value(any_value):
        found = getattr(any_value, any_value.WhichOneof("value"))
        return [*map(value, found.values)] if any_value.HasField("array_value") else found

    return {attribute.key: value(attribute.value) for attribute in attributes}


def _from_json(body):
    def ids(node):
        names = {"traceId", "spanId", "parentSpanId"} & node.keys()
        return node | {name: base64.b64encode(bytes.fromhex(node[name])).decode() for name in names}

    return ParseDict(json.loads(body, object_hook=ids), ExportTraceServiceRequest())


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        is_json = self.headers["Content-Type"] == "application/json"
        request = _from_json(body) if is_json else ExportTraceServiceRequest.FromString(body)
        self.server.requests.append(types.SimpleNamespace(path=self.path, headers=self.headers, body=body))
        reply = self.server.answer()
        if reply is None:
            reply = 200, PROTOBUF, b""
            (of_resource,) = request.resource_spans
            self.server.resource = plain(of_resource.resource.attributes)
            self.server.spans += [
                types.SimpleNamespace(raw=span, name=span.name, attributes=plain(span.attributes))
                for span in of_resource.scope_spans[0].spans
                if span.name != "fleet"  # a host's joining, which only one store records
            ]
        if reply != "hang up":
            self.send_response(reply[0])
            for name, value in ({"Content-Length": len(reply[2])} | reply[1]).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply[2])

    def log_message(self, *_):
        pass


class Receiver(http.server.ThreadingHTTPServer):
    """Set `answer` to a function that gives (status, headers, body), "hang up", or None to accept."""

    def __init__(self, port=0, tls=None):
        super().__init__(("127.0.0.1", port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.requests, self.spans, self.answer = [], [], lambda: None

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def tree(self):
        """Each span as the path of names from its root. Fails on an orphan, or on a span sent twice."""
        by_id = {(span.raw.trace_id, span.raw.span_id): span.raw for span in self.spans}
        assert len(by_id) == len(self.spans)

        def path(span):
            return (
                f"{path(by_id[span.trace_id, span.parent_span_id])} > {span.name}" if span.parent_span_id else span.name
            )

        return sorted(map(path, by_id.values()))


@contextlib.contextmanager
def receiving(**options):
    with Receiver(**options) as receiver:
        thread = threading.Thread(target=receiver.serve_forever, args=[0.01])
        thread.start()
        try:
            yield receiver
        finally:
            receiver.shutdown()
            thread.join()
