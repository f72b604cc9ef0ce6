"""The JSON API. Bodies are read as bytes and checked by the contracts, as on the command line."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Header, Path, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from podwall.base.errors import (
    ConflictError,
    ContractError,
    InputError,
    NotFoundError,
    QueueFullError,
)
from podwall.console import permissions, shapes
from podwall.console.bodies import json_of, raw_body
from podwall.console.pages.runs import Labels, Name, search
from podwall.console.rendering import url
from podwall.console.rivals import signal_once
from podwall.console.site import site_of, user_of
from podwall.console.stream import events_of
from podwall.core import labels
from podwall.core.events import Signalled
from podwall.core.limits import PRIORITY
from podwall.core.values import Status
from podwall.define.contracts import Contract
from podwall.define.pipeline import program_of
from podwall.investigate import queues, views
from podwall.ledger import history, inbox, runs, schedules
from podwall.ledger.sql import Tx
from podwall.work.outside_values import as_json
from podwall.work.runs.requests import author_of
from podwall.work.runs.starts import check_id

router = APIRouter(prefix="/api", responses=shapes.REFUSALS)

RunId = Annotated[str, Path(description="The run's id.")]
By = Annotated[Name, Query(description="Who acts, for the ledger, unless the app knows.")]
Limit = Annotated[int, Query(ge=1, le=1000)]
Past = Annotated[Name, Query(description="The last id of the page before.")]
Moment = Annotated[Name, Query(description="1h, 24h, 7d or 30d ago, or an ISO 8601 time.")]
_KEY = "Idempotency-Key"
Key = Annotated[
    str | None, Header(alias=_KEY, description="It becomes the id, so a repeat changes nothing.")
]
RepeatKey = Annotated[
    str | None, Header(alias=_KEY, description="A repeat with the same one changes nothing.")
]
Priority = Annotated[
    int, Query(ge=-PRIORITY, le=PRIORITY, description="In its queue, a higher one goes first.")
]
Seq = Annotated[int, Query(ge=-1, le=10**9)]

_ACCEPTED: dict[str, Any] = {"status_code": 202, "response_model": shapes.Run}


@router.post("/pipelines/{name:path}/runs", **_ACCEPTED, responses=shapes.FULL)
async def start_run(
    request: Request, name: str, key: Key = None, label: Labels = (), priority: Priority = 0
) -> Response:
    """It answers once the run is durable. A key that has another input already gets 409."""
    site, run = site_of(request), _id_of(key)
    pipeline = site.pipelines[name]
    contract = program_of(pipeline).inputs[0].contract
    value = _parsed(contract, await raw_body(request), f"The input of '{name}'")
    taken = await site.read_async(lambda tx: runs.find(tx, run)) if run else None
    if taken and not permissions.sees(user_of(request), taken.owner):
        raise ConflictError(f"The id '{run}' is taken. Use another.")
    added = labels.parse(list(label))
    try:
        started = await site.runtime.start(pipeline, value, id=run, labels=added, priority=priority)
    except QueueFullError:
        if permissions.sees(user_of(request), None):
            raise
        raise QueueFullError("Its queue is full. Try again later.") from None  # with no counts
    return await _accepted(request, started.id)


@router.get("/runs", response_model=list[shapes.Run])
async def list_runs(
    request: Request,
    status: Status | None = None,
    pipeline: Name = "",
    owner: Name = "",
    since: Moment = "",
    until: Moment = "",
    label: Labels = (),
    past: Past = "",
    limit: Limit = 100,
) -> Response:
    """The newest first."""
    chosen = {"status": status or "", "pipeline": pipeline, "owner": owner}
    chosen |= {"since": since, "until": until, "past": past}

    def read(tx: Tx) -> object:
        found = search(tx, user_of(request), **chosen, label=label, limit=limit)
        return [views.summary(tx, run) for run in found]

    return await _reply(request, read)


@router.get("/runs/{run:path}/events", response_class=StreamingResponse, responses=shapes.STREAM)
async def stream_events(
    request: Request,
    run: RunId,
    after: Seq = -1,
    follow: Annotated[bool, Query(description="False ends it at the latest event.")] = True,
    last: Annotated[int | None, Header(alias="Last-Event-ID", ge=-1, le=10**9)] = None,
) -> Response:
    """Server-sent events with a `seq` past `after`, until the run ends."""
    run = permissions.run_of(request)
    if permissions.ends_in_events(request):
        return await read_run(request, run)
    return await events_of(request, run, after if last is None else last, follow=follow)


@router.get("/runs/{run:path}", response_model=shapes.OneRun)
async def read_run(
    request: Request,
    run: RunId,
    wait: Annotated[
        float, Query(ge=0, le=60, description="Seconds to wait until it ends, waits or is stuck.")
    ] = 0,
    whole: Annotated[bool, Query(description="With its versions, events and debates.")] = False,
) -> Response:
    if wait:
        with suppress(TimeoutError):
            await asyncio.wait_for(site_of(request).runtime.wait(run), wait)
        await site_of(request).read_async(lambda tx: permissions.check_signed_in(tx, request))

    def read(tx: Tx) -> object:
        found, user = runs.get(tx, run), user_of(request)
        view = views.detail(tx, history.load(tx, run)) if whole else views.summary(tx, found)
        if whole:
            view["events"] = [permissions.visible_event(tx, user, one) for one in view["events"]]
        awaited = permissions.visible_wait(tx, user, found)
        return view | ({"queued": awaited} if awaited else {})

    return await _reply(request, read)


@router.post("/runs/{run:path}/cancel", **_ACCEPTED)
async def cancel_run(request: Request, run: RunId, by: By = "") -> Response:
    """Stop the run, and have its effects undone."""
    run = permissions.run_of(request)
    if signal := permissions.signal_named_cancel(request):
        return await give_signal(request, run, signal[1], by, request.headers.get(_KEY))
    await site_of(request).runtime.cancel(run, by=_actor(request, by))
    return await _accepted(request, run)


@router.post("/runs/{run:path}/signals/{name:path}", **_ACCEPTED)
async def give_signal(
    request: Request, run: RunId, name: str, by: By = "", key: RepeatKey = None
) -> Response:
    """It may come before the run waits for it. A key that has another signal already gets 409."""
    site, actor = site_of(request), _actor(request, by)
    value = json_of(await raw_body(request) or b"null")
    if (own := _key_of(key)) is None:
        await site.runtime.signal(run, name, value, by=actor)
    else:
        signalled = Signalled(name, as_json(value, "The signal").digest, own)
        await signal_once(site, run, signalled, lambda to: to.signal(run, name, value, actor, own))
    return await _accepted(request, run)


@router.get("/inbox", response_model=list[shapes.Entry])
async def list_inbox(
    request: Request,
    owner: Name = "",
    run: Name = "",
    kind: Literal["question", "page"] | None = None,
    past: Past = "",
    limit: Limit = 100,
) -> Response:
    """The open questions and pages, the oldest first."""

    def read(tx: Tx) -> object:
        user = user_of(request)
        last = permissions.visible_entry(tx, user, past) if past else None
        items = inbox.open_items(
            tx,
            owner=owner or None,
            owners=user.owners,
            run_id=run or None,
            kind=kind,
            past=last,
            limit=limit,
        )
        return list(map(views.inbox_entry, items))

    return await _reply(request, read)


@router.get("/inbox/{item}", response_model=shapes.WholeEntry)
async def read_entry(request: Request, item: str) -> Response:
    return await _reply(request, lambda tx: views.inbox_detail(tx, inbox.get(tx, item)))


@router.post("/inbox/{item}/answer", status_code=202, response_model=shapes.Run | shapes.RunStatus)
async def answer_question(request: Request, item: str, by: By = "") -> Response:
    """The body fits the question's `schema`. The first valid answer wins.

    Someone who may not read the run is told only its id and status.
    """
    value = json_of(await raw_body(request))
    run = await site_of(request).runtime.answer(item, value, by=_actor(request, by))
    return await _accepted(request, run.id)


@router.post("/events/{name:path}", status_code=202, response_model=shapes.Published)
async def publish_event(
    request: Request,
    name: str,
    key: Key = None,
    correlation: Annotated[Name, Query(description="One to join. By default its id.")] = "",
) -> Response:
    """It answers once the event is durable. A key that has other data already gets 409."""
    site = site_of(request)
    if (contract := site.events.get(name)) is None:
        names = ", ".join(site.events) or "none"
        raise NotFoundError(f"There is no event {name!r:.80} here. There are: {names}.")
    value = _parsed(contract, await raw_body(request), "The event")
    own = await site.runtime.publish(
        value, id=_id_of(key), correlation=correlation or None, contract=contract.annotation
    )
    return JSONResponse({"id": own}, 202)


@router.get("/queues", response_model=list[shapes.Queue])
async def list_queues(request: Request) -> Response:
    return await _reply(request, queues.queues)


@router.get("/schedules", response_model=list[shapes.Schedule])
async def list_schedules(request: Request) -> Response:
    def read(tx: Tx) -> object:
        return [queues.schedule(tx, state) for state in schedules.all_schedules(tx)]

    return await _reply(request, read)


@router.post("/schedules/{name:path}/pause", status_code=202, response_model=shapes.Schedule)
async def pause_schedule(request: Request, name: str, by: By = "") -> Response:
    """No worker starts its runs until it is resumed."""
    pause = partial(schedules.pause, name=name, by=author_of(_actor(request, by)).actor)
    return await _changed_schedule(request, name, pause)


@router.post("/schedules/{name:path}/resume", status_code=202, response_model=shapes.Schedule)
async def resume_schedule(request: Request, name: str) -> Response:
    """It goes on from now, and catches nothing up."""
    return await _changed_schedule(request, name, partial(schedules.resume, name=name))


@router.post("/schedules/{name:path}/run-now", status_code=202, response_model=shapes.AskedSchedule)
async def run_schedule(request: Request, name: str, by: By = "", key: RepeatKey = None) -> Response:
    """Have a worker start a run at once, even if the schedule is paused."""
    actor = author_of(_actor(request, by)).actor
    ask = partial(schedules.ask_for_run, name=name, by=actor, key=_key_of(key))
    return await _changed_schedule(request, name, ask)


async def _changed_schedule(
    request: Request, name: str, change: Callable[[Tx], str | None]
) -> Response:
    def write(tx: Tx) -> views.View:
        run = change(tx)
        return queues.schedule(tx, schedules.get(tx, name)) | ({"run": run} if run else {})

    return JSONResponse(await site_of(request).write(write), 202)


def _parsed(contract: Contract, raw: bytes, what: str) -> Any:
    try:
        return contract.parse(raw)
    except ContractError as error:
        raise ContractError(f"{what} is no valid {contract.name}: {error}.") from None


def _id_of(key: str | None) -> str | None:
    """The standard puts the key in quotes, which most clients leave out."""
    if key is None:
        return None
    if not key.isascii():  # a header has no encoding, so clients would spell it differently
        raise InputError("The header 'Idempotency-Key' takes only ASCII.")
    return key[1:-1] if len(key) > 1 and key[0] == key[-1] == '"' else key


def _key_of(key: str | None) -> str | None:
    return None if key is None else check_id(_id_of(key), f"The header '{_KEY}'")


def _actor(request: Request, by: str) -> str:
    return user_of(request).name or by or "api"


def _summary(run: str, tx: Tx) -> views.View:
    return views.summary(tx, runs.get(tx, run))


async def _accepted(request: Request, run: str) -> Response:
    summary = await site_of(request).read_async(partial(_summary, run))
    if not permissions.sees(user_of(request), summary["owner"]):
        return JSONResponse({"id": run, "status": summary["status"]}, 202)
    response = JSONResponse(summary, 202)
    name = quote(run, safe="") if run.strip(".") else run.replace(".", "%2E")  # or ".." is a parent
    response.headers["location"] = url(request, f"api/runs/{name}")
    return response


async def _reply(request: Request, read: Callable[[Tx], object]) -> Response:
    return await site_of(request).read_async(lambda tx: JSONResponse(read(tx)))
