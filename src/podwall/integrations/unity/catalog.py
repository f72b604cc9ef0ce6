"""Unity Catalog's REST API, which the open-source server and Databricks share."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import quote

import httpx

from podwall.base.errors import Fatal, InputError
from podwall.integrations.remote.credentials import bearer, credential_for, workspace
from podwall.integrations.remote.http import Credential, Reply, address, send
from podwall.work.calls.faults import ProviderError

JsonObject = dict[str, Any]

_WHO, _API = "Unity Catalog", "/api/2.1/unity-catalog"
_READ_TIMEOUT, _LONGEST_PAUSE = 60.0, 60.0
_PAUSES = (0.25, 1.0, 4.0)


def parts_of(name: object, form: str) -> list[str]:
    """The parts of a name of the form CATALOG.SCHEMA or CATALOG.SCHEMA.FUNCTION."""
    parts = [part.strip("`") for part in name.strip().split(".")] if isinstance(name, str) else []
    if len(parts) != len(form.split(".")) or not all(re.fullmatch(r"[\w@-]+", p) for p in parts):
        raise InputError(f"{name!r:.80} is no {form}. Each part has letters, digits, '_' and '-'.")
    return parts


class Catalog:
    """The client. A stage passes `retrying=False`, since it has its own `retry=`."""

    def __init__(self, *, retrying: bool = True) -> None:
        self._pauses = _PAUSES if retrying else ()
        if given := os.environ.get("UNITY_CATALOG_URL", "").strip():
            self._root = address(given, "UNITY_CATALOG_URL")
        elif os.environ.get("DATABRICKS_HOST", "").strip():
            self._root = workspace(_WHO)
        else:
            raise Fatal(f"To say where {_WHO} is, set UNITY_CATALOG_URL or DATABRICKS_HOST.")
        self._is_named = bool(given)

    async def get(self, kind: str, full_name: str) -> JsonObject:
        return _json_object(await self._send("GET", f"{kind}/{quote(full_name)}"))

    async def create(self, kind: str, body: JsonObject) -> bool:
        """Create an object. False if the name is taken."""
        reply = await self._send("POST", kind, json=body)
        if _is_taken(reply):
            return False
        _json_object(reply)
        return True

    async def functions(self, catalog: str, schema: str) -> AsyncIterator[JsonObject]:
        query: JsonObject = {"catalog_name": catalog, "schema_name": schema}
        tokens = set()
        while True:  # a page may be empty and still not be the last
            reply = await self._send("GET", "functions", params=query)
            page = _json_object(reply)
            for function in page.get("functions") or ():
                yield function
            if not (token := page.get("next_page_token")):
                return
            if token in tokens:
                raise ProviderError(f"{_WHO} gave the same page of functions twice.")
            tokens.add(token)
            query["page_token"] = token

    async def _send(self, method: str, path: str, **content: Any) -> Reply:
        prefix = self._root.path.rstrip("/").removesuffix(_API)
        url = self._root.join(f"{prefix}{_API}/{path}")

        async def once() -> Reply:
            credential = await self._credential(url)
            reply = await send(_WHO, method, url, credential, read_timeout=_READ_TIMEOUT, **content)
            if not _is_taken(reply):
                reply.json()
            return reply

        for pause in self._pauses:
            try:
                return await once()
            except ProviderError as error:
                if isinstance(error, Fatal) or (error.delay or 0) > _LONGEST_PAUSE:
                    raise
                await asyncio.sleep(max(pause, error.delay or 0))
        return await once()

    async def _credential(self, url: httpx.URL) -> Credential:
        if self._is_named and os.environ.get("UNITY_CATALOG_TOKEN"):
            return bearer("UNITY_CATALOG_TOKEN")
        return await credential_for(url, otherwise="set UNITY_CATALOG_TOKEN")


def _is_taken(reply: Reply) -> bool:
    """The code has several prefixes, and comes with 400 or 409, by server and release."""
    return reply.status in (400, 409) and reply.field("error_code").endswith("ALREADY_EXISTS")


def _json_object(reply: Reply) -> JsonObject:
    if not isinstance(data := reply.json(), dict):
        raise reply.unexpected("no JSON object")
    return data
