"""What became of published events, and the dead letters among them."""

from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import ConflictError, InputError, NotFoundError
from podwall.choreography.rules import DeliveryState, run_id_of
from podwall.console.notices import Done
from podwall.console.pages.actions import Sent, act
from podwall.console.pages.runs import Name
from podwall.console.rendering import page, url
from podwall.console.site import site_of
from podwall.investigate import traces
from podwall.ledger import history, runs
from podwall.ledger.bus import messages
from podwall.ledger.bus.messages import Delivery
from podwall.ledger.bus.routing import Bus
from podwall.ledger.sql import Tx

router = APIRouter()
First = Annotated[int, Query(ge=0, le=10**6)]

_ROWS, _DEAD_LETTERS = 25, 10
_ACTIONS = {"redeliver": Bus.redeliver, "discard": Bus.discard}


@router.get("/traces")
@router.get("/traces/{name:path}")
def read_traces(
    request: Request,
    name: str = "",
    id: str = "",
    state: Literal["", "dead", "pending", "discarded"] = "",
    past: Name = "",
) -> Response:
    def show(tx: Tx) -> Response:
        if given := name or id.strip():
            try:
                trace = traces.trace(tx, given)
            except NotFoundError:  # a pasted id may have picked up spaces
                trace = traces.trace(tx, given.strip())
            return page(request, tx, "trace", trace=trace)
        only = DeliveryState(state) if state else None
        found = traces.latest(tx, _ROWS + 1, state=only, past=past)
        older = found[-2]["id"] if found[_ROWS:] else None
        values = {"events": found[:_ROWS], "older": older, "state": state, "past": past}
        return page(request, tx, "traces", **values)

    return site_of(request).read(show)


@router.get("/dead-letters")
def list_dead_letters(
    request: Request, subscriber: Name = "", first: First = 0, id: str = ""
) -> Response:
    return _show(request, subscriber, first, id)


@router.post("/dead-letters")
async def act_on_dead_letter(
    request: Request, subscriber: Name = "", first: First = 0, id: str = ""
) -> Response:
    site = site_of(request)
    here = url(request, "dead-letters", subscriber=subscriber, first=first or None)

    async def do(sent: Sent) -> Done:
        if (action := _ACTIONS.get(sent.action)) is None:
            raise InputError("'action' is redeliver or discard.")
        try:
            delivery = await site.on_bus(lambda bus: action(bus, sent.about, sent.seen), sent.by)
        except ConflictError:
            delivery, rival = await site.read_async(partial(_first_since, sent))
            if rival is None:
                raise
            if rival != (sent.by, sent.action):
                deed = f"{rival[0]} {rival[1]}ed this dead letter"
                raise ConflictError(f"{deed} before you did this.") from None
        if sent.action == "redeliver" and delivery.run:
            text = f"The event is delivered to {delivery.subscriber} again."
            return Done(here, text, "Open its new run", url(request, "runs", delivery.run))
        trace = url(request, "traces", delivery.correlation)
        text = f"The dead letter is {sent.action}ed."
        if delivery.state is DeliveryState.DEAD:  # before a run could start
            text = "It was redelivered, but is a dead letter again."
        return Done(here, text, "Open its trace", trace)

    return await act(request, do, partial(_show, request, subscriber, first, id))


def _first_since(sent: Sent, tx: Tx) -> tuple[Delivery, tuple[str, str] | None]:
    """The delivery, and who did what to it first after the form was drawn."""
    delivery = messages.get_delivery(tx, sent.about)
    if sent.seen is None:
        return delivery, None
    run = run_id_of(delivery.event, delivery.subscriber, sent.seen + 1)
    if runs.find(tx, run):
        return delivery, (history.entries(tx, run)[0].actor, "redeliver")
    return delivery, (delivery.discarded_by, "discard") if delivery.discarded_by else None


def _show(
    request: Request, subscriber: str, first: int, only: str, status: int = 200, **values: Any
) -> Response:
    def show(tx: Tx) -> Response:
        end = first + _DEAD_LETTERS
        dead = messages.dead(tx, subscriber=subscriber or None, limit=end + 1)
        if only:
            chosen = messages.get_delivery(tx, only)
            dead = [chosen] if chosen.state is DeliveryState.DEAD else []
        values.update(
            dead_letters=[traces.dead_letter(tx, one) for one in dead[first:end]],
            subscriber=subscriber,
            only=only,
            first=first,
            later=end if dead[end:] else None,
        )
        return page(request, tx, "dead_letters", status, **values)

    return site_of(request).read(show)
