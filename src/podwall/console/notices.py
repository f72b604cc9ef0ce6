"""Saying that an action succeeded, on the page to which it leads. A cookie carries the words."""

import json
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import NamedTuple

from fastapi import Request, Response

from podwall.console.access import cookie_name
from podwall.console.site import root_of

_SECONDS = 60
_LONGEST = 3500  # a browser drops a cookie of 4 KB


class Done(NamedTuple):
    address: str  # of the page to go on to
    text: str
    label: str = ""  # of a link to what the action started or changed
    link: str = ""


def is_own_path(address: str) -> bool:
    """Whether it cannot lead to another host."""
    return re.match(r"/(?![/\\\s])", address) is not None


def keep(request: Request, response: Response, done: Done) -> None:
    for words in ([done.text, done.label, done.link], [done.text[:300], "", ""]):
        value = urlsafe_b64encode(json.dumps(words, ensure_ascii=False).encode()).decode()
        if len(value) <= _LONGEST:
            break
    name = cookie_name(request, "done")
    response.set_cookie(name, value, _SECONDS, path=f"{root_of(request)}/", httponly=True)


def kept(request: Request) -> Done | None:
    """Not for a page that refreshes itself, which may be in another tab."""
    if request.method != "GET" or "x-podwall-refresh" in request.headers:
        return None
    try:
        words = json.loads(urlsafe_b64decode(request.cookies[cookie_name(request, "done")]))
        text, label, link = map(str, words)
    except (KeyError, ValueError, TypeError, RecursionError):
        return None
    return Done("", text, label, link if is_own_path(link) else "")


def forget(request: Request, response: Response) -> None:
    response.delete_cookie(cookie_name(request, "done"), path=f"{root_of(request)}/")
