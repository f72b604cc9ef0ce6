"""The `podwall` command: finding the subcommand, and turning its outcome into an exit code."""

import inspect
import logging
import re
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from podwall.base.errors import PodwallError
from podwall.cli import output
from podwall.cli.commands import COMMANDS, GROUPS

_REFUSED = 2


def main() -> int:
    output.prepare()
    # `podwall why` shows a stage's traceback, so it is printed only if the app sets up logging.
    logging.getLogger("podwall.attempts").addHandler(logging.NullHandler())
    try:
        _parser(sys.argv[1:2])([_as_value(word) for word in sys.argv[1:]], prog_name="podwall")
    except PodwallError as error:
        output.warn(f"podwall: {output.on_ledger(str(error))}", "ERROR")
        return _REFUSED
    return 0


class _GroupedHelp(TyperGroup):
    """Lists the commands under headings. Typer's own panels need its slower, boxed Rich output."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, commands in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(name.ljust(width), c[1]) for name, c in commands.items()])


def _as_value(word: str) -> str:
    """Put a space before a negative number, so it is not read as an option. JSON ignores it."""
    return f" {word}" if re.fullmatch(r"-\d[\d.eE+-]*", word) else word


def _parser(typed: list[str]) -> typer.Typer:
    """Only the commands in `typed` are imported. The others are placeholders, for `--help`."""
    parser = typer.Typer(
        cls=_GroupedHelp,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    parser.callback()(_podwall)
    for name, (module, summary) in COMMANDS.items():
        if name not in typed:
            parser.command(name, short_help=summary)(lambda: None)
            continue
        command = getattr(import_module(f"{__name__}.commands.{module}"), name.replace("-", "_"))
        if isinstance(command, typer.Typer):
            parser.add_typer(command, name=name)
        else:
            parser.command(name)(_exiting(command))
    return parser


def _exiting(command: Callable[..., Any]) -> Callable[..., None]:
    """Wrap a command, sync or async, so that what it returns becomes the exit code."""

    @wraps(command)
    def call(**arguments: Any) -> None:
        code = command(**arguments)
        if inspect.iscoroutine(code):
            import asyncio

            code = asyncio.run(code)
        raise typer.Exit(code or 0)

    return call


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        output.say(f"podwall {version('podwall')}")
        raise typer.Exit


def _podwall(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run typed, durable pipelines of agents, and look into what they did."""
