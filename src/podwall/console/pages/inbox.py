"""The inbox: a list of what is open, beside one question or page."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import JSONResponse

from podwall.base.errors import ConflictError, InputError, NotFoundError
from podwall.console.calls import call_around
from podwall.console.forms import form_for
from podwall.console.notices import Done
from podwall.console.origins import timed_out
from podwall.console.pages.actions import Sent, act
from podwall.console.pages.choices import choices_of, value_form
from podwall.console.pages.runs import Name
from podwall.console.permissions import sees, visible_entry
from podwall.console.rendering import page, url
from podwall.console.rivals import make_once
from podwall.console.site import Site, site_of, user_of
from podwall.core.events import Answered
from podwall.core.graph import Node, Role
from podwall.core.state import Step
from podwall.investigate.loop_tools import tools_of
from podwall.investigate.transcript import approval
from podwall.investigate.why import source
from podwall.ledger import history, inbox, payloads
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx
from podwall.work.outside_values import as_json

router = APIRouter()
Kind = Literal["", "question", "page"]
Order = Literal["", "newest", "oldest"]

_ROWS = 25


@router.get("/inbox")
@router.get("/inbox/{item}")
def read_inbox(
    request: Request,
    item: str = "",
    owner: Name = "",
    kind: Kind = "",
    order: Order = "",
    past: Name = "",
    about: Annotated[int | None, Query(ge=0)] = None,
) -> Response:
    if about is not None:
        return site_of(request).read(partial(_whole_value, request, item.strip(), about))
    return _show(request, item.strip(), owner, kind, order, past)


@router.post("/inbox/{item}")
async def act_on_item(
    request: Request, item: str, owner: Name = "", kind: Kind = "", order: Order = ""
) -> Response:
    site, item = site_of(request), item.strip()
    chosen = {"owner": owner, "kind": kind, "order": order}
    listing, own = url(request, "inbox", **chosen), url(request, "inbox", item, **chosen)

    async def do(sent: Sent) -> Done:
        if sent.action == "dismiss":
            await _dismiss(site, item, sent.by)
            return Done(listing, "You have dismissed the page.", "Read it again", own)
        entry = await site.read_async(lambda tx: inbox.get(tx, item))
        if entry.kind != "question" or (run_id := entry.run) is None:
            raise InputError(f"{item} is a page, which takes no answer.")
        run = await site.read_async(lambda tx: history.load(tx, run_id))
        node, address = run.graph.node_of(entry.subject), own
        if sent.action == "decide":
            value = _decision(sent, node)
            text = f"You have {'approved' if value['approved'] else 'refused'} the call."
        else:
            value = sent.value(form_for(run.graph, node, "Answer"))
            text = "Your answer is recorded."
            if sees(user_of(request), run.summary.owner):
                address = url(request, "runs", run_id)
        answered = Answered(entry.subject, as_json(value, "The answer").digest)
        by = sent.by
        await make_once(site, run, answered, lambda to: to.answer(item, value, by), by, sent.seen)
        return Done(address, text, "Go on to the inbox", listing)

    return await act(request, do, partial(_show, request, item, owner, kind, order, ""))


async def _dismiss(site: Site, item: str, by: str) -> None:
    try:
        await site.runtime.dismiss(item, by=by)
    except ConflictError:
        if (await site.read_async(lambda tx: inbox.get(tx, item))).closed_by != by:
            raise


def _whole_value(request: Request, item: str, index: int, tx: Tx) -> Response:
    """Whoever is asked needs all of a value, even if its run is not theirs to read."""
    values = visible_entry(tx, user_of(request), item).about
    if index >= len(values):
        raise NotFoundError(f"The entry {item} shows no value {index}.")
    return JSONResponse(payloads.shown(tx, values[index]))


def _decision(sent: Sent, node: Node) -> dict[str, Any]:
    verdict, note = sent.posted.get("verdict"), sent.posted.get("note", "").strip()
    sent.typed = [("Note", note)] if note else []
    if node.role is not Role.APPROVAL:
        raise InputError("This question does not ask to approve a tool call.")
    if verdict not in ("approve", "refuse"):
        raise InputError("'verdict' is approve or refuse.")
    return {"approved": verdict == "approve", "note": note}


def _show(
    request: Request,
    item: str,
    owner: str,
    kind: Kind,
    order: Order,
    past: str,
    status: int = 200,
    **values: Any,
) -> Response:
    def show(tx: Tx) -> Response:
        user = user_of(request)
        find = partial(inbox.open_items, tx, owner=owner or None, owners=user.owners)
        # Of pages the latest is looked for, while questions are answered in their turn.
        has_pages = kind != "question" and find(kind="page", limit=1)
        used = order or ("newest" if has_pages else "oldest")
        last = visible_entry(tx, user, past) if past else None
        items = find(kind=kind or None, past=last, newest_first=used == "newest", limit=_ROWS + 1)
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
            chosen={"owner": owner, "kind": kind, "order": used if past else order},
            order=used,
            past=past,
            item=opened,
            **(_detail(tx, opened) if opened else {}),
            **values,
        )

    return site_of(request).read(show)


def _detail(tx: Tx, item: inbox.Item) -> dict[str, Any]:
    found: dict[str, Any] = dict.fromkeys(("run", "about", "form", "answered_by", "timed_out"))
    if item.run is None:
        return found | {"debates": []}
    analysis = RunAnalysis(history.load(tx, item.run))
    found |= {
        "run": analysis.history.summary,
        "about": [source(tx, analysis, value) for value in item.about],
        "debates": [step for step in analysis.state.debates if item.subject == f"pod:{step}"],
    }
    if item.kind == "page":
        return found | {"choices": choices_of(tx, analysis) if item.opened else None}
    step, answer = analysis.state.steps.get(item.subject), analysis.answers.get(item.subject)
    if step is None:
        return found
    return found | {
        "form": value_form(tx, analysis, step.node, Answered(step.id, ""), "Answer"),
        "answered_by": answer.actor if answer and answer.seq not in analysis.refused else None,
        "timed_out": timed_out(analysis).get(step.id),
        **(_approval(tx, analysis, step) if step.node.role is Role.APPROVAL else {}),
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
