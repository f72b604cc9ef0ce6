"""Putting the app together, and turning errors into responses."""

from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from podwall.base.errors import PodwallError, QueueFullError
from podwall.base.shell import on_ledger
from podwall.console import api, openapi
from podwall.console.access import Access, Identify
from podwall.console.guard import Guard
from podwall.console.pages import (
    breakers,
    conversation,
    costs,
    inbox,
    pods,
    queues,
    run,
    runs,
    sign_in,
    traces,
)
from podwall.console.permissions import authorize
from podwall.console.rendering import refusal, status_of
from podwall.console.shapes import Health
from podwall.console.site import Site, site_of
from podwall.ledger import runs as stored_runs
from podwall.runtime import Runtime


def create_app(
    runtime: Runtime, *, token: str | None = None, identify: Identify | None = None
) -> FastAPI:
    """A FastAPI app with the console, and under /api the JSON API.

    Once the ledger has had a user (`podwall users add`), each caller needs a token. Until then, and
    without `token` or `identify`, it answers only requests on loopback.

    Args:
        runtime: The API starts runs of what it serves. The app neither opens nor closes it.
        token: A secret of at least 16 characters, whose holder may do everything. With it, each
            caller needs a token. It cannot be combined with `identify`. Default: none.
        identify: A function of the request that returns its `User`, or a name for someone who may
            do everything, or None to refuse it. It may be async. The ledger records that name for
            what the user does, and its own users then count for nothing. Default: none.
    """
    return whole_app(runtime, Access(token, identify))


def whole_app(runtime: Runtime, access: Access) -> FastAPI:
    app = console_app(runtime, access)
    app.include_router(api.router)
    openapi.add_to(app)
    return app


def console_app(runtime: Runtime, access: Access) -> FastAPI:
    app = FastAPI(
        openapi_url=None,  # FastAPI's own documentation pages load their scripts from other hosts
        generate_unique_id_function=lambda route: route.name,
        dependencies=[Depends(authorize)],
    )
    app.state.site = Site(runtime, access)
    app.add_middleware(Guard)
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.add_api_route("/health", health, response_model=Health, responses={503: {"model": Health}})
    app.add_api_route("/health", health, methods=["HEAD"], include_in_schema=False)
    for page in (runs, run, conversation, inbox, queues, breakers, pods, costs, traces, sign_in):
        app.include_router(page.router, include_in_schema=False)
    for kind in (PodwallError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refuse)
    return app


def health(request: Request) -> Response:
    """Whether the ledger can be read. It needs no token."""
    try:
        site_of(request).read(lambda tx: stored_runs.find(tx, ""))
    except PodwallError:
        return JSONResponse({"status": "unavailable"}, 503)
    return JSONResponse({"status": "ok"})


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return await refusal(request, error.status_code, error.detail, error.headers)
    if isinstance(error, RequestValidationError):
        clauses = (f"{one['loc'][0]} '{one['loc'][-1]}': {one['msg']}" for one in error.errors())
        return await refusal(request, 422, f"The request is refused: {'; '.join(clauses)}.")
    message = on_ledger(str(error), site_of(request).ledger_location)
    headers = {"retry-after": "1"} if isinstance(error, QueueFullError) else None
    return await refusal(request, status_of(error), message, headers)
