"""One run: why it is as it is, its graph, its attempts and its versions, and acting on it."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import ConflictError, InputError
from podwall.console.calls import arguments_at, calls_of
from podwall.console.forms import form_for
from podwall.console.notices import Done
from podwall.console.origins import giver_of, timed_out
from podwall.console.pages.actions import Sent, act
from podwall.console.pages.choices import choices_of
from podwall.console.pages.debate import show_debate
from podwall.console.pages.version import show_version
from podwall.console.permissions import run_of, sees, sees_run, visible_wait
from podwall.console.rendering import page, url
from podwall.console.rivals import Make, make_once
from podwall.console.run_graph import NodeStates, run_graph_of
from podwall.console.site import site_of, user_of
from podwall.console.timeline import timeline_of
from podwall.console.transcripts import transcripts_page
from podwall.core import events
from podwall.core.events import Finding, Progress
from podwall.core.graph import NodeKind, Role
from podwall.core.values import ACTIVE
from podwall.investigate import views
from podwall.investigate.transcript import transcripts
from podwall.investigate.why import why
from podwall.ledger import history, inbox, liveness
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.history import History
from podwall.ledger.queues import places
from podwall.ledger.sql import Tx
from podwall.ledger.users import User
from podwall.work.outside_values import as_json

router = APIRouter()
Number = Annotated[int | None, Query(ge=0, le=10**9)]

_VERSIONS = 100


@router.get("/runs/{run:path}")
def read_run(
    request: Request,
    id: str = "",  # in place of the path: `run_of` has read both
    pod: str | None = None,
    version: Number = None,
    against: Number = None,
    raw: bool = False,
    first: Number = None,
    calls: Number = None,
    state: str = "",
    arguments: Number = None,
    loop: str | None = None,
    reply: Number = None,
) -> Response:
    def show(tx: Tx) -> Response:
        analysis = RunAnalysis(history.load(tx, run_of(request)))
        if pod is not None:
            return show_debate(request, tx, analysis, pod)
        if version is not None:
            return show_version(request, tx, analysis, version, against, raw=raw)
        if arguments is not None:
            return Response(arguments_at(tx, analysis, arguments), media_type="application/json")
        return _show(
            request,
            tx,
            analysis,
            first or 0,
            first_call=calls or 0,
            call_state=state,
            loop=loop,
            reply=reply,
        )

    return site_of(request).read(show)


@router.post("/runs/{run:path}")
async def act_on_run(request: Request, id: str = "") -> Response:
    site, run = site_of(request), run_of(request)

    async def do(sent: Sent) -> Done:
        stored = await site.read_async(lambda tx: history.load(tx, run))
        asked, make, text = _request_of(stored, sent)
        await make_once(site, stored, asked, make, sent.by, sent.seen)
        return Done(url(request, "runs", run), text)

    def show(status: int, **values: Any) -> Response:
        return site.read(
            lambda tx: _show(request, tx, RunAnalysis(history.load(tx, run)), 0, status, **values)
        )

    return await act(request, do, show)


def _request_of(stored: History, sent: Sent) -> tuple[events.Event, Make, str]:
    """The event that a form asks for, how to ask for it, and what to say then."""
    run, graph, about = stored.summary.id, stored.graph, sent.about
    match sent.action:
        case "cancel":
            text = "The cancellation is recorded."
            return events.CancelRequested(), lambda to: to.cancel(run, sent.by), text
        case "retry":
            text = "The retry is recorded."
            return events.RetryRequested(), lambda to: to.retry(run, sent.by), text
        case "signal":
            waits = [n for n in graph.nodes.values() if n.kind is NodeKind.WAIT and n.text == about]
            if not waits:
                raise ConflictError(f"Run '{run}' is not waiting for the signal {about!r:.80}.")
            waiting = [step.node for step in stored.state.waits.values() if step.node in waits]
            value = sent.value(form_for(graph, (waiting or waits)[-1], "Value"))
            signalled = events.Signalled(about, as_json(value, "The signal").digest)
            text = f"The signal '{about}' is recorded."
            return signalled, lambda to: to.signal(run, about, value, sent.by), text
        case "resolve":
            if sent.posted.get("finding") not in set(Finding):
                raise InputError(f"'finding' is one of {', '.join(Finding)}.")
            finding, result, digest = Finding(sent.posted["finding"]), None, None
            if finding is Finding.RESULT:
                if (step := stored.state.steps.get(about)) is None:
                    raise ConflictError(f"Run '{run}' is not stuck at {about!r:.80}.")
                result = sent.value(form_for(graph, step.node, "Result"))
                digest = as_json(result, "The result").digest
            resolved = events.Resolved(about, finding, digest)
            text = f"Your finding on '{about}' is recorded."
            return resolved, lambda to: to.resolve(run, about, finding, result, sent.by), text
    raise InputError("'action' is one of cancel, retry, signal and resolve.")


def _without_others(tx: Tx, user: User, found: views.View) -> views.View:
    """`why` also tells of things outside the run, which may be other owners'."""
    for one in found["fallbacks"]:
        if one["origin"] and not sees_run(tx, user, one["origin"]["run"]):
            one["origin"] = None
    return found | {
        "breakers": found["breakers"] if sees(user, None) else [],
        "next": found["next"] if sees(user, None) else [],
        "pages": [one for one in found["pages"] if sees(user, one["owner"])],
    }


def _show(
    request: Request,
    tx: Tx,
    analysis: RunAnalysis,
    first: int,
    status: int = 200,
    *,
    first_call: int = 0,
    call_state: str = "",
    loop: str | None = None,
    reply: int | None = None,
    **values: Any,
) -> Response:
    found = _without_others(tx, user_of(request), why(tx, analysis.history))
    run, steps = analysis.history.summary, analysis.state.steps
    found["queued"] = visible_wait(tx, user_of(request), run)
    # A loop's own steps are in its transcript, which links to their versions.
    versions = [
        one
        for one in analysis.history.versions
        if one.step not in steps or steps[one.step].node.role in (None, Role.AGENT)
    ]
    progress = [
        views.event(tx, entry)
        for entry in {
            entry.event.step: entry
            for entry in analysis.history.entries
            if isinstance(entry.event, Progress) and entry.event.step in analysis.state.jobs
        }.values()
    ]
    states = NodeStates(analysis, found)
    needs_worker = run.status in ACTIVE or (run.due is not None and run.due <= tx.now)
    return page(
        request,
        tx,
        "run",
        status,
        run=run,
        found=found,
        place=places.find(tx, run.id),
        has_ended=analysis.state.ended is not None,
        lacks_worker=needs_worker and not liveness.is_attended(tx, run),
        choices=choices_of(tx, analysis),
        timed_out=timed_out(analysis),
        giver_of=partial(giver_of, analysis),
        question_of=partial(inbox.id_of, analysis.id, "question"),
        progress=progress,
        transcripts=transcripts_page(transcripts(tx, analysis), loop, reply),
        chosen_loop={"loop": loop, "reply": reply},
        graph=run_graph_of(analysis, states),
        calls=calls_of(tx, analysis, states, first_call, call_state),
        timeline=timeline_of(analysis, tx.now),
        versions=[(one, analysis.place_of(one)) for one in versions[first : first + _VERSIONS]],
        previews={step["version"]: step["detail"] for step in found["steps"]},
        earlier=max(first - _VERSIONS, 0) if first else None,
        later=first + _VERSIONS if versions[first + _VERSIONS :] else None,
        total=len(versions),
        first=first,
        **values,
    )
