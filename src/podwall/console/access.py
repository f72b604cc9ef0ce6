"""Who a request is from: the console's token, a personal one, or the application's `identify`.

What that person may then do is for `permissions` to say.
"""

import hmac
import re
import time
from collections.abc import Awaitable, Callable

from fastapi import Request

from podwall.base.errors import InputError
from podwall.ledger import users
from podwall.ledger.sql import Tx
from podwall.ledger.users import User

Identify = Callable[[Request], str | User | Awaitable[str | User | None] | None]

# Whoever has the console's own token, or is on loopback where none is needed. They type a name.
UNNAMED = User("", "operator")
SESSION_SECONDS = 12 * 3600
_SHORTEST_TOKEN = 16


def cookie_name(request: Request, what: str) -> str:
    """A browser shares cookies between the ports of a host, so the name has the port in it."""
    port = re.search(r":([0-9]{1,5})$", request.headers.get("host", ""))
    return f"podwall_{what}_{port[1]}" if port else f"podwall_{what}"


def session_cookie(request: Request) -> str:
    return cookie_name(request, "session")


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
        self.needs_token = self.has_token  # as far as is known: see `look_for_users`

    def look_for_users(self, tx: Tx) -> None:
        """Another process may add the first user at any time. That is never taken back."""
        if users.were_added(tx):
            self.needs_token = True

    def user_of(self, tx: Tx, request: Request) -> User | None:
        """The holder of the request's token or session, if it is valid just now."""
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            return UNNAMED if self._is_token(given) else users.holder_of(tx, given.strip())
        session = request.cookies.get(session_cookie(request), "")
        if self._is_session(session):
            return UNNAMED
        return users.holder_of(tx, session, is_session=True)

    def still_admits(self, tx: Tx, request: Request) -> bool:
        """For a reply that takes long, such as a stream: its user may have been removed since."""
        if self.identify:
            return True
        if not self.needs_token:
            self.look_for_users(tx)
        return not self.needs_token or self.user_of(tx, request) is not None

    def session_for(self, token: str) -> str | None:
        """For the console's own token: a signed expiry time, which a new token voids."""
        until = str(int(time.time()) + SESSION_SECONDS)
        return self._signed(until) if self._is_token(token) else None

    def _is_token(self, given: str) -> bool:
        return self.has_token and hmac.compare_digest(given.strip().encode(), self._token)

    def _is_session(self, session: str) -> bool:
        until = session.partition(".")[0]
        is_signed = hmac.compare_digest(session.encode(), self._signed(until).encode())
        return self.has_token and is_signed and int(until) > time.time()

    def _signed(self, until: str) -> str:
        return f"{until}.{hmac.digest(self._token, f'session {until}'.encode(), 'sha256').hex()}"
