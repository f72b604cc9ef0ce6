"""The inbox: a list of what is open, beside one question or page."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from podwall.base.errors import InputError, NotFoundError
from podwall.console.calls import call_around
from podwall.console.forms import form_of, value_of
from podwall.console.pages.actions import Posted, act
from podwall.console.pages.choices import choices_of
from podwall.console.pages.runs import Name
from podwall.console.permissions import sees_run, visible_entry
from podwall.console.rendering import page, url
from podwall.console.site import site_of, user_of
from podwall.core.graph import Role
from podwall.core.state import Step
from podwall.investigate import views
from podwall.investigate.loop_tools import tools_of
from podwall.investigate.transcript import approval
from podwall.investigate.why import source
from podwall.ledger import history, inbox, payloads
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx

router = APIRouter()
Kind = Literal["", "question", "page"]

_ROWS = 25


@router.get("/inbox")
@router.get("/inbox/{item}")
def read_inbox(
    request: Request,
    item: str = "",
    owner: Name = "",
    kind: Kind = "",
    past: Name = "",
    about: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    if about is not None:
        return site_of(request).read(partial(_whole_value, request, item, about))
    return _show(request, item, owner, kind, past)


@router.post("/inbox/{item}")
async def act_on_item(request: Request, item: str, owner: Name = "", kind: Kind = "") -> Response:
    site = site_of(request)

    async def do(posted: Posted, by: str) -> str:
        if posted.get("action") == "dismiss":
            await site.runtime.dismiss(item, by=by)
            return url(request, "inbox", owner=owner, kind=kind)
        detail = await site.read_async(lambda tx: views.inbox_detail(tx, inbox.get(tx, item)))
        if detail["schema"] is None:
            raise InputError(f"{item} is a page, which takes no answer.")
        if posted.get("action") == "decide":
            await site.runtime.answer(item, _decision(posted, detail), by=by)
            return url(request, "inbox", item, owner=owner, kind=kind)
        answer = value_of(form_of(detail["schema"], "Answer"), posted)
        run = (await site.runtime.answer(item, answer, by=by)).id
        if await site.read_async(lambda tx: sees_run(tx, user_of(request), run)):
            return url(request, "runs", run)
        return url(request, "inbox", item, owner=owner, kind=kind)

    return await act(request, do, partial(_show, request, item, owner, kind, ""))


def _whole_value(request: Request, item: str, index: int, tx: Tx) -> Response:
    """Whoever is asked needs all of a value, even if its run is not theirs to read."""
    values = visible_entry(tx, user_of(request), item).about
    if index >= len(values):
        raise NotFoundError(f"The entry {item} shows no value {index}.")
    return JSONResponse(payloads.shown(tx, values[index]))


def _decision(posted: Posted, question: views.View) -> dict[str, Any]:
    if question["tool"] is None:
        raise InputError(f"{question['id']} does not ask to approve a tool call.")
    if posted.get("verdict") not in ("approve", "refuse"):
        raise InputError("'verdict' is approve or refuse.")
    return {"approved": posted["verdict"] == "approve", "note": posted.get("note", "").strip()}


def _show(
    request: Request, item: str, owner: str, kind: Kind, past: str, status: int = 200, **values: Any
) -> Response:
    def show(tx: Tx) -> Response:
        user = user_of(request)
        last = visible_entry(tx, user, past) if past else None
        items = inbox.open_items(
            tx,
            owner=owner or None,
            owners=user.owners,
            kind=kind or None,
            past=last,
            limit=_ROWS + 1,
        )
        opened = visible_entry(tx, user, item) if item else next(iter(items), None)
        listed = items[:_ROWS]
        if opened and opened.opened and opened not in listed:  # a link may lead past this page
            listed.append(opened)
        return page(
            request,
            tx,
            "inbox",
            status,
            items=listed,
            later=items[-2].id if items[_ROWS:] else None,
            chosen={"owner": owner, "kind": kind},
            past=past,
            item=opened,
            **(_detail(tx, opened) if opened else {}),
            **values,
        )

    return site_of(request).read(show)


def _detail(tx: Tx, item: inbox.Item) -> dict[str, Any]:
    if item.run is None:
        return dict.fromkeys(("run", "about", "form", "answered_by")) | {"debates": []}
    analysis, schema = (
        RunAnalysis(history.load(tx, item.run)),
        views.inbox_detail(tx, item)["schema"],
    )
    answer = analysis.answers.get(item.subject)
    step = analysis.state.steps.get(item.subject) if item.kind == "question" else None
    is_approval = step is not None and step.node.role is Role.APPROVAL
    return (_approval(tx, analysis, step) if step and is_approval else {}) | {
        "run": analysis.history.summary,
        "about": [source(tx, analysis, value) for value in item.about],
        "form": None if schema is None else form_of(schema, "Answer"),
        "answered_by": answer.actor if answer and answer.seq not in analysis.refused else None,
        "choices": choices_of(tx, analysis.history)
        if item.kind == "page" and item.opened
        else None,
        "debates": [step for step in analysis.state.debates if item.subject == f"pod:{step}"],
    }


def _approval(tx: Tx, analysis: RunAnalysis, step: Step) -> dict[str, Any]:
    call, graph = call_around(analysis, step.id), analysis.history.graph
    assert call is not None
    tools = tools_of(graph, call.step.node)
    # The approval that an agent itself requires has no owner, and may be for any of its tools.
    blocks = [one.block for one in tools if one.approval and one.approval.id == step.node.id]
    nodes = [node for block in blocks if step.node.owner for node in graph.within(block)]
    undoing = None
    if any(node.irreversible for node in nodes):
        undoing = "Once it is made, this call cannot be undone."
    elif nodes and all(node.compensation for node in nodes):
        undoing = "If the run fails later, this call is undone."
    return {
        "approval": approval(tx, analysis, step),
        "loop_step": call.step.id,
        "loop_name": call.step.node.stage,
        "undoing": undoing,
    }
