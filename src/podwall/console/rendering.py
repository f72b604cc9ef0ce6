"""From data to a response. Whatever goes into a page is escaped, and nothing is marked safe."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote, urlencode

from fastapi import Request, Response
from fastapi.responses import HTMLResponse, JSONResponse
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import escape

from podwall.base import shell, text
from podwall.base.errors import ConflictError, InputError, NotFoundError, QueueFullError
from podwall.console import notices, permissions
from podwall.console.access import session_cookie
from podwall.console.bodies import refused_form
from podwall.console.excerpts import excerpt
from podwall.console.navigation import navigation
from podwall.console.parameters import warning_of_ignored
from podwall.console.site import path_of, root_of, site_of, user_of
from podwall.investigate import costs, wording
from podwall.ledger import inbox
from podwall.ledger.sql import Tx
from podwall.work.runs.requests import author_of

NAME_COOKIE = "podwall_name"
MAX_COUNTED = 1000

_NOT_TYPED = ("action", "about", "seen", "by")  # fields that a page fills in itself

_TONES = {
    "good": "completed done sealed landed closed consumed accepted chose counted on",
    "bad": "failed stuck undo_failed in_doubt open dead rejected page crashed",
    "warn": "waiting retrying fallback half_open question pending no_subscriber minority kept "
    "refused paused not_served",
    "busy": "running checking given",
    "undo": "compensating compensated undoing undone undone_by_hand",
}
_TONE_OF = {state: tone for tone, states in _TONES.items() for state in states.split()}


def page(request: Request, tx: Tx, name: str, status: int = 200, /, **values: Any) -> Response:
    site, user = site_of(request), user_of(request)
    frame = {
        "ledger": site.ledger_name,
        "location": site.ledger_location,
        "unread": inbox.count_up_to(tx, MAX_COUNTED, user.owners),
        "now": tx.now,
        "user": user,
        "name": _default_name(request),
        "can_sign_out": session_cookie(request) in request.cookies and site.access.needs_token,
        "ignored": warning_of_ignored(request),
        "done": notices.kept(request),
        "navigation": partial(navigation, site, tx, user),
    }
    rights = {
        "has_role": partial(permissions.has_role, user),
        "sees": partial(permissions.sees, user),
        "sees_run": partial(permissions.sees_run, tx, user),
    }
    response = _html(request, name, status, {"frame": frame} | rights | values)
    if frame["done"]:
        notices.forget(request, response)
    return response


async def sign_in_page(
    request: Request, back: str | None = None, error: str | None = None, status: int = 401
) -> Response:
    unsent = await refused_form(request)
    if back is None:
        back = _own_address(request) if unsent or request.method == "GET" else "/"
    return _html(request, "sign_in", status, {"back": back, "error": error, "unsent": unsent})


async def refusal(
    request: Request, status: int, message: str, headers: Mapping[str, str] | None = None
) -> Response:
    if wants_json(request):
        return JSONResponse({"detail": text.safe(message)}, status, headers)
    # What may pass, such as an outage, must not cost the person what they typed. Another origin's
    # form gets 403, so it is never offered again from here.
    unsent = await refused_form(request) if status in (401, 503) else {}
    values = {"status": status, "message": message, "unsent": unsent, "typed": {}}
    # Sending this again would not help, so it is only shown. Another origin's form has no user.
    if status in (403, 404) and request.scope.get("podwall.user"):
        posted = (await refused_form(request)).items()
        values["typed"] = {name: text for name, text in posted if text and name not in _NOT_TYPED}
    values["again"] = root_of(request) + _own_address(request)
    response = _html(request, "refusal", status, values)
    response.headers.update(headers or {})
    return response


def _own_address(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return quote("/" + path_of(request).lstrip("/")) + (f"?{query}" if query else "")


def wants_json(request: Request) -> bool:
    return path_of(request).split("/")[1:2] in (["api"], ["health"], ["openapi.json"])


def status_of(error: Exception) -> int:
    kinds = ((NotFoundError, 404), (QueueFullError, 429), (ConflictError, 409), (InputError, 422))
    return next((status for kind, status in kinds if isinstance(error, kind)), 503)


def url(request: Request, section: str = "", name: str | None = None, /, **query: object) -> str:
    """`name` is any text, such as a run's id."""
    if name in (".", ".."):  # which a browser would resolve, however they are quoted
        name, query = "", {"id": name} | query
    path = f"{root_of(request)}/{section}" + ("" if name is None else f"/{quote(name, safe='')}")
    given = {key: value for key, value in query.items() if value not in (None, "", [])}
    return path + (f"?{urlencode(given, doseq=True)}" if given else "")


def _html(request: Request, name: str, status: int, values: dict[str, Any]) -> Response:
    defaults: dict[str, Any] = {"url": partial(url, request), "frame": None}
    defaults |= {"error": None, "sent": None}
    return HTMLResponse(_TEMPLATES.get_template(f"{name}.html").render(defaults | values), status)


def _default_name(request: Request) -> str:
    """On loopback, whoever started the console is likely the one who uses it."""
    if remembered := request.cookies.get(NAME_COOKIE):
        return unquote(remembered)
    return "" if site_of(request).access.needs_token else author_of(None).actor


def _visible(value: object) -> object:
    if value is None:
        return ""
    is_markup = hasattr(value, "__html__")
    return value if is_markup else text.safe(str(value).replace("\r\n", "\n"))


@pass_context
def _on_ledger(context: Context, message: str) -> str:
    return shell.on_ledger(message, context["frame"]["location"])


def _moment(at: float | str) -> datetime:
    return datetime.fromisoformat(at) if isinstance(at, str) else datetime.fromtimestamp(at, UTC)


def _clip(value: object, most: int) -> str:
    whole = str(value)
    return whole if len(whole) <= most else whole[: most - 1] + "…"


def _plain(data: object) -> str:
    """JSON data in a sentence, where text needs no quotes."""
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


_TEMPLATES = Environment(
    loader=PackageLoader("podwall.console"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_visible,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.globals.update(wording=wording, command=shell.command)
_TEMPLATES.filters.update(
    as_typed=escape,  # for a control, whose text goes back to the server and must not be spelt out
    clip=_clip,
    cost=costs.in_words,
    counted=text.count,
    dollars=costs.dollars,
    duration=text.duration,
    excerpt=excerpt,
    first_line=lambda words: (words or "").partition("\n")[0],
    json=partial(json.dumps, ensure_ascii=False),
    literal=text.literal,
    moment=_moment,
    name=text.name,
    number=lambda number: f"{round(number, 1):,}".removesuffix(".0"),
    on_ledger=_on_ledger,
    phrase=lambda status: HTTPStatus(status).phrase.capitalize(),
    plain=_plain,
    sentence=lambda words: words[:1].upper() + words[1:],
    span=lambda seconds: text.duration(seconds) if seconds >= 120 else f"{seconds:.0f} s",
    tally=lambda number: f"{MAX_COUNTED - 1}+" if number >= MAX_COUNTED else str(number),
    tone=lambda state: _TONE_OF.get(state, "quiet"),
    words=lambda name: name.replace("_", " "),
)
