"""The inbox: a list of what is open, beside one question or page."""

from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from podwall.base.errors import InputError
from podwall.console.forms import form_of, value_of
from podwall.console.pages.actions import Posted, act
from podwall.console.pages.choices import choices_of
from podwall.console.pages.runs import Name
from podwall.console.rendering import page, url
from podwall.console.site import site_of
from podwall.core.events import Answered
from podwall.investigate import views
from podwall.investigate.why import source
from podwall.ledger import history, inbox
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx

router = APIRouter()
Kind = Literal["", "question", "page"]

_ROWS = 25


@router.get("/inbox")
@router.get("/inbox/{item}")
def read_inbox(
    request: Request, item: str = "", owner: Name = "", kind: Kind = "", past: Name = ""
) -> Response:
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
        answer = value_of(form_of(detail["schema"], "Answer"), posted)
        return url(request, "runs", (await site.runtime.answer(item, answer, by=by)).id)

    return await act(request, do, partial(_show, request, item, owner, kind, ""))


def _show(
    request: Request, item: str, owner: str, kind: Kind, past: str, status: int = 200, **values: Any
) -> Response:
    def show(tx: Tx) -> Response:
        last = inbox.get(tx, past) if past else None
        items = inbox.open_items(
            tx, owner=owner or None, kind=kind or None, past=last, limit=_ROWS + 1
        )
        opened = inbox.get(tx, item) if item else next(iter(items), None)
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
    answers = (
        entry.actor
        for entry in reversed(analysis.history.entries)
        if isinstance(entry.event, Answered) and entry.event.step == item.subject
        if entry.seq not in analysis.refused
    )
    return {
        "run": analysis.history.summary,
        "about": [source(tx, analysis, value) for value in item.about],
        "form": None if schema is None else form_of(schema, "Answer"),
        "answered_by": next(answers, None),
        "choices": choices_of(tx, analysis.history)
        if item.kind == "page" and item.opened
        else None,
        "debates": [step for step in analysis.state.debates if item.subject == f"pod:{step}"],
    }
