"""A run's events as a stream of server-sent events, whichever process moves the run."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from fastapi import HTTPException, Request, Response
from fastapi.responses import StreamingResponse

from podwall.base.errors import PodwallError
from podwall.console.permissions import check_signed_in, visible_event
from podwall.console.site import site_of, user_of
from podwall.core.values import ACTIVE, ENDED, Status
from podwall.investigate import views
from podwall.ledger import history, runs
from podwall.ledger.sql import Tx
from podwall.work.runs.watcher import POLL

_IDLE_POLL = 0.5
_KEEP_ALIVE = 15.0  # seconds between comments, so that no proxy closes an idle stream


async def events_of(request: Request, run: str, after: int, *, follow: bool) -> Response:
    site, read = site_of(request), partial(_events_after, request, run)
    first = await site.read_async(partial(read, after))
    if first[2] in ENDED and not first[0]:
        return Response(status_code=204)  # which tells an EventSource not to come back

    async def chunks() -> AsyncIterator[str]:
        (messages, seq, status), last_sent = first, 0.0
        # The HTTP status is sent already, so just end. A client that reconnects gets the error.
        with suppress(PodwallError, HTTPException):
            while True:
                if messages or time.monotonic() > last_sent + _KEEP_ALIVE:
                    yield messages or ":\n\n"
                    last_sent = time.monotonic()
                if status in ENDED or site.is_closing or not follow:
                    return
                await asyncio.sleep(POLL if status in ACTIVE else _IDLE_POLL)
                messages, seq, status = await site.read_async(partial(read, seq))

    unbuffered = {"x-accel-buffering": "no"}
    return StreamingResponse(chunks(), media_type="text/event-stream", headers=unbuffered)


def _events_after(request: Request, run: str, after: int, tx: Tx) -> tuple[str, int, Status]:
    check_signed_in(tx, request)
    status, entries = runs.get(tx, run).status, history.entries(tx, run, after)
    events = (visible_event(tx, user_of(request), views.event(tx, entry)) for entry in entries)
    messages = (f"id: {event['seq']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return "".join(messages), entries[-1].seq if entries else after, status
