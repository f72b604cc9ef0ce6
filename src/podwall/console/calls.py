"""The calls that a run's orchestrators made: their states, and what waited for what.

All of a run's calls form one list, orchestrator by orchestrator. A page shows a stretch of it, and
reads the payloads of that stretch alone. Those of agent loops come last and are on no page, since
their transcripts have them.
"""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from podwall.base.errors import ContractError, NotFoundError
from podwall.console.layout import lay_out
from podwall.console.run_graph import NodeBox, NodeStates, RunGraph, short_title
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.state import Saga, Step
from podwall.core.subcalls import Subcall
from podwall.core.values import Value
from podwall.investigate.drawing import Arrow, Box, Drawing
from podwall.investigate.transcript import is_loop
from podwall.ledger import payloads
from podwall.ledger.analysis import RunAnalysis
from podwall.ledger.sql import Tx

MAX_CALLS = 40
_PREVIEW_LENGTH = 200
# If a step in a call has one of these states, then so has the call.
_UNSETTLED = ("undo_failed", "in_doubt", "stuck", "undoing")
_UNDER_WAY = ("waiting", "retrying", "running", "queued")


@dataclass(frozen=True)
class ListedCall:
    position: int  # in the list of all the run's calls
    orchestrator: Orchestrator
    subcall: Subcall

    @property
    def step(self) -> Step:
        return self.orchestrator.step

    @property
    def is_of_loop(self) -> bool:
        return is_loop(self.step)

    @property
    def saga(self) -> Saga:
        return self.orchestrator.frames[self.subcall.index].saga

    @property
    def result(self) -> Value | None:
        return self.orchestrator.results.get(self.subcall.index)


@dataclass(frozen=True)
class CallRow:
    call: ListedCall
    state: str
    caption: str
    arguments: str
    result: str


@dataclass(frozen=True)
class CallGroup:
    """The calls of one orchestrator that are on the page."""

    step: str
    rows: list[CallRow]
    graph: RunGraph


@dataclass(frozen=True)
class CallsPage:
    groups: list[CallGroup]
    counts: Counter[str]  # of all the run's calls, by state
    state: str  # the only one that is listed, or ""
    first: int
    shown: int
    earlier: int | None
    later: int | None

    @property
    def total(self) -> int:
        return self.counts.total()


def calls_of(tx: Tx, analysis: RunAnalysis, states: NodeStates, first: int, only: str) -> CallsPage:
    calls = [call for call in _all_calls(analysis) if not call.is_of_loop]
    step_states: dict[Saga, dict[str, str]] = {call.saga: {} for call in calls}
    undone: set[Saga] = set()
    for step in analysis.state.steps.values():
        for saga in step.frame.saga.lineage:
            if saga in step_states:
                step_states[saga].setdefault(*states.state_of(step))
                if step.undone:
                    undone.add(saga)
    cancelled = {(one, index) for one in {c.orchestrator for c in calls} for index in one.cancelled}
    described = [
        _state_of(
            call,
            step_states[call.saga],
            is_cancelled=(call.orchestrator, call.subcall.index) in cancelled,
            is_undone=call.saga in undone,
        )
        for call in calls
    ]
    chosen = [call for call in calls if only in ("", described[call.position][0])]
    first = min(first, max(len(chosen) - 1, 0))
    rows = [
        CallRow(
            call,
            *described[call.position],
            arguments=_preview(tx, call.subcall.arguments),
            result=_preview(tx, call.result) if call.result else "",
        )
        for call in chosen[first : first + MAX_CALLS]
    ]
    return CallsPage(
        [_group(step, list(own), states) for step, own in groupby(rows, lambda r: r.call.step)],
        Counter(state for state, _ in described),
        only,
        first,
        shown=len(rows),
        earlier=max(first - MAX_CALLS, 0) if first else None,
        later=first + MAX_CALLS if first + MAX_CALLS < len(chosen) else None,
    )


def call_around(analysis: RunAnalysis, step_id: str) -> ListedCall | None:
    """The innermost call that a step is part of."""
    step, calls = analysis.state.steps.get(step_id), {c.saga: c for c in _all_calls(analysis)}
    sagas = reversed(step.frame.saga.lineage if step else ())
    return next((calls[saga] for saga in sagas if saga in calls), None)


def arguments_at(tx: Tx, analysis: RunAnalysis, position: int) -> bytes:
    calls = _all_calls(analysis)
    if position >= len(calls):
        raise NotFoundError(f"Run '{analysis.id}' has no call {position}: it made {len(calls):,}.")
    return payloads.raw(tx, calls[position].subcall.arguments)


def _all_calls(analysis: RunAnalysis) -> list[ListedCall]:
    made = (
        (step.construct, subcall)
        for step in sorted(analysis.state.steps.values(), key=is_loop)
        if isinstance(step.construct, Orchestrator)
        for subcall in step.construct.subcalls
    )
    return [ListedCall(position, *call) for position, call in enumerate(made)]


def _state_of(
    call: ListedCall, step_states: dict[str, str], *, is_cancelled: bool, is_undone: bool
) -> tuple[str, str]:
    """A call's state, and a few words on it. `step_states` has those of the steps in it."""
    saga, undone = call.saga, ", undone" if is_undone else ""
    if "kept" in step_states:
        undone = ", partly kept"
    if state := next((state for state in _UNSETTLED if state in step_states), None):
        return state, step_states[state]
    if saga.failure:
        return "failed", f"failed{undone}"
    if is_cancelled and saga.halted:
        return "cancelled", f"cancelled{undone}"
    if "kept" in step_states:
        return "kept", "partly kept" if is_undone else step_states["kept"]
    if is_undone and saga.outermost_halted():
        return ("undone", "undone") if call.result else ("stopped", "stopped, undone")
    if call.result:
        return "done", "done, cancel too late" if is_cancelled else "done"
    if saga.outermost_halted():
        return "stopped", "stopped"
    # A construct is "running" while a step in it waits, so a wait comes first.
    state = next((state for state in _UNDER_WAY if state in step_states), "running")
    return state, state


def _preview(tx: Tx, value: Value) -> str:
    try:
        raw = payloads.raw(tx, value)
    except ContractError:  # it is a part of a value, and that part does not exist
        return ""
    cut = "…" if len(raw) > _PREVIEW_LENGTH else ""
    return raw[:_PREVIEW_LENGTH].decode(errors="ignore") + cut


def _group(step: Step, rows: list[CallRow], states: NodeStates) -> CallGroup:
    root = Box(f"{step.id} calls", step.id, "orchestrator")
    nodes = [NodeBox(root, short_title(step.id), *states.state_of(step), None, None)]
    ids = {row.call.subcall.index: f"{step.id} call {row.call.subcall.index}" for row in rows}
    arrows = []
    for row in rows:
        subcall, result = row.call.subcall, row.call.result
        own = ids[subcall.index]
        box = Box(own, f"{subcall.index} · {subcall.callee}", "stage", notes=(row.arguments,))
        version = result.version if result else None
        nodes.append(NodeBox(box, short_title(box.title), row.state, row.caption, version, None))
        arrows += [Arrow(ids[index], own) for index in subcall.after if index in ids]
        if not subcall.after:
            arrows.append(Arrow(root.id, own, "opens"))
    drawing = Drawing([node.box for node in nodes], arrows)
    layout = lay_out(drawing, {node.box.id: node.width for node in nodes})
    return CallGroup(step.id, rows, RunGraph(nodes, layout))
