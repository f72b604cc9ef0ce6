"""The points at which the live drill injects faults, and which faults it tries at each."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum

from podwall.core.graph import Node, NodeKind
from podwall.core.state import Step
from podwall.ledger.analysis import stable_id
from podwall.testing.faults import Injection, before_retries
from podwall.testing.sandbox import Sandbox


@dataclass(frozen=True)
class Point:
    """A call or a wait that a run has reached."""

    place: str  # the step's `stable_id`, by which other trials find it
    step: str = field(compare=False)
    name: str | None = None  # of the function; a wait has none
    is_stage: bool = False
    undoing: bool = False
    has_result: bool = False  # a compensation runs other code when it gets None

    def __str__(self) -> str:
        is_unnamed = self.name and self.name not in self.step  # a member, or an agent's own tool
        what = f"{self.name} in {self.step}" if is_unnamed else self.step
        return f"the compensation of {what}" if self.undoing else what


class FaultKind(StrEnum):
    FAILS = "fails"
    FAILS_AFTER = "fails after its effect"
    FAILS_ONCE_AFTER = "fails once after its effect"
    CRASHES = "loses its worker as it starts"
    CRASHES_AFTER = "loses its worker after its effect"
    TIMES_OUT = "waits until its timeout"
    IS_CANCELLED = "waits until the run is cancelled"


@dataclass(frozen=True)
class PlannedFault:
    point: Point
    kind: FaultKind

    def __str__(self) -> str:
        return f"{self.point} {self.kind}"

    def injection(self) -> Injection | None:
        point, kind = self.point, self.kind
        if point.name is None:
            return None
        crashes = kind in (FaultKind.CRASHES, FaultKind.CRASHES_AFTER)
        return Injection(
            point.name,
            error=None if crashes else ConnectionError("a fault of the drill"),
            times=None if kind in (FaultKind.FAILS, FaultKind.FAILS_AFTER) else 1,
            after=kind
            in (FaultKind.FAILS_AFTER, FaultKind.FAILS_ONCE_AFTER, FaultKind.CRASHES_AFTER),
            undoing=point.undoing,
            place=point.place,
        )


def points_of(sandbox: Sandbox, run_id: str) -> list[Point]:
    """The points that a run reached. In an `each` or a `repeat`, only the first and last."""
    state = sandbox._blocking(sandbox._state(run_id))
    calls = (call for call in sandbox.calls if call.run == run_id)
    reached = [
        Point(c._place, c.step, c.stage, c._is_stage, c.undoing, c._has_result) for c in calls
    ]
    waits = (s for s in state.steps.values() if s.node.kind in (NodeKind.ASK, NodeKind.WAIT))
    reached += (Point(stable_id(step), step.id) for step in waits if step.missing == 0)
    # A call that is made again is no new point, or each retry would lead to another trial.
    reached = [point for point in reached if point.step == before_retries(point.step)]
    by_node: dict[object, list[Point]] = {}
    for point in sorted(reached, key=lambda point: (len(point.step), point.step)):
        node = point.step.partition("[")[0], *_subcalls_around(state.steps[point.step])
        by_node.setdefault((node, point.name, point.undoing, point.has_result), []).append(point)
    ends = {point for points in by_node.values() for point in (points[0], points[-1])}
    return [point for point in dict.fromkeys(reached) if point in ends]


def _subcalls_around(step: Step) -> Iterator[int]:
    """The index of the call that a step belongs to, for each orchestrator that it is inside."""
    while (opener := step.frame.opener) is not None:
        if opener.node.kind is NodeKind.ORCHESTRATOR:
            yield step.frame.index
        step = opener


def faults_at(point: Point, node: Node) -> Iterator[PlannedFault]:
    if point.name is None:
        kinds = [FaultKind.IS_CANCELLED, *[FaultKind.TIMES_OUT] * (node.timeout is not None)]
    elif not point.is_stage:
        kinds = [FaultKind.FAILS]
    elif point.undoing:
        kinds = [FaultKind.FAILS, FaultKind.FAILS_ONCE_AFTER, FaultKind.CRASHES_AFTER]
    else:
        kinds = [FaultKind.FAILS, FaultKind.FAILS_AFTER, FaultKind.CRASHES, FaultKind.CRASHES_AFTER]
        kinds += [FaultKind.FAILS_ONCE_AFTER] * (node.retry.attempts > 1)
    return (PlannedFault(point, kind) for kind in kinds)
