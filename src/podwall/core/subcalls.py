"""An orchestrator's calls as events and as plain data.

A *subcall* is one `x.call(...)` that an orchestrator's function has made. The word keeps it apart
from a `Call`, which is the core's command to a worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from podwall.core.events import Report, event
from podwall.core.graph import Node
from podwall.core.values import Failure, Value, digest_of

# The result of an agent's own tool is stored as it is. If there is more to it, such as a request to
# try again, it is `{TOOL_OUTCOME: pydantic-ai's record of it, "value": what the tool returned}`.
TOOL_OUTCOME = "podwall_outcome"
# The failure of such a tool when it asks for approval. The call is then made again, if approved.
NEEDS_APPROVAL = "The tool asks for approval."
# In a model's reply: the tools that it calls which are no steps, by name. Each is an "output" tool,
# or one that a "capability" serves.
OTHER_TOOLS = "podwall_other_tools"
# These are not stored, since every model request has them.
NO_ARGUMENTS = b"[]"
_OF_NO_ARGUMENTS = digest_of(NO_ARGUMENTS)


@event("call_made")
class CallMade(Report):
    """With its job's call id for a token, it is a whole attempt, which made this call and waits."""

    index: int  # among this orchestrator's subcalls, from 0
    callee: str  # the label of its block
    digest: str | None = None  # of the arguments as a list, if there are any
    after: tuple[int, ...] = ()  # the subcalls that the function had waited for
    versions: dict[str, int] = field(default_factory=dict)
    key: str | None = None  # in an agent loop: its place in the conversation, as "3.0/tool"
    tool: str | None = None  # in an agent loop: the tool that it calls, checks or approves

    def arguments(self, stage: str | None = None) -> Value:
        """`stage` is the orchestrator's name, for messages."""
        literal = NO_ARGUMENTS.decode() if self.digest is None else None
        return Value(None, self.digest, stage, self.versions, literal=literal)


@event("call_cancelled")
class CallCancelled(Report):
    """The function cancelled a subcall, or ended without its result."""

    index: int


@event("call_uncaught")
class CallUncaught(Report):
    """The function is about to fail with this subcall's failure. A retry makes the call again."""

    index: int


@event("remembered")
class Remembered(Report):
    """An agent loop is about to end. Its new messages are kept, for its sequence's later runs."""

    digest: str


@event("suspended")
class Suspended(Report):
    """The function waits for a subcall. That ends the attempt; the next outcome issues another."""

    received: int  # how many outcomes it has had


@dataclass(frozen=True, slots=True)
class Subcall:
    index: int
    callee: str
    arguments: Value
    after: tuple[int, ...]
    key: str | None = None
    tool: str | None = None

    def is_call_of(self, callee: str, digest: str) -> bool:
        """Whether it has this callee, and arguments that are spelt the same."""
        return (callee, digest) == (self.callee, self.arguments.digest or _OF_NO_ARGUMENTS)


@dataclass(frozen=True, slots=True)
class SubcallOutcome:
    """A result, or else a failure whose effects have been compensated."""

    index: int
    result: Value | None = None
    failure: Failure | None = None
    may_have_happened: bool = False


@dataclass(frozen=True, slots=True)
class SubcallLog:
    """What an orchestrator has on record at one moment.

    The lists are the run's own, and only ever grow. So the log is made in constant time, and any
    thread may read them, as far as the counts say.
    """

    subcalls: Sequence[Subcall]
    subcall_count: int
    outcomes: Sequence[SubcallOutcome]  # in the order in which the function gets them
    outcome_count: int
    cancelled: Sequence[int]
    cancelled_count: int
    withdrawn: int = 0  # how many outcomes an operator's retry has taken back


@dataclass(frozen=True, slots=True)
class AgentState:
    """All that a worker needs to bring an agent loop to where its run is."""

    step: str
    node: Node
    inputs: tuple[Value, ...]
    iteration: int
    log: SubcallLog
