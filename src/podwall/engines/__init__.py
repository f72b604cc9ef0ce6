"""Engines dispatch the core's commands and wake runs. They decide nothing."""

import os
from typing import Protocol

from podwall.base.errors import InputError
from podwall.base.extras import needs_extra
from podwall.ledger.runs import RunSummary
from podwall.work.runs.starts import Start
from podwall.work.runs.watcher import RunWatcher
from podwall.work.worker_context import WorkerContext


class Engine(Protocol):
    async def open(self) -> None:
        """Begin to resume the due runs of the pipelines that the worker serves."""

    async def start(self, start: Start) -> RunSummary:
        """Return once the run is durable. This worker then works on it, served or not."""

    def wake(self, run_id: str) -> None:
        """A hint that the run is due. The ledger's wake-up holds even if the hint is lost."""

    def holds(self, run_id: str) -> bool:
        """Whether this process is the one that moves the run, and so sees its changes at once."""

    async def is_ready(self) -> bool:
        """Whether it can dispatch calls now. It may ask a server, and then takes as long."""

    async def idle(self) -> None:
        """Return when this worker's runs need an answer, a signal, a timer or an operator."""

    async def close(self, drain: float) -> None:
        """Go on for at most about `drain` seconds, and then release the unfinished runs."""


def engine_for(setting: str | None, worker: WorkerContext, watcher: RunWatcher) -> Engine:
    setting = setting or os.environ.get("PODWALL_ENGINE") or "local"
    if setting == "local":
        from podwall.engines.local.engine import LocalEngine

        return LocalEngine(worker, watcher)
    if setting.startswith("temporal://"):
        with needs_extra("temporal", "The Temporal engine"):
            from podwall.engines.temporal.engine import TemporalEngine

        return TemporalEngine(setting, worker, watcher)
    raise InputError(
        f"An engine is 'local' or temporal://host:port/namespace, not {setting!r:.80}."
    )
