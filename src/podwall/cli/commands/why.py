"""`podwall why`."""

from typing import Annotated

import typer

from podwall.cli import output
from podwall.cli.explanation import Explanation
from podwall.cli.options import Json, Ledger, RunId, reading
from podwall.investigate.why import why as explain
from podwall.ledger import history


def why(
    run: RunId,
    whole: Annotated[bool, typer.Option("--all", help="Cut nothing short.")] = False,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Explain a run: its cause, its inputs, what it left behind, and what to type next.

    It reads only the ledger, and needs none of the pipeline's code.
    """
    with reading(ledger) as tx:
        found = explain(tx, history.load(tx, run))
    if as_json:
        output.emit(found)
    else:
        Explanation(found, whole=whole).show()
