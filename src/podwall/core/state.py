"""What is known of a run after some events. The package's docstring explains the words."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from podwall.base.shell import command
from podwall.core.budget import Spending
from podwall.core.commands import Call, Command, Note, Task
from podwall.core.events import RULES, Event, PageCleared, Paged, Report, Sealed
from podwall.core.graph import Block, Graph, Node, NodeKind, Source
from podwall.core.pods import DebateState
from podwall.core.subcalls import SubcallLog
from podwall.core.values import Failure, Status, Value

Action = Callable[[], None]


class Saga:
    """What fails and is undone together. Its collections include those of the sagas inside it."""

    __slots__ = (
        "effects",
        "failure",
        "halted",
        "has_undone_a_step",
        "is_undone",
        "kept",
        "landed",
        "lineage",
        "live",
        "may_have_left_effects",
        "opener",
        "why_not_resumable",
    )

    def __init__(self, parent: Saga | None = None, opener: Step | None = None) -> None:
        # The sagas around it, the outermost first, and then itself.
        self.lineage: tuple[Saga, ...] = (*parent.lineage, self) if parent else (self,)
        self.opener = opener  # the construct that catches its failure; None for the run's own
        self.halted = False
        self.why_not_resumable: str | None = None  # set once a retry must not send it forward
        self.is_undone = False
        self.has_undone_a_step = False
        # A stage that has no compensation was entered, and did not say that it had done nothing.
        self.may_have_left_effects = False
        self.failure: Failure | None = None  # halted without one means cancelled
        # These are dicts because they are sets that must keep their order.
        self.live: dict[Step, None] = {}  # what must end before anything is undone
        self.effects: dict[Step, None] = {}  # what is to be undone, the latest to end last
        self.landed: dict[Step, None] = {}  # irreversible steps that succeeded
        self.kept: dict[Step, None] = {}  # taken out of those two, since an operator let them stand

    def caught(self) -> Saga | None:
        """This saga or one around it, if a construct has undone it and the run has gone on."""
        return next((saga for saga in self.lineage if saga.is_undone and saga.opener), None)

    def outermost_halted(self) -> Saga | None:
        for saga in self.lineage:
            if saga.halted:
                return saga
        return None


@dataclass(eq=False, slots=True)
class Frame:
    """One opening of a block."""

    block: Block
    saga: Saga
    parent: Frame | None = None
    opener: Step | None = None
    suffix: str = ""  # what its steps' ids end in: an index for each loop around it
    # The part of the suffix that `each` adds. Every item sees every signal, whereas the iterations
    # of a `repeat` share a lane, and so take one signal each.
    lane: str = ""
    index: int = 0  # among the frames that its opener has opened
    iteration: int = 0  # of the innermost `repeat`
    waited_for: tuple[int, ...] = ()  # in a subcall: the versions that its arguments follow from
    unfinished: int = 0  # its steps that have not ended, and its result
    promises: dict[str, Promise] = field(default_factory=dict)

    def find(self, name: str) -> Promise:
        """A node's result or a block's argument, in this frame or the nearest around it."""
        frame = self
        while name not in frame.promises and frame.parent is not None:
            frame = frame.parent
        return frame.promises[name]


@dataclass(eq=False, slots=True)
class Promise:
    """A value to come, and what to do when it does."""

    value: Value | None = None
    waiters: list[Action] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Step:
    """One node in one frame."""

    id: str
    node: Node
    frame: Frame
    promise: Promise  # a fallback shares that of the step that it stands in for
    primary: Step | None = None  # of a fallback: that step
    cause: Failure | None = None  # of a fallback: why those before it did not serve
    missing: int = 0  # how many of the things that it needs do not exist yet
    inputs: tuple[Value, ...] = ()
    result: Value | None = None
    failure: Failure | None = None
    doubt: str | None = None  # of an irreversible stage: why its outcome was unknown
    calls: int = 0  # issued so far, for any job; it numbers their ids
    attempts: int = 0  # of the stage's own function, not counting crashes
    deadline: float | None = None  # of a question or a wait for a signal
    called: bool = False  # some attempt entered the stage's function
    undone: bool = False
    reused: bool = False  # a fork gave it its result
    origin: tuple[str, str] | None = None  # the run and step that it is inherited from
    construct: Construct | None = None  # set when a construct's step begins

    def parents(self, inputs: tuple[Value, ...]) -> tuple[int, ...]:
        """The versions that a result of these inputs follows from.

        A subcall's arguments are no version, so what the orchestrator had waited for stands in.
        """
        versions = [value.version for value in inputs if value.version is not None]
        if len(versions) < len(inputs) or not inputs:
            versions += self.frame.waited_for
        return tuple(dict.fromkeys(versions))

    def value_of(self, sealed: Sealed) -> Value:
        stage = (self.primary or self).node.stage
        return Value(sealed.version, sealed.digest, stage, sealed.versions)


class Construct:
    """The step of a node that has blocks. Its subclasses are in `constructs`.

    The class attributes and static methods are facts about a kind of node, for code that has only
    the graph. An instance keeps the progress of one step, and the core calls it as things happen.
    """

    rules: ClassVar[int] = 1  # the first version of the rules that has it
    is_loop: ClassVar[bool] = False  # it opens many frames, whose steps' ids get an index
    maps_list: ClassVar[bool] = False  # a frame takes an item, and the result is a list
    takes_signals_in_turn: ClassVar[bool] = False  # each frame uses up a signal of its own
    tests_each_frame: ClassVar[bool] = False  # its function is called on every frame's result
    has_own_result: ClassVar[bool] = False  # its function gets the frames' results, and gives one

    DRY_ITEMS: ClassVar[int] = 2  # in a dry run: one frame that goes well, and one that does not

    def __init__(self, state: RunState, step: Step) -> None:
        self.state, self.step = state, step

    @staticmethod
    def describe(node: Node) -> str | None:
        """Its settings in a few words, for drawings."""
        return None

    @staticmethod
    def function_inputs(node: Node) -> tuple[Source, ...]:
        """Where the arguments of the node's function come from."""
        return node.inputs

    @staticmethod
    def last_dry_index(node: Node, block: int) -> int:
        """Of a loop: the index of the last frame that a dry run opens on its nth block."""
        raise NotImplementedError

    def begin(self) -> None:
        """Its inputs are in place."""
        raise NotImplementedError

    def log(self) -> SubcallLog | None:
        """What its next call must know besides its inputs."""
        return None

    def noted(self, event: Report) -> None:
        """An attempt of its job has reported something, and goes on."""
        raise NotImplementedError

    def before_retry(self) -> None:
        """Its job failed, and is about to be issued again because an operator said to retry."""

    def reported(self, job: Job, event: Report) -> None:
        """A job that it issued has succeeded."""
        raise NotImplementedError

    def frame_closed(self, frame: Frame, value: Value) -> None:
        """A frame that it opened has its result."""
        raise NotImplementedError

    def saga_undone(self, saga: Saga) -> None:
        """A saga that it opened has halted, and all its effects are compensated."""
        raise NotImplementedError

    def may_open_more(self) -> bool:
        """Whether more frames may open."""
        return True

    def items(self) -> list[Value | None] | None:
        """The values that its result only gathers, if it does."""
        return None

    def is_at_last_job(self) -> bool:
        """False if a drill should inject its fault into a later job than the present one."""
        return True

    def dry_reports(self, job: Job, token: str, arm: str | None) -> list[Report]:
        """How its job ends in a dry run that should take `arm`. Nothing stands for any `Sealed`."""
        return []


@dataclass(eq=False, slots=True)
class Job:
    """One task of one step, through all its retries and crashes."""

    step: Step
    task: Task
    inputs: tuple[Value, ...]
    subject: Value | None = None  # the result to undo, or the value to accept
    failure: Failure | None = None  # the one to describe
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
    rules: int = RULES  # the version that the run started under
    # `constructs.CONSTRUCTS`. It is handed over here because the constructs import the core's rest.
    constructs: Mapping[NodeKind, type[Construct]] = field(default_factory=dict)
    seq: int = -1  # of the last event
    now: float = 0.0  # the time of the last event
    version_count: int = 0
    status: Status = Status.RUNNING
    error: Failure | None = None
    input: Value = field(default_factory=Value)
    links: dict[str, str] = field(default_factory=dict)
    priority: int = 0
    is_gated: bool = False  # it is in a queue or a sequence: see `queueing`
    has_place: bool = True
    awaiting_place: dict[str, Action] = field(default_factory=dict)  # by step
    output: Value | None = None
    ended: Status | None = None
    retried_at: int = -1  # the seq of an operator's latest retry
    stranded: Failure | None = None  # why no living worker's code fits the run
    saga: Saga = field(default_factory=Saga)
    steps: dict[str, Step] = field(default_factory=dict)
    jobs: dict[str, Job] = field(default_factory=dict)
    overrun: set[str] = field(default_factory=set)  # steps that run on, far past their timeout
    waits: dict[str, Step] = field(default_factory=dict)
    signals: dict[str, Signals] = field(default_factory=dict)
    blockers: dict[str, Blocker] = field(default_factory=dict)
    spending: Spending = field(default_factory=Spending)
    debates: dict[str, DebateState] = field(default_factory=dict)
    timers: dict[str, float] = field(default_factory=dict)
    timer_heap: list[tuple[float, str]] = field(default_factory=list)
    # What a halt kept from happening, for an operator who sends the run forward again.
    deferred: list[tuple[Saga, Action]] = field(default_factory=list)
    # Consequences are queued, not called, so that a long graph cannot overflow the stack.
    pending: deque[Action] = field(default_factory=deque)
    changed_sagas: dict[Saga, None] = field(default_factory=dict)  # sagas that may have a next undo
    commands: list[Command] = field(default_factory=list)

    def note(self, event: Event) -> None:
        """Have an event appended that only puts a consequence on record."""
        self.commands.append(Note(event))

    def unless_halted(self, saga: Saga, action: Action) -> None:
        """Do it now, or else if the saga is ever sent forward again."""
        if saga.outermost_halted() is None:
            action()
        else:
            self.deferred.append((saga, action))

    def enter(self, step: Step) -> None:
        """Mark a step as live: its sagas cannot be undone until it leaves."""
        for saga in step.frame.saga.lineage:
            saga.live[step] = None

    def leave(self, step: Step) -> None:
        for saga in step.frame.saga.lineage:
            saga.live.pop(step, None)
        self.timers.pop(step.id, None)
        self.changed_sagas[step.frame.saga] = None

    def set_timer(self, step: Step, at: float) -> None:
        self.timers[step.id] = at
        heapq.heappush(self.timer_heap, (at, step.id))

    def next_timer(self) -> tuple[float, str] | None:
        """The earliest timer and its step. Cancelled ones stay in the heap until they surface."""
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

    def mark_stuck(self, step: Step, failure: Failure, job: Job | None = None) -> None:
        self.blockers[step.id] = Blocker(step, failure, job)
        self.page(f"stuck:{step.id}", "is stuck", failure)

    def clear_stuck(self, step: Step) -> None:
        if self.blockers.pop(step.id, None) is not None:
            self.note(PageCleared(f"stuck:{step.id}"))
