"""Arguments and options that several commands share: `as_json: Json = False`."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from podwall.base.errors import InputError, NotFoundError
from podwall.cli import output

if TYPE_CHECKING:
    from podwall.ledger.sql import Tx

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _only_json(asked: bool) -> bool:
    """With --json, keep what the user's code prints away from standard output."""
    if asked:
        output.reserve_stdout()
    return asked


Json = Annotated[
    bool, typer.Option("--json", callback=_only_json, help="Print only JSON on standard output.")
]
Ledger = Annotated[
    str | None,
    typer.Option(
        "--ledger",
        metavar="PATH|URL",
        callback=output.name_ledger,
        help="The ledger. By default PODWALL_LEDGER, or .podwall/ledger.db.",
    ),
]
Engine = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="ENGINE",
        help="local, or temporal://host:port/namespace. By default PODWALL_ENGINE, or local.",
    ),
]
Broker = Annotated[
    str | None,
    typer.Option(
        "--broker",
        metavar="URL",
        help="nats://host:port, kafka://host:port or local. By default PODWALL_BROKER.",
    ),
]
Drain = Annotated[
    float | None,
    typer.Option(
        "--drain", metavar="SECONDS", min=0, help="Time to finish after SIGTERM. By default 10."
    ),
]
By = Annotated[
    str | None,
    typer.Option("--by", metavar="NAME", help="Who acts, for the ledger. By default your login."),
]
Since = Annotated[
    str | None,
    typer.Option("--since", metavar="AGE", help="Only runs started within, say, 12h or 30d."),
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=VALUE", help="A run's label. It may be repeated."),
]
AppName = Annotated[str, typer.Argument(metavar="APP", help="file.py[:name] or module[:name].")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id.")]


def age(given: str, option: str) -> float:
    """The seconds that an option such as `--since 12h` stands for."""
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", given.strip().lower())
    if found is None:
        raise InputError(
            f"{option} takes a number and one of s, m, h, d and w, such as 30d, not {given!r:.40}."
        )
    return float(found[1]) * _SECONDS[found[2]]


@contextmanager
def reading(ledger: str | None) -> Iterator["Tx"]:
    """One consistent view of a ledger that exists. It starts no worker."""
    from podwall.ledger.database import Database

    with closing(Database(ledger, create=False)) as database, database.read() as tx:
        yield tx


def has_ledger(ledger: str | None) -> bool:
    try:
        with reading(ledger):
            return True
    except NotFoundError:
        return False


@contextmanager
def writing(ledger: str | None) -> Iterator["Tx"]:
    """One transaction on a ledger that exists, for a change that wakes no run."""
    from podwall.ledger.database import Database

    with closing(Database(ledger, create=False)) as database, database.write() as tx:
        yield tx
