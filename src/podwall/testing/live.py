"""The live drill: run a pipeline on fakes, once for each fault at each point that it reaches.

A fault makes the run reach new points, such as a fallback or a compensation. Faults at those are
then tried together with the first.
"""

import inspect
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from podwall.base.errors import InputError, PodwallError
from podwall.base.text import count
from podwall.core.graph import Node, NodeKind, Role
from podwall.core.values import ENDED, Status
from podwall.define.pipeline import Pipeline, program_of
from podwall.ledger.loops import BOOKKEEPING
from podwall.testing.points import PlannedFault, Point, faults_at, points_of
from podwall.testing.sandbox import Sandbox
from podwall.testing.trials import run_trial
from podwall.work.prices import GivenPrices
from podwall.work.results import Run

R = TypeVar("R")
T = TypeVar("T")

_SHOWN = 10


@dataclass(frozen=True)
class Trial:
    """One run of a `drill`.

    Attributes:
        faults: What was injected, in words and in order. The first trial has none.
        run: The run as it ended, or stayed stuck.
        problem: Why the trial went wrong, or None if the invariant held.
    """

    faults: tuple[str, ...]
    run: Run[Any]
    problem: str | None

    def __str__(self) -> str:
        what = ", and ".join(self.faults) or "nothing goes wrong"
        return f"If {what}, the run is {self.run.status}" + f": {self.problem}" * bool(self.problem)


@dataclass(frozen=True)
class Report:
    """What a `drill` found.

    Attributes:
        trials: Every `Trial`, in the order in which they ran.
        unreached: The stages that no trial called. They are untested: drill again with another
            input or reply.
    """

    trials: list[Trial]
    unreached: list[str]

    @property
    def broken(self) -> list[Trial]:
        """The trials that broke the invariant, or stayed stuck."""
        return [trial for trial in self.trials if trial.problem]


class DrillError(PodwallError, AssertionError):
    """The invariant was broken, or a run stayed stuck. `report` has every trial."""

    def __init__(self, report: Report) -> None:
        broken = report.broken
        lines = [f"{len(broken):,} of {count(len(report.trials), 'trial')} went wrong."]
        lines += (f"  {trial}" for trial in broken[:_SHOWN])
        lines += [f"  ... and {len(broken) - _SHOWN:,} more"] * (len(broken) > _SHOWN)
        super().__init__("\n".join(lines))
        self.report = report


def drill(
    pipeline: Pipeline[R, T],
    value: T,
    *,
    arrange: Callable[[Sandbox], Any],
    invariant: Callable[[Any, Run[R]], bool | None],
    prices: GivenPrices | None = None,
) -> Report:
    """Run a pipeline once for each failure and crash that it can meet, and test an invariant.

    Returns a `Report`, or raises `DrillError` if a trial breaks the invariant or stays stuck.
    Faults come just before or just after a function, and never between two of its lines.

    Args:
        pipeline: It must complete when nothing goes wrong.
        value: Its input. Only the arms that this input leads to are tried.
        arrange: A sync function that gets each trial's new `Sandbox`, and gives it fakes and
            replies. Any stage that it does not fake really runs, in every trial. It returns or
            yields what `invariant` needs.
        invariant: A sync function of that value and the ended `Run`. It asserts, or returns False.
        prices: Of models, for each `Sandbox`. Default: those that are known.
    """
    __tracebackhide__ = True
    if inspect.iscoroutinefunction(arrange) or inspect.iscoroutinefunction(invariant):
        raise InputError("arrange= and invariant= take plain functions, not async ones.")
    graph = program_of(pipeline).outline
    trials: list[Trial] = []
    tried: set[Point] = set()
    called: set[str] = set()
    pending: deque[tuple[PlannedFault, ...]] = deque([()])
    while pending:
        faults = pending.popleft()
        with Sandbox(prices=prices) as sandbox, _arranged(arrange, sandbox) as world:
            run, reached = run_trial(sandbox, pipeline, value, faults)
            if not faults:
                _check_healthy(run)
            described = tuple(map(str, faults))
            try:
                problem = _problem(invariant, world, run)
            except BaseException as error:  # pytest.fail raises no Exception
                error.add_note(f"In the invariant of this trial: {Trial(described, run, None)}.")
                raise
            points = points_of(sandbox, run.id)
            called |= {call.step.partition("[")[0] for call in sandbox.calls}
        if not reached and not problem:
            # A parallel step ended the run first. Leave the point for another trial to reach.
            tried.discard(faults[-1].point)
            continue
        trials.append(Trial(described, run, problem))
        for point in (point for point in points if point not in tried):
            tried.add(point)
            pending += ((*faults, one) for one in faults_at(point, graph.node_of(point.step)))
    callable_nodes = filter(_should_be_reached, graph.nodes.values())
    report = Report(trials, [node.id for node in callable_nodes if node.id not in called])
    if report.broken:
        raise DrillError(report)
    return report


def _should_be_reached(node: Node) -> bool:
    """An agent loop has a node for the tools that nothing describes, even if there are none."""
    if node.kind in (NodeKind.CACHED, NodeKind.ORCHESTRATOR) or node.role in BOOKKEEPING:
        return False
    return node.function is not None and (node.role is not Role.TOOL or ".tool." in node.function)


def _arranged(arrange: Callable[[Sandbox], Any], sandbox: Sandbox) -> AbstractContextManager[Any]:
    if inspect.isgeneratorfunction(arrange):
        steps: Callable[[Sandbox], Iterator[Any]] = arrange
        return contextmanager(steps)(sandbox)
    return nullcontext(arrange(sandbox))


def _check_healthy(run: Run[Any]) -> None:
    if run.status is Status.CANCELLED:
        raise InputError(
            "Without any fault, the run waits for an answer or a signal, so the drill would not "
            "reach what follows. Give one in arrange=, with sandbox.reply."
        )
    if run.error is not None:
        raise InputError(
            f"Without any fault, the run is {run.status} at '{run.error.stage}', so the drill "
            f"would not reach what follows: {run.error.message}"
        )


def _problem(invariant: Callable[[Any, Run[R]], object], world: Any, run: Run[R]) -> str | None:
    if run.status not in ENDED:
        return f"a retry does not free it. {run.error and run.error.message}"
    try:
        holds = invariant(world, run)
    except AssertionError as error:
        return " ".join(str(error).split())[:300] or "an assert of the invariant failed"
    if holds and holds != 1:  # a message or a generator would pass every trial
        raise InputError(f"The invariant gave {holds!r:.60}. It must assert, or give a bool.")
    return "the invariant is false" if holds is not None and not holds else None
