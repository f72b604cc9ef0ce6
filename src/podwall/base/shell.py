"""The commands that messages quote, written so that they work when pasted into a shell.

A message ends its line with the command, after a colon. It never names the ledger, because the
message may be stored, and a ledger may be moved. Whoever shows the message calls `on_ledger`.
"""

import re
import shlex
from collections.abc import Sequence

_TAKE_A_LEDGER = (
    "answer|bisect|breakers|cancel|dead-letters|diff|fork|inbox|replay|resolve|retry|runs|show|"
    "signal|trace|users|verify|why|worker"
)
# The quoted arguments are matched too, so that an id is never taken for another command.
_COMMAND = re.compile(
    rf"""(?:^|(?<=: ))(podwall (?:{_TAKE_A_LEDGER}))(?![\w-]| --ledger| --help)"""
    r"""((?: (?:APP|--|(?:'[^'\n]*'|"'")+))*)"""
)


def command(name: str, *arguments: str, options: Sequence[str] = ()) -> str:
    if any(argument.startswith("-") for argument in arguments):  # it would be read as an option
        return shlex.join(["podwall", name, *options, "--", *arguments])
    return shlex.join(["podwall", name, *arguments, *options])


def on_ledger(text: str, location: str | None) -> str:
    """Add `--ledger` to each command that a text quotes. `location` must hold no password."""
    if not location:
        return text
    return _COMMAND.sub(
        lambda found: f"{found[1]} --ledger {shlex.quote(location)}{found[2]}", text
    )


def resolve_command(run_id: str, step: str, *finding: str) -> str:
    return command("resolve", run_id, step, options=finding)
