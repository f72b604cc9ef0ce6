"""`podwall verify` and `podwall prune`."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from podwall.cli import output
from podwall.cli.options import By, Json, Ledger, age
from podwall.ledger.database import Database
from podwall.ledger.prune import prune as prune_ledger
from podwall.ledger.verify import verify as verify_ledger
from podwall.work.runs.requests import author_of


def verify(
    run: Annotated[str | None, typer.Argument(metavar="[RUN]", help="Only this run.")] = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> int:
    """Check that no history has been changed or lost. Exits with 1 if some has."""
    with closing(Database(ledger, create=False)) as database:
        report = verify_ledger(database, run)
    if as_json:
        output.emit({"ok": not report.problems, **asdict(report)})
    else:
        for problem in report.problems:
            where = "The ledger" if problem.run is None else f"Run '{problem.run}'"
            output.say(output.line(f"{where}: {output.on_ledger(problem.message)}"))
        found = output.count(len(report.problems), "problem") if report.problems else "no problems"
        output.say(
            f"Checked {output.count(report.runs, 'run')}, {output.count(report.events, 'event')} "
            f"and {output.count(report.payloads, 'payload')}: {found}."
        )
    return 1 if report.problems else 0


def prune(
    older_than: Annotated[
        str, typer.Option(metavar="AGE", help="How long ago a run ended, such as 12h or 30d.")
    ],
    pipeline: Annotated[str | None, typer.Option(metavar="NAME", help="Only its runs.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    by: By = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Remove runs that have ended, with the payloads that only they use. It cannot be undone.

    A run stays while it has an open page, an unfinished run refers to it, or its correlation has
    a pending delivery or a dead letter. A correlation's events go with its last run. The id of a
    removed run cannot run again. Workers can keep running meanwhile.
    """
    seconds, actor = age(older_than, "--older-than"), author_of(by).actor
    with closing(Database(ledger, create=False)) as database:
        pruned = prune_ledger(database, seconds, actor, pipeline=pipeline, dry_run=dry_run)
    if as_json:
        output.emit({"dry_run": dry_run, **asdict(pruned)})
        return
    output.say(
        f"{'Would remove' if dry_run else 'Removed'} {output.count(pruned.runs, 'run')} and "
        f"{output.count(pruned.payloads, 'payload')} ({output.count(pruned.bytes, 'byte')})."
    )
    if pruned.correlations:
        output.say(
            f"With them go the events of {output.count(pruned.correlations, 'correlation')}."
        )
    if pruned.kept:
        output.say(
            f"Kept {output.count(pruned.kept, 'run')} that an open page, an unfinished run or "
            f"an open correlation needs. See: {output.command('inbox')}"
        )
