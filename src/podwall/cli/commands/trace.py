"""`podwall trace`."""

from collections.abc import Iterator
from typing import Annotated

import typer

from podwall.cli import output
from podwall.cli.options import Json, Ledger, reading
from podwall.investigate import traces, wording
from podwall.investigate.views import View

_DEEPEST = 12  # levels that are indented


def trace(
    given: Annotated[
        str | None,
        typer.Argument(metavar="ID", help="A correlation, or one of its events or runs."),
    ] = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Draw the causal tree of a correlation, with what became of each event.

    Without ID, list the events that began the latest correlations.
    """
    with reading(ledger) as tx:
        found = traces.latest(tx) if given is None else traces.trace(tx, given)
    if as_json:
        output.emit(found)
    elif isinstance(found, dict):
        for line in _lines(found):
            output.say(output.line(line, 600))
    elif found:
        keys = ("correlation", "contract", "source", "at")
        output.table(keys, [[each[key] for key in keys] for each in found])
    else:
        output.say("No event has been published.")


def _lines(found: View) -> Iterator[str]:
    yield f"Correlation '{found['correlation']}'"
    for event in found["events"]:
        indent = "    " * min(event["depth"], _DEEPEST)
        yield f"{indent}{_event(event)}"
        for delivery in event["deliveries"]:
            yield from (f"{indent}  {line}" for line in _delivery(delivery))
    for closed in found["closed"]:
        yield ""
        yield f"The dead letter '{closed['delivery']}' closed it for '{closed['choreography']}'."
        yield _undoing(closed)


def _event(event: View) -> str:
    if event["status"] == traces.NEVER_PUBLISHED:
        return f"{event['contract']}: never published by {event['publisher']}"
    origin = f" from {event['publisher']}" if event["publisher"] else ""
    return f"{event['contract']} '{event['id']}'{origin}: {wording.event_fate(event)}"


def _delivery(delivery: View) -> Iterator[str]:
    status, error = delivery["status"], delivery["error"]
    yield f"-> {delivery['subscriber']}: {wording.delivery_fate(delivery)}"
    if error and status != "refused":
        yield f"   {error['stage']} ({error['kind']}): {output.on_ledger(error['message'])}"
    if delivery["run_status"] in ("failed", "stuck", "waiting"):
        yield f"   See: {output.command('why', delivery['run'])}"
    elif status == "dead":
        yield f"   See: {output.command('dead-letters', delivery['id'])}"


def _undoing(closed: View) -> str:
    see = closed["settled"] and closed["undo"] and output.command("why", closed["undo"])
    return wording.undoing(closed) + (f" See: {see}" if see else "")
