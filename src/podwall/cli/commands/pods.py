"""`podwall pods`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from podwall.base.text import duration
from podwall.cli import output
from podwall.cli.findings import show_rest
from podwall.cli.options import Json, Ledger, Since, age, reading
from podwall.investigate.costs import dollars
from podwall.investigate.pods import ENOUGH
from podwall.investigate.pods import pods as health_of_pods
from podwall.investigate.views import View
from podwall.investigate.wording import FIRST_VOTES

_REASONS = 10


def pods(
    pipeline: Annotated[
        str | None, typer.Option("--pipeline", metavar="NAME", help="Only this pipeline's.")
    ] = None,
    since: Since = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Show, for each pod, why it is rejected, what it costs, and whether debating changes votes."""
    with reading(ledger) as tx:
        start = tx.now - age(since, "--since") if since else 0.0
        found = health_of_pods(tx, since=start, pipeline=pipeline)
    if as_json:
        output.emit(found)
    elif not found:
        output.say("No debates.")
    else:
        for number, pod in enumerate(found):
            if number:
                output.say()
            _show(pod)


def _show(pod: View) -> None:
    output.say(output.line(f"Pod {pod['pod']} of {pod['pipeline']}. Owner: {pod['owner']}."))
    undecided = f" {pod['undecided']:,} undecided." if pod["undecided"] else ""
    if not pod["debates"]:
        output.say(f"  No debate has ended.{undecided}")
        return
    rejected = f"{pod['rejected']:,} rejected ({pod['rejection_rate']:.0%})"
    output.say(f"  {output.count(pod['debates'], 'debate')}, {rejected}.{undecided}")
    reasons = [_reason(one) for one in pod["reasons"][:_REASONS]]
    output.table((), reasons, "    ")
    show_rest(len(pod["reasons"]) - len(reasons), "    ")
    votes = (f"{n:,} {FIRST_VOTES[kind]}" for kind, n in pod["first_vote"].items() if n)
    rows = [
        ("Rounds", _spread(pod["rounds"], lambda number: f"{round(number, 1):,g}")),
        ("Tokens", _spread(pod["tokens"], lambda number: f"{number:,.0f}")),
        ("Time", _spread(pod["seconds"], duration)),
        ("First vote", ", ".join(votes) or "no debate ended in agreement"),
    ]
    if pod["dollars"]["total"] not in (None, "0"):
        rows.insert(2, ("Dollars", _spread(pod["dollars"], dollars)))
    output.table((), rows, "  ")
    for remark in pod["remarks"]:
        output.say(f"  {remark['text']}")
    if pod["debates"] < ENOUGH:
        output.say(f"  It takes {ENOUGH} debates to tell whether the pod is worth its cost.")


def _reason(one: View) -> tuple[str, ...]:
    example = f"latest: {output.command('why', one['run'])}"
    return f"{one['debates']:,}", f"{one['rate']:.0%}", output.line(one["reason"], 60), example


def _spread(statistics: View, as_text: Callable[[Any], str]) -> str:
    mean, most, total = (as_text(statistics[key]) for key in ("mean", "most", "total"))
    budget = f" of a budget of {as_text(statistics['budget'])}" if statistics["budget"] else ""
    return f"mean {mean}, most {most}{budget}, {total} in all"
