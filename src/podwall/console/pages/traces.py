"""What became of published events, and the dead letters among them."""

from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import InputError
from podwall.console.pages.actions import Posted, act
from podwall.console.pages.runs import Name
from podwall.console.rendering import page, url
from podwall.console.site import site_of
from podwall.investigate import traces
from podwall.ledger.bus import messages
from podwall.ledger.bus.routing import Bus
from podwall.ledger.sql import Tx

router = APIRouter()
First = Annotated[int, Query(ge=0, le=10**6)]

_ROWS, _DEAD_LETTERS = 25, 10
_ACTIONS = {"redeliver": Bus.redeliver, "discard": Bus.discard}


@router.get("/traces")
@router.get("/traces/{name:path}")
def read_traces(request: Request, name: str = "", id: str = "") -> Response:
    def show(tx: Tx) -> Response:
        if given := name or id.strip():
            return page(request, tx, "trace", trace=traces.trace(tx, given))
        return page(request, tx, "traces", events=traces.latest(tx, _ROWS))

    return site_of(request).read(show)


@router.get("/dead-letters")
def list_dead_letters(request: Request, subscriber: Name = "", first: First = 0) -> Response:
    return _show(request, subscriber, first)


@router.post("/dead-letters")
async def act_on_dead_letter(request: Request, subscriber: Name = "", first: First = 0) -> Response:
    async def do(posted: Posted, by: str) -> str:
        if (action := _ACTIONS.get(posted.get("action", ""))) is None:
            raise InputError("'action' is redeliver or discard.")
        await site_of(request).on_bus(lambda bus: action(bus, posted.get("about", "")), by)
        return url(request, "dead-letters", subscriber=subscriber, first=first or None)

    return await act(request, do, partial(_show, request, subscriber, first))


def _show(
    request: Request, subscriber: str, first: int, status: int = 200, **values: Any
) -> Response:
    def show(tx: Tx) -> Response:
        end = first + _DEAD_LETTERS
        dead = messages.dead(tx, subscriber=subscriber or None, limit=end + 1)
        values.update(
            dead_letters=[traces.dead_letter(tx, one) for one in dead[first:end]],
            subscriber=subscriber,
            first=first,
            later=end if dead[end:] else None,
        )
        return page(request, tx, "dead_letters", status, **values)

    return site_of(request).read(show)
