"""A run's graph as it is drawn: each node with its state, its compensation and its fallback."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from podwall.base import text
from podwall.console.layout import HEIGHT, Layout, lay_out
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.graph import INPUT, NodeKind, Role
from podwall.core.state import Step
from podwall.core.values import ErrorKind
from podwall.investigate import wording
from podwall.investigate.drawing import OUTPUT, Box, draw
from podwall.investigate.loop_tools import CHECKED
from podwall.investigate.views import View
from podwall.ledger import loops
from podwall.ledger.analysis import RunAnalysis

MAX_NODES = 300
_TITLE_LENGTH = 26
# A node inside `each` or `repeat` has many steps, and shows the first of these that any has.
_WORST_FIRST = (
    *("undo_failed", "in_doubt", "stuck", "failed", "rejected", "undoing", "waiting", "retrying"),
    *("running", "queued", "kept", "fallback", "undone", "stopped", "done", "not_reached"),
)


@dataclass(frozen=True)
class NodeBox:
    box: Box
    title: str
    state: str
    caption: str
    version: int | None  # the result to open, if there is just one
    pod: str | None  # the step whose debate to open instead

    @property
    def marks(self) -> str:
        notes = self.box.notes
        has_fallback = any(note.startswith("or ") for note in notes)
        marks = "✓" * (CHECKED in notes) + "↺" * ("compensable" in notes) + "⇢" * has_fallback
        return marks + "!" * ("irreversible" in notes)

    @property
    def width(self) -> int:
        # The caption is left out, or the layout would shift whenever a state changes.
        characters = sum(
            1 if character < "\u2e80" else 1.8 for character in self.title + self.marks
        )
        return max(132, 2 * round(20 + 3.7 * characters))

    @property
    def caption_length(self) -> int:
        """How many characters of the caption fit."""
        return int((self.width - 20) / 6.2)


@dataclass(frozen=True)
class RunGraph:
    nodes: list[NodeBox]
    layout: Layout
    node_height: int = HEIGHT


def short_title(title: str) -> str:
    return title if len(title) <= _TITLE_LENGTH else title[: _TITLE_LENGTH - 1] + "…"


def run_graph_of(analysis: RunAnalysis, reader: "NodeStates") -> RunGraph | None:
    """None if the graph is too large to draw."""
    drawing = draw(analysis.history.graph, {step.node.id for step in analysis.state.steps.values()})
    if len(drawing.boxes) > MAX_NODES + 2:
        return None
    nodes = [reader.node(box) for box in drawing.boxes]
    return RunGraph(nodes, lay_out(drawing, {node.box.id: node.width for node in nodes}))


class NodeStates:
    """The state of each step, and of each node. `found` is what `why` says."""

    def __init__(self, analysis: RunAnalysis, found: View) -> None:
        self._analysis, self._state = analysis, analysis.state
        self._effects = {one["step"]: one["state"] for one in found["effects"]}
        self._fallbacks = {one["step"]: one for one in found["fallbacks"]}
        self._pods = {one["step"]: one for one in found["pods"]}
        self._causes = {one["step"] for one in found["causes"]}
        self._steps: defaultdict[str, list[Step]] = defaultdict(list)
        for step in analysis.state.steps.values():
            self._steps[step.node.id].append(step)
        self._skipped: set[str] = set()

    def node(self, box: Box) -> NodeBox:
        """Boxes come in the drawing's order, so a construct comes before what is in it."""
        title = short_title(box.title)
        if box.id in (INPUT, OUTPUT):
            value = self._state.input if box.id == INPUT else self._state.output
            state = "done" if value else "not_reached"
            return NodeBox(
                box, title, state, box.contract or "", value.version if value else None, None
            )
        steps = self._steps[box.id]
        if not steps:
            around = self._steps[box.parent or ""]
            if box.parent in self._skipped or (around and all(map(self._has_chosen, around))):
                self._skipped.add(box.id)
                is_callee = bool(around) and around[0].node.kind is NodeKind.ORCHESTRATOR
                caption = "not called" if is_callee else "skipped"
                return NodeBox(box, title, "skipped", caption, None, None)
            return NodeBox(box, title, "not_reached", "not reached", None, None)
        states = [self.state_of(step) for step in steps]
        state, caption = min(states, key=lambda one: _WORST_FIRST.index(one[0]))
        worst = steps[states.index((state, caption))]
        version = worst.promise.value.version if worst.promise.value and len(steps) == 1 else None
        if len(steps) > 1 and state != "not_reached":
            alike = Counter(state for state, _ in states)[state]
            caption = f"{alike:,} of {len(steps):,} {state.replace('_', ' ')}"
        return NodeBox(box, title, state, caption, version, self._pods.get(worst.id) and worst.id)

    def _has_chosen(self, step: Step) -> bool:
        choice = self._analysis.last(step.id, Task.CHOOSE)
        has_chosen = choice is not None and isinstance(choice.ending, events.Chose)
        return step.promise.value is not None or (step.node.kind is NodeKind.SWITCH and has_chosen)

    def state_of(self, first: Step) -> tuple[str, str]:
        """A step's state, and a few words on it."""
        state, step = self._state, self._analysis.chain(first)[-1]
        effect, job = self._effects.get(step.id), state.jobs.get(step.id)
        if effect == "undo_failed":
            return effect, "not undone"
        if effect == "undoing":
            return effect, "being undone"
        if effect == "kept":
            return effect, "kept, and stands"
        if blocker := state.blockers.get(step.id):
            if effect == "landed":
                return "stuck", "cannot be undone"
            doubt = blocker.failure.kind is ErrorKind.IN_DOUBT
            return ("in_doubt", "in doubt") if doubt else ("stuck", "stuck")
        if step.id in state.waits:
            asks = step.node.kind is NodeKind.ASK
            return "waiting", step.node.owner or state.graph.owner if asks else "awaits a signal"
        if job is not None and not state.ended and not step.frame.saga.outermost_halted():
            if step.id in state.timers:
                return "retrying", f"awaits attempt {job.attempt}"
            # An orchestrator that has made a call may go on without a recorded start.
            has_begun = job.token or (job.call and job.call.log and job.call.log.subcall_count)
            return ("running", "running") if has_begun else ("queued", "queued")
        undone = effect in ("undone", "undone_by_hand")
        if loops.asks_for_approval(step.failure or step.frame.saga.failure):
            return "done", "asked for approval"
        if first.id in self._causes or (step.failure and first.promise.value is None):
            return "failed", "failed, undone" if undone else "failed"
        if undone:
            return "undone", wording.EFFECTS[effect or ""]
        if first.id in self._fallbacks:
            return "fallback", wording.served(self._fallbacks[first.id])
        if (pod := self._pods.get(first.id)) and pod["accepted"] is not None:
            return ("done", "pod: accepted") if pod["accepted"] else ("rejected", "pod: rejected")
        return self._ordinary_state_of(step)

    def _ordinary_state_of(self, step: Step) -> tuple[str, str]:
        tries, value = self._analysis.attempts.get(step.id, []), step.promise.value
        ending = tries[-1].ending if tries else None
        if step.node.kind is NodeKind.SWITCH and isinstance(ending, events.Chose):
            return "done", f"chose {ending.arm.strip(chr(34))}"
        if value is not None:
            made = "done" if value.version is None else f"v{value.version}"
            if step.construct and (items := step.construct.items()) is not None:
                return "done", f"{made} · {len(items):,} items"
            if isinstance(step.construct, Orchestrator) and step.node.role is not Role.AGENT:
                return "done", f"{made} · {text.count(len(step.construct.subcalls), 'call')}"
            attempts = sum(one.task is Task.STAGE for one in tries)
            return "done", made + (f" · {attempts} attempts" if attempts > 1 else "")
        if step.missing:
            return "not_reached", "not reached"
        if tries and tries[-1].end is None:
            return "running", "running"
        if step.frame.saga.outermost_halted():
            began = tries or step.node.kind is not NodeKind.STAGE
            return ("stopped", "stopped") if began else ("not_reached", "not reached")
        return "running", "running"
