"""`podwall queues` and `podwall schedules`."""

from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import By, Json, Ledger, reading, writing
from podwall.investigate import queues as views
from podwall.investigate.views import View
from podwall.ledger import schedules as stored
from podwall.work.runs.requests import author_of


def queues(ledger: Ledger = None, as_json: Json = False) -> None:
    """Show how many runs are active and queued in each queue."""
    with reading(ledger) as tx:
        found = views.queues(tx)
    if as_json:
        output.emit(found)
    elif not found:
        output.say("No queue has been used yet.")
    else:
        rows = [
            (q["name"], q["concurrency"], q["active"], q["queued"], _local(q["oldest"]))
            for q in found
        ]
        output.table(("queue", "concurrency", "active", "queued", "oldest"), rows)


def schedules(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="Only this one.")] = None,
    pause: Annotated[bool, typer.Option("--pause", help="Start no more runs of NAME.")] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from now. Nothing is caught up.")
    ] = False,
    run_now: Annotated[
        bool, typer.Option("--run-now", help="Have a worker start a run of NAME at once.")
    ] = False,
    by: By = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Show the schedules' next, last and skipped instants, or pause, resume or run one."""
    acts, asked = pause or resume or run_now, None
    if (acts and name is None) or pause + resume + run_now > 1:
        raise InputError("Name one schedule and one action, as in: podwall schedules NAME --pause")
    with (writing if acts else reading)(ledger) as tx:
        if name and pause:
            stored.pause(tx, name, author_of(by).actor)
        elif name and resume:
            stored.resume(tx, name)
        elif name and run_now:
            asked = stored.ask_for_run(tx, name, author_of(by).actor)
        states = stored.all_schedules(tx) if name is None else [stored.get(tx, name)]
        found = [views.schedule(tx, state) for state in states]
    if as_json:
        output.emit(found if name is None else found[0] | {"run": asked})
    elif not found:
        output.say(f"No worker has served a schedule yet: {output.command('worker', 'APP')}")
    elif asked:
        output.say(f"A worker starts the run '{asked}'. See: {output.command('show', asked)}")
    else:
        headings = ("schedule", "cron", "zone", "state", "next", "last", "last skipped")
        rows = [
            (
                s["name"],
                s["cron"],
                s["tz"],
                _state(s),
                *(_in_zone(s[name], s["tz"]) for name in ("next", "last", "skipped")),
            )
            for s in found
        ]
        output.table(headings, rows)
    if unserved := [f"'{one['name']}'" for one in found if not one["served"]]:
        output.warn(f"No worker serves {', '.join(unserved)}: {output.command('worker', 'APP')}")


def _state(schedule: View) -> str:
    if schedule["paused"]:
        return f"paused by {schedule['paused_by']}"
    return "on" if schedule["served"] else "not served"


def _local(timestamp: str | None) -> str | None:
    return timestamp and output.moment(datetime.fromisoformat(timestamp).timestamp())


def _in_zone(timestamp: str | None, zone: str) -> str | None:
    """As the schedule's own clock shows it, so that it agrees with the cron beside it."""
    if timestamp is None:
        return None
    return f"{datetime.fromisoformat(timestamp).astimezone(ZoneInfo(zone)):%Y-%m-%d %H:%M:%S %Z}"
