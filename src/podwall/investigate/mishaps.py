"""One dry run in which one thing goes wrong, as late as it can: when all else has come to rest."""

from collections.abc import Iterator
from enum import StrEnum

from podwall.core import events, pods
from podwall.core.commands import Task
from podwall.core.constructs import construct_of
from podwall.core.graph import OTHERWISE, Graph, Node, NodeKind
from podwall.core.state import Step
from podwall.core.values import ErrorKind, Failure
from podwall.define.wall import Reason
from podwall.investigate.dry import DryRun
from podwall.investigate.routes import Route


class Mishap(StrEnum):
    FAILS = "fails"
    REFUSES = "refuses"  # an irreversible stage raises Fatal, which says "not done"
    TIMES_OUT = "times_out"
    BREAKER_OPEN = "breaker_open"
    UNDO_FAILS = "undo_fails"  # it fails, and so does its compensation
    MISSES = "misses"  # nothing is cached
    REACHES_LIMIT = "reaches_limit"
    REJECTED = "rejected"  # by a pod's wall


_KINDS: dict[Mishap | None, ErrorKind] = {
    Mishap.TIMES_OUT: ErrorKind.TIMEOUT,
    Mishap.BREAKER_OPEN: ErrorKind.BREAKER_OPEN,
}


def mishaps_of(node: Node) -> Iterator[Mishap]:
    is_stage = node.kind is NodeKind.STAGE
    is_wait = node.kind in (NodeKind.ASK, NodeKind.WAIT)
    possible = {
        Mishap.FAILS: is_stage or bool(node.blocks and node.function),
        Mishap.REFUSES: node.irreversible,
        Mishap.TIMES_OUT: is_stage or (is_wait and node.timeout is not None),
        Mishap.BREAKER_OPEN: node.breaker is not None,
        Mishap.UNDO_FAILS: node.compensation is not None,
        Mishap.MISSES: node.kind is NodeKind.CACHED,
        Mishap.REACHES_LIMIT: construct_of(node).tests_each_frame,
        Mishap.REJECTED: node.kind is NodeKind.POD,
    }
    return (mishap for mishap, can in possible.items() if can)


class Night:
    """Without a `victim`, which is a step's id, everything goes well."""

    def __init__(
        self, graph: Graph, route: Route, victim: str | None = None, mishap: Mishap | None = None
    ) -> None:
        self.dry = DryRun.started("drill", graph)
        self.has_struck = False
        self.undone: list[Step] = []
        self.held_while_waiting: dict[str, list[str]] = {}  # effects, by a wait without a timeout
        self._route, self.victim, self._mishap = route, victim, mishap
        self._put_off: dict[Step, None] = {}
        self._waiting: dict[Step, None] = {}
        self._play()

    def _play(self) -> None:
        dry = self.dry
        while not dry.state.ended:
            if step := dry.next_step():
                if step.id == self.victim and not self.has_struck and self._is_due(step):
                    self._put_off[step] = None
                elif dry.call_of(step) is None:
                    self._waiting[step] = None
                else:
                    self._carry_out(step)
            elif self._waiting:
                if dry.is_open(step := self._waiting.popitem()[0]):
                    self._answer(step)
            elif self._put_off:
                if dry.is_open(step := self._put_off.popitem()[0]):
                    self._strike(step)
            else:
                return

    def _is_due(self, step: Step) -> bool:
        return step.construct is None or step.construct.is_at_last_job()

    def _strike(self, step: Step) -> None:
        dry, mishap, self.has_struck = self.dry, self._mishap, True
        if mishap is Mishap.REACHES_LIMIT:
            dry.append(events.Chose(*dry.begin(step), "false"))
        elif mishap is Mishap.REJECTED:
            place = dry.begin(step)
            dry.append(pods.DebateOpened(*place, ""))
            dry.append(pods.WallDecided(*place, Reason.NO_AGREEMENT, "", 1, 0))
            dry.append(events.Sealed(*place, "", "", version=dry.state.version_count))
        else:
            self._fail(step, mishap)

    def _fail(self, step: Step, mishap: Mishap | None) -> None:
        dry = self.dry
        if dry.call_of(step) is None:
            dry.append(events.TimerFired(step.id))
            return
        failure = Failure(step.node.stage, _KINDS.get(mishap, ErrorKind.EXCEPTION), "")
        called = mishap is not Mishap.BREAKER_OPEN
        fatal = mishap in (Mishap.BREAKER_OPEN, Mishap.REFUSES)
        dry.append(events.AttemptFailed(*dry.begin(step), failure, called, fatal))

    def _must_fail(self, step: Step) -> bool:
        """So that the route or the victim is reached: a fallback, or a recover's `otherwise`."""
        first = (step.primary or step).node
        chain = (first.id, *first.fallbacks)
        later = chain[chain.index(step.node.id) + 1 :]
        is_ahead = any(self.victim == name + step.frame.suffix for name in later)
        return is_ahead or self._route.get(first.id) in later or self._is_given_up(step)

    def _is_given_up(self, step: Step) -> bool:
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
            self._fail(step, Mishap.REFUSES)
            return
        place = dry.begin(step)
        if call.task is Task.COMPENSATE:
            if step.id == self.victim and self._mishap is Mishap.UNDO_FAILS:
                failure = Failure(node.stage, ErrorKind.EXCEPTION, "")
                dry.append(events.CompensationFailed(*place, failure))
            else:
                if self.has_struck and not self._is_given_up(step):  # by the mishap, not the route
                    self.undone.append(step)
                dry.append(events.Compensated(*place))
        else:
            job, arm = dry.state.jobs[step.id], self._route.get(node.id)
            report = step.construct.dry_report(job, place[1], arm) if step.construct else None
            dry.append(report or events.Sealed(*place, "", "", version=dry.state.version_count))
