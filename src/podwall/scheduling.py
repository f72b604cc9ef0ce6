"""When a schedule fires. Instants are seconds since the Unix epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import takewhile
from zoneinfo import ZoneInfo

from cronsim import CronSim

LATE = 60.0  # seconds after which an instant that nobody has fired counts as missed


@dataclass(frozen=True, slots=True)
class ScheduleSpec:
    name: str
    pipeline: str
    cron: str
    tz: str
    may_overlap: bool
    catch_up: int

    def instants(self, after: float) -> Iterator[float]:
        """Every later instant, in order.

        cronsim follows cron at clock changes only for five fields: a time of day that comes twice
        fires once, and one that is left out fires at the change. So the seconds are added here.
        """
        fields = self.cron.split()
        start = datetime.fromtimestamp(after - 60, ZoneInfo(self.tz))
        seconds = sorted(CronSim(self.cron, start).seconds) if fields[5:] else [0]
        for minute in CronSim(" ".join(fields[-5:]), start):
            for instant in (minute.timestamp() + second for second in seconds):
                if instant > after:
                    yield (after := instant)

    def between(self, after: float, until: float) -> list[float]:
        return list(takewhile(lambda instant: instant <= until, self.instants(after)))

    def run_id(self, instant: float) -> str:
        return f"{self.name}@{datetime.fromtimestamp(instant, UTC):%Y-%m-%dT%H:%M:%SZ}"


@dataclass(frozen=True, slots=True)
class RunRequest:
    instant: float
    by: str
    key: str | None = None  # the sender's idempotency key


@dataclass(frozen=True, slots=True)
class ScheduleState:
    spec: ScheduleSpec  # that of the worker which came last
    cursor: float  # every instant up to here has been dealt with
    workers: tuple[str, ...] = ()  # those that have served it; some may have died since
    paused_by: str | None = None
    backlog: tuple[float, ...] = ()  # missed instants that are still to run
    asked: float | None = None  # when a person asked for a run at once
    last_request: RunRequest | None = None  # kept after its run has started, to tell a repeat
    last: float | None = None  # the instant of the latest run
    awaited: str | None = None  # the run that must end before the next one that may not overlap
    skipped: float | None = None  # the latest instant that was skipped
    skips: int = 0
    paged_for: str | None = None  # the stuck run of which the owner has been told


def with_missed(state: ScheduleState, until: float) -> ScheduleState:
    """Count the instants up to `until` as missed, and keep the latest of them to catch up."""
    spec, span = state.spec, 60.0
    if until <= state.cursor:
        return state
    if state.paused_by or not spec.catch_up:
        return replace(state, cursor=until)
    # Look back in growing spans: a long downtime may hold millions of instants.
    while True:
        missed = spec.between(max(state.cursor, until - span), until)
        if len(missed) >= spec.catch_up or until - span <= state.cursor:
            return replace(state, cursor=until, backlog=(*state.backlog, *missed)[-spec.catch_up :])
        span *= 4


def advance(state: ScheduleState, now: float, is_busy: bool) -> tuple[ScheduleState, list[float]]:
    """The next state, and the instants to fire. `is_busy` says that the awaited run is open."""
    spec, fired = state.spec, []

    def fire(instant: float, *, is_awaited: bool) -> None:
        nonlocal state, is_busy
        fired.append(instant)
        state = replace(state, last=instant)
        if is_awaited:
            state, is_busy = replace(state, awaited=spec.run_id(instant)), True

    if state.asked is not None and (spec.may_overlap or not is_busy):
        fire(state.asked, is_awaited=not spec.may_overlap)
        state = replace(state, asked=None)
    if state.paused_by:
        return state, fired
    if next(spec.instants(state.cursor), now) < now - LATE:
        state = with_missed(state, now - LATE)
    if state.backlog and not is_busy:
        fire(state.backlog[0], is_awaited=True)
        state = replace(state, backlog=state.backlog[1:])
    for instant in spec.between(state.cursor, now):
        state = replace(state, cursor=instant)
        if spec.may_overlap or not is_busy:
            fire(instant, is_awaited=not spec.may_overlap)
        else:
            state = with_skipped(state, instant)
    return state, fired


def with_skipped(state: ScheduleState, instant: float) -> ScheduleState:
    return replace(state, skipped=instant, skips=state.skips + 1)
