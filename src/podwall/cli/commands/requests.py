"""`podwall answer`, `signal`, `cancel`, `retry` and `resolve`. None needs the user's code."""

import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output, reports
from podwall.cli.batch import read_json
from podwall.cli.options import By, Engine, Json, Ledger, RunId, reading
from podwall.core import events
from podwall.core.admission import stuck_steps
from podwall.core.events import Event, Finding
from podwall.core.state import RunState
from podwall.core.values import ACTIVE, Status
from podwall.investigate import views
from podwall.investigate.forecast import forecast
from podwall.investigate.offers import resolution
from podwall.ledger import history, liveness, store
from podwall.ledger.database import Database
from podwall.ledger.runs import RunSummary
from podwall.runtime import Runtime
from podwall.work.clock import Clock
from podwall.work.programs import ProgramRegistry
from podwall.work.runs.requests import Requests, check_admissible
from podwall.work.worker_context import WorkerContext

MakeRequest = Callable[[Requests], Awaitable[RunSummary]]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Only say what would follow, and record nothing.")
]

_NOUNS: dict[type[Event], str] = {
    events.Answered: "answer",
    events.Signalled: "signal",
    events.CancelRequested: "cancellation",
    events.RetryRequested: "retry",
    events.Resolved: "finding",
}
_VALUE = "JSON text, - for standard input, or a .json file."


async def answer(
    question: Annotated[str, typer.Argument(metavar="ID", help="From podwall inbox.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help=_VALUE)],
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Answer a question. The answer must fit the question's schema, and the first one wins."""
    data = read_json(value)
    await _request(
        lambda to: to.answer(question, data, by), events.Answered, ledger, engine, as_json
    )


async def signal(
    run: RunId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The name in its wait_for.")],
    value: Annotated[str, typer.Argument(metavar="JSON", help=_VALUE)] = "null",
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Give a run a signal. One that comes early is kept until the run waits for it."""
    data = read_json(value)
    await _request(
        lambda to: to.signal(run, name, data, by), events.Signalled, ledger, engine, as_json
    )


async def cancel(
    run: RunId,
    dry_run: DryRun = False,
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Stop a run. A worker then undoes its effects, the latest first.

    If an irreversible stage has succeeded, or may have, nothing is undone: the run is stuck until
    you resolve that stage. --dry-run says which it will be.
    """
    if dry_run:
        _preview(run, lambda _: [events.CancelRequested()], ledger, as_json)
    else:
        await _request(
            lambda to: to.cancel(run, by), events.CancelRequested, ledger, engine, as_json
        )


async def retry(
    run: RunId,
    dry_run: DryRun = False,
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Send a stuck run on, once its cause is mended.

    A compensation that gave up is tried again. A run that is stuck after an irreversible stage goes
    forward, even if it was cancelled: that takes the cancellation back.
    """
    if dry_run:
        _preview(run, lambda _: [events.RetryRequested()], ledger, as_json)
    else:
        await _request(lambda to: to.retry(run, by), events.RetryRequested, ledger, engine, as_json)


async def resolve(
    run: RunId,
    stage: Annotated[str, typer.Argument(metavar="STAGE", help="Where the run is stuck.")],
    result: Annotated[
        str | None, typer.Option("--result", metavar="JSON", help="It happened, with this result.")
    ] = None,
    not_done: Annotated[
        bool, typer.Option("--not-done", help="It never happened, so there is nothing to undo.")
    ] = False,
    undone: Annotated[
        bool, typer.Option("--undone", help="It happened, and you have undone it by hand.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="It happened, and stands. Undo the rest around it.")
    ] = False,
    dry_run: DryRun = False,
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Record what a person found out, or decided, about the stage at which a run is stuck.

    The finding is about the stage itself, not its compensation. A stage whose result is in the
    ledger did happen, and takes only --undone or --keep. After --not-done or --undone, a stage in
    doubt counts as failed: its fallback is called, or else the run is undone.

    --keep is for an irreversible stage that succeeded, or a stage whose compensation gave up. With
    a stage's name, it keeps every step of that stage at which the run is stuck.
    """
    given = (result is not None, not_done, undone, keep)
    if sum(given) != 1:
        raise InputError(
            "Say what you found, with one of --result JSON, --not-done, --undone and --keep."
        )
    finding = list(Finding)[given.index(True)]
    data = None if result is None else read_json(result)
    if dry_run:
        _preview(
            run,
            lambda state: [resolution(one, finding) for one in stuck_steps(state, stage, finding)],
            ledger,
            as_json,
        )
    else:
        await _request(
            lambda to: to.resolve(run, stage, finding, data, by),
            events.Resolved,
            ledger,
            engine,
            as_json,
        )


def _preview(
    run_id: str,
    requests_for: Callable[[RunState], Sequence[Event]],
    ledger: str | None,
    as_json: bool,
) -> None:
    with reading(ledger) as tx:
        run = history.load(tx, run_id)
        requests = requests_for(run.state)
        check_admissible(tx, run.state, requests)
        follows = str(forecast(run, *requests))
        if as_json:
            output.emit(views.outcome(tx, run.summary) | {"follows": follows})
        else:
            output.say(f"Nothing is recorded. What would follow: {output.line(follows)}")


async def _request(
    make: MakeRequest, kind: type[Event], ledger: str | None, engine: str | None, as_json: bool
) -> None:
    run_id = (await _record(make, ledger, engine)).id
    with reading(ledger) as tx:
        past = history.load(tx, run_id)
        run, unattended = past.summary, not liveness.is_attended(tx, past.summary)
        if as_json:
            output.emit(views.outcome(tx, run))
            return
    # One command can make several requests, which then share a commit, and so its time.
    alike = [entry for entry in past.entries if isinstance(entry.event, kind)]
    made = [entry for entry in alike if entry.at == alike[-1].at]
    follows = forecast(past, *(entry.event for entry in made), before=made[0].seq)
    output.say(f"The {_NOUNS[kind]} is recorded. {reports.state(run.id, run.status)}.")
    output.say(f"What follows: {output.line(follows)}")
    if run.status is Status.STUCK:
        output.say(f"For your choices, see: {output.command('why', run.id)}")
    if run.status in {*ACTIVE, Status.QUEUED} and unattended:
        output.say(f"No worker serves '{run.pipeline}'. To carry it on: {reports.worker_command()}")


async def _record(make: MakeRequest, location: str | None, engine: str | None) -> RunSummary:
    database = Database(location, create=False)  # a Runtime would make one at a mistyped path
    if database.path or engine or os.environ.get("PODWALL_ENGINE"):
        database.close()
        async with Runtime(location, engine=engine) as runtime:
            run = await make(runtime._worker.requests)
            runtime._worker.engine.wake(run.id)
            return run
    # A command that a page quotes names no engine, and PostgreSQL has no default one. None is
    # needed, since workers watch the wake-up time that the request sets.
    ledger = store.Ledger(database)
    try:
        return await make(
            Requests(WorkerContext(ledger, Clock(), ProgramRegistry(), {}, frozenset()))
        )
    finally:
        await ledger.close()
