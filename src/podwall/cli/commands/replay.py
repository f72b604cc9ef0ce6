"""`podwall replay`."""

from collections import Counter
from contextlib import closing
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output, progress
from podwall.cli.app import load
from podwall.cli.findings import WIDTH, change_line, show_changes, show_rest
from podwall.cli.options import AppName, Json, Ledger, Since, age
from podwall.core.values import Status
from podwall.define.choreography import programs_of
from podwall.investigate import wording
from podwall.investigate.replay import replay as replay_runs
from podwall.investigate.replay_loop import DIFFERENCES
from podwall.investigate.views import View
from podwall.ledger import runs
from podwall.ledger.database import Database
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx

_LISTED = 20
_FATES = {
    "same": "as before",
    "new": "also calls",
    "stopped": "would call",
    "refused": "is refused",
    "blocked": "now refused",
    "dropped": "leaves out",
    "unreached": "not reached",
}


async def replay(
    app: AppName,
    run_ids: Annotated[
        list[str] | None, typer.Argument(metavar="[RUN]...", help="The ids of runs.")
    ] = None,
    stage: Annotated[
        str | None, typer.Option("--stage", metavar="NAME", help="Only this stage, test or pod.")
    ] = None,
    last: Annotated[
        int | None,
        typer.Option("--last", metavar="N", min=1, max=10**9, help="The app's latest N runs."),
    ] = None,
    since: Since = None,
    whole: Annotated[bool, typer.Option("--all", help="Cut nothing short.")] = False,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Run today's code on the stored inputs of past runs, and show what would differ.

    A pod's checkpoint is given its stored proposal, with no model call. Nothing is written to the
    ledger, and no compensable or irreversible stage is called. An agent that has tools is called
    only if --stage names it, since its tools then run for real.

    An agent loop asks today's model again. A tool call that is on record gets its recorded result,
    and the first other one that may have an effect stops the loop. If --stage names the loop, those
    other calls are made, unless they are compensable or irreversible.
    """
    if bool(run_ids) == bool(last or since):
        raise InputError("Name the runs to replay, or else choose them with --last or --since.")
    output.reserve_stdout()
    loaded = load(app)
    programs = [program for each in loaded.served() for program in programs_of(each)]
    async with loaded.settings() as settings:
        with closing(Database(ledger or settings.get("ledger"), create=False)) as source:
            with source.read() as tx:
                names = {program.outline.name for program in programs}
                chosen = [runs.get(tx, one) for one in run_ids or ()]
                chosen = chosen or _latest(tx, names, last, since)
            statuses, counts = {run.id: run.status for run in chosen}, Counter[Status]()
            with progress.showing(len(statuses), counts, bar=len(statuses) > 1) as advance:

                def count(run_id: str) -> None:
                    counts[statuses[run_id]] += 1
                    advance()

                code = {key: settings.get(key) for key in ("resources", "overrides", "prices")}
                found = await replay_runs(source, programs, [*statuses], stage, count, **code)
    if as_json:
        output.emit(found)
    elif not found["steps"]:
        what = f"reached '{stage}'" if stage else "has anything to replay"
        output.say(f"Of {output.count(found['runs'], 'run')}, none {what}.")
    elif found["runs"] == 1:
        _show_run(found, whole=whole)
    else:
        _show_backtest(found, whole=whole)
    calls = (call for step in found["steps"] for call in step.get("calls") or ())
    if not as_json and any(call["fate"] == "blocked" for call in calls):
        output.say("A check sees today's world, which includes what the replayed run itself did.")


def _latest(tx: Tx, names: set[str], last: int | None, since: str | None) -> list[RunSummary]:
    start = tx.now - age(since, "--since") if since else None
    found = [run for n in names for run in runs.search(tx, pipeline=n, since=start, limit=last)]
    return sorted(found, key=lambda run: (run.created, run.id))[-(last or 0) :]


def _show_run(found: View, *, whole: bool) -> None:
    steps = found["steps"]
    is_short = whole or len(steps) <= _LISTED
    notable = [one for one in steps if is_short or one["verdict"] == "changed"]
    for one in notable if whole else notable[:_LISTED]:
        if one["verdict"] == "skipped":
            output.say(output.line(f"{one['step']}: not replayed, as {one['reason']}"))
        elif one["verdict"] == "same":
            still = f", {_side(one['after'])}" * ("result" not in one["after"])
            output.say(f"{one['step']}: the same{still}")
        elif one["flipped"] and one["calls"]:
            _show_loop(one, whole=whole)
        elif one["changes"]:
            output.say(f"{one['step']}: changed")
            show_changes(one["changes"], "  ", whole=whole)
        else:
            output.say(f"{one['step']}: changed")
            output.table((), [("was", _side(one["before"])), ("now", _side(one["after"]))], "  ")
    show_rest(0 if whole else len(notable) - _LISTED, "")
    verdicts = Counter(one["verdict"] for one in steps)
    replayed = output.count(len(steps) - verdicts["skipped"], "step")
    output.say(f"\n{verdicts['changed']:,} of {replayed} would change.")


def _show_loop(one: View, *, whole: bool) -> None:
    output.say(f"{one['step']}: would act differently")
    calls = one["calls"]
    if not whole and len(calls) > _LISTED:
        calls = [call for call in calls if call["fate"] != "same"][:_LISTED]
    rows = [(_FATES[call["fate"]], _call(call, None if whole else WIDTH // 2)) for call in calls]
    output.table((), [*rows, ("was", _side(one["before"])), ("now", _side(one["after"]))], "  ")
    show_rest(len(one["calls"]) - len(calls), "  ")


def _call(call: View, width: int | None) -> str:
    reason = f": {call['reason']}" if call["fate"] in ("refused", "blocked") else ""
    return output.line(wording.tool_call(call, width) + reason)


def _show_backtest(found: View, *, whole: bool) -> None:
    output.say(f"Replayed {output.count(found['runs'], 'run')}.\n")
    for total in found["stages"]:
        own = [one for one in found["steps"] if one["stage"] == total["stage"]]
        output.say(output.line(f"{total['stage']}: {_headline(total, own)}"))
        changed = [one for one in own if one["verdict"] == "changed"]
        shown = sorted(changed, key=lambda one: not one["flipped"])[: None if whole else _LISTED]
        output.table((), [(one["run"], one["step"], _gist(one)) for one in shown], "  ")
        show_rest(len(changed) - len(shown), "  ")


def _headline(total: View, steps: list[View]) -> str:
    replayed = total["same"] + total["changed"]
    reason = next((one["reason"] for one in steps if one["verdict"] == "skipped"), None)
    if not replayed:
        return f"not replayed, as {reason}"
    if total["kind"] == "pod":
        text = f"the checkpoint would flip {total['flipped']:,} of "
        text += output.count(replayed, "decision")
        if reworded := total["changed"] - total["flipped"]:
            text += f", and reject {reworded:,} for another reason"
    elif total["kind"] == "agent":
        text = f"the agent would act differently in {total['flipped']:,} of "
        text += output.count(replayed, "loop")
        if reworded := total["changed"] - total["flipped"]:
            text += f", and only end differently in {reworded:,}"
    else:
        text = f"{total['changed']:,} of {output.count(replayed, 'result')} would change"
    return text + (f" ({total['skipped']:,} not replayed, as {reason})" if reason else "")


def _gist(one: View) -> str:
    if one["flipped"] and one["calls"]:
        first, *others = (call for call in one["calls"] if call["fate"] in DIFFERENCES)
        gist = f"{_FATES[first['fate']]} {_call(first, WIDTH // 3)}"
        return gist + f" (and {len(others):,} more)" * bool(others)
    if not one["changes"]:
        return f"{_side(one['before'], WIDTH // 2)} -> {_side(one['after'], WIDTH // 2)}"
    more = len(one["changes"]) - 1
    return change_line(one["changes"][0], WIDTH // 3) + f" (and {more:,} more)" * bool(more)


def _side(side: View, width: int = 2 * WIDTH) -> str:
    if "result" in side:
        return output.brief(side["result"], width)
    if "stopped" in side:
        return output.line(f"stopped, as {side['stopped']}", width)
    if "error" in side:
        return output.line(f"fails: {side['error']['message']}", width)
    detail = f" ({side['detail']})" if side["detail"] else ""
    return (
        "accepted"
        if side["accepted"]
        else output.line(f"rejected: {side['reason']}{detail}", width)
    )
