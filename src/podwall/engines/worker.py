"""Assembling a worker: its ledger, context, engine, watcher, pager and bus."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from podwall.base.errors import LedgerError
from podwall.define.choreography import Choreography
from podwall.define.context import Resource
from podwall.define.schedule import Schedule
from podwall.engines import Engine, engine_for
from podwall.ledger.database import Database
from podwall.ledger.location import Location
from podwall.ledger.runs import RunSummary
from podwall.ledger.store import Ledger
from podwall.telemetry import open_tracing
from podwall.work.bus.brokers import Broker, broker_of
from podwall.work.bus.publisher import Publisher
from podwall.work.bus.relay import Relay
from podwall.work.clock import Clock
from podwall.work.paging import Notify, Pager, targets_of
from podwall.work.prices import Prices
from podwall.work.programs import ProgramRegistry
from podwall.work.runs.requests import Requests
from podwall.work.runs.watcher import POLL, RunWatcher
from podwall.work.scheduler import Scheduler
from podwall.work.upkeep import follow_erasures
from podwall.work.worker_context import WorkerContext

_PAGER_CLOSE_TIMEOUT = 10.0  # seconds to send the last pages
_RELAY_CLOSE_TIMEOUT = 5.0  # seconds to send the last events

_log = logging.getLogger("podwall")


class _LedgerClock(Clock):
    """On PostgreSQL it is the server's, so that every host agrees on deadlines."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def now(self) -> float:
        return self._database.now()


@dataclass(frozen=True)
class Worker:
    ledger: Ledger
    context: WorkerContext
    engine: Engine
    watcher: RunWatcher
    requests: Requests
    publisher: Publisher
    relay: Relay | None
    scheduler: Scheduler

    async def serve(self) -> None:
        """Wait for ever, or raise once the ledger has been deleted or replaced."""
        raise await asyncio.shield(self.ledger.lost)

    async def check(self, timeout: float) -> dict[str, bool]:
        """For each thing that this worker needs, whether it can be used now."""

        async def passes(check: Awaitable[bool]) -> bool:
            try:
                return await asyncio.wait_for(check, timeout)
            except (LedgerError, TimeoutError):
                return False

        # A write, since a ledger may be readable while it is locked.
        checks = self.ledger.write(lambda tx: True), self.engine.is_ready()
        found = dict(
            zip(("ledger", "engine"), await asyncio.gather(*map(passes, checks)), strict=True)
        )
        return found | ({"broker": self.relay.is_connected} if self.relay else {})

    async def idle(self) -> None:
        await self.scheduler.fire_due()
        await self.engine.idle()
        while await self.scheduler.has_more_to_catch_up():
            await self.scheduler.fire_due()
            await self.engine.idle()
        # A delivery may arrive after the runs have settled, and publish further events.
        while self.relay is not None:
            taken = self.publisher.received
            is_quiet = await self.relay.is_quiet()
            await self.engine.idle()
            if is_quiet and await self.relay.is_quiet() and taken == self.publisher.received:
                return
            await asyncio.sleep(POLL)


@asynccontextmanager
async def open_worker(
    location: Location,
    engine_setting: str | None,
    programs: ProgramRegistry,
    serves: frozenset[str],
    resources: Mapping[Resource[Any], object],
    clock: Clock | None,
    notify: Notify | None,
    drain: float,
    choreographies: Sequence[Choreography],
    broker_setting: str | None,
    schedules: Sequence[Schedule],
    prices: Prices | None = None,
) -> AsyncIterator[Worker]:
    targets, broker = targets_of(notify), broker_of(broker_setting)
    async with AsyncExitStack() as stack:
        ledger = Ledger(Database(location, now=clock.now if clock else time.time))
        clock = clock or _LedgerClock(ledger.database)
        stack.push_async_callback(ledger.close)
        worker = WorkerContext(ledger, clock, programs, resources, serves, prices)
        worker.tracing = open_tracing(ledger, worker.name)
        if worker.tracing is not None:
            stack.push_async_callback(worker.tracing.close)
        stack.push_async_callback(worker.stop_agents)
        watcher = RunWatcher(worker)
        stack.callback(watcher.close)
        if targets:
            stack.push_async_callback(Pager(ledger, targets).close, _PAGER_CLOSE_TIMEOUT)
        engine = engine_for(engine_setting, worker, watcher)
        publisher, relay = await _join_bus(stack, worker, choreographies, broker)
        ledger.writer.on_run_change.append(partial(_wake_if_due, programs, engine))
        watcher.is_held = engine.holds
        stack.push_async_callback(engine.close, drain)
        await engine.open()
        stack.callback(asyncio.create_task(follow_erasures(worker)).cancel)
        scheduler = Scheduler(worker, schedules, engine.wake)
        stack.callback(scheduler.close)
        await scheduler.open()
        yield Worker(ledger, worker, engine, watcher, Requests(worker), publisher, relay, scheduler)


def _wake_if_due(programs: ProgramRegistry, engine: Engine, run: RunSummary) -> None:
    """A commit has begun or admitted a run besides its own, which need not wait for the poll."""
    if run.due is not None and programs.named(run.pipeline):
        engine.wake(run.id)


async def _join_bus(
    stack: AsyncExitStack,
    worker: WorkerContext,
    choreographies: Sequence[Choreography],
    broker: Broker | str | None,
) -> tuple[Publisher, Relay | None]:
    is_remote = isinstance(broker, Broker)
    publisher = Publisher(worker, has_broker=None if broker is None else is_remote)
    relay = None
    if isinstance(broker, Broker):
        relay = Relay(worker, publisher, broker, choreographies)
    if choreographies:
        with_broker = await publisher.subscribe(*choreographies)
        for name in () if is_remote else with_broker:
            _log.warning(
                "'%s' has been served with a broker, and this worker has none: events for it "
                "wait in the ledger. Give --broker URL, or --broker local to stop using one.",
                name,
            )
        worker.ledger.journal.on_unclaimed.append(worker.payloads.put)
    if relay is not None:
        relay.open()
        stack.push_async_callback(relay.close, _RELAY_CLOSE_TIMEOUT)
    return publisher, relay
