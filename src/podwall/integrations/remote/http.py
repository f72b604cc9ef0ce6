"""One HTTP request, with no retry of its own, and what its reply means to a stage."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from podwall.base.errors import Fatal, PodwallError
from podwall.core.limits import PAYLOAD_BYTES
from podwall.integrations import replies
from podwall.integrations.throttling import retry_after_in
from podwall.work.calls.faults import ProviderError

_SHOWN = 600
# Only these prove that nothing happened. A 400 can come from a model that ran, and a redirect
# can follow a success.
_NOT_DONE_STATUSES = (401, 403, 404, 405, 413, 415)
_CONNECT_TIMEOUT = 10.0
_POOLS: dict[asyncio.AbstractEventLoop, tuple[httpx.AsyncClient, object]] = {}


class UnreachableError(ProviderError):
    """Nothing was sent."""


@dataclass(frozen=True)
class Credential:
    header: str = field(default="", repr=False)
    secrets: tuple[str, ...] = field(default=(), repr=False)
    advice: str = ""  # for a 401 or a 403

    def hide(self, text: str) -> str:
        for secret in self.secrets:
            in_json = json.dumps(secret)[1:-1]
            for spelling in (secret, in_json, in_json.replace("/", "\\/")):
                text = text.replace(spelling, "***")
        return text


@dataclass(frozen=True)
class Reply:
    who: str
    status: int
    body: bytes = field(repr=False)
    retry_after: str | float | None
    credential: Credential

    def json(self, loads: Callable[[bytes], Any] = json.loads) -> Any:
        """The data of a success. Anything else raises an error that says whether to retry."""
        if not 200 <= self.status < 300:
            raise self._error()
        try:
            return loads(self.body)
        except (ValueError, RecursionError):
            raise self.unexpected("no JSON") from None

    @property
    def verdict(self) -> replies.Verdict:
        """Of a reply that is no success."""
        return replies.of_status(self.status, self.body.decode(errors="replace"), self.retry_after)

    def unexpected(self, what: str) -> ProviderError:
        return ProviderError(f"{self.who} answered with {what}: {self._excerpt()}")

    def field(self, name: str) -> str:
        """A field of an error's body."""
        with suppress(ValueError, RecursionError, AttributeError):
            return str(json.loads(self.body).get(name) or "")
        return ""

    def _error(self) -> PodwallError:
        message = f"{self.who} answered {self.status}: {self._excerpt()}"
        # MLflow's scoring server answers 400 for a model that raised, and then adds its traceback.
        if self.status == 400 and (trace := self.field("stack_trace").strip()):
            cause = self.credential.hide(trace).splitlines()[-1]
            return ProviderError(f"{self.who} failed in its model: {cause:.{_SHOWN}}")
        verdict = self.verdict
        if verdict.is_final and self.status in _NOT_DONE_STATUSES:
            advice = self.credential.advice if self.status in (401, 403) else ""
            return Fatal(f"{message} {advice}".strip())
        return verdict.error(message)

    def _excerpt(self) -> str:
        text = self.body.decode(errors="replace")
        if (code := self.field("error_code")) and (message := self.field("message")):
            text = f"{code}: {message}"
        text = " ".join(self.credential.hide(text).split()) or "(an empty body)"
        half = _SHOWN // 2  # MLflow quotes the request first, and gives the cause last
        return text if len(text) <= _SHOWN else f"{text[:half]} [...] {text[-half:]}"


def address(given: str, of: str) -> httpx.URL:
    """A URL that is safe to show. The error does not quote it, since it may hold a password."""
    with suppress(httpx.InvalidURL):
        url = httpx.URL(given.strip())
        if url.scheme in ("http", "https") and url.host and not url.userinfo:
            return url
    raise Fatal(f"{of} must be an http:// or https:// URL, without a user or a password.")


async def send(
    who: str,
    method: str,
    url: httpx.URL,
    credential: Credential,
    *,
    headers: Mapping[str, str] | None = None,
    read_timeout: float | None = None,  # a stage has a timeout of its own
    **content: Any,
) -> Reply:
    headers = dict(headers or {})
    if credential.header:
        headers["Authorization"] = credential.header
    timeout = httpx.Timeout(read_timeout, connect=_CONNECT_TIMEOUT)
    client, body = await _client(), bytearray()
    try:
        async with client.stream(method, url, headers=headers, timeout=timeout, **content) as got:
            async for part in got.aiter_bytes():
                body += part
                if len(body) > PAYLOAD_BYTES:
                    raise ProviderError(f"{who} answered with more than the limit of 16 MiB.")
    except httpx.HTTPError as error:
        cause = credential.hide(str(error)) or type(error).__name__
        if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
            place = url.netloc.decode()
            raise UnreachableError(f"{who} cannot be reached at {place}: {cause}") from None
        raise ProviderError(f"{who} gave no whole answer: {cause}") from None
    return Reply(who, got.status_code, bytes(body), retry_after_in(got.headers), credential)


async def _client() -> httpx.AsyncClient:
    loop = asyncio.get_running_loop()
    if loop not in _POOLS:
        owner = _pool(loop)
        _POOLS[loop] = await anext(owner), owner
    return _POOLS[loop][0]


async def _pool(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[httpx.AsyncClient]:
    """A loop closes its open generators when it ends, and so these connections."""
    client = httpx.AsyncClient(limits=httpx.Limits(max_keepalive_connections=32))
    try:
        yield client
    finally:
        del _POOLS[loop]
        await client.aclose()
