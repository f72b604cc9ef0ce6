"""The faults that a drill injects, and the dry run that shows what one of them leaves behind.

A fault is injected as late as possible, once no other step can go on. That is the worst case, since
the most effects have landed by then.
"""

from collections.abc import Iterator
from enum import StrEnum

from podwall.core import events, pods
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.graph import OTHERWISE, Graph, Node, NodeKind
from podwall.core.state import Step
from podwall.core.values import ErrorKind, Failure
from podwall.define.wall import Reason
from podwall.investigate.dry_run import DryRun
from podwall.investigate.routes import ArmChoices


class DrillFault(StrEnum):
    FAILS = "fails"
    REFUSES = "refuses"  # an irreversible stage raises Fatal, which says "not done"
    TIMES_OUT = "times_out"
    BREAKER_OPEN = "breaker_open"
    UNDO_FAILS = "undo_fails"  # it fails, and so does its compensation
    MISSES = "misses"  # nothing is cached
    REACHES_LIMIT = "reaches_limit"
    REJECTED = "rejected"  # by a pod's wall


_ERROR_KINDS: dict[DrillFault | None, ErrorKind] = {
    DrillFault.TIMES_OUT: ErrorKind.TIMEOUT,
    DrillFault.BREAKER_OPEN: ErrorKind.BREAKER_OPEN,
}


def faults_of(node: Node) -> Iterator[DrillFault]:
    is_stage = node.kind is NodeKind.STAGE
    is_wait = node.kind in (NodeKind.ASK, NodeKind.WAIT)
    possible = {
        DrillFault.FAILS: is_stage or bool(node.blocks and node.function),
        DrillFault.REFUSES: node.irreversible,
        DrillFault.TIMES_OUT: is_stage or (is_wait and node.timeout is not None),
        DrillFault.BREAKER_OPEN: node.breaker is not None,
        DrillFault.UNDO_FAILS: node.compensation is not None,
        DrillFault.MISSES: node.kind is NodeKind.CACHED,
        DrillFault.REACHES_LIMIT: construct_of(node).tests_each_frame,
        DrillFault.REJECTED: node.kind is NodeKind.POD,
    }
    return (fault for fault, can in possible.items() if can)


class Scenario:
    """A dry run along `route`, with `fault` injected at the step `target`, if one is given."""

    def __init__(
        self,
        graph: Graph,
        route: ArmChoices,
        target: str | None = None,
        fault: DrillFault | None = None,
    ) -> None:
        self.dry = DryRun.started("drill", graph)
        self.was_injected = False
        self.undone: list[Step] = []
        self.held_while_waiting: dict[str, list[str]] = {}  # effects, by a wait without a timeout
        self._route, self.target, self._fault = route, target, fault
        self._deferred: dict[Step, None] = {}
        self._waiting: dict[Step, None] = {}
        self._run()

    def _run(self) -> None:
        dry = self.dry
        while not dry.state.ended:
            if step := dry.next_step():
                if step.id == self.target and not self.was_injected and self._is_due(step):
                    self._deferred[step] = None
                elif dry.call_of(step) is None:
                    self._waiting[step] = None
                else:
                    self._carry_out(step)
            elif self._waiting:
                if dry.is_open(step := self._waiting.popitem()[0]):
                    self._answer(step)
            elif self._deferred:
                if dry.is_open(step := self._deferred.popitem()[0]):
                    self._inject(step)
            else:
                return

    def _is_due(self, step: Step) -> bool:
        return step.construct is None or step.construct.is_at_last_job()

    def _inject(self, step: Step) -> None:
        dry, fault, self.was_injected = self.dry, self._fault, True
        if fault is DrillFault.REACHES_LIMIT:
            dry.append(events.Chose(*dry.begin(step), "false"))
        elif fault is DrillFault.REJECTED:
            place = dry.begin(step)
            dry.append(pods.DebateOpened(*place, ""))
            dry.append(pods.WallDecided(*place, Reason.NO_AGREEMENT, "", 1, 0))
            dry.append(events.Sealed(*place, "", "", version=dry.state.version_count))
        else:
            self._fail(step, fault)

    def _fail(self, step: Step, fault: DrillFault | None) -> None:
        dry = self.dry
        if dry.call_of(step) is None:
            dry.append(events.TimerFired(step.id))
            return
        failure = Failure(step.node.stage, _ERROR_KINDS.get(fault, ErrorKind.EXCEPTION), "")
        called = fault is not DrillFault.BREAKER_OPEN
        fatal = fault in (DrillFault.BREAKER_OPEN, DrillFault.REFUSES)
        dry.append(events.AttemptFailed(*dry.begin(step), failure, called, fatal))

    def _must_fail(self, step: Step) -> bool:
        """Whether the route or the target lies in a fallback or `otherwise` behind this step."""
        first = (step.primary or step).node
        chain = (first.id, *first.fallbacks)
        later = chain[chain.index(step.node.id) + 1 :]
        is_ahead = any(self.target == name + step.frame.suffix for name in later)
        return is_ahead or self._route.get(first.id) in later or self._is_in_failing_recover(step)

    def _is_in_failing_recover(self, step: Step) -> bool:
        recovers = (saga.opener for saga in step.frame.saga.lineage if saga.opener)
        return any(self._route.get(one.node.id) == OTHERWISE for one in recovers)

    def _answer(self, step: Step) -> None:
        dry, node = self.dry, step.node
        if node.timeout is None:
            effects = [one.node.id for one in dry.state.saga.effects]
            self.held_while_waiting[node.id] = list(dict.fromkeys(effects))
        elif self._must_fail(step):
            self._fail(step, None)
            return
        dry.append(events.Reused(step.id))  # an answer or a signal, without a value

    def _carry_out(self, step: Step) -> None:
        dry, node = self.dry, step.node
        call = dry.call_of(step)
        assert call is not None
        can_fail = call.task in (Task.STAGE, Task.RECALL, Task.CHOOSE) and node.pod is None
        if can_fail and self._must_fail(step):
            self._fail(step, DrillFault.REFUSES)
            return
        place = dry.begin(step)
        if call.task is Task.COMPENSATE:
            if step.id == self.target and self._fault is DrillFault.UNDO_FAILS:
                failure = Failure(node.stage, ErrorKind.EXCEPTION, "")
                dry.append(events.CompensationFailed(*place, failure))
            else:
                # Leave out what is undone only because the route goes through an `otherwise`.
                if self.was_injected and not self._is_in_failing_recover(step):
                    self.undone.append(step)
                dry.append(events.Compensated(*place))
        else:
            job, arm = dry.state.jobs[step.id], self._route.get(node.id)
            reports = step.construct.dry_reports(job, place[1], arm) if step.construct else []
            for report in reports or [
                events.Sealed(*place, "", "", version=dry.state.version_count)
            ]:
                dry.append(report)
