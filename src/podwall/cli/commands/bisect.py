"""`podwall bisect`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.app import load, user_errors
from podwall.cli.findings import WIDTH, show_inputs
from podwall.cli.options import Json, Ledger, RunId, reading
from podwall.core.graph import Role
from podwall.investigate.bisect import bisect as search
from podwall.investigate.views import View
from podwall.ledger import history


def bisect(
    run: RunId,
    check: Annotated[
        str,
        typer.Option(
            "--check", metavar="FILE.py:FUNCTION", help="It says whether a history is good."
        ),
    ],
    every: Annotated[bool, typer.Option("--every", help="Check at every version.")] = False,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Find the first version of a run at which a check turns bad.

    The check gets the versions so far, the oldest first, as dicts with "version", "stage",
    "parents" and "data". It returns True if that history is good. False or a failed assert is bad.
    """
    output.reserve_stdout()
    is_good = partial(_call_check, _function(check), check)
    with reading(ledger) as tx:
        found = search(tx, history.load(tx, run), is_good, every=every)
    if as_json:
        output.emit(found)
    else:
        _show(found)


def _function(spec: str) -> Callable[..., object]:
    place, _, name = spec.rpartition(":")
    if not (place and name.isidentifier()):
        raise InputError(f"--check takes a file and a function, as in {place or spec}:is_good")
    function: object = vars(load(place).module).get(name)
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise InputError(f"{place} has no plain function '{name}'.")
    return function


def _call_check(function: Callable[..., object], spec: str, versions: list[View]) -> bool:
    failed = f"{spec} failed on the history up to version {versions[-1]['version']}"
    try:
        with user_errors(failed, passing=(AssertionError,)):
            result = function(versions)
    except AssertionError:
        return False
    if not isinstance(result, bool):
        raise InputError(f"{failed}: it gave {result!r:.60}, which is neither True nor False.")
    return result


def _show(found: View) -> None:
    first, other, healed = found["first"], found["together"], found["healed"]
    effort = (
        f"{output.count(found['checks'], 'check')} of {output.count(found['versions'], 'version')}"
    )
    if first is None:
        output.say(f"The history of run '{found['run']}' is good ({effort}).")
        if not found["exhaustive"]:
            output.say("If a version was bad and a later one put it right, --every finds it.")
        return
    output.say(f"Run '{found['run']}' turns bad at {_name(first)} ({effort}).")
    if other:
        output.say(
            f"It is good with its own ancestors, and bad only together with {_name(other)}, "
            "which does not lead to it. Either may be the wrong one."
        )
    for one in filter(None, (first, other)):
        output.say(f"\n{_name(one)}, made by revision {output.line(one['revision'])}")
        output.say(f"  {output.brief(one['data'], 3 * WIDTH)}")
        if one["inputs"]:
            output.say("  Inputs")
            show_inputs(one["inputs"], "    ")
    if healed:
        output.say(
            f"\nGood and bad are not monotone: the history is bad at v{healed['bad']}, and good "
            f"again at v{healed['good']}."
            + " To be sure of the first, add --every."
            * (not found["exhaustive"])
        )
    output.say("\nNext")
    if first["role"]:  # --stage would let the agent's own tools run
        replay = output.command("replay", "APP", found["run"])
        output.say(f"  {replay}  # to try today's agent on the same inputs")
    elif first["version"]:
        replay = output.command("replay", "APP", found["run"], options=["--stage", first["step"]])
        output.say(f"  {replay}  # to try today's code on the same inputs")
    # Nobody can write a model's reply by hand, and a loop's result cannot be set.
    is_set = first["role"] in (None, Role.TOOL, Role.APPROVAL)
    options = ["--from", first["step"], *["--set", "JSON"] * is_set]
    fork = output.command("fork", "APP", found["run"], options=options)
    reason = "to run the rest again, on the right value" if is_set else "to run it again from there"
    output.say(f"  {fork}  # {reason}")


def _name(one: View) -> str:
    about = ", ".join(filter(None, (one["tool"], one["step"], one["fallback"])))
    return f"v{one['version']} ({output.line(about)})"
