"""The breakers, each with its latest transitions."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from podwall.base.errors import ConflictError
from podwall.console.notices import Done
from podwall.console.pages.actions import Sent, act
from podwall.console.rendering import page, url
from podwall.console.site import site_of
from podwall.investigate import views
from podwall.ledger import breakers
from podwall.ledger.sql import Tx

router = APIRouter()

_CHANGES = 8


@router.get("/breakers")
def list_breakers(request: Request) -> Response:
    return _show(request)


@router.post("/breakers")
async def reset_breaker(request: Request) -> Response:
    async def do(sent: Sent) -> Done:
        reset = partial(breakers.reset, name=sent.about, actor=sent.by, seen=sent.seen)
        first = await site_of(request).write(reset)
        if first and (first.run or first.actor != sent.by):
            who = f"A call in run '{first.run}'" if first.run else first.actor
            raise ConflictError(f"{who} closed the breaker '{sent.about}' before you did this.")
        return Done(url(request, "breakers"), f"You have closed the breaker '{sent.about}'.")

    return await act(request, do, partial(_show, request))


def _show(request: Request, status: int = 200, **values: Any) -> Response:
    def show(tx: Tx) -> Response:
        found = [
            views.breaker(name, circuit)
            | {"generation": circuit.generation}
            | {"changes": list(map(views.breaker_change, breakers.changes(tx, name, _CHANGES)))}
            for name, circuit in breakers.circuits(tx).items()
        ]
        found.sort(key=lambda breaker: breaker["state"] == "closed")
        return page(request, tx, "breakers", status, breakers=found, **values)

    return site_of(request).read(show)
