"""`@orchestrator`: a user's function makes subcalls, and each opens a frame on its callee's block.

The function works in short attempts. One gets the outcomes that are new, runs until it waits, and
reports the subcalls that it made and cancelled meanwhile. So between two attempts the run holds
nothing for it, and is parked like any other. Most attempts make one subcall, and then its
`CallMade` may stand for the start and the `Suspended` too.

Each subcall has a saga of its own, which is undone if it fails or is cancelled. Otherwise its
effects stay in the sagas around it.

An agent loop is an orchestrator too. Its function is an agent, and its nodes have a `Role`.
"""

from dataclasses import replace
from functools import partial

from podwall.core import events, frames, jobs
from podwall.core import saga as sagas
from podwall.core.commands import Task
from podwall.core.graph import Node, Role
from podwall.core.state import Construct, Frame, Job, RunState, Saga, Step
from podwall.core.subcalls import (
    CallCancelled,
    CallMade,
    CallUncaught,
    Subcall,
    SubcallLog,
    SubcallOutcome,
    Suspended,
)
from podwall.core.values import Value


class Orchestrator(Construct):
    rules = 2
    is_loop = True
    takes_signals_in_turn = True
    has_own_result = True

    def __init__(self, state: RunState, step: Step) -> None:
        super().__init__(state, step)
        self.subcalls: list[Subcall] = []
        self.frames: list[Frame] = []  # by index: each subcall's latest
        self.outcomes: list[SubcallOutcome] = []
        self.cancelled: list[int] = []
        self._is_cancelled: set[int] = set()
        self.results: dict[int, Value] = {}
        self._unfinished: set[int] = set()  # subcalls that still run, or are being undone
        self._indexes: dict[Saga, int] = {}
        self._named: dict[tuple[str, str], Node] = {}  # by node and tool, for their steps to share
        self._is_suspended = False
        self._uncaught: int | None = None
        self._withdrawn = self._retries = 0
        self._result: Value | None = None

    @staticmethod
    def describe(node: Node) -> str:
        if node.role is Role.AGENT:
            return f"agent loop, at most {node.bound} requests"
        return f"orchestrator, at most {node.bound} calls"

    @staticmethod
    def last_dry_index(node: Node, block: int) -> int:
        return block

    def begin(self) -> None:
        self._is_suspended = False
        jobs.issue(self.state, Job(self.step, Task.ORCHESTRATE, self.step.inputs))

    def log(self) -> SubcallLog:
        return SubcallLog(
            subcalls=self.subcalls,
            subcall_count=len(self.subcalls),
            outcomes=self.outcomes,
            outcome_count=len(self.outcomes),
            cancelled=self.cancelled,
            cancelled_count=len(self.cancelled),
            withdrawn=self._withdrawn,
        )

    def noted(self, event: events.Report) -> None:
        match event:
            case CallMade(index=index, callee=callee):
                arguments = event.arguments(self.step.node.stage)
                subcall = Subcall(index, callee, arguments, event.after, event.key, event.tool)
                self.subcalls.append(subcall)
                self.frames.append(self._open(subcall))
            case CallCancelled(index=index):
                self.cancelled.append(index)
                self._is_cancelled.add(index)
                self._unfinished.add(index)
                self.state.unless_halted(self.step.frame.saga, partial(self._stop, index))
            case CallUncaught(index=index):
                self._uncaught = index

    def reported(self, job: Job, event: events.Report) -> None:
        if isinstance(event, Suspended):
            self._is_suspended = True
            if event.received < len(self.outcomes):  # more came while it ran
                self.begin()
        else:
            assert isinstance(event, events.Sealed)
            self._result = self.step.value_of(event)
            self._deliver_if_done()

    def frame_closed(self, frame: Frame, value: Value) -> None:
        self.results[frame.index] = value
        self._finish(SubcallOutcome(frame.index, result=value))

    def saga_undone(self, saga: Saga) -> None:
        index = self._indexes[saga]
        self._finish(SubcallOutcome(index, None, saga.failure, saga.may_have_left_effects))

    def before_retry(self) -> None:
        """Without this, the function would be handed the same failure, and fail again."""
        index, self._uncaught = self._uncaught, None
        if index is None:
            return
        # A new list, since logs that are in use must not change.
        self.outcomes = [outcome for outcome in self.outcomes if outcome.index != index]
        self._withdrawn += 1
        saga = self.frames[index].saga
        if saga.has_undone_a_step:  # whose key is spent, so the call needs new steps
            self._retries += 1
            self.frames[index] = self._open(self.subcalls[index], f".{self._retries}")
        else:
            self._unfinished.add(index)
            sagas.resume(self.state, saga)

    def parents_after(self, waited_for: tuple[int, ...]) -> tuple[int, ...]:
        """The versions that follow from waiting for some subcalls, or else the function's own."""
        versions: list[int] = []
        for index in waited_for:
            result = self.results.get(index)
            if result is None or result.version is None:  # it failed, say: lineage passes through
                versions += self.frames[index].waited_for
            else:
                versions.append(result.version)
        return tuple(dict.fromkeys(versions)) or self.step.parents(self.step.inputs)

    def is_at_last_job(self) -> bool:
        return len(self.subcalls) == len(self.step.node.blocks)

    def dry_reports(self, job: Job, token: str, arm: str | None) -> list[events.Report]:
        """It calls each callee once, in the order of its blocks.

        An orchestrator catches nothing. An agent tells its model of every failure but a request's.
        """
        step, index = self.step.id, len(self.subcalls)
        if self.outcomes and (failure := self.outcomes[-1].failure) and not self._tells_model():
            failed = events.AttemptFailed(step, token, failure, fatal=True)
            return [CallUncaught(step, token, self.outcomes[-1].index), failed]
        if self._unfinished:  # a real function has made these
            return [Suspended(step, token, len(self.outcomes))]
        if index >= len(self.step.node.blocks):
            return []
        made = CallMade(step, token, index, self.step.node.blocks[index].label)
        return [made, Suspended(step, token, len(self.outcomes))]

    def _tells_model(self) -> bool:
        nodes = self.state.graph.within(self.frames[self.outcomes[-1].index].block)
        return self.step.node.role is Role.AGENT and next(nodes).role is not Role.REQUEST

    def _open(self, subcall: Subcall, retry: str = "") -> Frame:
        step, index = self.step, subcall.index
        frame = frames.inner_frame(step, step.node.block(subcall.callee), index)
        frame.suffix = f"{step.frame.suffix}[{index}{retry}]"
        frame.saga = Saga(step.frame.saga, opener=step)
        frame.waited_for = self.parents_after(subcall.after)
        self._indexes[frame.saga] = index
        self._unfinished.add(index)
        frames.open_frame(self.state, frame, subcall.arguments)
        if subcall.tool is not None and frame.block.nodes:
            first = self.state.steps[frame.block.nodes[0] + frame.suffix]
            if (place := (first.node.id, subcall.tool)) not in self._named:
                self._named[place] = _named_for(first.node, subcall.tool)
            first.node = self._named[place]
        return frame

    def _stop(self, index: int) -> None:
        saga = self.frames[index].saga
        if not saga.halted and not self._is_past_return(saga):
            sagas.halt(self.state, saga, None)
        elif saga.is_undone or index in self.results:
            self._finish(SubcallOutcome(index))

    def _is_past_return(self, saga: Saga) -> bool:
        """Once an irreversible stage has started in a subcall, all of it goes on, and stays."""
        state = self.state
        return bool(saga.landed) or any(
            step.node.irreversible
            and (step.called or ((job := state.jobs.get(step.id)) and job.token))
            for step in saga.live
        )

    def _finish(self, outcome: SubcallOutcome) -> None:
        self._unfinished.discard(outcome.index)
        if outcome.index in self._is_cancelled:
            self._deliver_if_done()
            return
        self.outcomes.append(outcome)
        if self._is_suspended:
            self.begin()

    def _deliver_if_done(self) -> None:
        """What follows must not begin, nor the run end, while a subcall is still being undone."""
        if self._result is not None and not self._unfinished:
            result, self._result = self._result, None
            frames.deliver(self.state, self.step, result)


def _named_for(node: Node, tool: str) -> Node:
    """An agent's own tools are unknown to the graph, so one node stands for many of them."""
    if node.role is Role.TOOL:
        return replace(node, stage=tool)
    return replace(node, text=f"{node.text} '{tool}'?") if node.role is Role.APPROVAL else node
