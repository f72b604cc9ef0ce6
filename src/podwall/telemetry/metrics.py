"""Counters and latencies. Each event is counted by the worker that wrote it, at its commit."""

from collections.abc import Callable
from functools import partial

from opentelemetry.metrics import Observation
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource

from podwall.base.errors import LedgerError
from podwall.core import budget, events, pods
from podwall.core.breaker import BreakerChanged
from podwall.core.events import Entry
from podwall.core.graph import Graph
from podwall.core.values import ENDED
from podwall.ledger.loops import ASKED_FOR_APPROVAL, asks_for_approval
from podwall.ledger.queues import lanes, places
from podwall.ledger.queues.lanes import QueueState
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.store import Ledger

# The SDK's own buckets are meant for milliseconds.
_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800, 3600, 21_600, 86_400)
_TOKENS = [4**power for power in range(12)]


class Metrics:
    def __init__(self, resource: Resource, exporters: list[MetricExporter], ledger: Ledger) -> None:
        readers = [PeriodicExportingMetricReader(exporter) for exporter in exporters]
        self._provider = MeterProvider(readers, resource, shutdown_on_exit=False)
        meter = self._provider.get_meter("podwall")
        self._runs = meter.create_counter("podwall.runs", "{change}", "Changes of runs' status")
        self._attempts = meter.create_counter("podwall.attempts", "{attempt}", "Ended attempts")
        self._tokens = meter.create_counter("podwall.tokens", "{token}", "Settled tokens")
        self._dollars = meter.create_counter("podwall.dollars", "{USD}", "Settled dollars")
        self._decisions = meter.create_counter("podwall.pod.decisions", "{decision}")
        self._breakers = meter.create_counter("podwall.breaker.transitions", "{transition}")
        self._pages = meter.create_counter("podwall.pages", "{page}")
        self._run_time, self._attempt_time = (
            meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_SECONDS)
            for name in ("podwall.run.duration", "podwall.attempt.duration")
        )
        self._usage = meter.create_histogram(
            "gen_ai.client.token.usage", "{token}", explicit_bucket_boundaries_advisory=_TOKENS
        )
        for name, unit, measure in (
            ("podwall.queue.depth", "{run}", lambda tx, queue: queue.queued),
            ("podwall.queue.active", "{run}", lambda tx, queue: queue.active),
            ("podwall.queue.age", "s", _age),
        ):
            meter.create_observable_gauge(name, [partial(_observe_queues, ledger, measure)], unit)

    def attempt_ended(
        self, graph: Graph, stage: str, event: events.Report, took: float | None, task: str | None
    ) -> None:
        """The time and the task are unknown for an attempt that another worker began."""
        attributes = _stage_attributes(graph, stage) | {"podwall.outcome": event.kind}
        if task:
            attributes["podwall.task"] = task
        if isinstance(event, events.AttemptFailed) and asks_for_approval(event.failure):
            attributes["podwall.outcome"] = ASKED_FOR_APPROVAL
        elif isinstance(event, events.AttemptFailed):
            attributes["error.type"] = event.failure.kind.value
        self._attempts.add(1, attributes)
        if took is not None:
            self._attempt_time.record(max(took, 0), attributes)

    def count(self, graph: Graph, stage: str, run: RunSummary, entry: Entry) -> None:
        pipeline = {"podwall.pipeline": graph.name}
        match event := entry.event:
            case events.RunStarted():
                self._runs.add(1, pipeline | {"podwall.status": "started"})
            case events.StatusChanged():
                attributes = pipeline | {"podwall.status": event.status.value}
                self._runs.add(1, attributes)
                if event.status in ENDED:
                    self._run_time.record(max(entry.at - run.created, 0), attributes)
            case events.Paged():
                self._pages.add(1, pipeline | {"podwall.owner": event.owner})
            case BreakerChanged():
                attributes = {
                    "podwall.breaker": event.name,
                    "podwall.position": event.position.value,
                }
                self._breakers.add(1, attributes)
            case pods.WallDecided():
                accepted = {"podwall.accepted": event.reason is None}
                self._decisions.add(1, {**_stage_attributes(graph, stage), **accepted})
            case budget.Settled():
                self._tokens.add(event.tokens, _stage_attributes(graph, stage))
                if event.dollars is not None:
                    self._dollars.add(float(event.dollars), _stage_attributes(graph, stage))
                if event.usage:
                    self._count_usage(event.usage)

    def finish(self) -> None:
        self._provider.shutdown()

    def _count_usage(self, usage: budget.CallUsage) -> None:
        attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": usage.model}
        if usage.provider:
            attributes["gen_ai.provider.name"] = usage.provider
        self._usage.record(usage.input, attributes | {"gen_ai.token.type": "input"})
        self._usage.record(usage.output, attributes | {"gen_ai.token.type": "output"})


def _observe_queues(
    ledger: Ledger, measure: Callable[[Tx, QueueState], float], _: object
) -> list[Observation]:
    """These are the ledger's figures, so every worker reports the same."""

    def read(tx: Tx) -> list[Observation]:
        queues = lanes.all_queues(tx)
        return [Observation(measure(tx, one), {"podwall.queue": one.name}) for one in queues]

    try:
        return ledger.read_blocking(read)
    except LedgerError:
        return []


def _age(tx: Tx, queue: QueueState) -> float:
    return max(0.0, tx.now - (places.oldest(tx, queue.name) or tx.now))


def _stage_attributes(graph: Graph, stage: str) -> dict[str, str]:
    return {"podwall.pipeline": graph.name, "podwall.stage": stage}
