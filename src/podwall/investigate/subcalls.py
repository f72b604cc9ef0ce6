"""What became of an orchestrator's calls, as the investigations need it."""

from collections.abc import Iterator

from podwall.core import events
from podwall.core.commands import Task
from podwall.core.state import Saga, Step
from podwall.core.subcalls import CallUncaught, Suspended
from podwall.ledger.analysis import RunAnalysis, orchestrator_of, subcalls_around


def caught_calls(analysis: RunAnalysis, step: Step) -> Iterator[Saga]:
    """The sagas of the failed calls that the step's function got, and did not raise again."""
    orchestrator = orchestrator_of(step)
    ended = (
        one
        for one in reversed(analysis.attempts.get(step.id, []))
        if isinstance(one.ending, Suspended | events.Sealed | events.AttemptFailed)
    )
    if orchestrator is None or (last := next(ended, None)) is None:
        return
    assert last.log is not None
    cancelled, raised = set(orchestrator.cancelled), analysis.raised.get(step)
    uncaught = [one.index for one in last.reports if isinstance(one, CallUncaught)]
    for outcome in last.log.outcomes[: last.log.outcome_count]:
        if outcome.index in uncaught:  # it failed at once, so it never got the later ones
            return
        saga = orchestrator.frames[outcome.index].saga
        if outcome.failure and saga is not raised and outcome.index not in cancelled:
            yield saga


def canceller_of(step: Step) -> Step | None:
    """The orchestrator that stopped the step, by cancelling the call that it is part of."""
    stopped = (saga for saga, _ in subcalls_around(step) if saga.halted and not saga.failure)
    return next((saga.opener for saga in stopped), None)


def is_suspended(analysis: RunAnalysis, step: Step) -> bool:
    """Whether the step is an orchestrator whose function was last seen waiting for a call."""
    last = analysis.last(step.id, Task.ORCHESTRATE)
    return last is not None and isinstance(last.ending, Suspended)
