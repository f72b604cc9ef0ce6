"""`podwall diff`."""

from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.findings import WIDTH, show_changes, show_rest
from podwall.cli.options import Json, Ledger, reading
from podwall.investigate import wording
from podwall.investigate.diff import diff_runs, diff_versions
from podwall.investigate.views import View
from podwall.ledger import history, runs
from podwall.ledger.analysis import RunAnalysis, listing
from podwall.ledger.history import History
from podwall.ledger.sql import Tx

_FORMS = "RUN RUN, or RUN VERSION VERSION, or RUN@VERSION RUN@VERSION"
_STEPS = 30


def diff(
    names: Annotated[list[str], typer.Argument(metavar="WHAT...", help=f"{_FORMS}.")],
    whole: Annotated[bool, typer.Option("--all", help="Cut nothing short.")] = False,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Compare two runs stage by stage, or two versions, by field.

    A VERSION is its number, or the name of the stage that made it.
    """
    with reading(ledger) as tx:
        found = _compare(tx, names)
    if as_json:
        output.emit(found)
    elif "steps" in found:
        _show_runs(found, whole=whole)
    else:
        before, after = (
            f"v{one['version']} of run '{one['run']}' ({one['stage']})"
            for one in (found["before"], found["after"])
        )
        differ = f"differ in {output.count(len(found['changes']), 'place')}:"
        output.say(f"{before} and {after} {differ if found['changes'] else 'are equal.'}")
        show_changes(found["changes"], "  ", whole=whole)


def _compare(tx: Tx, names: list[str]) -> View:
    if len(names) == 3:
        analysis = RunAnalysis(history.load(tx, names[0]))
        return diff_versions(tx, *map(analysis.version_named, names[1:]))
    if len(names) == 2:
        (one, first), (other, second) = (_place(tx, name) for name in names)
        if first and second:
            before, after = (
                RunAnalysis(one).version_named(first),
                RunAnalysis(other).version_named(second),
            )
            return diff_versions(tx, before, after)
        if not (first or second):
            return diff_runs(tx, one, other)
    raise InputError(f"diff takes {_FORMS}.")


def _place(tx: Tx, name: str) -> tuple[History, str]:
    run_id, _, version = name.rpartition("@")
    if not run_id or runs.find(tx, name):  # an id may hold an @ of its own
        run_id, version = name, ""
    return history.load(tx, run_id), version


def _show_runs(found: View, *, whole: bool) -> None:
    before, after, steps = found["before"], found["after"], found["steps"]
    output.say(f"'{before['id']}' ({before['status']}) -> '{after['id']}' ({after['status']})")
    if before["revision"] != after["revision"]:
        output.say(output.line(f"The code differs: {before['revision']} -> {after['revision']}"))
    if before["graph"] != after["graph"]:
        output.say("The graphs differ.")
    differing = [step for step in steps if step["verdict"] != "same"]
    if not differing:
        output.say(f"All {output.count(len(steps), 'step')} ended alike.")
        return
    roots = [_name(step) for step in steps if step["verdict"] == "diverged"]
    if roots:
        output.say(f"They part at: {listing(roots)}")
    output.say()
    shown = differing if whole else differing[:_STEPS]
    for step in shown:
        _show_step(step, found, whole=whole)
    show_rest(len(differing) - len(shown), "")
    if same := [_name(step) for step in steps if step["verdict"] == "same"]:
        output.say(f"\nThe same: {listing(same)}")


def _show_step(step: View, found: View, *, whole: bool) -> None:
    if step["verdict"].startswith("only_"):
        side = step["verdict"].removeprefix("only_")
        output.say(f"{_name(step)}: only in '{found[side]['id']}': {_ending(step[side])}")
        return
    is_root = step["verdict"] == "diverged" and step["step"] != "input"
    mark = " (from equal inputs)" if is_root else ""
    output.say(f"{_name(step)}{mark}: {_ending(step['before'])} -> {_ending(step['after'])}")
    show_changes(step["changes"], "  ", whole=whole)


def _name(step: View) -> str:
    tools = dict.fromkeys(side["tool"] for side in (step["before"], step["after"]) if side)
    return output.line(wording.step_name(step | {"tool": " -> ".join(filter(None, tools))}))


def _ending(side: View) -> str:
    if side["version"] is not None:
        return f"v{side['version']}" + (
            f" (fallback: {side['fallback']})" if side["fallback"] else ""
        )
    if side["error"]:
        return f"failed ({output.line(side['error']['message'], WIDTH)})"
    return output.line(f"{side['outcome']} {side['arm'] or ''}".rstrip())
