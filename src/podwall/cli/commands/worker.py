"""`podwall worker`."""

import time
from collections import Counter
from functools import partial
from typing import Annotated

import typer

from podwall.cli import output, reports
from podwall.cli.app import load
from podwall.cli.options import AppName, Broker, Drain, Engine, Json, Ledger
from podwall.cli.stopping import Stop
from podwall.core.values import ENDED, Status
from podwall.ledger import runs
from podwall.ledger.runs import RunSummary


async def worker(
    app: AppName,
    until_idle: Annotated[
        bool,
        typer.Option("--until-idle", help="Exit once every run has ended, waits or is stuck."),
    ] = False,
    drain: Drain = None,
    ledger: Ledger = None,
    engine: Engine = None,
    broker: Broker = None,
    as_json: Json = False,
) -> None:
    """Serve the app's pipelines, choreographies and schedules, and resume their runs.

    On SIGTERM or Ctrl-C it lets running stages finish, hands the rest back and exits with 0.
    """
    loaded = load(app)
    served = [*loaded.served(), *loaded.schedules()]
    ended: Counter[Status] = Counter()
    left: dict[Status, int] | None = None
    with Stop() as stop:
        async with loaded.runtime(
            ledger=ledger, engine=engine, broker=broker, serve=served, drain=drain
        ) as runtime:
            store, names = runtime._worker.ledger, sorted(runtime._worker.context.serves)
            store.writer.on_run_change.append(partial(_on_status, ended))
            _log(f"Serving {', '.join(names)} on {store.database.name}.")
            if not await stop.interrupts(runtime.idle() if until_idle else runtime._worker.serve()):
                unfinished = set(Status) - ENDED
                left = await store.read(partial(runs.tally, pipelines=names, statuses=unfinished))
    if as_json:
        output.emit({"pipelines": names, "ended": ended, "unfinished": left})
        return
    output.say(f"{'Stopped' if left is None else 'Idle'}. Ended: {reports.tally(ended) or 'none'}.")
    if left:
        output.say(f"Unfinished: {reports.tally(left)}. See: {output.command('inbox')}")


def _on_status(ended: Counter[Status], run: RunSummary) -> None:
    if run.status in ENDED:
        ended[run.status] += 1
    if run.status not in (Status.RUNNING, Status.QUEUED):
        cause = f" at {reports.cause(run.error, 500)}" if run.error else "."
        _log(reports.state(run.id, run.status) + cause)


def _log(text: str) -> None:
    output.warn(f"{output.moment(time.time())}  {text}")
