"""`podwall costs`."""

from functools import reduce
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import Json, Ledger, age, reading
from podwall.core.budget import Cost
from podwall.investigate import costs as views
from podwall.ledger.costs import COLUMNS, report

_ROWS = 50


def costs(
    by: Annotated[
        str, typer.Option("--by", metavar="KEY", help="pipeline, stage, model, or a label's name.")
    ] = "pipeline",
    since: Annotated[
        str | None,
        typer.Option("--since", metavar="AGE", help="Only charges made within, say, 12h or 30d."),
    ] = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Show what model calls have cost, in tokens and dollars, the dearest first."""
    if not (by and by.isprintable()):
        raise InputError(f"--by takes pipeline, stage, model or a label's name, not {by!r:.60}.")
    with reading(ledger) as tx:
        lines = report(tx, by, since=tx.now - age(since, "--since") if since else None)
    if by not in COLUMNS and lines and all(line.key is None for line in lines):
        output.warn(f"No run that was charged has the label {by!r:.60}.")
    if as_json:
        output.emit([views.line(line) for line in lines])
        return
    if not lines:
        output.say("No model calls.")
        return
    rows = [
        ("(none)" if key is None else key, f"{runs:,}", f"{cost.tokens:,}", views.priced(cost))
        for key, runs, cost in lines[:_ROWS]
    ]
    total = reduce(Cost.plus, (line.cost for line in lines))
    if len(lines) > 1:
        rows.append(("(all)", "", f"{total.tokens:,}", views.priced(total)))
    output.table((by, "runs", "tokens", "dollars"), rows)
    if len(lines) > _ROWS:
        output.warn(f"These are the dearest {_ROWS} of {len(lines):,}. --json gives them all.")
    if total.unpriced:
        unpriced = output.count(total.unpriced, "token")
        output.warn(f"{unpriced} had no price. For later calls, give one in Runtime(prices=).")
