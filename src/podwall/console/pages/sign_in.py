"""Trading a token for a session, which a browser can send by itself."""

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import RedirectResponse

from podwall.console import access
from podwall.console.bodies import form_body
from podwall.console.notices import is_own_path
from podwall.console.rendering import sign_in_page, url
from podwall.console.site import root_of, site_of
from podwall.ledger import users

router = APIRouter()


@router.get("/sign-in")
async def show_sign_in(request: Request, back: str = "/") -> Response:
    if not _takes_tokens(request):
        return RedirectResponse(url(request), 303)
    return await sign_in_page(request, back, status=200)


@router.post("/sign-in")
async def sign_in(request: Request) -> Response:
    if not _takes_tokens(request):
        raise HTTPException(404, "This console has no token.")
    site, posted = site_of(request), await form_body(request)
    back, token = posted.get("back", ""), posted.get("token", "").strip()
    back = back if is_own_path(back) else "/"
    session = site.access.session_for(token)
    # A wrong token costs only a read, so that guessing cannot hold the workers' writes up.
    holder = await site.read_async(lambda tx: users.holder_of(tx, token))
    if session is None and holder:
        session = await site.write(
            lambda tx: users.begin_session(tx, token, access.SESSION_SECONDS)
        )
    if session is None:
        return await sign_in_page(request, back, "That token is not valid here.")
    # 307 has the browser post the form that signing in held up to its page, which draws it again.
    response = RedirectResponse(root_of(request) + back, 307 if "unsent" in posted else 303)
    response.set_cookie(
        access.session_cookie(request),
        session,
        access.SESSION_SECONDS,
        path=url(request),
        secure=request.scope["scheme"] == "https",
        httponly=True,
    )
    return response


@router.post("/sign-out")
async def sign_out(request: Request) -> Response:
    cookie = access.session_cookie(request)
    if session := request.cookies.get(cookie):
        await site_of(request).write(lambda tx: users.end_session(tx, session))
    response = RedirectResponse(url(request, "sign-in"), 303)
    response.delete_cookie(cookie, path=url(request))
    return response


def _takes_tokens(request: Request) -> bool:
    found = site_of(request).access
    return found.needs_token and not found.identify
