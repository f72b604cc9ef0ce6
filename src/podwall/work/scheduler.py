"""Firing a worker's schedules.

Every worker that serves a schedule works out the same next state. The first to store it starts the
runs, in that same commit, and the others find the state changed.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from inspect import isawaitable
from zoneinfo import ZoneInfo

from podwall.base.errors import DefinitionError, InputError, LedgerError
from podwall.base.shell import command
from podwall.core.values import Status
from podwall.define.schedule import Schedule
from podwall.ledger import inbox, runs, schedules
from podwall.ledger.sql import Tx
from podwall.scheduling import ScheduleState, advance, with_skipped
from podwall.work.calls.faults import fault_of
from podwall.work.runs.starts import Start
from podwall.work.worker_context import WorkerContext

_POLL = 0.2  # seconds
_INPUT_TIMEOUT = 60.0

_log = logging.getLogger("podwall")


class Scheduler:
    def __init__(
        self, worker: WorkerContext, served: Sequence[Schedule], wake: Callable[[str], None]
    ) -> None:
        self._worker, self._ledger, self._served, self._wake = worker, worker.ledger, served, wake
        self._tasks: list[asyncio.Task[None]] = []

    async def open(self) -> None:
        for schedule in self._served:
            join = partial(schedules.serve, spec=schedule._spec, worker=self._worker.name)
            await self._ledger.write(join)
            self._tasks.append(asyncio.create_task(self._keep_firing(schedule)))

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def fire_due(self) -> None:
        for schedule in self._served:
            await self._fire(schedule)

    async def has_more_to_catch_up(self) -> bool:
        """Whether a missed instant is still to run, and no waiting or stuck run holds it up."""

        def read(tx: Tx, schedule: Schedule) -> bool:
            state = schedules.get(tx, schedule.name)
            run = schedules.open_run(tx, state)
            if state.spec.pipeline != schedule._spec.pipeline:
                return False
            if run is None:
                return bool(state.backlog)
            return (
                run.status is Status.RUNNING
                and run.worker is None
                and run.due is not None
                and run.due <= tx.now
            )

        return any([await self._ledger.read(partial(read, schedule=s)) for s in self._served])

    async def _keep_firing(self, schedule: Schedule) -> None:
        while True:
            with suppress(LedgerError):  # an outage, which the writer logs
                await self._fire(schedule)
            await asyncio.sleep(_POLL)

    async def _fire(self, schedule: Schedule) -> None:
        def read(tx: Tx) -> tuple[ScheduleState, ScheduleState, list[float]]:
            state = schedules.get(tx, schedule.name)
            if state.spec.pipeline != schedule._spec.pipeline:  # a later worker has changed it
                return state, state, []
            return state, *advance(state, tx.now, schedules.open_run(tx, state) is not None)

        old, new, instants = await self._ledger.read(read)
        if new != old:
            starts = {instant: await self._start_of(schedule, new, instant) for instant in instants}
            await self._ledger.write(partial(self._write, schedule, old, new, starts))
            self._wake("")

    async def _start_of(
        self, schedule: Schedule, state: ScheduleState, instant: float
    ) -> Start | str:
        """A text says why there can be no run."""
        value: object = datetime.fromtimestamp(instant, ZoneInfo(state.spec.tz))
        try:
            if schedule._input is not None:
                async with asyncio.timeout(_INPUT_TIMEOUT):
                    value = await asyncio.to_thread(schedule._input, value)  # type: ignore[arg-type]
                    value = await value if isawaitable(value) else value
            code = self._worker.programs.add(schedule._program)
            return Start.of(code, value, state.spec.run_id(instant))
        except (InputError, DefinitionError) as error:
            return str(error)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            return "Its input= raised CancelledError"  # it has awaited something that was cancelled
        except (Exception, SystemExit) as error:
            return f"Its input= raised {fault_of(error).message}"

    def _write(
        self,
        schedule: Schedule,
        old: ScheduleState,
        new: ScheduleState,
        starts: dict[float, Start | str],
        tx: Tx,
    ) -> None:
        if schedules.lock(tx, schedule.name) != old:
            return
        owner, cause = schedule._pipeline.owner, f"schedule:{schedule.name}"
        for instant, start in starts.items():
            run_id = new.spec.run_id(instant)
            if runs.find(tx, run_id) or runs.was_pruned(tx, run_id):
                continue
            if problem := start if isinstance(start, str) else self._try(tx, start):
                new = replace(with_skipped(new, instant), last=old.last)
                text = f"Schedule '{schedule.name}' could not start '{run_id}': {problem}"
                _log.error("%s", text)
                inbox.page(tx, None, owner, cause, f"{text}\nOwner: {owner}.")
            else:
                inbox.clear(tx, None, cause)
        run = schedules.open_run(tx, new) if new.skips > old.skips else None
        if run and run.status is Status.STUCK and run.id != new.paged_for:
            new = replace(new, paged_for=run.id)
            text = (
                f"Schedule '{schedule.name}' skips its runs, since '{run.id}' is stuck.\n"
                f"Owner: {owner}. See: {command('why', run.id)}"
            )
            inbox.page(tx, None, owner, cause, text)
        schedules.put(tx, new)

    def _try(self, tx: Tx, start: Start) -> str | None:
        try:
            start.write(tx, self._worker, hold=False)
        except InputError as error:  # its queue is full
            return str(error)
        return None
