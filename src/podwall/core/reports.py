"""What follows from the reports of workers and timers."""

from functools import partial

from podwall.core import events, failures, frames, jobs, queueing, waits
from podwall.core import saga as sagas
from podwall.core.commands import Task
from podwall.core.constructs import CONSTRUCTS
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.graph import INPUT, Node, NodeKind
from podwall.core.limits import CRASHES_TO_FAIL
from podwall.core.state import Frame, Job, RunState
from podwall.core.subcalls import CallMade, CallUncaught, Suspended
from podwall.core.values import ErrorKind, Failure, Value


def run_started(state: RunState, event: events.RunStarted) -> None:
    state.version_count, state.links = 1, event.links
    state.rules, state.constructs = event.rules, CONSTRUCTS
    state.input = Value(0, event.digest, "input", event.versions)
    state.priority = event.priority
    begin = partial(frames.open_frame, state, Frame(state.graph.root, state.saga), state.input)
    if event.queued:
        queueing.queued(state, event)
        state.awaiting_place[INPUT] = begin
    else:
        begin()


def attempt_started(state: RunState, event: events.AttemptStarted) -> None:
    state.jobs[event.step].token = event.token


def inherited(state: RunState, event: events.Inherited) -> None:
    attempt_started(state, event)
    state.steps[event.step].origin = event.origin


def reused(state: RunState, event: events.Reused) -> None:
    step = state.steps[event.step]
    step.reused = True
    if event.kept:
        sagas.mark_kept(step)
    if step.id in state.waits:
        waits.close(state, step)
        jobs.issue(state, Job(step, Task.ACCEPT, step.inputs))


def sealed(state: RunState, event: events.Sealed) -> None:
    step = state.steps[event.step]
    job = _end(state, event, called=not step.reused)
    state.version_count += 1
    if step.construct is not None:
        step.construct.reported(job, event)
        return
    if step.node.irreversible and not step.reused:
        sagas.add_landed(step)
    frames.deliver(state, step, step.value_of(event))


def construct_noted(state: RunState, event: events.Report) -> None:
    construct = state.steps[event.step].construct
    assert construct is not None
    construct.noted(event)


def call_made(state: RunState, event: CallMade) -> None:
    construct_noted(state, event)
    if suspended := implied_suspension(state.jobs[event.step]):
        construct_reported(state, suspended)


def implied_suspension(job: Job) -> Suspended | None:
    """How a `CallMade` ends an orchestrator's attempt that has no start on record."""
    if job.token is not None:
        return None
    assert job.call is not None and job.call.log is not None
    return Suspended(job.step.id, job.call.id, job.call.log.outcome_count)


def call_uncaught(state: RunState, event: CallUncaught) -> None:
    construct_noted(state, event)
    step = state.steps[event.step]
    assert isinstance(step.construct, Orchestrator)
    # A retry makes the failed call again, with every stage in it.
    if kept := next(iter(step.construct.frames[event.index].saga.kept), None):
        step.frame.saga.why_not_resumable = f"that would repeat the kept effect of '{kept.id}'"


def construct_reported(state: RunState, event: events.Report) -> None:
    job = _end(state, event, called=False)
    assert job.step.construct is not None
    job.step.construct.reported(job, event)


def compensated(state: RunState, event: events.Compensated) -> None:
    job = _end(state, event, called=False)
    sagas.mark_undone(state, job.step)
    if job.then is not None:
        job.then()


def attempt_failed(state: RunState, event: events.AttemptFailed) -> None:
    job = _end(state, event, called=event.called)
    if job.task is Task.ACCEPT:
        _refuse_given_value(state, job, event.failure.message)
    elif jobs.is_irreversible(job) and event.called and not event.fatal:
        failures.doubt(state, job.step, event.failure.message)
    elif event.fatal or not jobs.retry(state, job, event.retry_after, event.trouble):
        failures.give_up(state, job, event.failure)


def interrupted(state: RunState, event: events.Interrupted) -> None:
    job = _end(state, event, called=event.called)
    if jobs.is_irreversible(job) and event.called:
        failures.doubt(state, job.step, "its worker left while it ran")
    else:
        jobs.issue(state, job)


def crashed(state: RunState, event: events.Crashed) -> None:
    had_overrun = event.step in state.overrun
    job = _end(state, event, called=True)
    stage = job.step.node.stage
    if jobs.is_irreversible(job):
        failures.doubt(state, job.step, "its worker was lost while it ran")
    elif had_overrun:
        if not jobs.retry(state, job, None):
            message = "It ran past its timeout, until its worker was lost."
            failures.give_up(state, job, Failure(stage, ErrorKind.TIMEOUT, message))
    elif job.crashes + 1 < CRASHES_TO_FAIL:
        job.crashes += 1
        jobs.issue(state, job)
    elif job.task is Task.ACCEPT:
        _refuse_given_value(state, job, "checking it killed the worker")
    else:
        message = f"Its worker died {CRASHES_TO_FAIL} times while it ran."
        failures.give_up(state, job, Failure(stage, ErrorKind.CRASH, message))


def overran(state: RunState, event: events.Overran) -> None:
    step = state.jobs[event.step].step
    state.overrun.add(step.id)
    message = (
        "It is past its timeout and still running, so it can be neither retried nor undone. "
        "The run goes on when it ends, or when its worker is restarted."
    )
    state.mark_stuck(step, Failure(step.node.stage, ErrorKind.TIMEOUT, message))


def timer_fired(state: RunState, event: events.TimerFired) -> None:
    if (job := state.jobs.get(event.step)) is not None:
        jobs.end_call(state, job)
        jobs.issue(state, job)
        return
    step = state.waits[event.step]
    node = step.node
    waits.close(state, step)
    if node.kind is NodeKind.WAIT:
        waits.signals_of(state, step).missed = True
    if node.default is not None:
        jobs.issue(state, Job(step, Task.DEFAULT, step.inputs))
    else:
        message = f"'{node.owner}' gave no answer within {node.timeout:g} s."
        failures.fail(state, step, Failure(node.stage, ErrorKind.TIMEOUT, message))


def stranded(state: RunState, event: events.Stranded) -> None:
    state.stranded = event.failure
    state.page("incompatible", "is stuck", event.failure)


def adopted(state: RunState, event: events.Event) -> None:
    state.stranded = None
    state.note(events.PageCleared("incompatible"))


def _end(state: RunState, event: events.Report, *, called: bool) -> Job:
    """Close the attempt's job. A stage that was entered may have had an effect, even in failing."""
    job = state.jobs[event.step]
    jobs.end_call(state, job)
    if called and job.task is Task.STAGE:
        sagas.add_effect(job.step)
    # A step that a fork reuses was entered in the original, and an orchestrator must hear so.
    may_have_acted = job.step.reused or (called and not _says_not_done(event))
    if may_have_acted and job.task is Task.STAGE and is_plain(job.step.node):
        sagas.add_lasting_effect(job.step)
    return job


def is_plain(node: Node) -> bool:
    """Whether a stage declares nothing about its effects."""
    return not (node.compensation or node.irreversible or node.pod)


def _says_not_done(event: events.Report) -> bool:
    """`Fatal` does. A spent budget also ends the retries, but it cuts a stage off midway."""
    if not isinstance(event, events.AttemptFailed):
        return False
    return event.fatal and event.failure.kind is ErrorKind.EXCEPTION


def _refuse_given_value(state: RunState, job: Job, reason: str) -> None:
    step = job.step
    if step.node.irreversible:
        failures.refuse_result(state, step, reason)
    else:
        digest = job.subject.digest if job.subject else None
        state.unless_halted(step.frame.saga, partial(waits.refuse, state, step, digest, reason))
