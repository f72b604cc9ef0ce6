"""`podwall worker`."""

import asyncio
from collections import Counter
from functools import partial
from typing import Annotated, Literal

import typer

from podwall.cli import logs, output, reports
from podwall.cli.app import load
from podwall.cli.health import Health
from podwall.cli.options import AppName, Broker, Drain, Engine, Json, Ledger, age
from podwall.cli.stopping import Stop
from podwall.core.values import ENDED, Status
from podwall.ledger import runs
from podwall.ledger.runs import RunSummary
from podwall.runtime import Runtime
from podwall.work.upkeep import keep_pruning, prune_now


async def worker(
    app: AppName,
    until_idle: Annotated[
        bool,
        typer.Option("--until-idle", help="Exit once every run has ended, waits or is stuck."),
    ] = False,
    keep: Annotated[
        str | None,
        typer.Option("--keep", metavar="AGE", help="Prune runs that ended, say, 30d ago."),
    ] = None,
    health: Annotated[
        str | None,
        typer.Option(
            "--health",
            metavar="[HOST:]PORT",
            help="Answer /healthz and /readyz there. The host is 127.0.0.1 by default.",
        ),
    ] = None,
    log_format: Annotated[
        Literal["text", "json"],
        typer.Option("--log-format", help="With json, log one object a line, with run and stage."),
    ] = "text",
    drain: Drain = None,
    ledger: Ledger = None,
    engine: Engine = None,
    broker: Broker = None,
    as_json: Json = False,
) -> None:
    """Serve the app's pipelines, choreographies and schedules, and resume their runs.

    On SIGTERM or Ctrl-C it lets running stages finish, hands the rest back and exits with 0.
    """
    kept_for = None if keep is None else age(keep, "--keep")
    loaded = load(app)
    if log_format == "json":
        logs.use_json()
    served = loaded.all_to_serve()
    ended: Counter[Status] = Counter()
    left: dict[Status, int] | None = None
    with Stop() as stop, Health(health) as probes:
        async with loaded.runtime(
            ledger=ledger, engine=engine, broker=broker, serve=served, drain=drain
        ) as runtime:
            store, names = runtime._worker.ledger, sorted(runtime._worker.context.serves)
            store.writer.on_run_change.append(partial(_on_status, ended))
            _log(f"Serving {', '.join(names)} on {store.database.name}.")
            probes.checks = runtime._worker.check
            if not await stop.interrupts(_work(runtime, kept_for, until_idle=until_idle)):
                unfinished = set(Status) - ENDED
                left = await store.read(partial(runs.tally, pipelines=names, statuses=unfinished))
            probes.checks = None
    if as_json:
        output.emit({"pipelines": names, "ended": ended, "unfinished": left})
        return
    output.say(f"{'Stopped' if left is None else 'Idle'}. Ended: {reports.tally(ended) or 'none'}.")
    if left:
        output.say(f"Unfinished: {reports.tally(left)}. See: {output.command('inbox')}")


async def _work(runtime: Runtime, kept_for: float | None, *, until_idle: bool) -> None:
    worker = runtime._worker
    if until_idle:
        await runtime.idle()
        if kept_for is not None:
            await prune_now(worker.context, kept_for)
    elif kept_for is None:
        await worker.serve()
    else:
        pruning = asyncio.create_task(keep_pruning(worker.context, kept_for))
        try:
            await worker.serve()
        finally:
            pruning.cancel()
            await asyncio.wait([pruning])


def _on_status(ended: Counter[Status], run: RunSummary) -> None:
    if run.status in ENDED:
        ended[run.status] += 1
    if run.status not in (Status.RUNNING, Status.QUEUED):
        cause = f" at {reports.cause(run.error, 500)}" if run.error else "."
        fields = {"run": run.id, "status": run.status, "stage": run.error and run.error.stage}
        _log(
            reports.state(run.id, run.status) + cause, "WARNING" if run.error else "INFO", **fields
        )


def _log(text: str, level: str = "INFO", **fields: object) -> None:
    output.warn(text, level, timed=True, **fields)
