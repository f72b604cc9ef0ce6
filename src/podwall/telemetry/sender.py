"""The thread that reads runs which have ended, wait or are stuck, and gives their spans to the SDK.

It goes at the collector's pace. What waits is only a run's id, since the ledger holds the rest.
"""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from podwall.base import trace_context
from podwall.base.errors import NotFoundError
from podwall.choreography.rules import new_traceparent
from podwall.core.values import Value
from podwall.ledger import history
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.bus import messages
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.store import Ledger
from podwall.telemetry import settings
from podwall.telemetry.contents import Contents
from podwall.telemetry.outline import Span, SpanBuilder, is_settling

_BACKLOG = 100_000  # runs
# The SDK drops spans when its queue is full, so it gets no more than this before it has sent them.
_SPANS_AT_ONCE, _BYTES_AT_ONCE = 256, 2_000_000

_log = logging.getLogger("podwall")


class _SettledRun(NamedTuple):
    run: str
    seq: int
    trace_id: int
    parent: int | None


class Sender:
    def __init__(self, ledger: Ledger, resource: Resource, exporters: list[SpanExporter]) -> None:
        self._ledger = ledger
        self._contents = Contents(ledger) if settings.wants_payloads() else None
        self._ids, self._exporters = _GivenIds(), [_WatchedExporter(each) for each in exporters]
        # Not the global provider, whose ids are random, and which belongs to the user.
        self._provider = TracerProvider(
            resource=resource, id_generator=self._ids, shutdown_on_exit=False
        )
        for exporter in self._exporters:
            self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("podwall")
        self._queue: SimpleQueue[_SettledRun | None] = SimpleQueue()
        self._spans = self._bytes = 0
        self._abandoned = self._is_behind = False
        self._thread = threading.Thread(target=self._serve, name="podwall-traces", daemon=True)
        self._thread.start()

    @property
    def last_export(self) -> float:
        return max(exporter.last_export for exporter in self._exporters)

    def context_of(self, run: RunSummary, links: Mapping[str, str], span: int) -> Context:
        trace_id = int(trace_context.trace_id(run.id, run.created, links), 16)
        return _within(trace_id, span, sampled=self._is_sampled(run, links, trace_id))

    def add(self, run: RunSummary, links: Mapping[str, str], seq: int) -> None:
        trace_id = int(trace_context.trace_id(run.id, run.created, links), 16)
        if not self._is_sampled(run, links, trace_id):
            return
        was_behind, self._is_behind = self._is_behind, self._queue.qsize() >= _BACKLOG
        if not self._is_behind:
            parent = trace_context.parent_of(links)
            self._queue.put(_SettledRun(run.id, seq, trace_id, parent and int(parent.span_id, 16)))
        elif not was_behind:
            _log.warning("The collector is %d runs behind, so traces are dropped.", _BACKLOG)

    def finish(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def abandon(self) -> None:
        self._abandoned = True

    def _is_sampled(self, run: RunSummary, links: Mapping[str, str], trace_id: int) -> bool:
        parent, context = trace_context.parent_of(links), Context()
        # The context that we make up for an event says "sampled", but no sampler has said so.
        if parent and parent.trace_id not in new_traceparent(links.get("correlation", ""), ""):
            sampled = bool(parent.flags & 1)
            context = _within(trace_id, int(parent.span_id, 16), sampled=sampled, remote=True)
        decided = self._provider.sampler.should_sample(context, trace_id, run.pipeline)
        return decided.decision is Decision.RECORD_AND_SAMPLE

    def _serve(self) -> None:
        while (settled := self._queue.get()) and not self._abandoned:
            try:
                self._send(settled)
            except NotFoundError:  # it has been pruned
                continue
            except Exception as error:
                _log.warning("The trace of run '%s' was not sent: %r", settled.run, error)
        self._provider.shutdown()

    def _send(self, settled: _SettledRun) -> None:
        past = self._ledger.read_blocking(partial(history.load, run_id=settled.run))
        analysis = RunAnalysis(replace(past, entries=past.entries[: settled.seq + 1]))
        spans = list(SpanBuilder(analysis).new_spans())
        for span in spans:
            span.attributes |= {"podwall.run": settled.run, "podwall.pipeline": past.graph.name}
            span.parent = span.parent or settled.parent
        if "event" in analysis.links and not any(
            is_settling(e.event) for e in analysis.history.entries[:-1]
        ):
            spans += self._ledger.read_blocking(partial(_publication, analysis=analysis))
        for span in spans:
            if self._abandoned:
                return
            self._emit(span, settled.trace_id)
            if self._spans >= _SPANS_AT_ONCE or self._bytes >= _BYTES_AT_ONCE:
                self._spans = self._bytes = 0
                self._provider.force_flush()

    def _emit(self, span: Span, trace_id: int) -> None:
        assert span.end is not None
        private = self._contents.of(span) if self._contents else {}
        self._ids.trace, self._ids.span = trace_id, span.id
        made = self._tracer.start_span(
            span.name,
            _within(trace_id, span.parent, sampled=True) if span.parent else Context(),
            attributes=_without_none(span.attributes | private | {"error.type": span.error}),
            start_time=_nanoseconds(span.start),
        )
        for name, at, fields in span.events:
            made.add_event(name, _without_none(fields), _nanoseconds(at))
        if span.error is None:
            made.set_status(trace.StatusCode.OK)
        else:
            made.set_status(trace.StatusCode.ERROR, private.get("podwall.message") or span.error)
        made.end(_nanoseconds(max(span.start, span.end.at)))  # a clock can go back
        self._spans += 1
        self._bytes += sum(len(part) for part in private.values() if part)


def _publication(tx: Tx, analysis: RunAnalysis) -> list[Span]:
    """An event that came with no trace context has a root span, which one delivery sends."""
    event, correlation = analysis.links["event"], analysis.links["correlation"]
    parent = trace_context.parent_of(analysis.links)
    if not parent or analysis.links[trace_context.TRACEPARENT] != new_traceparent(
        correlation, event
    ):
        return []
    deliveries = messages.deliveries_of(tx, correlation)
    runs = [each.run for each in deliveries if each.event == event and each.run]
    if analysis.id != min(runs, default=None):
        return []
    message, first = messages.get(tx, event), analysis.history.entries[0]
    attributes = {"podwall.event": event, "podwall.correlation": correlation}
    span = Span(
        int(parent.span_id, 16), None, f"publish {message.contract}", message.at, attributes
    )
    span.end, span.inputs = first, (Value(digest=message.digest),)
    return [span]


def _within(trace_id: int, span: int, *, sampled: bool, remote: bool = False) -> Context:
    parent = trace.SpanContext(trace_id, span, remote, trace.TraceFlags(sampled))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _without_none(attributes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if value is not None}


def _nanoseconds(at: float) -> int:
    return round(at * 1e9)


class _GivenIds(IdGenerator):
    """The SDK takes ids only from a generator. One thread sets these and starts the span."""

    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class _WatchedExporter(SpanExporter):
    def __init__(self, exporter: SpanExporter) -> None:
        self._exporter = exporter
        self.last_export = 0.0

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        if result is SpanExportResult.SUCCESS:
            self.last_export = time.monotonic()
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()
