"""A loopback server that takes OTLP over HTTP."""

import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@dataclass
class Span:
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    error: str | None
    attributes: dict
    events: list
    resource: dict

    def __getitem__(self, key):
        return self.attributes[key]


class Collector(ThreadingHTTPServer):
    """It answers with `status`. While `open` is clear, it hangs."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.status, self.open = 200, threading.Event()
        self.spans, self.metrics, self.requests = [], {}, []
        self.open.set()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def named(self, name):
        return sorted((s for s in self.spans if s.name == name), key=lambda span: span.start)

    def tree(self, parent=""):
        """Every span's name with its children's. No span may be sent twice or be an orphan."""
        ids = [span.id for span in self.spans]
        assert len(ids) == len(set(ids)) and len({span.trace for span in self.spans}) == 1
        assert all(span.parent in (*ids, parent) for span in self.spans)
        return self._below(parent)

    def total(self, metric, **about):
        """A counter's sum or a histogram's count, over the points with those attributes."""
        wanted = {f"podwall.{key}": value for key, value in about.items()}.items()
        points = [p for p in self.metrics.get(metric, ()) if wanted <= _plain(p.attributes).items()]
        return sum(p.count if hasattr(p, "count") else p.as_int or p.as_double for p in points)

    def close(self):
        self.open.set()
        self.shutdown()
        self.server_close()

    def _below(self, parent):
        children = [(s.name, self._below(s.id)) for s in self.spans if s.parent == parent]
        return sorted(((name, below) if below else name for name, below in children), key=_name)

    def take(self, path, body):
        if path == "/v1/metrics":
            [resource] = ExportMetricsServiceRequest.FromString(body).resource_metrics
            for metric in resource.scope_metrics[0].metrics:
                self.metrics[metric.name] = getattr(metric, metric.WhichOneof("data")).data_points
            return
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            for span in resource.scope_spans[0].spans:
                ids = (each.hex() for each in (span.trace_id, span.span_id, span.parent_span_id))
                times = (span.start_time_unix_nano, span.end_time_unix_nano)
                error = span.status.message if span.status.code == 2 else None
                events = [(event.name, _plain(event.attributes)) for event in span.events]
                about = (_plain(span.attributes), events, _plain(resource.resource.attributes))
                self.spans.append(Span(span.name, *ids, *times, error, *about))


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers, body))
        self.server.open.wait()
        if self.server.status == 200:
            self.server.take(self.path, body)
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


def _name(branch):
    return branch if isinstance(branch, str) else branch[0]


def _plain(attributes):
    return {each.key: _value(each.value) for each in attributes}


def _value(value):
    inner = getattr(value, value.WhichOneof("value"))
    return [_value(item) for item in inner.values] if hasattr(inner, "values") else inner
