"""One worker's telemetry: it follows the journal, and hands on only what was committed."""

import asyncio
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from opentelemetry import context

from podwall.choreography.rules import span_of
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.events import Entry
from podwall.core.graph import NodeKind
from podwall.core.subcalls import Suspended
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.ledger.store import Ledger
from podwall.telemetry import settings
from podwall.telemetry.metrics import Metrics
from podwall.telemetry.outline import ATTEMPT_ENDS, is_settling, span_id
from podwall.telemetry.sender import Sender

_REMEMBERED = 50_000  # attempts; one that another worker ends is never seen to end here

_log = logging.getLogger("podwall")


class _StartedAttempt(NamedTuple):
    at: float
    task: str
    current: context.Context | None


class Telemetry:
    def __init__(self, ledger: Ledger, worker: str) -> None:
        resource, self._close_timeout = settings.resource(worker), settings.close_timeout()
        traces, metrics = settings.exporters("TRACES"), settings.exporters("METRICS")
        self._sender = Sender(ledger, resource, traces) if traces else None
        self._metrics = Metrics(resource, metrics, ledger) if metrics else None
        self._begun: OrderedDict[str, _StartedAttempt] = OrderedDict()
        ledger.journal.followers.append(self._follow)

    @contextmanager
    def inside(self, token: str) -> Iterator[None]:
        begun = self._begun.get(token)
        if begun is None or begun.current is None:
            yield
            return
        entered = context.attach(begun.current)
        try:
            yield
        finally:
            context.detach(entered)

    async def close(self) -> None:
        """Wait for as long as the collector keeps taking spans, and no longer."""
        parts = [part.finish for part in (self._sender, self._metrics) if part]
        threads = [threading.Thread(target=_log_errors, args=[part], daemon=True) for part in parts]
        for thread in threads:
            thread.start()
        began = time.monotonic()
        try:
            while any(thread.is_alive() for thread in threads):
                last = max(began, self._sender.last_export) if self._sender else began
                if time.monotonic() > last + self._close_timeout:
                    _log.warning("The collector did not take the last traces or metrics in time.")
                    return
                await asyncio.sleep(0.005)
        finally:
            if self._sender:
                self._sender.abandon()

    def _follow(self, tx: Tx, run: OpenRun, entry: Entry) -> None:
        # The run's state moves on within a commit, so the task has to be read now.
        event, task = entry.event, ""
        if isinstance(event, events.AttemptStarted) and (job := run.state.jobs.get(event.step)):
            task = job.task.value
        step = run.state.steps.get(getattr(event, "step", ""))
        committed = partial(self._committed, run, entry, task, step.node.stage if step else "")
        tx.on_commit.append(partial(_log_errors, committed))

    def _committed(self, run: OpenRun, entry: Entry, task: str, stage: str) -> None:
        event, sender, metrics = entry.event, self._sender, self._metrics
        if isinstance(event, events.AttemptStarted):
            span = span_id(run.id, "attempt", entry.seq)
            if task == Task.ORCHESTRATE:  # such an attempt has no span to be a parent
                span = int(span_of(run.id), 16)
            current = sender.context_of(run.summary, run.state.links, span) if sender else None
            self._begun[event.token] = _StartedAttempt(entry.at, task, current)
            if len(self._begun) > _REMEMBERED:
                self._begun.popitem(last=False)
        elif isinstance(event, (*ATTEMPT_ENDS, Suspended)):
            begun = self._begun.pop(event.token, None)
            if metrics and run.stored.graph.node_of(event.step).kind is not NodeKind.ORCHESTRATOR:
                took = begun and entry.at - begun.at
                metrics.attempt_ended(run.stored.graph, stage, event, took, begun and begun.task)
        elif metrics:
            metrics.count(run.stored.graph, stage, run.summary, entry)
        if sender and is_settling(event):
            sender.add(run.summary, run.state.links, entry.seq)


def _log_errors(work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        _log.exception("Telemetry failed. No run is affected.")
