"""Middleware that authenticates every request, and adds security headers to every response."""

import inspect
from ipaddress import ip_address

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from podwall.console.access import Access, Identify
from podwall.console.parameters import warning_of_ignored
from podwall.console.rendering import refusal, sign_in_page, wants_json
from podwall.console.site import path_of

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
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        request = Request(scope)

        async def send_protected(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers["cache-control"] = "no-cache" if _is_asset(request) else "no-store"
                if wants_json(request) and (warning := warning_of_ignored(request)):
                    headers["warning"] = f'299 podwall "{warning}"'
            await send(message)

        await (await self._refusal(request) or self._app)(scope, receive, send_protected)

    async def _refusal(self, request: Request) -> Response | None:
        access = self._access
        if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
            return refusal(request, 403, "A page of another origin cannot act here.")
        if _is_asset(request):
            return None
        if not (access.has_token or access.identify):
            if _is_local(request):
                return None
            return refusal(request, 403, "Without a token, podwall answers only on loopback.")
        if path_of(request) in ("/health", "/sign-in"):
            return None
        if access.identify:
            return await _identify_or_refuse(access.identify, request)
        if access.admits(request):
            return None
        if wants_json(request):
            message = "Send the token in the header 'Authorization: Bearer TOKEN'."
            return refusal(request, 401, message, {"www-authenticate": "Bearer"})
        return sign_in_page(request)


async def _identify_or_refuse(identify: Identify, request: Request) -> Response | None:
    try:
        found = await run_in_threadpool(identify, request)
        name = await found if inspect.isawaitable(found) else found
    except HTTPException as error:  # the app's handlers do not reach a middleware
        return refusal(request, error.status_code, error.detail, error.headers)
    if not name:
        return refusal(request, 401, "You are not signed in.")
    if not isinstance(name, str):  # such as a redirect, which was meant to keep a stranger out
        raise TypeError(f"`identify` must give a name or None, not a {type(name).__name__}.")
    request.scope["podwall.user"] = name
    return None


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
