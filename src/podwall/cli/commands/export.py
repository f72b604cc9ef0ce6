"""`podwall export delta`."""

import asyncio
import time
from contextlib import closing
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import Json, Ledger
from podwall.define.policies import seconds
from podwall.ledger.database import Database, UnavailableError

_TABLES = ("version", "event", "run")

export = typer.Typer(help="Copy the ledger's history to another system.", no_args_is_help=True)


@export.command()
def delta(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A folder, or a URL like s3://...")],
    follow: Annotated[bool, typer.Option("--follow", help="Go on until stopped.")] = False,
    interval: Annotated[
        float, typer.Option(metavar="SECONDS", help="The pause between passes of --follow.")
    ] = 5.0,
    payloads: Annotated[bool, typer.Option(help="Whether to copy the values themselves.")] = True,
    register: Annotated[
        str | None, typer.Option(metavar="CATALOG.SCHEMA", help="Register them in Unity Catalog.")
    ] = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Append what is new to the Delta tables DIR/versions, DIR/events and DIR/runs."""
    from podwall.integrations.delta.export import Exporter

    pause = seconds(interval, "--interval")
    if not folder.strip():
        raise InputError("DIR is empty. Name a folder for the tables.")
    if register is not None:
        from podwall.integrations.unity.tables import Registrar

        registrar = Registrar(register)
    with closing(Database(ledger, create=False)) as database:
        exporter = Exporter(database, folder, with_payloads=payloads)
        _report(exporter.catch_up()._asdict(), as_json)
        if register is not None:
            for table in asyncio.run(registrar.register(exporter.tables)):
                output.warn(f"Registered {table}.")
        while follow:
            time.sleep(pause)
            try:
                if any(appended := exporter.catch_up()):
                    _report(appended._asdict(), as_json)
            except UnavailableError as error:
                output.warn(f"podwall: {error}. Trying again in {pause:g} s.")


def _report(counts: dict[str, int], as_json: bool) -> None:
    if as_json:
        output.emit(counts)
    else:
        versions, events, runs = (output.count(counts[f"{n}s"], n) for n in _TABLES)
        output.say(f"Appended {versions}, {events} and {runs}.")
    if counts["missed"]:
        missed = output.count(counts["missed"], "run")
        output.warn(f"podwall: the tables lack all or part of {missed}, pruned before the export.")
