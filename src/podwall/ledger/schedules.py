"""Each schedule's state, and what people ask of it."""

from dataclasses import replace

from sqlalchemy import bindparam, select

from podwall.base.errors import ConflictError, NotFoundError
from podwall.base.shell import command
from podwall.core.values import ENDED
from podwall.ledger import codec, liveness, runs
from podwall.ledger.runs import RunSummary
from podwall.ledger.schema import schedules
from podwall.ledger.sql import Query, Tx, upsert
from podwall.scheduling import RunRequest, ScheduleSpec, ScheduleState, with_missed

_ALL = Query(select(schedules.c.data).order_by(schedules.c.name))
_GET = Query(select(schedules.c.data).where(schedules.c.name == bindparam("name")))
_PUT = upsert(schedules)


def all_schedules(tx: Tx) -> list[ScheduleState]:
    return [codec.decode(ScheduleState, data) for (data,) in tx.all(_ALL)]


def find(tx: Tx, name: str) -> ScheduleState | None:
    row = tx.one(_GET, name=name) if name.isprintable() else None
    return codec.decode(ScheduleState, row[0]) if row else None


def get(tx: Tx, name: str) -> ScheduleState:
    if (state := find(tx, name)) is None:
        raise NotFoundError(
            f"There is no schedule {name!r:.200}. One is known once a worker has served it, by "
            "its name= or else its pipeline's name. See: podwall schedules"
        )
    return state


def lock(tx: Tx, name: str) -> ScheduleState:
    get(tx, name)  # first, since not every text can name a lock
    tx.lock(f"schedule:{name}")
    return get(tx, name)


def put(tx: Tx, state: ScheduleState) -> None:
    tx.run(_PUT, name=state.spec.name, data=codec.encode(state))


def servers(tx: Tx, state: ScheduleState) -> list[str]:
    """The living workers that fire it."""
    living = liveness.living(tx)
    return [name for name in state.workers if state.spec.pipeline in living.get(name, ())]


def open_run(tx: Tx, state: ScheduleState) -> RunSummary | None:
    """The run that the schedule awaits, unless it has ended."""
    run = runs.find(tx, state.awaited) if state.awaited else None
    return run if run and run.status not in ENDED else None


def serve(tx: Tx, spec: ScheduleSpec, worker: str) -> None:
    """A worker joins. If it is the only one, what has passed since the last one left was missed."""
    tx.lock(f"schedule:{spec.name}")
    state = find(tx, spec.name) or ScheduleState(spec, tx.now)
    others, old = servers(tx, state), state.spec
    state = replace(state, spec=spec, workers=(*others, worker))
    if (old.cron, old.tz) != (spec.cron, spec.tz):  # the new times have never been missed
        state = replace(state, cursor=max(state.cursor, tx.now), backlog=())
    state = replace(state, backlog=state.backlog[-spec.catch_up :] if spec.catch_up else ())
    put(tx, state if others else with_missed(state, tx.now))


def pause(tx: Tx, name: str, by: str) -> None:
    state = lock(tx, name)
    put(tx, replace(state, paused_by=state.paused_by or by, backlog=()))


def resume(tx: Tx, name: str) -> None:
    if (state := lock(tx, name)).paused_by:
        put(tx, replace(state, paused_by=None, cursor=max(state.cursor, tx.now)))


def ask_for_run(tx: Tx, name: str, by: str, key: str | None = None) -> str:
    """Have a worker start a run at once, even of a paused schedule. Gives the run's id."""
    state = lock(tx, name)
    if key is not None and (last := state.last_request) and last.key == key:
        return state.spec.run_id(last.instant)
    if not state.spec.may_overlap and (run := open_run(tx, state)):
        raise ConflictError(
            f"The runs of '{name}' do not overlap, and '{run.id}' is {run.status}. "
            f"See: {command('why', run.id)}"
        )
    instant = state.asked or float(int(tx.now))
    put(tx, replace(state, asked=instant, last_request=RunRequest(instant, by, key)))
    return state.spec.run_id(instant)
