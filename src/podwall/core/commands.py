"""What the core asks of the world. Commands say where values are, and never hold a payload."""

from dataclasses import dataclass
from enum import StrEnum

from podwall.core.events import Event
from podwall.core.graph import Node
from podwall.core.limits import CRASHES_TO_FAIL, CRASHES_TO_SUSPECT
from podwall.core.subcalls import AgentState, SubcallLog
from podwall.core.values import Failure, Value


class Task(StrEnum):
    STAGE = "stage"  # call a stage
    COMPENSATE = "compensate"  # call its compensation
    CHOOSE = "choose"  # call a test, key or until
    COUNT = "count"  # measure the list of an each
    GATHER = "gather"  # seal the inputs as one list
    RECALL = "recall"  # seal an earlier run's result for the same inputs
    DEFAULT = "default"  # seal the node's default
    ACCEPT = "accept"  # check and seal a value that came from outside
    DESCRIBE = "describe"  # seal a failure, for a recover's `otherwise`
    ORCHESTRATE = "orchestrate"  # run an orchestrator's function until it waits or ends


@dataclass(slots=True, kw_only=True)
class Call:
    """Make one attempt at a task, and report how it ended."""

    id: str  # the same in every fold of the run, and never used twice
    issued: int  # the seq of the event that gave rise to it
    step: str
    node: Node
    task: Task
    inputs: tuple[Value, ...]
    attempt: int
    iteration: int
    crashes: int  # how often a worker has died under this job
    subject: Value | None  # the result to undo, or the value to accept
    failure: Failure | None  # the one to describe
    stands_in_for: Node | None  # set on a fallback
    origin: tuple[str, str] | None = None  # another run and step, whose keys it must use
    parents: tuple[int, ...] = ()  # the versions that its result follows from
    log: SubcallLog | None = None  # of an orchestrator
    # Of a step whose code is inside a living agent: that agent, and the subcall's key.
    inside: tuple[AgentState, str] | None = None

    @property
    def is_suspect(self) -> bool:
        """Whether it may be what kills its workers."""
        return self.crashes >= CRASHES_TO_SUSPECT

    @property
    def must_run_alone(self) -> bool:
        """One more crash fails it, so that crash must be its own. An orchestrator only computes."""
        return self.crashes + 1 >= CRASHES_TO_FAIL and self.task is not Task.ORCHESTRATE


@dataclass(frozen=True, slots=True)
class Interrupt:
    """Stop a call. One that had started must still report its ending."""

    call: str


@dataclass(frozen=True, slots=True)
class Note:
    """Append this event, in the transaction of the event that caused it."""

    event: Event


Command = Call | Interrupt | Note
