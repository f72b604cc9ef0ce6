"""A run in memory only. The caller appends events, and the real core decides what follows."""

from collections import deque

from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.commands import Call, Note, Task
from podwall.core.decide import decide
from podwall.core.events import Entry, Event
from podwall.core.graph import Graph
from podwall.core.state import RunState, Step
from podwall.core.values import Status


class DryRun:
    def __init__(self, state: RunState) -> None:
        """Go on from a state, which is changed in place."""
        self.state = state
        self.pages: list[events.Paged] = []
        self.appended: list[Event] = []  # without RunStarted and the core's own notes
        self.queues = False  # it has had to wait for a place, which it is given at once here
        self._open: deque[str] = deque(state.jobs)

    @classmethod
    def started(cls, run_id: str, graph: Graph, digest: str = "") -> "DryRun":
        """A new run, whose input has this `digest`."""
        dry = cls(RunState(run_id, graph))
        dry.append(events.RunStarted("", digest, "", events.FORMAT, graph.rules))
        dry.appended.clear()
        return dry

    def next_step(self) -> Step | None:
        """The next step that has a new call or has begun to wait. Each call or wait comes once."""
        while self._open:
            step = self.state.steps[self._open.popleft()]
            if self.is_open(step):
                return step
        return None

    def is_open(self, step: Step) -> bool:
        return not self.state.ended and (step.id in self.state.waits or bool(self.call_of(step)))

    def call_of(self, step: Step) -> Call | None:
        job = self.state.jobs.get(step.id)
        return job.call if job else None

    def begin(self, step: Step) -> tuple[str, str]:
        """Start the step's call. Returns the step id and token that its report must carry."""
        call = self.call_of(step)
        assert call is not None
        kind = events.CompensationStarted if call.task is Task.COMPENSATE else events.AttemptStarted
        self.append(kind(step.id, call.id, call.attempt, call.id))
        return step.id, call.id

    def append(self, event: Event) -> None:
        state = self.state
        assert refusal(state, event) is None, event
        self.appended.append(event)
        for command in decide(state, Entry(state.seq + 1, 0.0, event)):
            match command:
                case Note(events.Paged() as page):
                    self.pages.append(page)
                case Call(step=step) | Note(events.Asked(step) | events.AwaitingSignal(step)):
                    self._open.append(step)
        if state.status is Status.QUEUED:
            self.queues = True
            self.append(events.Admitted())
