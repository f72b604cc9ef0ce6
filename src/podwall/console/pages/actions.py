"""What every form does: it names who acts, says what happened, and never loses what was typed."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from podwall.base.errors import ConflictError, InputError, PodwallError
from podwall.console import notices
from podwall.console.bodies import form_body
from podwall.console.form_values import Field, typed_in, value_of
from podwall.console.notices import Done
from podwall.console.rendering import NAME_COOKIE, status_of, url
from podwall.console.site import user_of
from podwall.work.runs.requests import check_person

_YEAR = 365 * 86_400
# Their forms ask for a name, but a client may post without one, and is then recorded as _NOBODY.
_NAME_IS_OPTIONAL = ("dismiss", "discard")
_NOBODY = "console"


class Sent:
    """A form as it was posted."""

    def __init__(self, posted: dict[str, str], user: str) -> None:
        self.posted, self.name = posted, user or posted.get("by", "").strip()
        self.action, self.about = posted.get("action", ""), posted.get("about", "")
        # Signing in held it up. It is only drawn again, since someone else may have signed in.
        self.is_held = "unsent" in posted
        self.is_in_doubt = False  # the ledger failed, perhaps after it had committed
        # By label. If the page that comes back no longer has the form, it shows these instead.
        self.typed: list[tuple[str, str]] = []

    @property
    def by(self) -> str:
        """Every action needs this, so none gets past it if the form may not be sent."""
        if self.is_held:
            raise InputError("The form has not been sent yet.")
        if not self.name and self.action not in _NAME_IS_OPTIONAL:
            raise InputError("Give your name, which the ledger keeps.")
        return check_person(self.name or _NOBODY, "Your name")

    @property
    def seen(self) -> int | None:
        """How far the thing had come when the form was drawn. A script may leave it out."""
        if (seen := self.posted.get("seen")) is None:
            return None
        if not (seen.isascii() and seen.isdecimal() and len(seen) < 13):
            raise InputError(f"'seen' is a number that the page gives, not {seen!r:.40}.")
        return int(seen)

    def value(self, form: Field) -> Any:
        self.typed = list(typed_in(form, self.posted))
        return value_of(form, self.posted)

    def put_back(self, action: str, about: str) -> dict[str, str]:
        """What was posted, if this is the form."""
        if (action, about) != (self.action, self.about):
            return {}
        self.typed = []
        return self.posted


async def act(
    request: Request, do: Callable[[Sent], Awaitable[Done]], show: Callable[..., Response]
) -> Response:
    """`do` acts. If it is refused, `show` draws the page again, with the form as it was."""
    sent = Sent(await form_body(request), user_of(request).name)
    try:
        done = await do(sent)
    except PodwallError as error:
        if sent.is_held:
            return await run_in_threadpool(show, 200, sent=sent)
        sent.is_in_doubt = not isinstance(error, InputError)
        if isinstance(error, ConflictError):  # the person has now been told of the rival
            sent.posted.pop("seen", None)
        return await run_in_threadpool(show, status_of(error), error=str(error), sent=sent)
    response = RedirectResponse(done.address, 303)
    notices.keep(request, response, done)
    if sent.name and not user_of(request).name:
        response.set_cookie(NAME_COOKIE, quote(sent.name), _YEAR, path=url(request), httponly=True)
    return response
