"""A run's events as a stream of server-sent events, whichever process moves the run."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from fastapi import Response
from fastapi.responses import StreamingResponse

from podwall.base.errors import PodwallError
from podwall.console.site import Site
from podwall.core.values import ACTIVE, ENDED, Status
from podwall.investigate import views
from podwall.ledger import history, runs
from podwall.ledger.sql import Tx
from podwall.work.runs.watcher import POLL

_POLL_AT_REST = 0.5
_SILENCE = 15.0  # seconds, after which a proxy might take the stream for dead


async def events_of(site: Site, run: str, after: int, *, follow: bool) -> Response:
    first = await site.read_aside(partial(_news, run=run, after=after))
    if first[2] in ENDED and not first[0]:
        return Response(status_code=204)  # which tells an EventSource not to come back

    async def chunks() -> AsyncIterator[str]:
        (told, seq, status), spoke = first, 0.0
        # The status is sent already. A client that comes back is told what is wrong.
        with suppress(PodwallError):
            while True:
                if told or time.monotonic() > spoke + _SILENCE:
                    yield told or ":\n\n"
                    spoke = time.monotonic()
                if status in ENDED or site.is_closing or not follow:
                    return
                await asyncio.sleep(POLL if status in ACTIVE else _POLL_AT_REST)
                told, seq, status = await site.read_aside(partial(_news, run=run, after=seq))

    unbuffered = {"x-accel-buffering": "no"}
    return StreamingResponse(chunks(), media_type="text/event-stream", headers=unbuffered)


def _news(tx: Tx, run: str, after: int) -> tuple[str, int, Status]:
    status, entries = runs.get(tx, run).status, history.entries(tx, run, after)
    told = (f"id: {entry.seq}\ndata: {json.dumps(views.event(tx, entry))}\n\n" for entry in entries)
    return "".join(told), entries[-1].seq if entries else after, status
