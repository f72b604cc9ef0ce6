"""`podwall dead-letters`."""

import json
from contextlib import closing
from typing import Annotated

import typer

from podwall.base.errors import ConflictError, InputError
from podwall.cli import output
from podwall.cli.options import By, Json, Ledger, reading
from podwall.investigate import traces
from podwall.investigate.views import View
from podwall.ledger.analysis import listing
from podwall.ledger.bus import messages
from podwall.ledger.bus.routing import Bus, new_journal
from podwall.ledger.database import Database
from podwall.ledger.sql import Tx
from podwall.work.runs.requests import author_of


def dead_letters(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Only these, in full.")
    ] = None,
    redeliver: Annotated[bool, typer.Option("--redeliver", help="Deliver them again.")] = False,
    discard: Annotated[bool, typer.Option("--discard", help="Give them up.")] = False,
    every: Annotated[bool, typer.Option("--all", help="Act on all that are listed.")] = False,
    subscriber: Annotated[
        str | None,
        typer.Option("--subscriber", metavar="NAME", help="Only its own, such as desk.report."),
    ] = None,
    by: By = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> int:
    """List the dead letters, the oldest first, or act on them.

    It exits with 1 if some could not be redelivered or discarded.
    """
    acts = redeliver or discard
    if (redeliver and discard) or (every and not acts) or (acts and not (ids or every)):
        raise InputError("Give one of --redeliver and --discard, with ids or with --all.")
    if ids and (every or subscriber):
        raise InputError("Give ids, or else choose with --all and --subscriber.")
    with reading(ledger) as tx:
        named = [messages.get_delivery(tx, each) for each in ids or ()]
        chosen = named or messages.dead(tx, subscriber=subscriber)
        if subscriber is not None and not chosen:  # a removed subscriber may have dead letters
            _check_known(tx, subscriber)
        dead = [] if acts else [traces.dead_letter(tx, each) for each in chosen]
    if acts:
        return _redeliver_or_discard(
            [each.id for each in chosen], ledger, by, redeliver=redeliver, as_json=as_json
        )
    if as_json:
        output.emit(dead)
    elif ids:
        for dead_letter in dead:
            _show(dead_letter)
    else:
        _list(dead)
    return 0


def _check_known(tx: Tx, subscriber: str) -> None:
    known = [each.pipeline for own in messages.specs(tx).values() for each in own.subscribers]
    if subscriber not in known:
        raise InputError(
            f"This ledger has no subscriber {subscriber!r:.80}. It has {listing(known)}."
        )


def _redeliver_or_discard(
    ids: list[str], ledger: str | None, by: str | None, *, redeliver: bool, as_json: bool
) -> int:
    """One commit each, so that workers can write in between. A refusal does not stop the rest."""
    author, journal = author_of(by), new_journal()
    outcomes: list[View] = []
    with closing(Database(ledger, create=False)) as database:
        for each in ids:
            with database.write() as tx:
                bus, refusal = Bus(tx, journal, author), None
                try:
                    delivery = bus.redeliver(each) if redeliver else bus.discard(each)
                except ConflictError as error:
                    delivery, refusal = messages.get_delivery(tx, each), str(error)
            state = {"status": delivery.state.value, "run": delivery.run, "refusal": refusal}
            outcomes.append({"id": each, **state})
    refusals = [each["refusal"] for each in outcomes if each["refusal"]]
    if as_json:
        output.emit(outcomes)
    else:
        for refusal in refusals:
            output.warn(output.line(refusal))
        done = output.count(len(outcomes) - len(refusals), "dead letter")
        output.say(f"{'Redelivered' if redeliver else 'Discarded'} {done}.")
    return 1 if refusals else 0


def _list(dead: list[View]) -> None:
    if not dead:
        output.say("There are no dead letters.")
        return
    rows = [
        (
            d["id"],
            d["contract"],
            d["tries"],
            d["error"]["kind"],
            output.line(output.on_ledger(d["error"]["message"]), 120),
        )
        for d in dead
    ]
    output.table(("id", "event", "tries", "kind", "reason"), rows)
    see = output.command("dead-letters", "ID")
    output.warn(f"See one in full, and then add --redeliver or --discard: {see}")


def _show(dead_letter: View) -> None:
    what = f"{dead_letter['contract']} '{dead_letter['event']}' for {dead_letter['subscriber']}"
    output.say(output.line(f"{what}: {dead_letter['status']} since {dead_letter['at']}."))
    if dead_letter["discarded_by"]:
        output.say(output.line(f"{dead_letter['discarded_by']} discarded it."))
    if error := dead_letter["error"]:
        message = output.on_ledger(error["message"])
        output.say(output.line(f"{error['stage']} ({error['kind']}): {message}"))
    output.say(f"Data: {json.dumps(dead_letter['data'], indent=2, ensure_ascii=False)}")
    output.say(f"See: {output.command('trace', dead_letter['correlation'])}")
