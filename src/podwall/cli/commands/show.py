"""`podwall show` and `podwall runs`."""

import json
import time
from typing import Annotated

import typer

from podwall.base.errors import NotFoundError
from podwall.cli import output, reports
from podwall.cli.debates import show_debate
from podwall.cli.options import Json, Labels, Ledger, RunId, Since, age, reading
from podwall.cli.transcripts import show_loops
from podwall.core import budget, events, labels, pods, subcalls
from podwall.core.graph import NodeKind
from podwall.core.values import ACTIVE, Status
from podwall.investigate import costs, views
from podwall.investigate.debates import debates
from podwall.investigate.effects import keepers
from podwall.investigate.queues import awaited
from podwall.investigate.transcript import is_loop
from podwall.ledger import codec, history, inbox, liveness, payloads
from podwall.ledger.analysis import listing, loop_around
from podwall.ledger.runs import search
from podwall.ledger.sql import Tx

_LISTED = 50
_BY_PEOPLE = (events.Answered, events.Resolved)


def show(
    run: RunId,
    version: Annotated[
        int | None,
        typer.Option("--version", metavar="N", min=0, help="Print only this version, whole."),
    ] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Cut no transcript short, and list its steps too.")
    ] = False,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """Show a run: its outcome, its agent loops' transcripts, its versions and its events."""
    with reading(ledger) as tx:
        past = history.load(tx, run)
        if version is not None:
            if version >= len(past.versions):
                raise NotFoundError(f"Run '{run}' has versions 0 to {len(past.versions) - 1}.")
            view = views.version(tx, past.versions[version])
            if as_json:
                output.emit(view)
            else:
                output.say(json.dumps(view["data"], indent=2, ensure_ascii=False))
        elif as_json:
            output.emit(views.detail(tx, past))
        else:
            _show(tx, past, whole=whole)


def runs(
    status: Annotated[
        list[Status] | None, typer.Option("--status", help="Only these. It may be repeated.")
    ] = None,
    pipeline: Annotated[
        str | None, typer.Option("--pipeline", metavar="NAME", help="Only this pipeline's.")
    ] = None,
    owner: Annotated[
        str | None, typer.Option("--owner", metavar="NAME", help="Only this owner's.")
    ] = None,
    label: Labels = None,
    since: Since = None,
    limit: Annotated[
        int | None,
        typer.Option("--limit", metavar="N", min=1, max=10**9, help="By default 50; all in JSON."),
    ] = None,
    ledger: Ledger = None,
    as_json: Json = False,
) -> None:
    """List runs, the newest first."""
    most = limit or (None if as_json else _LISTED)
    start = None if since is None else time.time() - age(since, "--since")
    with reading(ledger) as tx:
        found = search(
            tx,
            statuses=status or (),
            pipeline=pipeline,
            owner=owner,
            labels=labels.parse(label),
            since=start,
            limit=most and most + 1,
        )
        if as_json:
            output.emit([views.summary(tx, run) for run in found[:most]])
            return
    if not found:
        output.say("No runs.")
        return
    rows = [
        (run.id, run.pipeline, run.status, output.moment(run.created), reports.cause(run.error))
        for run in found[:most]
    ]
    output.table(("run", "pipeline", "status", "started", "error"), rows)
    if len(found) > len(rows):
        output.warn("There are older runs. Raise --limit to see them.")


def _show(tx: Tx, past: history.History, *, whole: bool = False) -> None:
    run = past.summary
    facts = [
        ("Run", run.id),
        ("Status", run.status.value),
        ("Pipeline", f"{run.pipeline}, owned by {run.owner}"),
        ("Started", output.moment(run.created)),
    ]
    if run.labels:
        facts.append(("Labels", ", ".join(f"{name}={text}" for name, text in run.labels.items())))
    if wait := awaited(tx, run) or costs.rate_wait(tx, run.id):
        facts.append(("Waits for", wait["text"]))
    if run.output:
        facts.append(("Output", output.brief(views.outcome(tx, run)["output"], 2000)))
    if run.error:
        facts.append(("Error", reports.cause(run.error, 2000)))
    if (spending := past.state.spending).total.tokens:
        cost = costs.in_words(costs.usage(spending.usage))
        if lost := spending.accounts[""].lost.tokens:
            cost += (
                f". Requests that gave no reply are charged in full: {output.count(lost, 'token')}"
            )
        facts.append(("Cost", cost))
    kept = keepers(past)
    for person in dict.fromkeys(kept.values()):
        steps = listing([step for step in past.state.steps if kept.get(step) == person])
        facts.append(("Kept", f"{person} let the effect of {steps} stand"))
    if run.status in ACTIVE and run.worker:
        facts.append(("Worker", f"{run.worker}. If it has died: {reports.worker_command()}"))
    elif run.status in ACTIVE and not liveness.is_attended(tx, run):
        facts.append(("Worker", f"none. To carry it on: {reports.worker_command()}"))
    for item in inbox.open_items(tx, run_id=run.id):
        see = output.command("inbox", item.id)
        facts.append((item.kind.title(), f"for {item.owner}. See: {see}"))
    output.table((), facts)
    loops = views.loops(tx, past)
    show_loops(loops, whole=whole)
    # The transcripts stand for the steps inside the loops.
    every_step = past.state.steps.values() if loops and not whole else ()
    inside = {step.id for step in every_step if loop_around(step)}
    quiet = inside | {step.id for step in every_step if is_loop(step)}
    output.say()
    versions = [
        (
            one.version,
            one.stage + "".join(one.step.partition("[")[1:]),
            ",".join(map(str, one.parents[:8])) + ("..." if one.parents[8:] else ""),
            one.contract + (f" (fallback: {one.fallback})" if one.fallback else ""),
            output.line(payloads.raw(tx, one.digest)[:400].decode(errors="ignore"), 70),
        )
        for one in past.versions
        if one.step not in inside
    ]
    output.table(("version", "stage", "parents", "contract", "data"), versions)
    for debate in debates(tx, past):
        show_debate(debate)
    output.say()
    happened = [
        (
            e.seq,
            f"{e.at - run.created:.3f}",
            e.event.kind,
            getattr(e.event, "step", ""),
            _event_detail(tx, past, e),
        )
        for e in past.entries
        if getattr(e.event, "step", "") not in quiet or isinstance(e.event, _BY_PEOPLE)
    ]
    output.table(("event", "seconds", "kind", "step", "detail"), happened)
    if quiet:
        every = output.command("show", run.id, options=["--all"])
        output.say(f"\nWith the steps inside the loops, and nothing cut short: {every}")


def _event_detail(tx: Tx, past: history.History, entry: events.Entry) -> str:
    match event := entry.event:
        case events.AttemptStarted():
            is_orchestrator = past.graph.node_of(event.step).kind is NodeKind.ORCHESTRATOR
            return "its function runs" if is_orchestrator else f"attempt {event.attempt}"
        case subcalls.CallMade():
            arguments = payloads.raw(tx, event.arguments())[1:-1][:400].decode(errors="ignore")
            waited = ", ".join(map(str, event.after[:8])) + ("..." if event.after[8:] else "")
            call = f"call {event.index}: {event.callee}({output.line(arguments, 70)})"
            return call + (f", after {waited}" if waited else "")
        case subcalls.CallCancelled() | subcalls.CallUncaught():
            return f"call {event.index}"
        case subcalls.Suspended():
            return f"waits, and has had {output.count(event.received, 'outcome')}"
        case events.Sealed():
            return f"version {event.version}"
        case events.AttemptFailed():
            return output.line(f"{event.failure.kind}: {event.failure.message}", 100)
        case events.StatusChanged():
            return event.status.value
        case events.Chose():
            return event.arm + (f"; skipped {', '.join(event.skipped)}" if event.skipped else "")
        case events.Asked() | events.Paged():
            return f"to {event.owner}"
        case events.Progress():
            return output.brief(views.event(tx, entry)["data"])
        case events.RetryScheduled():
            return f"in {event.until - entry.at:.3g} s"
        case events.RunStarted():
            return f"by {entry.actor}, at revision {entry.revision}"
        case events.Answered() | events.CancelRequested() | events.RetryRequested():
            return f"by {entry.actor}"
        case events.Signalled():
            return f"{event.name}, by {entry.actor}"
        case budget.Reserved():
            return costs.in_words(vars(event)) + (f" for {event.member}" if event.member else "")
        case budget.Settled():
            return f"{costs.in_words(vars(event))}, of event {event.reservation}"
        case pods.TurnEnded():
            return f"{event.member}, round {event.round}"
        case pods.WallDecided():
            return output.line(event.reason or "accepted", 100)
        case events.Resolved():
            return f"{event.finding}, by {entry.actor}"
    fields = codec.plain(event).items()
    rest = {key: value for key, value in fields if value and key not in ("step", "token", "digest")}
    return output.brief(rest) if rest else ""
