"""`podwall breakers`."""

import time
from typing import Annotated

import typer

from podwall.base.errors import InputError, NotFoundError
from podwall.cli import output
from podwall.cli.options import By, Json, Ledger, reading, writing
from podwall.investigate import views
from podwall.ledger import breakers as stored
from podwall.work.runs.requests import author_of

_CHANGES = 100


def breakers(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Show this one, with its history.")
    ] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Close the breaker NAME.")] = False,
    by: By = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Show the circuit breakers, or reset one."""
    if reset and name is None:
        raise InputError("Name the breaker to close: podwall breakers NAME --reset")
    with (writing if reset else reading)(ledger) as tx:
        if name is not None and reset:
            stored.reset(tx, name, author_of(by).actor)
        circuits = stored.circuits(tx)
        if name is not None and name not in circuits:
            raise NotFoundError(f"There is no breaker {name!r:.200}. See: podwall breakers")
        states = [views.breaker(n, circuit) for n, circuit in circuits.items() if name in (None, n)]
        changes = stored.changes(tx, name, _CHANGES) if name else []
    history = [views.breaker_change(change) for change in changes]
    if as_json:
        output.emit(states[0] | {"history": history} if name else states)
    elif not states:
        output.say("No breaker has been used yet.")
    else:
        rows = [
            (s["name"], s["state"], s["failures"], s["until"] and _when(circuits[s["name"]].until))
            for s in states
        ]
        output.table(("breaker", "state", "failures", "next probe"), rows)
        if changes:
            output.say()
            past = [(output.moment(c.at), c.position.value, c.actor, c.run) for c in changes]
            output.table(("at", "became", "by", "run"), past)
        elif any(state["until"] for state in states):
            command = output.command("breakers", "NAME", options=["--reset"])
            output.warn(f"To close one now: {command}")


def _when(at: float) -> str:
    return output.moment(at) if at > time.time() else "the next call"
