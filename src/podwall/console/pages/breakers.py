"""The breakers, each with its latest transitions."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from podwall.console.pages.actions import Posted, act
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
    async def do(posted: Posted, by: str) -> str:
        await site_of(request).write(
            partial(breakers.reset, name=posted.get("about", ""), actor=by)
        )
        return url(request, "breakers")

    return await act(request, do, partial(_show, request))


def _show(request: Request, status: int = 200, **values: Any) -> Response:
    def show(tx: Tx) -> Response:
        found = [
            views.breaker(name, circuit)
            | {"changes": list(map(views.breaker_change, breakers.changes(tx, name, _CHANGES)))}
            for name, circuit in breakers.circuits(tx).items()
        ]
        found.sort(key=lambda breaker: breaker["state"] == "closed")
        return page(request, tx, "breakers", status, breakers=found, **values)

    return site_of(request).read(show)
