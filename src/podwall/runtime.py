"""`Runtime`: how a program starts runs, serves them, and acts on them."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from podwall.base.errors import InputError, LedgerError, PodwallError
from podwall.base.shell import on_ledger
from podwall.core.events import Finding
from podwall.core.values import ENDED
from podwall.define.choreography import Choreography, choreographies_in, programs_of
from podwall.define.context import CURRENT, Resource
from podwall.define.pipeline import AnyPipeline, Pipeline, program_of
from podwall.define.policies import Duration, seconds
from podwall.engines.worker import Worker, open_worker
from podwall.ledger import inbox, runs
from podwall.ledger.location import Location
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work import results
from podwall.work.clock import Clock
from podwall.work.paging import Notify
from podwall.work.pods.member import refuse_inside_pod
from podwall.work.programs import Overrides, ProgramRegistry
from podwall.work.records import Record, Records
from podwall.work.results import InboxItem, Run, RunEvent
from podwall.work.runs.requests import author_of
from podwall.work.runs.starts import Start
from podwall.work.runs.watcher import POLL
from podwall.work.tracing import current_trace

R = TypeVar("R")
T = TypeVar("T")
P = ParamSpec("P")
Method = Callable[Concatenate["Runtime", P], Coroutine[Any, Any, T]]

_NO_RESULT: Any = object()

# Options that replace those of the next Runtime to open, which pops them from the list. This is how
# the command line's flags reach a Runtime that an app's own function has made.
OPTION_OVERRIDES: ContextVar[list[dict[str, Any]]] = ContextVar("podwall_option_overrides")


def _on_own_loop(method: Method[P, T]) -> Method[P, T]:
    """Run the method on the Runtime's event loop, whichever loop awaits it."""

    @wraps(method)
    async def call(self: "Runtime", /, *args: P.args, **kwargs: P.kwargs) -> T:
        refuse_inside_pod()
        ledger = self._worker.ledger
        work = method(self, *args, **kwargs)
        try:
            if ledger.loop is asyncio.get_running_loop():
                return await work
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, ledger.loop))
        except (InputError, LedgerError) as error:
            if CURRENT.get(None) is None:  # a stage's error is stored, so it omits the location
                error.args = (on_ledger(str(error), ledger.database.location),)
            raise

    return call


class Runtime:
    """A worker on a ledger. Use it in `async with`, or in `with` together with `run_sync`.

    It works on the runs that it starts, and on every unfinished run of the pipelines and
    choreographies in `serve`. `broker` is the URL by which events reach other services.
    Leaving the block goes on for at most `drain` seconds, and hands the rest back.
    """

    _registry_type = ProgramRegistry

    def __init__(
        self,
        ledger: Location = None,
        *,
        engine: str | None = None,
        resources: Mapping[Resource[Any], object] | None = None,
        overrides: Overrides | None = None,
        serve: Iterable[AnyPipeline | Choreography] = (),
        broker: str | None = None,
        clock: Clock | None = None,
        notify: Notify | None = None,
        drain: Duration = 10.0,
    ) -> None:
        self._served = serve = list(serve)
        self._options: dict[str, Any] = {
            "ledger": ledger,
            "engine": engine,
            "resources": resources,
            "overrides": overrides,
            "serve": serve,
            "broker": broker,
            "clock": clock,
            "notify": notify,
            "drain": drain,
        }
        self._programs = self._registry_type(overrides)
        programs = (program for each in serve for program in programs_of(each))
        serves = frozenset(self._programs.add(program).graph.name for program in programs)
        given = {} if resources is None else resources  # an empty one may be filled later
        settings = (given, clock, notify, seconds(drain, "drain=", zero=True))
        bus = (choreographies_in(serve), broker)
        self._open = partial(open_worker, ledger, engine, self._programs, serves, *settings, *bus)
        self._stack = AsyncExitStack()
        self._opened: Worker | None = None

    async def __aenter__(self) -> Self:
        if self._opened is not None:
            raise PodwallError("This Runtime is open already.")
        if pending := OPTION_OVERRIDES.get(None):
            overridden = Runtime(**self._options | pending.pop())
            self._programs, self._open = overridden._programs, overridden._open
            self._served = overridden._served
        self._opened = await self._stack.enter_async_context(self._open())
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._is_inherited():
            return
        try:
            await self._stack.aclose()
        finally:
            self._opened = None

    def __enter__(self) -> Self:
        loop = asyncio.new_event_loop()
        threading.Thread(target=_run_loop, args=[loop], name="podwall", daemon=True).start()
        try:
            return asyncio.run_coroutine_threadsafe(self.__aenter__(), loop).result()
        except BaseException:
            loop.call_soon_threadsafe(loop.stop)
            raise

    def __exit__(self, *raised: object) -> None:
        if self._is_inherited():
            return
        loop = self._worker.ledger.loop
        try:
            asyncio.run_coroutine_threadsafe(self.__aexit__(*raised), loop).result()
        finally:
            loop.call_soon_threadsafe(loop.stop)

    @_on_own_loop
    async def run(self, pipeline: Pipeline[R, T], value: T, *, id: str | None = None) -> Run[R]:
        """Start a run, or join the one with this id, and wait until it ends, waits or is stuck."""
        start, worker = self._start_of(pipeline, value, id), self._worker
        summary = await worker.watcher.settled(start.run_id, partial(worker.engine.start, start))
        return await self._run_of(summary)

    def run_sync(self, pipeline: Pipeline[R, T], value: T, *, id: str | None = None) -> Run[R]:
        """`run`, for code without an event loop."""
        ledger = self._worker.ledger
        if ledger.is_on_loop():
            raise PodwallError("run_sync would block the Runtime's own loop. Use `await run(...)`.")
        work = self.run(pipeline, value, id=id)
        return asyncio.run_coroutine_threadsafe(work, ledger.loop).result()

    @_on_own_loop
    async def start(self, pipeline: Pipeline[R, T], value: T, *, id: str | None = None) -> Run[R]:
        """Like `run`, but it returns as soon as the run is durable."""
        start = self._start_of(pipeline, value, id)
        return await self._run_of(await self._worker.engine.start(start))

    @_on_own_loop
    async def publish(
        self,
        event: object,
        *,
        id: str | None = None,
        correlation: str | None = None,
        contract: Any = None,
    ) -> str:
        """Give an event to its subscribers, and return its id once it is durable.

        The same id again changes nothing. It begins a correlation of that id, unless it joins
        `correlation`. `contract` is its type, where `event` is no instance of it.
        """
        event_id, _ = await self._worker.publisher.publish(event, id, correlation, contract)
        return event_id

    @_on_own_loop
    async def get(self, id: str) -> Run[Any]:
        return await self._run_of(await self._read(partial(runs.get, run_id=id)))

    @_on_own_loop
    async def wait(self, id: str, *, ended: bool = False) -> Run[Any]:
        """Wait until the run ends, waits or is stuck. With `ended`, only its end will do."""
        first = partial(self._read, partial(runs.get, run_id=id))
        return await self._run_of(await self._worker.watcher.settled(id, first, ended=ended))

    @_on_own_loop
    async def idle(self) -> None:
        """Wait until every run that this Runtime works on has ended, waits or is stuck.

        With a broker, it also waits until nothing is left to send or to receive.
        """
        await self._worker.idle()

    async def events(self, id: str, *, after: int = -1) -> AsyncIterator[RunEvent]:
        """The run's events past the `seq` in `after`, as they happen, until the run ends."""
        while True:
            batch, status = await self._read(partial(results.events_after, run_id=id, after=after))
            for event in batch:
                after = event.seq
                yield event
            if status in ENDED:
                return
            await asyncio.sleep(POLL)

    async def inbox(self, owner: str | None = None) -> list[InboxItem]:
        """The open questions and pages, the oldest first."""
        return await self._read(partial(results.inbox_items, owner=owner))

    @_on_own_loop
    async def dismiss(self, id: str, *, by: str | None = None) -> None:
        """Take a page out of the inbox. The ledger keeps `by`, which is by default your login."""
        await self._worker.ledger.write(partial(inbox.dismiss, item_id=id, by=author_of(by).actor))

    @_on_own_loop
    async def answer(self, id: str, value: object, *, by: str | None = None) -> Run[Any]:
        """Answer a question of the inbox. The first valid answer wins."""
        return await self._woken(await self._worker.requests.answer(id, value, by))

    @_on_own_loop
    async def signal(
        self, id: str, name: str, value: object = None, *, by: str | None = None
    ) -> Run[Any]:
        """Give a run the value for its `wait_for(name, ...)`, now or ahead of time."""
        return await self._woken(await self._worker.requests.signal(id, name, value, by))

    @_on_own_loop
    async def cancel(self, id: str, *, by: str | None = None) -> Run[Any]:
        """Stop a run and have its effects undone. It returns once the request is durable."""
        return await self._woken(await self._worker.requests.cancel(id, by))

    @_on_own_loop
    async def retry(self, id: str, *, by: str | None = None) -> Run[Any]:
        """Send a stuck run on, once its cause is mended."""
        return await self._woken(await self._worker.requests.retry(id, by))

    @_on_own_loop
    async def resolve(
        self,
        id: str,
        stage: str,
        *,
        result: object = _NO_RESULT,
        not_done: bool = False,
        undone: bool = False,
        by: str | None = None,
    ) -> Run[Any]:
        """Record what a person found out about the stage at which a run is stuck."""
        given = (result is not _NO_RESULT, not_done, undone)
        findings = [finding for finding, found in zip(Finding, given, strict=True) if found]
        if len(findings) != 1:
            raise InputError("Resolving takes exactly one finding: a result, not done, or undone.")
        requests = self._worker.requests
        return await self._woken(await requests.resolve(id, stage, findings[0], result, by))

    @_on_own_loop
    async def read_record(self, records: Records[T], key: str) -> T | None:
        """`Records.read`, from outside a run."""
        return await Record(records, key, self._worker.context).read()

    @_on_own_loop
    async def update_record(self, records: Records[T], key: str, fn: Callable[[T | None], T]) -> T:
        """`Records.update`, from outside a run."""
        return await Record(records, key, self._worker.context).update(fn)

    @property
    def _worker(self) -> Worker:
        if self._opened is None:
            raise PodwallError("This Runtime is not open. Use it in `async with` or `with`.")
        self._opened.ledger.database.check_process()
        return self._opened

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, which must leave the parent's worker open."""
        return self._opened is not None and self._opened.ledger.database.is_inherited

    def _start_of(self, pipeline: object, value: object, run_id: str | None) -> Start:
        start = Start.of(self._programs.add(program_of(pipeline)), value, run_id)
        worker = self._worker.context
        worker.payloads.put(start.payload.digest, start.payload.raw)
        return replace(start, links=current_trace()) if worker.tracing else start

    @_on_own_loop
    async def _read(self, read: Callable[[Tx], T]) -> T:
        return await self._worker.ledger.read(read)

    async def _woken(self, summary: RunSummary) -> Run[Any]:
        self._worker.engine.wake(summary.id)
        return await self._run_of(summary)

    async def _run_of(self, summary: RunSummary) -> Run[Any]:
        output = None
        if (value := summary.output) is not None:
            raw = (await self._worker.context.payloads.parts([value]))(value)
            code = self._programs.find(summary.pipeline, summary.graph)
            output = code.output(raw, value) if code else json.loads(raw)
        return Run(summary.id, summary.pipeline, summary.status, output, summary.error)


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # it cancels what is left
        runner.get_loop().run_forever()
