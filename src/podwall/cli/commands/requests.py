"""`podwall answer`, `signal`, `cancel`, `retry` and `resolve`. None needs the user's code."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from podwall.cli import output, reports
from podwall.cli.batch import read_json
from podwall.cli.options import By, Engine, Json, Ledger, RunId, reading
from podwall.core.errors import InputError
from podwall.core.values import ACTIVE, Status
from podwall.investigate import views
from podwall.ledger import liveness, runs
from podwall.runtime import Runtime
from podwall.work.results import Run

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
        lambda runtime: runtime.answer(question, data, by=by), "answer", ledger, engine, as_json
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
        lambda runtime: runtime.signal(run, name, data, by=by), "signal", ledger, engine, as_json
    )


async def cancel(
    run: RunId, by: By = None, ledger: Ledger = None, engine: Engine = None, as_json: Json = False
) -> None:
    """Stop a run. A worker then undoes its effects, the latest first."""
    await _request(
        lambda runtime: runtime.cancel(run, by=by), "cancellation", ledger, engine, as_json
    )


async def retry(
    run: RunId, by: By = None, ledger: Ledger = None, engine: Engine = None, as_json: Json = False
) -> None:
    """Send a stuck run on, once its cause is mended."""
    await _request(lambda runtime: runtime.retry(run, by=by), "retry", ledger, engine, as_json)


async def resolve(
    run: RunId,
    stage: Annotated[str, typer.Argument(metavar="STAGE", help="Where the run is stuck.")],
    result: Annotated[
        str | None, typer.Option("--result", metavar="JSON", help="It happened, with this result.")
    ] = None,
    not_done: Annotated[bool, typer.Option("--not-done", help="It never happened.")] = False,
    undone: Annotated[bool, typer.Option("--undone", help="It has been undone by hand.")] = False,
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> None:
    """Record what a person found out about the stage at which a run is stuck."""
    if (result is not None) + not_done + undone != 1:
        raise InputError("Say what you found, with one of --result JSON, --not-done and --undone.")
    finding: dict[str, Any] = {"not_done": not_done, "undone": undone}
    if result is not None:
        finding["result"] = read_json(result)
    await _request(
        lambda runtime: runtime.resolve(run, stage, by=by, **finding),
        "finding",
        ledger,
        engine,
        as_json,
    )


async def _request(
    make: Callable[[Runtime], Awaitable[Run[Any]]],
    noun: str,
    ledger: str | None,
    engine: str | None,
    as_json: bool,
) -> None:
    with reading(ledger):  # a Runtime would make a ledger at a mistyped path
        pass
    async with Runtime(ledger, engine=engine) as runtime:
        run_id = (await make(runtime)).id
    with reading(ledger) as tx:
        run = runs.get(tx, run_id)
        unattended = not liveness.is_attended(tx, run)
        if as_json:
            output.emit(views.outcome(tx, run))
            return
    output.say(f"The {noun} is recorded. {reports.state(run.id, run.status)}.")
    if run.status is Status.STUCK:
        output.say(f"At {reports.cause(run.error, 2000)}")
    if run.status in ACTIVE and unattended:
        output.say(f"No worker serves '{run.pipeline}'. To carry it on: {reports.carry_on()}")
