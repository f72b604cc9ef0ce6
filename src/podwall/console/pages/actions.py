"""What every form does: it names who acts, and on a refusal comes back as it was filled in."""

from collections.abc import Awaitable, Callable
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from podwall.base.errors import InputError, PodwallError
from podwall.console.bodies import form_body
from podwall.console.rendering import NAME_COOKIE, status_of, url
from podwall.console.site import user_of
from podwall.work.runs.requests import check_person

Posted = dict[str, str]

_YEAR = 365 * 86_400
# Their forms ask for a name, but a client may post without one, and is then recorded as _NOBODY.
_NAME_IS_OPTIONAL = ("dismiss", "discard")
_NOBODY = "console"


async def act(
    request: Request, do: Callable[[Posted, str], Awaitable[str]], show: Callable[..., Response]
) -> Response:
    """`do` acts and returns the address to redirect to. On an error, `show` redraws the form."""
    posted = await form_body(request)
    try:
        by = user_of(request).name or posted.get("by", "").strip()
        if posted.get("action") not in _NAME_IS_OPTIONAL and not by:
            raise InputError("Give your name, which the ledger keeps.")
        address = await do(posted, check_person(by or _NOBODY, "Your name"))
    except PodwallError as error:
        return await run_in_threadpool(show, status_of(error), error=str(error), posted=posted)
    response = RedirectResponse(address, 303)
    if by and not user_of(request).name:
        response.set_cookie(NAME_COOKIE, quote(by), _YEAR, path=url(request), httponly=True)
    return response
