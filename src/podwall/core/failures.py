"""A step is out of attempts. It is in doubt, or goes to a fallback, or halts its saga."""

from dataclasses import replace
from functools import partial

from podwall.base.shell import command, resolve_command
from podwall.core import frames, jobs
from podwall.core import saga as sagas
from podwall.core.commands import Task
from podwall.core.graph import NodeKind
from podwall.core.state import Job, RunState, Step
from podwall.core.values import ErrorKind, Failure


def give_up(state: RunState, job: Job, failure: Failure) -> None:
    step = job.step
    if job.task is Task.COMPENSATE:
        message = (
            f"Its compensation failed: {failure.message.rstrip('.')}.\n"
            f"To try again: {command('retry', state.run_id)}\n"
            f"{sagas.ways_to_settle(state, step, may_keep=not clears_way_for_fallback(job))}"
        )
        state.enter(step)
        state.mark_stuck(step, Failure(step.node.stage, ErrorKind.COMPENSATION, message), job)
    elif step.construct is not None:
        # A construct keeps its place: if the saga is sent forward, only this job is done again.
        sagas.halt(state, step.frame.saga, failure)
        job.failures = job.crashes = 0
        state.unless_halted(step.frame.saga, step.construct.before_retry)
        jobs.issue(state, job)
    else:
        fail(state, step, failure)


def clears_way_for_fallback(job: Job) -> bool:
    """Whether a fallback waits for this compensation, so that the effect must not stand."""
    return job.then is not None and job.step.frame.saga.outermost_halted() is None


def doubt(state: RunState, step: Step, cause: str) -> None:
    """An irreversible stage may or may not have had its effect. Only a person can say."""
    step.doubt = cause
    _block_in_doubt(state, step, "Find out.")


def refuse_result(state: RunState, step: Step, reason: str) -> None:
    """The result that a person gave breaks its contract. The doubt stays, and so does its cause."""
    _block_in_doubt(state, step, f"The result that was given is refused: {reason}")


def _block_in_doubt(state: RunState, step: Step, remark: str) -> None:
    resolve = partial(resolve_command, state.run_id, step.id)
    message = (
        f"It cannot be undone and may have happened ({step.doubt}). {remark}\n"
        f"If it happened: {resolve('--result', 'JSON')}\n"
        f"If it did not: {resolve('--not-done')}\n"
        f"If it has been undone by hand: {resolve('--undone')}"
    )
    state.enter(step)
    state.mark_stuck(step, Failure(step.node.stage, ErrorKind.IN_DOUBT, message))


def fail(state: RunState, step: Step, failure: Failure) -> None:
    step.failure = failure
    chain = _chain(step)
    position = chain.index(step.node.id)
    if position + 1 < len(chain):
        state.unless_halted(step.frame.saga, partial(_fall_back, state, step, chain[position + 1]))
        return
    tried = [state.steps[name + step.frame.suffix] for name in chain]
    failure = _summary(tried)
    restart = _restart_index(tried)
    if restart == len(tried):
        frames.fail_for_good(state, step, failure)
    else:
        sagas.halt(state, step.frame.saga, failure)
        state.deferred.append((step.frame.saga, partial(frames.begin, state, tried[restart])))


def _chain(step: Step) -> tuple[str, ...]:
    node = (step.primary or step).node
    return (node.id, *node.fallbacks)


def _restart_index(tried: list[Step]) -> int:
    """Where in a chain of fallbacks an operator's retry begins."""
    last = tried[-1]
    if last in last.frame.saga.effects:  # no other may serve while its effect stands
        return len(tried) - 1
    # A stage that was undone, or is irreversible and was called, must not run again.
    spent = [i for i, s in enumerate(tried) if s.undone or (s.node.irreversible and s.called)]
    return spent[-1] + 1 if spent else 0


def _summary(tried: list[Step]) -> Failure:
    """The first stage's failure, with what became of its fallbacks."""
    first, *others = [step.failure for step in tried if step.failure is not None]
    endings = "".join(
        f" Fallback '{step.node.function if step.node.kind is NodeKind.STAGE else step.node.kind}'"
        f" failed too: {failure.message}"
        for step, failure in zip(tried[1:], others, strict=True)
    )
    message = f"{first.message.removesuffix('.')}.{endings}" if endings else first.message
    return replace(first, message=message)


def _fall_back(state: RunState, failed: Step, name: str) -> None:
    saga = failed.frame.saga
    if failed in saga.effects:
        again = partial(state.unless_halted, saga, partial(_fall_back, state, failed, name))
        sagas.compensate(state, failed, then=again)
        return
    step = state.steps.get(name + failed.frame.suffix)
    if step is None:
        step = frames.add_step(state, state.graph.nodes[name], failed.frame, failed.promise)
        step.primary, step.inputs = failed.primary or failed, failed.inputs
    chain = _chain(failed)
    step.cause = _summary([state.steps[n + step.frame.suffix] for n in chain[: chain.index(name)]])
    frames.begin(state, step)
