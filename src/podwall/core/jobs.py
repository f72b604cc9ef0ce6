"""A job's attempts: when they are issued, spaced out and taken back."""

import zlib
from functools import partial

from podwall.core.commands import Call, Interrupt, Task
from podwall.core.events import RetryScheduled, Trouble
from podwall.core.graph import Backoff
from podwall.core.state import Job, RunState, Step
from podwall.core.subcalls import AgentState

_ONCE = Backoff()
_JITTER = 0.25


def issue(state: RunState, job: Job) -> None:
    """Ask for the job's next attempt.

    A halted saga holds it back, and so does the lack of a place, unless it settles an effect.
    """
    step = job.step
    if _is_held_back(job):
        state.deferred.append((step.frame.saga, partial(issue, state, job)))
        return
    if not state.has_place and not _settles_an_effect(job):
        state.awaiting_place[step.id] = partial(issue, state, job)
        return
    step.calls += 1
    if job.task is Task.STAGE:
        step.attempts = job.attempt
    job.call = Call(
        id=f"{step.id}:{step.calls}",
        issued=state.seq,
        step=step.id,
        node=step.node,
        task=job.task,
        inputs=job.inputs,
        attempt=job.attempt,
        iteration=step.frame.iteration,
        crashes=job.crashes,
        subject=job.subject,
        failure=job.failure,
        stands_in_for=step.primary.node if step.primary else None,
        origin=step.origin,
        parents=step.parents(job.inputs),
        log=step.construct.log() if step.construct else None,
        inside=_agent_around(step) if step.node.role and job.task is Task.STAGE else None,
    )
    state.jobs[step.id] = job
    state.enter(step)
    state.commands.append(job.call)


def _agent_around(step: Step) -> tuple[AgentState, str]:
    loop = step.frame.opener
    assert loop is not None
    log = loop.construct.log() if loop.construct else None
    assert log is not None
    agent = AgentState(loop.id, loop.node, loop.inputs, loop.frame.iteration, log)
    return agent, log.subcalls[step.frame.index].key or ""


def end_call(state: RunState, job: Job) -> None:
    """The job's attempt or its backoff is over."""
    step = job.step
    del state.jobs[step.id]
    # Clear the token, so that a late report from this attempt is refused.
    job.call, job.token, job.interrupted = None, None, False
    if step.id in state.spending.holds:
        state.spending.forfeit(step.id)
    if step.id in state.overrun:
        state.overrun.remove(step.id)
        state.clear_stuck(step)
    state.leave(step)


def halt(state: RunState, job: Job) -> None:
    """Take back a job that has not started, and interrupt one that may be interrupted."""
    if _settles_an_effect(job) or job.interrupted:
        return
    if job.token is not None and is_irreversible(job):
        return
    if job.call is not None:
        state.commands.append(Interrupt(job.call.id))
    if job.token is None:
        end_call(state, job)
        issue(state, job)  # which is held back, until the saga is sent forward or has a place
    else:
        job.interrupted = True


def is_irreversible(job: Job) -> bool:
    return job.task is Task.STAGE and job.step.node.irreversible


def _settles_an_effect(job: Job) -> bool:
    """It undoes one, or records that an irreversible one happened. A halted saga needs both."""
    return job.task is Task.COMPENSATE or (job.task is Task.ACCEPT and job.step.node.irreversible)


def _is_held_back(job: Job) -> bool:
    return job.step.frame.saga.outermost_halted() is not None and not _settles_an_effect(job)


def retry(state: RunState, job: Job, asked: float | None, trouble: Trouble | None = None) -> bool:
    """Count a failed attempt, and arrange the next one if the job has one left."""
    step, policy = job.step, _policy(job)
    job.failures += 1
    if job.failures >= policy.attempts:
        return False
    job.attempt += 1
    usual = backoff(policy, job.failures, f"{state.run_id} {step.id} {job.attempt}")
    delay = delay_of(usual, asked, trouble)
    if delay <= 0 or _is_held_back(job):
        issue(state, job)
    else:
        state.jobs[step.id] = job
        state.enter(step)
        state.set_timer(step, state.now + delay)
        state.note(RetryScheduled(step.id, state.now + delay))
    return True


def delay_of(usual: float, asked: float | None, trouble: Trouble | None) -> float:
    """A stage's own `RetryAfter` replaces the backoff. A provider's delay only lengthens it."""
    if asked is None:
        return usual
    return asked if trouble is None else max(asked, usual)


def _policy(job: Job) -> Backoff:
    node = job.step.node
    if job.task is Task.COMPENSATE and node.compensation is not None:
        return node.compensation
    return node.retry if job.task is Task.STAGE else _ONCE


def backoff(policy: Backoff, failures: int, seed: str) -> float:
    try:
        base = policy.delay * policy.factor ** (failures - 1)
    except OverflowError:
        base = policy.max_delay if policy.delay else 0.0
    # The jitter is a hash, so that every fold of the run finds the same time.
    spread = zlib.crc32(seed.encode()) / 2**32
    return min(base, policy.max_delay) * (1 + _JITTER * spread)
