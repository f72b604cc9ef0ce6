"""What a run has done to the world outside, as far as the ledger knows."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any

from podwall.core import events
from podwall.core.commands import Task
from podwall.core.graph import Node
from podwall.core.state import Step
from podwall.core.values import Value
from podwall.define.context import Context
from podwall.ledger.analysis import RunAnalysis


class Effect(StrEnum):
    RUNNING = "running"
    LANDED = "landed"
    IN_DOUBT = "in_doubt"  # it was called and gave no result, and has not been undone
    NOT_DONE = "not_done"
    UNDOING = "undoing"
    UNDO_FAILED = "undo_failed"
    UNDONE = "undone"
    UNDONE_BY_HAND = "undone_by_hand"
    REUSED = "reused"  # a fork took the result over, and the effect stays another run's


GONE = frozenset({Effect.NOT_DONE, Effect.UNDONE, Effect.UNDONE_BY_HAND})


def has_effect(node: Node) -> bool:
    return node.irreversible or node.compensation is not None


def effects_of(analysis: RunAnalysis) -> dict[Step, Effect]:
    """The effect of each compensable or irreversible step that was called, in starting order."""
    steps = (analysis.state.steps[name] for name in analysis.attempts)
    found = {step: _effect_of(analysis, step) for step in steps if has_effect(step.node)}
    return {step: effect for step, effect in found.items() if effect is not None}


def effect_handed_to(analysis: RunAnalysis, step: Step) -> Step | None:
    """A step with an effect whose result `step` takes, if there is one.

    A stage that is given, say, a hold may act on it although it declares no effect itself.
    """
    return next((one for one in producers_of(analysis, step.inputs) if has_effect(one.node)), None)


def producers_of(analysis: RunAnalysis, values: Sequence[Value | None]) -> Iterator[Step]:
    """The steps that produced these values. For the list of an `each`, those of its items."""
    for value in values:
        if value is None or not value.version:
            continue
        producer = analysis.state.steps[analysis.history.versions[value.version].step]
        items = producer.construct.items() if producer.construct else None
        if items is None:
            yield producer
        elif value.path and isinstance(index := value.path[0], int):
            yield from producers_of(analysis, items[index : index + 1 or None])
        else:
            yield from producers_of(analysis, items)


def key_of(run_id: str, step: Step) -> str:
    """The step's idempotency key, by which a person can find the effect in the outside system."""
    no_host: Any = None
    return Context(run_id, step.node.stage, 1, 0, step.id, no_host).key


def _effect_of(analysis: RunAnalysis, step: Step) -> Effect | None:
    job, blocker = analysis.state.jobs.get(step.id), analysis.state.blockers.get(step.id)
    said = analysis.findings[step.id].event if step.id in analysis.findings else None
    if isinstance(said, events.Resolved) and blocker is None and not said.digest:
        if said.finding is events.Finding.UNDONE:
            return Effect.UNDONE_BY_HAND
        # Older ledgers took "not done" even for a step whose result they hold.
        return Effect.NOT_DONE if step.result is None else Effect.LANDED
    if step.undone:
        return Effect.UNDONE
    if blocker is not None and blocker.job is not None:
        return Effect.UNDO_FAILED
    if job is not None and job.task is Task.COMPENSATE:
        return Effect.UNDOING
    if job is not None and job.task is Task.ACCEPT:
        return Effect.LANDED
    if job is not None and job.token is not None:
        return Effect.RUNNING
    if not step.called:
        return Effect.REUSED if step.result else None
    if step.result is not None:
        return Effect.LANDED
    return Effect.NOT_DONE if step.node.irreversible and blocker is None else Effect.IN_DOUBT
