"""`podwall users`, `users add` and `users remove`."""

from contextlib import closing
from dataclasses import asdict
from typing import Annotated, cast

import typer

from podwall.cli import output
from podwall.cli.options import Json, Ledger, has_ledger, reading, writing
from podwall.ledger import users as stored
from podwall.ledger.database import Database
from podwall.work.runs.requests import check_person
from podwall.work.runs.starts import check_id

Name = Annotated[str, typer.Argument(metavar="NAME", help="What the ledger records for them.")]

users = typer.Typer()


@users.callback(invoke_without_command=True)
def list_users(context: typer.Context, ledger: Ledger = None, as_json: Json = False) -> None:
    """List who may use the console and the API, or add or remove someone."""
    if context.invoked_subcommand:
        # Options may come before the subcommand, and must not fall back to another ledger then.
        given = {"ledger": ledger, "as_json": as_json}
        context.default_map = {context.invoked_subcommand: given}
        return
    with reading(ledger) as tx:
        found, is_guarded = stored.listed(tx), stored.were_added(tx)
    if as_json:
        output.emit([asdict(user) for user in found])
    elif found:
        rows = [(u.name, u.role, ", ".join(u.owners or ["(all)"])) for u in found]
        output.table(("name", "role", "owners"), rows)
    elif is_guarded:
        output.say("Every user has been removed. The console and the API still need a token.")
    else:
        command = output.command("users", "add", "NAME", options=["--role", "operator"])
        output.say(f"There are no users. To add one: {command}")


@users.command()
def add(
    name: Name,
    role: Annotated[
        str, typer.Option("--role", metavar="ROLE", help="viewer, approver or operator.")
    ],
    owner: Annotated[
        list[str] | None,
        typer.Option("--owner", metavar="OWNER", help="Only this owner's runs and inbox entries."),
    ] = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Add a user, and print their personal token, once.

    From the first user on, the console and the API need a token, on loopback too.
    """
    owners = [check_id(one, "An owner") for one in owner or ()] or None
    user = stored.User(check_person(name, "A user's name"), cast(stored.Role, role), owners)
    if not has_ledger(ledger):
        output.warn("There was no ledger there, so this one is new. Name another with --ledger.")
    with closing(Database(ledger)) as database, database.write() as tx:
        token = stored.add(tx, user)
    if as_json:
        output.emit({"name": name, "token": token})
    else:
        output.say(token)
        output.warn(f"That is the token of {name}. It is shown only this once.")


@users.command()
def remove(name: Name, ledger: Ledger = None, as_json: Json = False) -> None:
    """Remove a user. Their token and their browsers' sessions stop working at once."""
    with writing(ledger) as tx:
        stored.remove(tx, name)
    if as_json:
        output.emit({"name": name})
    else:
        output.say(f"Removed {name}, who is signed out.")
