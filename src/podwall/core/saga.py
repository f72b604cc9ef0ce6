"""Undoing a run, the body of a `recover`, or an orchestrator's subcall.

A halted saga starts nothing, and waits until nothing in it is live. Then, unless an irreversible
stage has landed in it, its effects are compensated one at a time, the latest to end first. When
sagas inside each other are halted, the outermost does the undoing for all. An effect that an
operator has kept is never compensated, and holds no saga up again.
"""

from functools import partial

from podwall.base.shell import command, resolve_command
from podwall.core import jobs, waits
from podwall.core.commands import Task
from podwall.core.state import Action, Job, RunState, Saga, Step
from podwall.core.values import ErrorKind, Failure, Status


def halt(state: RunState, saga: Saga, failure: Failure | None) -> None:
    """The first failure is the saga's. Without one, the run was cancelled."""
    if saga.halted:
        return
    saga.halted, saga.failure = True, failure
    state.changed_sagas[saga] = None
    for step in list(saga.live):
        if step.id in state.jobs:
            jobs.halt(state, state.jobs[step.id])
        elif step.id in state.waits:
            waits.close(state, step)
            state.deferred.append((step.frame.saga, partial(waits.begin, state, step)))


def resume(state: RunState, saga: Saga) -> None:
    """Send a halted saga forward again. Nothing of it has been undone."""
    saga.halted, saga.failure, saga.is_undone = False, None, False
    for step in saga.landed:
        state.clear_stuck(step)
    held, state.deferred = state.deferred, []
    for inner, action in held:
        state.pending.append(partial(state.unless_halted, inner, action))
        state.changed_sagas[inner] = None


def forbid_resume(saga: Saga, reason: str) -> None:
    """No retry may send it forward, nor a halted saga around it. `reason` follows "as"."""
    for outer in saga.lineage:
        if outer.halted:
            outer.why_not_resumable = reason


def add_effect(step: Step) -> None:
    """An attempt that entered the stage's function has ended, well or badly."""
    step.called = True
    if step.node.compensation is not None:
        for saga in step.frame.saga.lineage:
            saga.effects.pop(step, None)
            saga.effects[step] = None


def add_lasting_effect(step: Step) -> None:
    """A stage that has no compensation may have had an effect."""
    for saga in step.frame.saga.lineage:
        saga.may_have_left_effects = True


def add_landed(step: Step) -> None:
    for saga in step.frame.saga.lineage:
        saga.landed[step] = None


def mark_undone(state: RunState, step: Step) -> None:
    step.undone = True
    for saga in step.frame.saga.lineage:
        saga.effects.pop(step, None)
        saga.landed.pop(step, None)
        saga.has_undone_a_step = True
    state.changed_sagas[step.frame.saga] = None


def mark_kept(step: Step) -> None:
    add_lasting_effect(step)
    for saga in step.frame.saga.lineage:
        saga.effects.pop(step, None)
        saga.landed.pop(step, None)
        saga.kept[step] = None


def compensate(state: RunState, step: Step, then: Action | None = None) -> None:
    jobs.issue(state, Job(step, Task.COMPENSATE, step.inputs, subject=step.result, then=then))


def unwind(state: RunState, changed: Saga) -> None:
    """Take the next step of undoing, if it is time for one."""
    saga = changed.outermost_halted()
    if saga is None or saga.live or state.ended:
        return
    if saga.landed:
        _block_on_landed(state, saga)
    elif saga.effects:
        compensate(state, next(reversed(saga.effects)))
    elif not saga.is_undone:
        saga.is_undone = True
        if saga.opener is None:
            _end_run(state, saga.failure)
        else:
            assert saga.opener.construct is not None
            saga.opener.construct.saga_undone(saga)


def _block_on_landed(state: RunState, saga: Saga) -> None:
    if saga.failure:
        cause = f"stage '{saga.failure.stage}' failed ({saga.failure.message})"
        retrying = "To carry the run on"
    elif "closed_by" in state.links:
        cause, retrying = "its correlation was closed", "To keep every effect, and undo no more"
    else:
        cause, retrying = "the run was cancelled", "To take the cancellation back"
    retry = "" if saga.why_not_resumable else f"{retrying}: {command('retry', state.run_id)}\n"
    for step in saga.landed:
        if step.id not in state.blockers:
            message = (
                f"It succeeded and cannot be undone, but {cause}.\n"
                f"{retry}{ways_to_settle(state, step)}"
            )
            state.mark_stuck(step, Failure(step.node.stage, ErrorKind.IN_DOUBT, message))


def ways_to_settle(state: RunState, step: Step, *, may_keep: bool = True) -> str:
    """The commands for an effect that podwall cannot undo, one on each line."""
    resolve = partial(resolve_command, state.run_id, step.id)
    keep = f"\nTo let it stand, and undo the rest: {resolve('--keep')}" if may_keep else ""
    return f"If it has been undone by hand: {resolve('--undone')}{keep}"


def _end_run(state: RunState, failure: Failure | None) -> None:
    state.ended = Status.FAILED if failure else Status.CANCELLED
    if failure:
        state.page("failed", "failed", failure)
