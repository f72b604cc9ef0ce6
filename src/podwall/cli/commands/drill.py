"""`podwall drill`."""

from typing import Annotated

import typer

from podwall.cli import output
from podwall.cli.app import load
from podwall.cli.findings import show_rest
from podwall.cli.options import AppName, Json
from podwall.define.choreography import Choreography, programs_of
from podwall.investigate.drill import drill as drill_graph
from podwall.investigate.drill import drill_subscribers
from podwall.investigate.views import View

_ROWS, _NAMES = 40, 3
_FAULTS = {
    "fails": "fails",
    "refuses": "raises Fatal",
    "times_out": "times out",
    "breaker_open": "meets an open breaker",
    "undo_fails": "fails, and so does its undo",
    "misses": "misses",
    "reaches_limit": "reaches its limit",
    "rejected": "is rejected",
}


def drill(
    app: AppName,
    whole: Annotated[bool, typer.Option("--all", help="Cut nothing short.")] = False,
    as_json: Json = False,
) -> int:
    """Show what every failure would leave behind, along every arm. No stage is called.

    It exits with 1 on a hazard, such as a stage that can fail after an irreversible one.
    """
    output.reserve_stdout()
    found: list[View] = []
    for served in load(app).served():
        graphs = {program.outline.name: program.outline for program in programs_of(served)}
        if isinstance(served, Choreography):
            found += drill_subscribers(served._spec, graphs)
        else:
            found += map(drill_graph, graphs.values())
    is_safe = not any(one["hazards"] for one in found)
    if as_json:
        output.emit({"ok": is_safe, "pipelines": found})
    else:
        for number, one in enumerate(found):
            if number:
                output.say()
            _show(one, whole=whole)
    return 0 if is_safe else 1


def _show(found: View, *, whole: bool) -> None:
    output.say(f"Drill of {found['pipeline']}: {output.count(found['dry_runs'], 'dry run')}.\n")
    rows: dict[tuple[str, str], list[str]] = {}
    for one in found["outcomes"]:
        rows.setdefault((one["node"], _ending(one, whole=whole)), []).append(one["mishap"])
    shown = list(rows.items())[: None if whole else _ROWS]
    last = None
    for (node, ending), faults in shown:
        if node != last:
            output.say(last := node)
        output.say(f"  {' or '.join(_FAULTS[fault] for fault in faults)}: {ending}")
    show_rest(len(rows) - len(shown), "")
    output.say()
    for warning in found["warnings"]:
        output.say(f"Warning: {warning['text']}")
    for hazard in found["hazards"]:
        output.say(f"HAZARD: {hazard['text']}")
    hazards = len(found["hazards"])
    output.say(f"{output.count(hazards, 'hazard')}." if hazards else "No hazard.")


def _ending(one: View, *, whole: bool) -> str:
    def some(key: str) -> str:
        names = one[key]
        is_cut = not whole and len(names) > _NAMES + 1
        more = f" and {len(names) - _NAMES:,} more" * is_cut
        return ", ".join(names[:_NAMES] if is_cut else names) + more

    status = f"STUCK at {some('stuck_at')}" if one["stuck_at"] else one["status"]
    arms = ", ".join(f"{at} is {arm}" for at, arm in one["arms"].items())
    parts = [
        status + (f" through {one['served']}" if one["served"] else ""),
        one["told"] and "the model is told",
        one["undone"] and f"undoes {some('undone')}",
        one["left"] and f"leaves {some('left')}",
        one["paged"] and f"pages {some('paged')}",
    ]
    return "; ".join(filter(None, parts)) + (f" (if {output.line(arms, 200)})" if arms else "")
