"""`Runtime`: how a program starts runs, serves them, and acts on them."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack
from contextvars import ContextVar
from dataclasses import replace
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from podwall.base.errors import InputError, LedgerError, PodwallError
from podwall.base.shell import on_ledger
from podwall.core.events import Finding
from podwall.core.labels import checked as checked_labels
from podwall.core.values import ENDED, Status
from podwall.define.choreography import Choreography, choreographies_in, programs_of
from podwall.define.context import CURRENT, Resource
from podwall.define.pipeline import AnyPipeline, Pipeline, program_of
from podwall.define.policies import Duration, seconds
from podwall.define.schedule import Schedule, schedules_in
from podwall.engines.worker import Worker, open_worker
from podwall.ledger import inbox, runs
from podwall.ledger.erasure.erase import Erased, erase
from podwall.ledger.location import Location
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work import results
from podwall.work.clock import Clock
from podwall.work.orchestrators.execution import refuse_inside_orchestrator
from podwall.work.paging import Notify
from podwall.work.pods.member import refuse_inside_pod
from podwall.work.prices import GivenPrices, Prices
from podwall.work.programs import Overrides, ProgramRegistry
from podwall.work.records import Record, Records, checked_record
from podwall.work.results import InboxItem, Run, RunEvent
from podwall.work.runs.requests import Check, Requests, author_of
from podwall.work.runs.starts import Start, awaitable_run, check_id
from podwall.work.runs.watcher import POLL
from podwall.work.tracing import current_trace
from podwall.work.upkeep import drop_caches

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
        refuse_inside_orchestrator()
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
    """A worker on a ledger. Open it with `async with`, or with `with` to use `run_sync`.

    Its methods may be awaited from any event loop. It does not survive a fork, so open it in the
    process that uses it.

    Args:
        ledger: A SQLite file's path, a PostgreSQL URL, or ":memory:" for one that is thrown away.
            Default: `PODWALL_LEDGER`, or else ".podwall/ledger.db". SQLite needs a local disk.
        engine: "local", or "temporal://host:port/namespace" for several hosts. Default:
            `PODWALL_ENGINE`, or else "local". All workers on a ledger need the same one.
        resources: The value of each `Resource` that the stages use.
        overrides: `{stage: function}`, to call in the stage's place. A key may also be a name.
        serve: The pipelines and choreographies whose unfinished runs it takes up, and the schedules
            that it fires. By default it works only on the runs that it starts, so after a restart
            it resumes none by itself.
        broker: The URL of NATS or Kafka, by which events reach other services. Default:
            `PODWALL_BROKER`, or else the ledger alone carries them.
        clock: A `Clock`, for tests. Default: the host's, or on PostgreSQL the server's.
        notify: Apprise URLs for pages, by owner, with "*" for all others. Default:
            `PODWALL_NOTIFY`, or else pages only stay in the inbox.
        drain: How long it goes on working when its block is left, in seconds or a `timedelta`.
            Default: 10 seconds. What is unfinished then is left for another worker.
        prices: `{"MODEL": (input, output)}` in dollars per million tokens, by "provider:model" or
            the bare name. They come before those of `genai-prices`, which are the default.
    """

    _registry_type = ProgramRegistry

    def __init__(
        self,
        ledger: Location = None,
        *,
        engine: str | None = None,
        resources: Mapping[Resource[Any], object] | None = None,
        overrides: Overrides | None = None,
        serve: Iterable[AnyPipeline | Choreography | Schedule] = (),
        broker: str | None = None,
        clock: Clock | None = None,
        notify: Notify | None = None,
        drain: Duration = 10.0,
        prices: GivenPrices | None = None,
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
            "prices": prices,
        }
        self._programs = self._registry_type(overrides)
        programs = (program for each in serve for program in programs_of(each))
        serves = frozenset(self._programs.add(program).graph.name for program in programs)
        given = {} if resources is None else resources  # an empty one may be filled later
        settings = (given, clock, notify, seconds(drain, "drain=", zero=True))
        bus = (choreographies_in(serve), broker, schedules_in(serve))
        self._open = partial(open_worker, ledger, engine, self._programs, serves, *settings, *bus)
        self._open = partial(self._open, prices=Prices(prices))
        self._stack = AsyncExitStack()
        self._opened: Worker | None = None

    async def __aenter__(self) -> Self:
        refuse_inside_orchestrator()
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
        refuse_inside_orchestrator()  # here too, while the user's line is on the stack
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
    async def run(
        self,
        pipeline: Pipeline[R, T],
        value: T,
        *,
        id: str | None = None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> Run[R]:
        """Start a run, and return it once it has ended, waits or is stuck.

        A failed run raises nothing, so check its `status`. It is returned as `queued` only if the
        run ahead in its sequence waits or is stuck. Cancelling this call does not cancel the run.

        Args:
            pipeline: A pipeline with exactly one input.
            value: The input. A dict will do for a model. An invalid one raises `ContractError`.
            id: The run's id. Default: a new one. The same id again joins or resumes that run, and
                raises `ConflictError` if the pipeline or the input differs.
            labels: More labels than the pipeline takes from its input. A join changes none.
            priority: In its queue, a run with a higher one goes first. Default: 0.
        """
        start, worker = self._start_of(pipeline, value, id, labels, priority), self._worker
        if start.code.graph.is_gated and (stage := CURRENT.get(None)):
            await self._read(partial(start.check_awaitable, caller=stage.run_id))
        summary = await worker.watcher.settled(start.run_id, partial(worker.engine.start, start))
        return await self._run_of(summary)

    def run_sync(
        self,
        pipeline: Pipeline[R, T],
        value: T,
        *,
        id: str | None = None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> Run[R]:
        """Run `pipeline` on `value`, and block until the run has ended, waits or is stuck.

        This is `run`, for a Runtime that was opened by a plain `with`. A failed run raises nothing.
        `id` is by default a new one, and the same id again joins or resumes that run. `labels` are
        added to the run's own, and a higher `priority` goes first in its queue.
        """
        ledger = self._worker.ledger
        if ledger.is_on_loop():
            raise PodwallError("run_sync would block the Runtime's own loop. Use `await run(...)`.")
        work = self.run(pipeline, value, id=id, labels=labels, priority=priority)
        return asyncio.run_coroutine_threadsafe(work, ledger.loop).result()

    @_on_own_loop
    async def start(
        self,
        pipeline: Pipeline[R, T],
        value: T,
        *,
        id: str | None = None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> Run[R]:
        """Start a run of `pipeline` on `value`, and return it as soon as it is in the ledger.

        `id` is by default a new one, and the same id again joins that run. The run goes on only
        while a worker is open, so use `wait` before you leave the block. `labels` are added to the
        run's own, and a higher `priority` goes first in its queue.
        """
        start = self._start_of(pipeline, value, id, labels, priority)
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
        """Give an event to its subscribers, and return its id as soon as it is in the ledger.

        Inside a subscriber, return events instead: only those are published in the commit that ends
        the delivery.

        Args:
            event: The value. It goes to the subscribers that take its contract's name.
            id: Default: a new one. The same id again changes nothing, and is refused if the data
                differs.
            correlation: The id of a correlation to join. By default the event begins one, under its
                own id.
            contract: The event's type, if `event` is no instance of it, as with a dict.
        """
        event_id, _ = await self._worker.publisher.publish(event, id, correlation, contract)
        return event_id

    @_on_own_loop
    async def get(self, id: str) -> Run[Any]:
        """The run with this `id` as it is now. Raises `NotFoundError` if there is none."""
        return await self._run_of(await self._read(partial(runs.get, run_id=id)))

    @_on_own_loop
    async def runs(
        self,
        *,
        labels: Mapping[str, object] | None = None,
        status: Status | str | None = None,
        pipeline: AnyPipeline | str | None = None,
        limit: int | None = 100,
    ) -> list[Run[Any]]:
        """The runs that match all that is given, the newest first.

        Args:
            labels: Labels that each must have, such as `{"customer": "c7"}`.
            status: Such as "waiting".
            pipeline: A pipeline, or its name.
            limit: The most to give, or None for all. Default: 100.
        """
        if status not in (None, *Status):
            raise InputError(f"status= takes one of {', '.join(Status)}, not {status!r:.40}.")
        if limit is not None and not (isinstance(limit, int) and 0 <= limit < 2**63):
            raise InputError(f"limit= takes a whole number or None, not {limit!r:.40}.")
        if not isinstance(pipeline, Pipeline | str | None):
            raise InputError(f"pipeline= takes a pipeline or its name, not {pipeline!r:.40}.")
        search = partial(
            runs.search,
            labels=checked_labels(labels),
            statuses=[Status(status)] if status else [],
            pipeline=pipeline.name if isinstance(pipeline, Pipeline) else pipeline,
            limit=limit,
        )
        return [await self._run_of(summary) for summary in await self._read(search)]

    @_on_own_loop
    async def wait(self, id: str, *, ended: bool = False) -> Run[Any]:
        """Return the run with this `id` once it has ended, waits or is stuck.

        With `ended`, it also waits through questions, signals and being stuck. It has no timeout,
        and does not itself resume a run that no worker serves.
        """
        stage = CURRENT.get(None)
        read = partial(awaitable_run, run_id=id, caller=stage.run_id if stage else None)
        first = partial(self._read, read)
        return await self._run_of(await self._worker.watcher.settled(id, first, ended=ended))

    @_on_own_loop
    async def idle(self) -> None:
        """Wait until every run that this Runtime works on has ended, waits or is stuck.

        With a broker, it also waits until nothing is left to send or to receive.
        """
        await self._worker.idle()

    async def events(self, id: str, *, after: int = -1) -> AsyncIterator[RunEvent]:
        """Yield the events of the run with this `id` as they happen, until the run ends.

        It begins past the `seq` given as `after`, and by default at the first event. A run that
        waits or is stuck has not ended, so the stream stays open.
        """
        while True:
            batch, status = await self._read(partial(results.events_after, run_id=id, after=after))
            for event in batch:
                after = event.seq
                yield event
            if status in ENDED:
                return
            await asyncio.sleep(POLL)

    async def inbox(self, owner: str | None = None) -> list[InboxItem]:
        """The open questions and pages of `owner`, or by default of everyone, the oldest first."""
        return await self._read(partial(results.inbox_items, owner=owner))

    @_on_own_loop
    async def dismiss(self, id: str, *, by: str | None = None) -> None:
        """Take the page with this `id` out of the inbox. That does not change its run.

        The ledger records `by` as who did it. Default: your login name.
        """
        await self._worker.ledger.write(partial(inbox.dismiss, item_id=id, by=author_of(by).actor))

    @_on_own_loop
    async def answer(self, id: str, value: object, *, by: str | None = None) -> Run[Any]:
        """Answer a question, and return its run once the answer is stored. `wait` gives the rest.

        Args:
            id: The id of the `InboxItem`, and not of the run.
            value: The answer. An invalid one raises `ContractError`, and the question stays open.
                The first valid one wins, and a later one raises `ConflictError`.
            by: Who answers, for the ledger. Default: your login name.
        """
        return await self._woken(await self._worker.requests.answer(id, value, by))

    @_on_own_loop
    async def signal(
        self, id: str, name: str, value: object = None, *, by: str | None = None
    ) -> Run[Any]:
        """Send a run a signal, and return the run once that is stored. `wait` gives the rest.

        Args:
            id: The run's id.
            name: That of a `wait_for` in its pipeline. A signal that comes early is kept, and the
                first one wins.
            value: It must fit the type of that `wait_for`. Default: None.
            by: Who sends it, for the ledger. Default: your login name.
        """
        return await self._woken(await self._worker.requests.signal(id, name, value, by))

    @_on_own_loop
    async def cancel(self, id: str, *, by: str | None = None) -> Run[Any]:
        """Ask for the run with this `id` to be stopped, and for its effects to be undone.

        It returns once the request is stored, so use `wait` to see the end. A run whose
        irreversible stage has had its effect gets stuck instead. The ledger records `by` as who
        asked. Default: your login name.
        """
        return await self._woken(await self._worker.requests.cancel(id, by))

    @_on_own_loop
    async def retry(self, id: str, *, by: str | None = None) -> Run[Any]:
        """Have the stuck run with this `id` try again, after you have fixed the cause.

        It returns once the request is stored. A failed run has ended, and cannot be retried. The
        ledger records `by` as who asked. Default: your login name.
        """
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
        keep: bool = False,
        by: str | None = None,
    ) -> Run[Any]:
        """Record what a person found out, or decided, about the stage at which a run is stuck.

        Give exactly one of `result`, `not_done`, `undone` and `keep`. It returns once that is
        stored.

        Args:
            id: The run's id.
            stage: The stage's name, or the step's id if several steps of it are stuck. With
                `keep`, the name means all of them.
            result: The stage in doubt did have its effect, and this is its result.
            not_done: The stage in doubt had no effect, so it counts as failed.
            undone: The effect has been undone by hand.
            keep: The effect stands, and the rest is undone around it. It is for an irreversible
                stage that succeeded, or a stage whose compensation gave up.
            by: Who said so, for the ledger. Default: your login name.
        """
        given = (result is not _NO_RESULT, not_done, undone, keep)
        findings = [finding for finding, found in zip(Finding, given, strict=True) if found]
        if len(findings) != 1:
            raise InputError(
                "Resolving takes exactly one finding: a result, not done, undone, or keep."
            )
        requests = self._worker.requests
        return await self._woken(await requests.resolve(id, stage, findings[0], result, by))

    @_on_own_loop
    async def read_record(self, records: Records[T], key: str) -> T | None:
        """The last committed value of `key` in `records`, or None. For use outside a run."""
        return await Record(records, key, self._worker.context).read()

    @_on_own_loop
    async def update_record(self, records: Records[T], key: str, fn: Callable[[T | None], T]) -> T:
        """Store `fn(current)` under `key` in `records`, and return it. For use outside a run.

        `fn` gets None if the key has no value. It is called again if another writer comes first, so
        keep it quick and free of effects.
        """
        return await Record(records, key, self._worker.context).update(fn)

    @_on_own_loop
    async def erase(
        self,
        *,
        labels: Mapping[str, object] | None = None,
        run: str | None = None,
        record: tuple[Records[Any] | str, str] | None = None,
        dry_run: bool = False,
        rewrite: bool = True,
        by: str | None = None,
    ) -> Erased:
        """Remove ended runs for good, with their copies, their events and all that they stored.

        It raises `ConflictError` while one of them is open, or a later run of its sequence or its
        correlation is. Check `kept` in the result. It is safe to repeat.

        Args:
            labels: Erase every run that has all of these.
            run: The id of a run to erase, or of a dead letter that never became one.
            record: `(records, key)`, to erase every value of that record.
            dry_run: Only count. Default: False.
            rewrite: On SQLite, rewrite the file so that no erased byte stays in its unused space.
                Other writers wait meanwhile. Default: True.
            by: Who erases, for the ledger. Default: your login name.
        """
        if record is not None and not (isinstance(record, tuple | list) and len(record) == 2):
            raise InputError(f"record= takes (records, key), not {record!r:.60}.")
        work = partial(
            erase,
            self._worker.ledger.database,
            author_of(by).actor,
            labels=checked_labels(labels),
            run_ids=[] if run is None else [check_id(run)],
            record=record and checked_record(*record),
            dry_run=dry_run,
            rewrite=rewrite,
        )
        erased = await asyncio.to_thread(work)
        if not dry_run:
            await drop_caches(self._worker.context)
        return erased

    @property
    def _worker(self) -> Worker:
        if self._opened is None:
            raise PodwallError("This Runtime is not open. Use it in `async with` or `with`.")
        self._opened.ledger.database.check_process()
        return self._opened

    def _is_inherited(self) -> bool:
        """Whether this is a forked child, which must leave the parent's worker open."""
        return self._opened is not None and self._opened.ledger.database.is_inherited

    def _start_of(
        self,
        pipeline: object,
        value: object,
        run_id: str | None,
        labels: Mapping[str, object] | None = None,
        priority: int = 0,
    ) -> Start:
        code, worker = self._programs.add(program_of(pipeline)), self._worker.context
        start = Start.of(code, value, run_id, labels, priority)
        if not code.graph.is_gated:  # a queued run costs no memory
            worker.payloads.put(start.payload.digest, start.payload.raw)
        return replace(start, links=current_trace()) if worker.tracing else start

    @_on_own_loop
    async def _read(self, read: Callable[[Tx], T]) -> T:
        return await self._worker.ledger.read(read)

    @_on_own_loop
    async def _request(
        self, make: Callable[[Requests], Awaitable[RunSummary]], check: Check
    ) -> None:
        self._worker.engine.wake((await make(Requests(self._worker.context, check))).id)

    async def _woken(self, summary: RunSummary) -> Run[Any]:
        self._worker.engine.wake(summary.id)
        return await self._run_of(summary)

    async def _run_of(self, summary: RunSummary) -> Run[Any]:
        output = None
        if (value := summary.output) is not None:
            raw = (await self._worker.context.payloads.parts([value]))(value)
            code = self._programs.find(summary.pipeline, summary.graph)
            output = code.output(raw, value) if code else json.loads(raw)
        return Run(
            summary.id,
            summary.pipeline,
            summary.status,
            output,
            summary.error,
            dict(summary.labels),
            summary.usage,
        )


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop) as runner:  # it cancels what is left
        runner.get_loop().run_forever()
