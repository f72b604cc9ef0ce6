"""`podwall fork`."""

import shlex
from typing import Annotated

import typer

from podwall.base.errors import InputError
from podwall.cli import output, reports
from podwall.cli.app import load
from podwall.cli.batch import read_json
from podwall.cli.findings import show_rest
from podwall.cli.options import AppName, By, Engine, Json, Ledger, RunId, reading
from podwall.cli.stopping import Stop
from podwall.core.values import Status
from podwall.define.choreography import programs_of
from podwall.investigate import views, wording
from podwall.investigate.fork import Fork
from podwall.investigate.reuse import NOTHING
from podwall.investigate.views import View
from podwall.ledger import inbox, runs
from podwall.ledger.analysis import listing
from podwall.work.runs.requests import author_of

_EFFECTS = 20
_FATES = {
    "repeated": "WOULD BE REPEATED",
    "may_repeat": "MAY BE REPEATED",
    "reused_undone": "WOULD BE REUSED",
    "reused_open": "MAY YET BE UNDONE",
    "raced": "MAY BE MADE TWICE",
    "reused": "reused",
    "made_anew": "made anew",
}
_FIXES = {
    "repeated": "To keep an effect that stands, fork the run that made it, from a later stage.",
    "may_repeat": "An agent's own tool may have an effect: fork from a step after its call.",
    "reused_undone": "To make an undone effect anew, add --from with its stage.",
    "reused_open": "Let a run that may yet undo an effect end first.",
    "raced": "Cancel a run that may yet make an effect first.",
}


async def fork(
    app: AppName,
    run: RunId,
    names: Annotated[
        list[str],
        typer.Option(
            "--from", metavar="STAGE", help="Where to run again from. It may be repeated."
        ),
    ],
    change: Annotated[
        str | None,
        typer.Option("--set", metavar="JSON", help="That stage's result, or some of its fields."),
    ] = None,
    new_id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="By default RUN-fork-1, -2, ...")
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Go on, though an effect is repeated or gone.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the plan.")] = False,
    by: By = None,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> int:
    """Start a new, linked run that reuses a run's versions up to a stage, on today's code.

    It refuses if it would repeat an effect, or reuse one that is or may be undone, unless it gets
    --force. With --from input, --set changes the run's input.

    Exit code: 0 completed; 1 failed, cancelled or stuck; 2 refused; 3 waiting.
    """
    loaded = load(app)
    given = NOTHING if change is None else read_json(change)
    who = author_of(by).actor
    if ledger is None:
        async with loaded.settings() as settings:
            ledger = output.name_ledger(settings.get("ledger"))
    programs = {p.outline.name: p for each in loaded.served() for p in programs_of(each)}
    with reading(ledger) as tx:
        pipeline = runs.get(tx, run).pipeline
        if pipeline not in programs:
            raise InputError(f"Run '{run}' is of '{pipeline}', which {app} does not have.")
        forking = Fork(run, programs[pipeline], names, given, new_id)
        if dry_run:
            plan = forking.plan(tx)
            output.emit(plan) if as_json else _show_plan(plan)
            _warn_of_tools(plan)
            return 0
    with Stop() as stop:
        async with loaded.runtime(ledger=ledger, engine=engine, serve=[]) as runtime:
            plan = await forking.start(runtime, who, despite_risks=force)
            if not as_json:
                _show_plan(plan)
            _warn_of_tools(plan)
            if plan["started"]:
                await stop.interrupts(runtime.wait(plan["id"]))
    if not plan["started"]:
        if as_json:
            output.emit(plan)
        risky = [effect for effect in plan["effects"] if effect["risky"]]
        fixes = " ".join(dict.fromkeys(_FIXES[effect["fate"]] for effect in risky))
        steps = listing([*map(wording.step_name, risky)])
        raise InputError(
            f"No fork was started, because of the effects of {steps}."
            f" {fixes} To go on as it is, add --force."
        )
    if stop.exit_code:
        output.warn(f"Stopped. To finish, repeat the command with --id {shlex.quote(plan['id'])}")
        return stop.exit_code
    with reading(ledger) as tx:
        outcome = views.outcome(tx, runs.get(tx, plan["id"]))
        if as_json:
            output.emit(outcome | plan)
        else:
            output.say()
            reports.show_outcome(outcome, inbox.open_items(tx, run_id=plan["id"]))
    return reports.exit_code([Status(outcome["status"])])


def _show_plan(plan: View) -> None:
    reused = listing([one["step"] for one in plan["reused"]])
    output.say(f"Fork '{plan['id']}' of run '{plan['forked_from']}' reuses: {reused}")
    effects = sorted(plan["effects"], key=lambda effect: not effect["risky"])
    rows = [
        (wording.step_name(one), _FATES[one["fate"]], f"{_state(one)} in run '{one['run']}'")
        for one in effects[:_EFFECTS]
    ]
    if rows:
        output.say("Effects")
        output.table((), rows, "  ")
        show_rest(len(effects) - len(rows), "  ")
    consumers = [name for one in effects if one["fate"] == "reused" for name in one["handed_to"]]
    if consumers:
        output.say(
            f"The original handed them to {listing(consumers)}, which may have changed them."
        )


def _warn_of_tools(plan: View) -> None:
    if plan["tools"]:
        output.warn(
            f"Warning: the fork may call {listing(plan['tools'])} again, whose tools may have "
            "effects. What they did before is not undone, and may be done a second time."
        )


def _state(effect: View) -> str:
    if effect["fate"] == "may_repeat":
        return "called"
    return wording.EFFECTS[effect["state"]] if effect["state"] else "still to come"
