"""Middleware that authenticates every request, and adds security headers to every response."""

import inspect
from functools import partial
from ipaddress import ip_address

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from podwall.base.errors import PodwallError
from podwall.console.access import UNNAMED, Identify
from podwall.console.parameters import warning_of_ignored
from podwall.console.rendering import refusal, sign_in_page, wants_json
from podwall.console.site import path_of, site_of
from podwall.ledger.sql import Tx
from podwall.ledger.users import User

_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Guard:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope, receive)

        async def send_protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if _is_asset(request) else "no-store"
                if wants_json(request) and (warning := warning_of_ignored(request)):
                    headers["warning"] = f'299 podwall "{warning}"'
            await send(message)

        await (await _refusal(request) or self._app)(scope, receive, send_protected)


async def _refusal(request: Request) -> Response | None:
    if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
        return await refusal(request, 403, "A page of another origin cannot act here.")
    if _is_asset(request):
        return None
    site = site_of(request)
    access, is_public = site.access, path_of(request) in ("/health", "/sign-in")
    try:
        if access.identify:
            user = None if is_public else await _identified(access.identify, request)
        elif is_public and access.needs_token:
            user = None
        else:
            user = await site.read_async(partial(_token_holder, request))
    except HTTPException as error:  # the app's handlers do not reach a middleware
        return await refusal(request, error.status_code, error.detail, error.headers)
    except PodwallError as error:
        if access.identify:
            raise
        if path_of(request) == "/health":
            return None
        is_known = _is_local(request) and not access.needs_token
        return await refusal(
            request, 503, str(error) if is_known else "The ledger cannot be reached."
        )
    if user or is_public:
        request.scope["podwall.user"] = user
        return None
    if access.identify:
        return await refusal(request, 401, "You are not signed in.")
    if wants_json(request):
        message = "Send the token in the header 'Authorization: Bearer TOKEN'."
        return await refusal(request, 401, message, {"www-authenticate": "Bearer"})
    return await sign_in_page(request)


def _token_holder(request: Request, tx: Tx) -> User | None:
    access = site_of(request).access
    if not access.needs_token:
        access.look_for_users(tx)
    if access.needs_token:
        return access.user_of(tx, request)
    if not _is_local(request):
        raise HTTPException(403, "Without a token, podwall answers only on loopback.")
    return UNNAMED


async def _identified(identify: Identify, request: Request) -> User | None:
    found = await run_in_threadpool(identify, request)
    user = await found if inspect.isawaitable(found) else found
    if isinstance(user, User):
        return user if user.name else None
    if user and not isinstance(user, str):  # such as a redirect, meant to keep a stranger out
        raise TypeError(
            f"`identify` must give a User, a name or None, not a {type(user).__name__}."
        )
    return User(user, "operator") if user else None


def _is_asset(request: Request) -> bool:
    return path_of(request).startswith("/static/")


def _is_local(request: Request) -> bool:
    """Checks Host too, against DNS rebinding: a foreign name can resolve to 127.0.0.1."""
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name) and request.client is not None and is_loopback(request.client.host)


def _is_from_another_site(request: Request) -> bool:
    """A browser sends one of these headers with every POST, and no page can forge either."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
