"""Trading the token for a session, which a browser can send by itself."""

import re

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from podwall.console.access import SESSION_COOKIE, SESSION_SECONDS
from podwall.console.bodies import form_body
from podwall.console.rendering import sign_in_page, url
from podwall.console.site import root_of, site_of

router = APIRouter()


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    access = site_of(request).access
    if not access.has_token:
        raise HTTPException(404, "This console has no token.")
    posted = await form_body(request)
    back = posted.get("back", "")
    back = back if re.match(r"/(?![/\\])", back) else "/"  # never to another host
    if not access.is_token(posted.get("token", "")):
        return sign_in_page(request, back, "That is not this console's token.")
    response = RedirectResponse(root_of(request) + back, 303)
    response.set_cookie(
        SESSION_COOKIE,
        access.new_session(),
        SESSION_SECONDS,
        path=url(request),
        secure=request.scope["scheme"] == "https",
        httponly=True,
    )
    return response
