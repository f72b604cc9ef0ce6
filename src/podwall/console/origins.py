"""Which values of a run no stage made: those that people gave, and defaults after a timeout."""

from podwall.core import events
from podwall.core.graph import NodeKind, Role
from podwall.core.state import Step
from podwall.ledger.analysis import SET, RunAnalysis
from podwall.ledger.history import Version


def timed_out(analysis: RunAnalysis) -> dict[str, Step]:
    """The questions and signals that were waited for in vain, by step."""
    fired = (one.event for one in analysis.history.entries)
    steps = (analysis.state.steps[e.step] for e in fired if isinstance(e, events.TimerFired))
    return {
        step.id: step
        for step in steps
        if step.node.kind in (NodeKind.ASK, NodeKind.WAIT) and step.node.role is not Role.APPROVAL
    }


def giver_of(analysis: RunAnalysis, version: Version) -> str | None:
    if version.fallback == SET:
        return analysis.history.entries[version.seq].actor
    attempt = analysis.sealed_by(version)
    return attempt.given.actor if attempt and attempt.given else None
