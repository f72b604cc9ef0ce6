"""Who may use the console: the token, browsers' sessions, and the application's own `identify`."""

import hmac
import time
from collections.abc import Awaitable, Callable

from fastapi import Request

from podwall.base.errors import InputError

Identify = Callable[[Request], str | Awaitable[str | None] | None]

SESSION_COOKIE = "podwall_session"
SESSION_SECONDS = 12 * 3600
_SHORTEST_TOKEN = 16


class Access:
    def __init__(self, token: str | None = None, identify: Identify | None = None) -> None:
        if token is not None and identify is not None:
            raise InputError("Give the console a token or `identify`, not both.")
        if token is not None and not (
            len(token) >= _SHORTEST_TOKEN and all("!" <= character <= "~" for character in token)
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
        """A signed expiry time, kept by a browser instead of the token. A new token voids it."""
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
