"""When each attempt ran and each wait lasted, as bars on one axis.

A stretch in which nothing ran is drawn short, or a night's wait would hide every attempt.
"""

from bisect import bisect_right
from dataclasses import dataclass, replace

from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.state import Saga
from podwall.core.subcalls import CallCancelled
from podwall.ledger import loops
from podwall.ledger.analysis import AttemptRecord, RunAnalysis, loop_around, tool_of

MAX_ROWS = 200
_MAX_PAUSES, _MAX_BARS_IN_ROW = 50, 250
_WAIT_ENDS = (events.QuestionClosed, events.AttemptStarted)
_LONG_PAUSE = 0.5  # a pause is shortened if it exceeds this share of the busy time
_PAUSE_WIDTH = 0.15  # and is then drawn as this share of the remaining time


@dataclass(frozen=True)
class Bar:
    began: float
    ended: float
    state: str
    note: str = ""
    left: float = 0.0  # in percent, like the width
    width: float = 0.0
    is_attempt: bool = False


@dataclass(frozen=True)
class StepRow:
    step: str
    undoing: bool
    bars: list[Bar]
    title: str = ""  # if the step's id will not do

    @property
    def attempts(self) -> int:
        return sum(bar.is_attempt for bar in self.bars)

    @property
    def succeeded(self) -> bool:
        return all(bar.state in ("sealed", "chose", "counted") for bar in self.bars)


@dataclass(frozen=True)
class Timeline:
    rows: list[StepRow]
    hidden: int
    pauses: list[Bar]
    began: float


def timeline_of(analysis: RunAnalysis, now: float) -> Timeline:
    entries = analysis.history.entries
    now = entries[-1].at if analysis.state.ended else max(now, entries[-1].at)
    found: dict[tuple[str, bool], list[Bar]] = {}
    for step, bar in [*_orchestrators(analysis, now), *_waits(analysis, now)]:
        found.setdefault((step, False), []).append(bar)
    busy = []  # an orchestrator only waits for its calls, so a pause under it is still a pause
    for step, tries in analysis.attempts.items():
        for one in tries:
            if one.task is not Task.ORCHESTRATE:
                busy.append(_bar(one, now))
                found.setdefault((step, one.task is Task.COMPENSATE), []).append(busy[-1])
    rows = [StepRow(*key, sorted(bars, key=lambda bar: bar.began)) for key, bars in found.items()]
    rows = _with_loops_condensed(analysis, rows)
    axis = _Axis(entries[0].at, now, busy)
    shown = sorted(rows, key=lambda row: row.succeeded)[:MAX_ROWS]
    shown.sort(key=lambda row: row.bars[0].began)
    placed = [
        replace(row, bars=list(map(axis.place, row.bars[-_MAX_BARS_IN_ROW:]))) for row in shown
    ]
    pauses = list(map(axis.place, axis.pauses[:_MAX_PAUSES]))
    return Timeline(placed, len(rows) - len(shown), pauses, entries[0].at)


def _with_loops_condensed(analysis: RunAnalysis, rows: list[StepRow]) -> list[StepRow]:
    """What went well in an agent loop takes one row for its model, and one for each tool."""
    kept, shared = [], dict[object, StepRow]()
    for row in rows:
        step = analysis.state.steps[row.step]
        loop, stage = loop_around(step), step.node.stage
        if loop is None or not row.succeeded:
            title = stage + "".join(step.id.partition("[")[1:]) if tool_of(step) else ""
            kept.append(replace(row, title=title))
        elif step.node.role not in loops.BOOKKEEPING:
            blank = StepRow(f"{stage}, in {loop.step.node.stage}", row.undoing, [], stage)
            shared.setdefault((loop.step.node.id, stage), blank).bars.extend(row.bars)
    return [*kept, *shared.values()]


def _bar(attempt: AttemptRecord, now: float) -> Bar:
    ending, ended = attempt.ending, attempt.end.at if attempt.end else now
    state, note = ending.kind if ending else "running", ""
    if isinstance(ending, events.AttemptFailed) and loops.asks_for_approval(ending.failure):
        state = loops.ASKED_FOR_APPROVAL
    elif isinstance(ending, events.AttemptFailed):
        state, note = "failed", ending.failure.message
    is_attempt = attempt.task is not Task.ACCEPT and state != "counted"
    return Bar(attempt.start.at, ended, state, note, is_attempt=is_attempt)


def _orchestrators(analysis: RunAnalysis, now: float) -> list[tuple[str, Bar]]:
    """One bar covers all of an orchestrator's short attempts, up to its result or its failure."""
    steps, bars = analysis.state.steps, []
    unfinished: dict[str, Bar] = {}
    for _, at, event, *_ in analysis.history.entries:
        if not isinstance(event, events.AttemptStarted | events.Report):
            continue
        if not isinstance(steps[event.step].construct, Orchestrator):
            continue
        began = unfinished.pop(event.step).began if event.step in unfinished else at
        if isinstance(event, events.Sealed):
            bars.append((event.step, Bar(began, at, "sealed")))
        elif isinstance(event, events.AttemptFailed):
            bars.append((event.step, Bar(began, at, "failed", event.failure.message)))
        else:
            unfinished[event.step] = Bar(began, at, "stopped")
    for step, bar in unfinished.items():
        is_halted = steps[step].frame.saga.outermost_halted()
        bars.append((step, bar if is_halted else Bar(bar.began, now, "running")))
    return bars


def _waits(analysis: RunAnalysis, now: float) -> list[tuple[str, Bar]]:
    state, waits, since = analysis.state, [], dict[str, float]()
    cancels: dict[Saga, float] = {}
    for _, at, event, *_ in analysis.history.entries:
        if isinstance(event, events.Asked | events.AwaitingSignal):
            since.setdefault(event.step, at)
        elif isinstance(event, _WAIT_ENDS) and event.step in since:
            waits.append((event.step, Bar(since.pop(event.step), at, "waiting")))
        elif isinstance(event, CallCancelled):
            orchestrator = state.steps[event.step].construct
            assert isinstance(orchestrator, Orchestrator)
            cancels[orchestrator.frames[event.index].saga] = at
    for step, at in since.items():
        # No event closes a wait for a signal when its call is cancelled.
        sagas = state.steps[step].frame.saga.lineage
        ended = min((cancels.get(saga, now) for saga in sagas if saga.halted), default=now)
        waits.append((step, Bar(at, max(at, ended), "waiting")))
    return waits


class _Axis:
    def __init__(self, began: float, ended: float, bars: list[Bar]) -> None:
        gaps, reached = [], began
        for bar in [*sorted(bars, key=lambda bar: bar.began), Bar(ended, ended, "")]:
            if bar.began > reached:
                gaps.append(Bar(reached, bar.began, "pause"))
            reached = max(reached, bar.ended)
        busy = reached - began - sum(gap.ended - gap.began for gap in gaps)
        self.pauses = [gap for gap in gaps if gap.ended - gap.began > max(_LONG_PAUSE * busy, 1)]
        unpaused = reached - began - sum(gap.ended - gap.began for gap in self.pauses)
        self._moments, self._places = [began], [0.0]
        for pause in [*self.pauses, Bar(reached, reached, "")]:
            start = self._places[-1] + pause.began - self._moments[-1]
            self._moments += [pause.began, pause.ended]
            self._places += [
                start,
                start + (_PAUSE_WIDTH * unpaused or 1) * (pause.ended > pause.began),
            ]

    def place(self, bar: Bar) -> Bar:
        left = min(self._percent(bar.began), 99.5)
        width = max(self._percent(bar.ended) - left, 0.5)
        return replace(bar, left=round(left, 2), width=round(width, 2))

    def _percent(self, at: float) -> float:
        index = max(1, min(bisect_right(self._moments, at), len(self._moments) - 1))
        (early, late), (start, end) = (
            s[index - 1 : index + 1] for s in (self._moments, self._places)
        )
        share = (at - early) / (late - early) if late > early else 1
        return 100 * (start + share * (end - start)) / (self._places[-1] or 1)
