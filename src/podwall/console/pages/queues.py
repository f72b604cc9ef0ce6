"""Queues and schedules, and pausing, resuming or running a schedule."""

from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from podwall.base.errors import ConflictError, InputError
from podwall.console.notices import Done
from podwall.console.pages.actions import Sent, act
from podwall.console.rendering import page, url
from podwall.console.site import site_of
from podwall.investigate import queues
from podwall.investigate.views import View
from podwall.ledger import runs, schedules
from podwall.ledger.sql import Tx
from podwall.scheduling import ScheduleState

router = APIRouter()


@router.get("/queues")
def list_queues_and_schedules(request: Request) -> Response:
    return _show(request)


@router.post("/queues")
async def act_on_schedule(request: Request) -> Response:
    here = url(request, "queues")

    def write(sent: Sent, by: str, tx: Tx) -> Done:
        state, name = schedules.lock(tx, sent.about), sent.about
        match sent.action:
            case "pause":
                if state.paused_by not in (None, by):
                    raise ConflictError(f"{state.paused_by} paused '{name}' before you did this.")
                schedules.pause(tx, name, by)
                return Done(here, f"The schedule '{name}' is paused.")
            case "resume":
                schedules.resume(tx, name)
                return Done(here, f"The schedule '{name}' goes on from now.")
            case "run":
                if (last := state.last_request) is None or sent.seen in (None, _seen_of(state)):
                    run = schedules.ask_for_run(tx, name, by)
                elif last.by == by:
                    run = state.spec.run_id(last.instant)
                else:
                    raise ConflictError(f"{last.by} asked for a run before you did this.")
                text = f"A worker starts the run '{run}'."
                return Done(here, text, "Open it", url(request, "runs", run))
        raise InputError("'action' is pause, resume or run.")

    async def do(sent: Sent) -> Done:
        return await site_of(request).write(partial(write, sent, sent.by))

    return await act(request, do, partial(_show, request))


def _seen_of(state: ScheduleState) -> int:
    return int(state.last_request.instant) if state.last_request else 0


def _schedule(tx: Tx, state: ScheduleState) -> View:
    view = queues.schedule(tx, state)
    return view | {
        "run": view["last_run"] and runs.find(tx, view["last_run"]),
        "held_by": None if state.spec.may_overlap else schedules.open_run(tx, state),
        "asked_by": state.last_request.by if state.asked and state.last_request else None,
        "seen": _seen_of(state),
    }


def _show(request: Request, status: int = 200, **values: Any) -> Response:
    def show(tx: Tx) -> Response:
        found = [_schedule(tx, state) for state in schedules.all_schedules(tx)]
        values.update(queues=queues.queues(tx), schedules=found)
        return page(request, tx, "queues", status, **values)

    return site_of(request).read(show)
