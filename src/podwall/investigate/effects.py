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
from podwall.ledger.analysis import RunAnalysis, orchestrator_of, subcalls_around
from podwall.ledger.history import History


class Effect(StrEnum):
    RUNNING = "running"
    LANDED = "landed"
    IN_DOUBT = "in_doubt"  # it was called and gave no result, and has not been undone
    NOT_DONE = "not_done"
    UNDOING = "undoing"
    UNDO_FAILED = "undo_failed"
    UNDONE = "undone"
    UNDONE_BY_HAND = "undone_by_hand"
    KEPT = "kept"  # an operator let it stand, and the rest is undone around it
    REUSED = "reused"  # a fork took the result over, and the effect stays another run's


GONE = frozenset({Effect.NOT_DONE, Effect.UNDONE, Effect.UNDONE_BY_HAND})


def has_effect(node: Node) -> bool:
    return node.irreversible or node.compensation is not None


def effects_of(analysis: RunAnalysis) -> dict[Step, Effect]:
    """The effect of each compensable or irreversible step that was called, in starting order."""
    steps = (analysis.state.steps[name] for name in analysis.attempts)
    found = {step: _effect_of(analysis, step) for step in steps if has_effect(step.node)}
    return {step: effect for step, effect in found.items() if effect is not None}


def keepers(history: History) -> dict[str, str]:
    """By step, who let its effect stand."""
    return {
        entry.event.step: entry.actor
        for entry in history.entries
        if isinstance(entry.event, events.Resolved) and entry.event.finding is events.Finding.KEEP
    }


def effects_handed_on(analysis: RunAnalysis) -> dict[Step, Step]:
    """By step, one with an effect whose result it takes, if there is one.

    A stage that is given, say, a hold may act on it although it declares no effect itself. The
    ledger cannot see into an orchestrator, so it is taken to hand on any result that it has had.
    """
    steps, found = analysis.state.steps, dict[Step, Step]()
    first_in: dict[Step, tuple[int, Step]] = {}  # by orchestrator: the first to seal, with its seq
    for version in analysis.history.versions[1:]:
        if has_effect((sealer := steps[version.step]).node):
            for _, caller in subcalls_around(sealer):
                first_in.setdefault(caller.step, (version.seq, sealer))

    def candidates(step: Step) -> Iterator[Step | None]:
        for producer in producers_of(analysis, step.inputs):
            if has_effect(producer.node):
                yield producer
            elif orchestrator_of(producer):
                yield first_in[producer][1] if producer in first_in else found.get(producer)
        if _takes_arguments(step):
            saga, caller = subcalls_around(step)[-1]
            yield found.get(caller.step)
            seq, first = first_in.get(caller.step, (0, None))
            yield first if seq < analysis.made_at.get(saga, analysis.state.seq) else None

    for step in map(steps.__getitem__, analysis.attempts):
        if producer := next(filter(None, candidates(step)), None):
            found[step] = producer
    return found


def _takes_arguments(step: Step) -> bool:
    """Whether one of its inputs comes from the arguments of an orchestrator's call."""
    return any(value.version is None and value.digest for value in step.inputs)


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
        if said.finding is events.Finding.KEEP:
            return Effect.KEPT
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
