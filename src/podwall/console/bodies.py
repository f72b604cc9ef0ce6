"""Reading a request's body, which is refused as soon as it is known to be too large."""

import codecs
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request
from pydantic_core import from_json
from starlette.requests import ClientDisconnect

from podwall.base.errors import InputError
from podwall.core.limits import PAYLOAD_BYTES
from podwall.define import decimals

_MIB = 1024 * 1024
_POSTED = "podwall.posted"
_OF_SIGNING_IN = ("token", "back", "unsent")


async def raw_body(request: Request, most: int = PAYLOAD_BYTES) -> bytes:
    too_large = HTTPException(413, f"The body is past the limit of {most // _MIB} MiB.")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > most:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > most:
                raise too_large
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut short.") from None
    return bytes(body).removeprefix(codecs.BOM_UTF8)


def json_of(text: bytes | str, what: str = "The body") -> Any:
    try:
        from_json(text, allow_inf_nan=False)  # stricter than Python's reader
        return decimals.loads(text)
    except ValueError as error:
        raise InputError(f"{what} is not JSON: {error}.") from None


async def form_body(request: Request) -> dict[str, str]:
    request.scope[_POSTED] = {}  # a body can be read only once, even if that fails
    raw = await raw_body(request, _MIB)
    try:
        pairs = parse_qsl(raw.decode(), keep_blank_values=True, errors="strict")
    except ValueError:
        raise InputError("The form is not in UTF-8.") from None
    posted = request.scope[_POSTED] = {name: value.replace("\r\n", "\n") for name, value in pairs}
    return posted


async def refused_form(request: Request) -> dict[str, str]:
    """The action that a refused request had posted, if any, so that its page can keep it."""
    if request.method == "POST" and _POSTED not in request.scope:
        with suppress(InputError, HTTPException):
            await form_body(request)
    posted = request.scope.get(_POSTED, {})
    kept = {name: text for name, text in posted.items() if name not in _OF_SIGNING_IN}
    return kept if "action" in kept else {}
