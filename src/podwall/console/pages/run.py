"""One run: why it is as it is, its graph, its attempts and its versions, and acting on it."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import ConflictError, InputError
from podwall.console.calls import arguments_at, calls_of
from podwall.console.forms import value_of
from podwall.console.pages.actions import Posted, act
from podwall.console.pages.choices import choices_of, form_for, signal_forms
from podwall.console.pages.debate import show_debate
from podwall.console.pages.version import show_version
from podwall.console.permissions import run_of, sees, sees_run
from podwall.console.rendering import page, url
from podwall.console.run_graph import NodeStates, run_graph_of
from podwall.console.site import site_of, user_of
from podwall.console.timeline import timeline_of
from podwall.console.transcripts import transcripts_page
from podwall.core.events import Finding, Progress
from podwall.core.graph import Role
from podwall.core.values import ACTIVE
from podwall.investigate import views
from podwall.investigate.transcript import transcripts
from podwall.investigate.why import why
from podwall.ledger import history, inbox, liveness
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx
from podwall.ledger.users import User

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

    async def do(posted: Posted, by: str) -> str:
        match posted.get("action"):
            case "cancel":
                await site.runtime.cancel(run, by=by)
            case "retry":
                await site.runtime.retry(run, by=by)
            case "signal" | "resolve":
                await _signal_or_resolve(request, run, posted, by)
            case _:
                raise InputError("'action' is one of cancel, retry, signal and resolve.")
        return url(request, "runs", run)

    def show(status: int, **values: Any) -> Response:
        return site.read(
            lambda tx: _show(request, tx, RunAnalysis(history.load(tx, run)), 0, status, **values)
        )

    return await act(request, do, show)


async def _signal_or_resolve(request: Request, run: str, posted: Posted, by: str) -> None:
    site, about = site_of(request), posted.get("about", "")
    state = await site.read_async(lambda tx: history.load(tx, run).state)
    if posted["action"] == "signal":
        if (form := signal_forms(state).get(about)) is None:
            raise ConflictError(f"Run '{run}' is not waiting for the signal {about!r:.80}.")
        await site.runtime.signal(run, about, value_of(form, posted), by=by)
        return
    resolve, finding = partial(site.runtime.resolve, run, about, by=by), posted.get("finding")
    if finding == Finding.RESULT and about in state.blockers:
        form = form_for(state.graph, state.blockers[about].step.node, "Result")
        await resolve(result=value_of(form, posted))
    elif finding == Finding.RESULT:
        raise ConflictError(f"Run '{run}' is not stuck at {about!r:.80}.")
    else:
        await resolve(
            not_done=finding == Finding.NOT_DONE,
            undone=finding == Finding.UNDONE,
            keep=finding == Finding.KEEP,
        )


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
        has_ended=analysis.state.ended is not None,
        lacks_worker=needs_worker and not liveness.is_attended(tx, run),
        choices=choices_of(tx, analysis.history),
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
