"""What can happen in a run. A run's state is the fold of these, in ledger order.

An event names a payload by its digest and never holds one. `step` is a node's id with an index
for each loop around it, and `token` names the attempt that reports. `versions` are those of the
contracts that wrote a payload. Fields are stored by name and without their defaults, so neither a
name nor a default can change. Every event is listed in `decide.EVENTS`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, NamedTuple, TypeVar, dataclass_transform

from podwall.core.values import Failure, Status, Value

FORMAT = 1  # how events are stored
RULES = 2  # the newest version of the rules by which `decide` reads them


class Event:
    kind: ClassVar[str]


class Entry(NamedTuple):
    """An event in its place in the ledger."""

    seq: int
    at: float
    event: Event
    actor: str = ""
    revision: str | None = None


E = TypeVar("E", bound=Event)


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def event(kind: str) -> Callable[[type[E]], type[E]]:
    """Declare an event, under the name that the ledger stores."""

    def declare(cls: type[E]) -> type[E]:
        cls.kind = kind
        return dataclass(frozen=True)(cls)

    return declare


@event("run_started")
class RunStarted(Event):
    graph: str  # the graph's digest
    digest: str  # of version 0
    contract: str
    format: int
    rules: int
    versions: dict[str, int] = field(default_factory=dict)
    links: dict[str, str] = field(default_factory=dict)  # to what caused this run
    labels: dict[str, str] = field(default_factory=dict)
    priority: int = 0
    queued: bool = False  # no step begins until it is admitted


@event("queued")
class Queued(Event):
    """A fork has its copies, and must be admitted before it calls anything."""


@event("admitted")
class Admitted(Event):
    """It is the run's turn in its sequence, and it has a place in its queue."""


# Reports of workers.


@event("attempt_started")
class AttemptStarted(Event):
    step: str
    token: str
    attempt: int = 1
    call: str | None = None  # its id, so that a call which was taken back cannot start late


@event("compensation_started")
class CompensationStarted(AttemptStarted):
    pass


@event("inherited")
class Inherited(AttemptStarted):
    """Nothing is called: the step takes over another run's, whose effect it is to undo."""

    origin: tuple[str, str] | None = None  # that run and step


@event("reused")
class Reused(Event):
    """A fork is about to end this step without calling it, so it has no effect in this run."""

    step: str
    kept: bool = False  # an operator let its effect stand, which an orchestrator must hear again


@dataclass(frozen=True)
class Report(Event):
    """Said by a running attempt. It counts only while that attempt's token holds the step."""

    step: str
    token: str


@event("sealed")
class Sealed(Report):
    digest: str
    contract: str
    parents: tuple[int, ...] = ()
    versions: dict[str, int] = field(default_factory=dict)
    fallback: str | None = None
    origin: tuple[str, int] | None = None  # the run and version that a copied value came from
    version: int = 0  # given under the run's lock


@event("chose")
class Chose(Report):
    """The outcome of a `test`, `key` or `until`, as the label of a block."""

    arm: str
    skipped: tuple[str, ...] = ()


@event("counted")
class Counted(Report):
    items: int


@event("compensated")
class Compensated(Report):
    pass


class Trouble(StrEnum):
    """What a provider's reply means, when it is no result."""

    THROTTLED = "throttled"  # it is up, and wants fewer requests
    DOWN = "down"
    REFUSED = "refused"  # the request, or to finish the reply
    CUT_OFF = "cut_off"  # at an output limit
    QUOTA_SPENT = "quota_spent"


@event("attempt_failed")
class AttemptFailed(Report):
    failure: Failure
    called: bool = True  # whether the user's function was entered
    fatal: bool = False
    retry_after: float | None = None
    traceback: str | None = None
    trouble: Trouble | None = None  # with it, `retry_after` is a provider's and not the stage's


@event("compensation_failed")
class CompensationFailed(AttemptFailed):
    pass


@event("interrupted")
class Interrupted(Report):
    """The attempt was stopped on purpose, by its saga or by a worker that is leaving."""

    called: bool = True


@event("crashed")
class Crashed(Report):
    """The attempt's worker was lost."""


@event("overran")
class Overran(Report):
    """The attempt is past its timeout, may have an effect, and will not stop."""


@event("progress")
class Progress(Report):
    digest: str


@event("record_read")
class RecordRead(Report):
    name: str
    key: str
    version: int  # of the record; 0 if there was none


@event("record_written")
class RecordWritten(RecordRead):
    pass


@event("timer_fired")
class TimerFired(Event):
    step: str


@event("stranded")
class Stranded(Event):
    """No live worker has code that fits the run."""

    failure: Failure


@event("adopted")
class Adopted(Event):
    """A worker whose code fits has taken up a stranded run."""


# Requests from outside. The entry's actor says who made them.


@event("cancel_requested")
class CancelRequested(Event):
    pass


@event("retry_requested")
class RetryRequested(Event):
    pass


@event("answered")
class Answered(Event):
    step: str
    digest: str


@event("signalled")
class Signalled(Event):
    name: str
    digest: str
    key: str | None = None  # the sender's idempotency key


class Finding(StrEnum):
    RESULT = "result"
    NOT_DONE = "not_done"
    UNDONE = "undone"
    KEEP = "keep"  # the effect stands, and the rest is undone around it


@event("resolved")
class Resolved(Event):
    step: str
    finding: Finding
    digest: str | None = None


# Notes. They put on record what follows from other events, and change no state.


@event("status_changed")
class StatusChanged(Event):
    status: Status
    error: Failure | None = None


@event("retry_scheduled")
class RetryScheduled(Event):
    step: str
    until: float


@event("asked")
class Asked(Event):
    step: str
    owner: str
    question: str
    about: tuple[Value, ...] = ()
    until: float | None = None


@event("question_closed")
class QuestionClosed(Event):
    step: str


@event("awaiting_signal")
class AwaitingSignal(Event):
    step: str
    name: str
    until: float | None = None


@event("paged")
class Paged(Event):
    """Pages of one run with one cause are one entry of the inbox."""

    owner: str
    cause: str
    text: str


@event("page_cleared")
class PageCleared(Event):
    cause: str
