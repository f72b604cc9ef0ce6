"""An orchestrator's calls as events and as plain data.

A *subcall* is one `x.call(...)` that an orchestrator's function has made. The word keeps it apart
from a `Call`, which is the core's command to a worker.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from podwall.core.events import Report, event
from podwall.core.values import Failure, Value


@event("call_made")
class CallMade(Report):
    index: int  # among this orchestrator's subcalls, from 0
    callee: str  # the label of its block
    digest: str  # of the arguments, as a list
    after: tuple[int, ...] = ()  # the subcalls that the function had waited for
    versions: dict[str, int] = field(default_factory=dict)


@event("call_cancelled")
class CallCancelled(Report):
    """The function cancelled a subcall, or ended without its result."""

    index: int


@event("call_uncaught")
class CallUncaught(Report):
    """The function is about to fail with this subcall's failure. A retry makes the call again."""

    index: int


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
