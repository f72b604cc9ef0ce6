"""Who gets in. Every request passes here, and every response gets its protective headers."""

import hmac
import inspect
import time
from collections.abc import Awaitable, Callable
from ipaddress import ip_address

from fastapi import Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from podwall.console.parameters import warning_of_ignored
from podwall.console.rendering import is_for_programs, refusal, sign_in_page
from podwall.console.site import path_of
from podwall.core.errors import InputError

Identify = Callable[[Request], str | Awaitable[str | None] | None]

SESSION_COOKIE = "podwall_session"
SESSION_SECONDS = 12 * 3600
_SHORTEST_TOKEN = 16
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


class Gate:
    def __init__(self, token: str | None = None, identify: Identify | None = None) -> None:
        if token is not None and identify is not None:
            raise InputError("Give the console a token or `identify`, not both.")
        if token is not None and not (
            len(token) >= _SHORTEST_TOKEN and all("!" <= letter <= "~" for letter in token)
        ):
            raise InputError(
                f"A token has at least {_SHORTEST_TOKEN} ASCII characters, and no space. "
                "Make one: python -c 'import secrets; print(secrets.token_urlsafe())'"
            )
        self._token, self.identify = (token or "").encode(), identify
        self.has_token = token is not None

    def is_token(self, given: str) -> bool:
        return self.has_token and hmac.compare_digest(given.strip().encode(), self._token)

    def new_session(self) -> str:
        """A browser keeps this and not the token. It expires, and a new token voids it."""
        return self._signed(str(int(time.time()) + SESSION_SECONDS))

    def admits(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return self.is_token(given)
        session = request.cookies.get(SESSION_COOKIE, "")
        until = session.partition(".")[0]
        is_ours = hmac.compare_digest(session.encode(), self._signed(until).encode())
        return is_ours and int(until) > time.time()

    def _signed(self, until: str) -> str:
        return f"{until}.{hmac.digest(self._token, f'session {until}'.encode(), 'sha256').hex()}"


class Guard:
    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self._app, self._gate = app, gate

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
                if is_for_programs(request) and (warning := warning_of_ignored(request)):
                    headers["warning"] = f'299 podwall "{warning}"'
            await send(message)

        await (await self._objection(request) or self._app)(scope, receive, send_protected)

    async def _objection(self, request: Request) -> Response | None:
        gate = self._gate
        if request.method not in ("GET", "HEAD") and _is_from_another_site(request):
            return refusal(request, 403, "A page of another origin cannot act here.")
        if _is_asset(request):
            return None
        if not (gate.has_token or gate.identify):
            if _is_local(request):
                return None
            return refusal(request, 403, "Without a token, podwall answers only on loopback.")
        if path_of(request) in ("/health", "/sign-in"):
            return None
        if gate.identify:
            return await _objection_of(gate.identify, request)
        if gate.admits(request):
            return None
        if is_for_programs(request):
            message = "Send the token in the header 'Authorization: Bearer TOKEN'."
            return refusal(request, 401, message, {"www-authenticate": "Bearer"})
        return sign_in_page(request)


async def _objection_of(identify: Identify, request: Request) -> Response | None:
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
    """By its Host too, since a foreign page can have its own name resolve to 127.0.0.1."""
    host = request.headers.get("host", "")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name) and request.client is not None and is_loopback(request.client.host)


def _is_from_another_site(request: Request) -> bool:
    """A browser sends one of these headers with every POST, and no page can forge either."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")
