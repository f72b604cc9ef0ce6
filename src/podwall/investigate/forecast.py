"""What would follow from a request. The console, `why` and the commands all take it from here.

No rule is repeated: the request is applied to a copy of the run, and the core says what it sets
off. Work whose outcome the request depends on, such as a compensation, is assumed to succeed. The
forecast ends where the run calls a stage again, waits, ends or is stuck.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from podwall.core import events, jobs
from podwall.core.commands import Task
from podwall.core.decide import fold
from podwall.core.events import Event
from podwall.core.requests import has_landed, is_cancelled
from podwall.core.state import Blocker, RunState, Step
from podwall.core.values import Status
from podwall.investigate.dry_run import DryRun
from podwall.ledger.history import History

_MAX_NAMES = 5
_SEAL_A_VALUE = (Task.ACCEPT, Task.DEFAULT, Task.DESCRIBE, Task.GATHER)  # and call no stage
_ENDINGS = {
    Status.COMPLETED: "The run completes.",
    Status.FAILED: "The run ends as failed.",
    Status.CANCELLED: "The run ends as cancelled.",
}


@dataclass
class Forecast:
    state: RunState  # of the run, where the forecast ends
    needs_code: bool = False  # no worker's code fits the run, so the rest has to wait for one
    takes_cancel_back: bool = False
    queues: bool = False
    kept: list[str] = field(default_factory=list)
    stopped: list[str] = field(default_factory=list)
    awaited: list[str] = field(default_factory=list)  # irreversible steps that are running
    undone: list[str] = field(default_factory=list)  # in order

    def __str__(self) -> str:
        sentences = []
        if self.takes_cancel_back:
            closed = "closed_by" in self.state.links
            sentences.append(
                "This gives up undoing the correlation, whose effects stay."
                if closed
                else "This takes the cancellation back."
            )
        if self.kept:
            sentences.append(f"What {_names(self.kept)} did stands.")
        if self.needs_code:
            sentences.append("No stage is called until a worker has code that fits the run.")
        if self.queues:
            sentences.append("If its queue is full, the run waits for the next free place.")
        if self.stopped:
            sentences.append(f"A worker stops {_names(self.stopped)}.")
        if self.awaited:
            sentences.append(f"{_names(self.awaited)} cannot be stopped, and may yet succeed.")
        if self.undone:
            sentences.append(f"A worker undoes {_names(self.undone, ', then ')}.")
        return " ".join([*sentences, *self._ending()])

    def _ending(self) -> Iterable[str]:
        state = self.state
        if state.ended:
            yield _ENDINGS[state.ended]
            return
        if going := [name for name in state.jobs if name not in state.overrun]:
            yield f"The run goes on with {_names(going)}."
        if state.waits:
            yield f"The run waits at {_names([*state.waits])}."
        by_reason: dict[str, list[str]] = {}
        for name, blocker in state.blockers.items():
            by_reason.setdefault(_reason(state, blocker), []).append(name)
        if by_reason:
            places = "; and at ".join(f"{_names(at)}, {why}" for why, at in by_reason.items())
            is_sure = not (going or self.awaited)
            yield f"The run {'is' if is_sure else 'will be'} stuck at {places}."
            left = [step.id for step in state.saga.effects if step.id not in state.blockers]
            if left and state.saga.halted:
                yield f"Until that is settled, nothing undoes {_names(left)}."


def forecast(history: History, *requests: Event, before: int | None = None) -> Forecast:
    """Apply admissible `requests` to the run as it is now, or as it was `before` that seq."""
    state = fold(history.summary.id, history.graph, history.entries[:before])
    dry, found = DryRun(state), Forecast(state, needs_code=state.stranded is not None)
    was_cancelled = is_cancelled(state)
    was_kept = set(state.saga.kept)
    for request in requests:
        dry.append(request)
    newly_kept = state.saga.kept.keys() - was_kept
    found.kept = [name for name, step in state.steps.items() if step in newly_kept]
    found.takes_cancel_back = was_cancelled and not is_cancelled(state)
    if state.stranded and not state.ended:
        dry.append(events.Adopted())
    found.needs_code &= not state.ended
    for name, job in list(state.jobs.items()):
        if job.task is Task.COMPENSATE and job.call is None:
            dry.append(events.TimerFired(name))
    while step := dry.next_step():
        if step.id in state.jobs and step.id not in state.overrun:
            _finish_call(dry, step, found)
    found.queues = dry.queues
    return found


def _finish_call(dry: DryRun, step: Step, found: Forecast) -> None:
    """Give the step's call its best outcome. New work is left open, since it could go any way."""
    job = dry.state.jobs[step.id]
    is_awaited = jobs.is_irreversible(job) and step.frame.saga.outermost_halted() is not None
    if not (job.interrupted or is_awaited or job.task in (Task.COMPENSATE, *_SEAL_A_VALUE)):
        return
    place = (step.id, job.token) if job.token else dry.begin(step)
    if job.interrupted:
        found.stopped.append(step.id)
        dry.append(events.Interrupted(*place))
    elif job.task is Task.COMPENSATE:
        found.undone.append(step.id)
        dry.append(events.Compensated(*place))
    else:
        found.awaited += [step.id] if is_awaited else []
        dry.append(events.Sealed(*place, "", "", version=dry.state.version_count))


def _reason(state: RunState, blocker: Blocker) -> str:
    if blocker.step.id in state.overrun:
        return "which is past its timeout and still running"
    if blocker.job is not None:
        return "whose compensation failed"
    return "which cannot be undone" if has_landed(blocker) else "which may or may not have happened"


def _names(steps: Sequence[str], separator: str = ", ") -> str:
    more = f" and {len(steps) - _MAX_NAMES:,} more" if steps[_MAX_NAMES:] else ""
    return separator.join(steps[:_MAX_NAMES]) + more
