"""What follows from the requests of people and of other programs."""

from podwall.core import events, failures, jobs, reports, waits
from podwall.core import saga as sagas
from podwall.core.state import Blocker, RunState
from podwall.core.values import ErrorKind, Failure


def cancel_requested(state: RunState, event: events.CancelRequested) -> None:
    sagas.halt(state, state.saga, None)


def answered(state: RunState, event: events.Answered) -> None:
    step = state.waits[event.step]
    waits.close(state, step)
    waits.accept(state, step, event.digest)


def signalled(state: RunState, event: events.Signalled) -> None:
    waits.signal(state, event.name, event.digest)


def retry_requested(state: RunState, event: events.RetryRequested) -> None:
    state.retried_at = state.seq
    if state.stranded is not None:
        reports.adopted(state, event)
        return
    for blocker in list(state.blockers.values()):
        step, job = blocker.step, blocker.job
        if job is not None:
            state.clear_stuck(step)
            job.attempt, job.failures, job.crashes = job.attempt + 1, 0, 0
            jobs.issue(state, job)
        elif can_go_forward(blocker) and (saga := step.frame.saga.outermost_halted()) is not None:
            sagas.resume(state, saga)


def resolved(state: RunState, event: events.Resolved) -> None:
    blocker = state.blockers[event.step]
    step = blocker.step
    state.clear_stuck(step)
    if event.finding is events.Finding.KEEP:
        _keep(state, blocker)
        return
    state.leave(step)
    if event.digest is not None:
        waits.accept(state, step, event.digest)
    elif blocker.job is not None:
        sagas.mark_undone(state, step)
        if blocker.job.then is not None:
            blocker.job.then()
    elif has_landed(blocker):
        sagas.mark_undone(state, step)
        sagas.forbid_resume(step.frame.saga, "part of it has been undone by hand")
    else:
        found = "undone by hand" if event.finding is events.Finding.UNDONE else "not done"
        failure = Failure(step.node.stage, ErrorKind.IN_DOUBT, f"An operator found it {found}.")
        failures.fail(state, step, failure)


def _keep(state: RunState, blocker: Blocker) -> None:
    step, job, saga = blocker.step, blocker.job, blocker.step.frame.saga
    sagas.mark_kept(step)
    if job is not None and job.then is not None:
        sagas.forbid_resume(saga, f"a fallback would repeat the kept effect of '{step.id}'")
    halted = saga.outermost_halted()
    assert halted is not None
    # Other landed steps are blockers already. Going over them each time would be quadratic.
    if job is not None or not halted.landed:
        state.leave(step)


def is_cancelled(state: RunState) -> bool:
    return state.saga.halted and state.saga.failure is None


def has_landed(blocker: Blocker) -> bool:
    return blocker.step in blocker.step.frame.saga.landed


def can_go_forward(blocker: Blocker) -> bool:
    saga = blocker.step.frame.saga.outermost_halted()
    return has_landed(blocker) and saga is not None and saga.why_not_resumable is None
