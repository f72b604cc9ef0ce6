"""What is known of a run after some events.

A *frame* is one opening of a block, and a *step* is one node in one frame. A step gets things done
through one *job* at a time, which lasts over retries and crashes. A *saga* is what fails and is
undone together: the run, or the body of a `recover`.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from podwall.core.budget import Spending
from podwall.core.commands import Call, Command, Note, Task
from podwall.core.events import Event, PageCleared, Paged
from podwall.core.graph import Block, Graph, Node
from podwall.core.pods import DebateState
from podwall.core.shell import command
from podwall.core.values import Failure, Status, Value

Action = Callable[[], None]


class Saga:
    """Its collections include the steps of the sagas inside it. They are dicts for their order."""

    __slots__ = (
        "effects",
        "failure",
        "halted",
        "landed",
        "lineage",
        "live",
        "recover",
        "resumable",
    )

    def __init__(self, parent: Saga | None = None, recover: Step | None = None) -> None:
        self.lineage: tuple[Saga, ...] = (*parent.lineage, self) if parent else (self,)
        self.recover = recover
        self.halted = False
        self.resumable = True
        self.failure: Failure | None = None  # halted without one means cancelled
        self.live: dict[Step, None] = {}  # what must end before anything is undone
        self.effects: dict[Step, None] = {}  # what is to be undone, the latest to end last
        self.landed: dict[Step, None] = {}  # irreversible steps that succeeded

    def outermost_halted(self) -> Saga | None:
        for saga in self.lineage:
            if saga.halted:
                return saga
        return None


@dataclass(eq=False, slots=True)
class Frame:
    block: Block
    saga: Saga
    parent: Frame | None = None
    opener: Step | None = None
    suffix: str = ""  # an index for each `each` and `repeat` around it
    lane: str = ""  # the same for `each` alone
    index: int = 0
    iteration: int = 0
    unfinished: int = 0
    slots: dict[str, Slot] = field(default_factory=dict)

    def find(self, name: str) -> Slot:
        frame = self
        while name not in frame.slots and frame.parent is not None:
            frame = frame.parent
        return frame.slots[name]


@dataclass(eq=False, slots=True)
class Slot:
    """A value to come, and what to do when it does."""

    value: Value | None = None
    waiters: list[Action] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Step:
    id: str
    node: Node
    frame: Frame
    slot: Slot  # a fallback shares the slot of the step that it stands in for
    primary: Step | None = None
    cause: Failure | None = None  # of a fallback: why those before it did not serve
    missing: int = 0
    inputs: tuple[Value, ...] = ()
    result: Value | None = None
    failure: Failure | None = None
    calls: int = 0
    attempts: int = 0
    deadline: float | None = None
    called: bool = False  # some attempt entered the stage's function
    doubt: str | None = None  # why an irreversible stage gave no result
    undone: bool = False
    reused: bool = False  # a fork gave it its result
    origin: tuple[str, str] | None = None  # the run and step that it is inherited from
    # Of an each: its items' results, and how many items are opened and finished.
    items: list[Value | None] | None = None
    opened: int = 0
    finished: int = 0


@dataclass(eq=False, slots=True)
class Job:
    step: Step
    task: Task
    inputs: tuple[Value, ...]
    subject: Value | None = None
    failure: Failure | None = None
    then: Action | None = None  # follows a compensation that clears the way for a fallback
    attempt: int = 1
    failures: int = 0
    crashes: int = 0
    call: Call | None = None  # None between attempts
    token: str | None = None  # None until a worker starts the call
    interrupted: bool = False


@dataclass(eq=False, slots=True)
class Blocker:
    """Why a step needs an operator. A job is set when the step's compensation has given up."""

    step: Step
    failure: Failure
    job: Job | None = None


@dataclass(eq=False, slots=True)
class Signals:
    """The signals of one name, and how many of them each wait has taken."""

    received: list[str] = field(default_factory=list)
    taken: dict[tuple[str, str], int] = field(default_factory=dict)
    waiting: dict[Step, None] = field(default_factory=dict)
    missed: bool = False
    paged: bool = False  # the last one was refused, and no other has come


@dataclass(eq=False, slots=True)
class RunState:
    run_id: str
    graph: Graph
    seq: int = -1
    now: float = 0.0
    versions: int = 0
    status: Status = Status.RUNNING
    error: Failure | None = None
    input: Value = field(default_factory=Value)
    links: dict[str, str] = field(default_factory=dict)
    output: Value | None = None
    ended: Status | None = None
    stranded: Failure | None = None
    saga: Saga = field(default_factory=Saga)
    steps: dict[str, Step] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    overrun: set[str] = field(default_factory=set)
    waits: dict[str, Step] = field(default_factory=dict)
    signals: dict[str, Signals] = field(default_factory=dict)
    blockers: dict[str, Blocker] = field(default_factory=dict)
    spending: Spending = field(default_factory=Spending)
    debates: dict[str, DebateState] = field(default_factory=dict)
    timers: dict[str, float] = field(default_factory=dict)
    timer_heap: list[tuple[float, str]] = field(default_factory=list)
    # What a halt kept from happening, for an operator who sends the run forward again.
    held: list[tuple[Saga, Action]] = field(default_factory=list)
    # Consequences are queued, not called, so that a long graph cannot overflow the stack.
    agenda: deque[Action] = field(default_factory=deque)
    stirred: dict[Saga, None] = field(default_factory=dict)  # sagas that may have a next undo
    commands: list[Command] = field(default_factory=list)

    def note(self, event: Event) -> None:
        self.commands.append(Note(event))

    def unless_halted(self, saga: Saga, action: Action) -> None:
        if saga.outermost_halted() is None:
            action()
        else:
            self.held.append((saga, action))

    def enter(self, step: Step) -> None:
        for saga in step.frame.saga.lineage:
            saga.live[step] = None

    def leave(self, step: Step) -> None:
        for saga in step.frame.saga.lineage:
            saga.live.pop(step, None)
        self.timers.pop(step.id, None)
        self.stirred[step.frame.saga] = None

    def set_timer(self, step: Step, at: float) -> None:
        self.timers[step.id] = at
        heapq.heappush(self.timer_heap, (at, step.id))

    def next_timer(self) -> tuple[float, str] | None:
        heap = self.timer_heap
        while heap and self.timers.get(heap[0][1]) != heap[0][0]:
            heapq.heappop(heap)
        return heap[0] if heap else None

    def page(self, cause: str, headline: str, failure: Failure) -> None:
        owner = self.graph.owner
        text = (
            f"Run '{self.run_id}' {headline} at stage '{failure.stage}' ({failure.kind}): "
            f"{failure.message}\nOwner: {owner}. See: {command('why', self.run_id)}"
        )
        self.note(Paged(owner, cause, text))

    def block(self, step: Step, failure: Failure, job: Job | None = None) -> None:
        self.blockers[step.id] = Blocker(step, failure, job)
        self.page(f"stuck:{step.id}", "is stuck", failure)

    def unblock(self, step: Step) -> None:
        if self.blockers.pop(step.id, None) is not None:
            self.note(PageCleared(f"stuck:{step.id}"))
