"""`podwall erase`."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import By, Json, Labels, Ledger, reading
from podwall.core import labels
from podwall.investigate.views import timestamp
from podwall.ledger.database import Database
from podwall.ledger.erasure import erase as erasure
from podwall.work.records import checked_record
from podwall.work.runs.requests import author_of

_LISTED = 10  # of the payloads that are kept


def erase(
    label: Labels = None,
    run: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="ID", help="A run or a dead letter. It may be repeated."),
    ] = None,
    record: Annotated[
        tuple[str, str] | None,
        typer.Option("--record", metavar="NAME KEY", help="Every value of this record."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    no_rewrite: Annotated[
        bool,
        typer.Option("--no-rewrite", help="On SQLite, leave rewriting the file to a later erase."),
    ] = False,
    history: Annotated[
        bool, typer.Option("--history", help="Only list who erased how much, and when.")
    ] = False,
    by: By = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Remove a person's runs, with their copies, events and payloads. It cannot be undone.

    With several labels, a run must have them all. It is refused while one of the runs is open, or a
    later run of its sequence or its correlation is. It is safe to repeat.
    """
    if history:
        if label or run or record:
            raise InputError("--history erases nothing, so it takes no label, run or record.")
        _show_history(ledger, as_json=as_json)
        return
    with closing(Database(ledger, create=False)) as database:
        erased = erasure.erase(
            database,
            author_of(by).actor,
            labels=labels.parse(label),
            run_ids=run or (),
            record=record and checked_record(*record),
            dry_run=dry_run,
            rewrite=not no_rewrite,
        )
    if as_json:
        output.emit(asdict(erased))
        return
    output.say(
        f"{'Would erase' if dry_run else 'Erased'} {output.count(erased.runs, 'run')}, "
        f"{output.count(erased.records, 'record')} and {output.count(erased.payloads, 'payload')}."
    )
    shared = [one for one in erased.kept if one["kind"] == "payload"]
    shown = [one for one in erased.kept if one["kind"] != "payload"] + shared[:_LISTED]
    if shown:
        output.say("\nThis stays:")
        rows = [(one["kind"], one["id"], output.on_ledger(one["why"])) for one in shown]
        output.table((), rows, indent="  ")
    if shared[_LISTED:]:
        output.say(f"  ... and {output.count(len(shared) - _LISTED, 'more payload')}: see --json")
    if label:
        output.say("\nOther runs were not searched. If one names this person, erase it with --run.")


def _show_history(ledger: str | None, *, as_json: bool) -> None:
    with reading(ledger) as tx:
        past = erasure.history(tx)
    if as_json:
        keys = ("at", "by", "runs", "records")
        output.emit([dict(zip(keys, (timestamp(at), *rest), strict=True)) for at, *rest in past])
    elif past:
        output.table(("at", "by", "runs", "records"), [(output.moment(at), *r) for at, *r in past])
    else:
        output.say("Nothing has been erased.")
