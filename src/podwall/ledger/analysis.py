"""A run's events, sorted by step: what was tried, how each try ended, and what halted the run."""

from dataclasses import dataclass, field
from itertools import chain

from podwall.base.errors import InputError, NotFoundError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.decide import decide
from podwall.core.events import Entry
from podwall.core.graph import INPUT, NodeKind, Role
from podwall.core.reports import implied_suspension
from podwall.core.requests import is_cancelled
from podwall.core.state import Job, RunState, Saga, Step
from podwall.core.subcalls import CallCancelled, CallMade, CallUncaught, SubcallLog
from podwall.core.values import ErrorKind, Failure, Value
from podwall.ledger.history import History, Version

SET = "set"  # in place of a fallback, on a version that a person gave to a fork
_MOST_LISTED = 30
_ENDINGS = (
    events.Sealed,
    events.AttemptFailed,
    events.Crashed,
    events.Chose,
    events.Counted,
    events.TimerFired,
)


@dataclass(slots=True)
class AttemptRecord:
    """One attempt at a step, at its compensation, or at the work of a construct."""

    task: Task
    inputs: tuple[Value, ...]
    number: int
    token: str
    start: Entry
    end: Entry | None = None
    given: Entry | None = None  # the request whose value it checks
    log: SubcallLog | None = None  # of an orchestrator: what its function was given
    reports: list[CallMade | CallCancelled | CallUncaught] = field(default_factory=list)

    @property
    def ending(self) -> events.Event | None:
        return self.end.event if self.end else None


class RunAnalysis:
    def __init__(self, history: History) -> None:
        self.history, self.id = history, history.summary.id
        self.state = state = RunState(self.id, history.graph)
        # By step, in the order in which the steps began.
        self.attempts: dict[str, list[AttemptRecord]] = {}
        self.findings: dict[str, Entry] = {}  # by step: an operator's latest resolution
        self.answers: dict[str, Entry] = {}  # by step: the latest answer to its question
        self.refused: set[int] = set()  # the seq of each request whose value a worker refused
        self.cancels_taken_back: set[int] = set()  # the seq of each retry that reversed a cancel
        # By orchestrator: the saga of the call whose failure it last failed with.
        self.raised: dict[Step, Saga] = {}
        self.made_at: dict[Saga, int] = {}  # by a subcall's saga: the seq of its `call_made`
        # By step: the seq at which its last ending took effect. For the step that decides a
        # subcall, that is when the outcome was ready for the orchestrator, after any compensation.
        self.ended_at: dict[str, int] = {}
        self._last_to_end: dict[Saga, str] = {}  # by a subcall's saga: that step
        self._offers: dict[tuple[str | None, str | None], Entry] = {}  # by step or signal, digest
        self._halts: dict[Saga, Step] = {}  # by saga: the step whose event last halted it
        for entry in history.entries:
            event = entry.event
            if isinstance(event, events.AttemptStarted):
                job = state.jobs[event.step]
                begun = AttemptRecord(job.task, job.inputs, event.attempt, event.token, entry)
                begun.log = job.call.log if job.call else None
                begun.given = self._request_checked_by(job)
                self.attempts.setdefault(event.step, []).append(begun)
            elif isinstance(event, events.Resolved):
                self.findings[event.step] = entry
            elif isinstance(event, events.Answered):
                self.answers[event.step] = entry
            elif isinstance(event, events.AttemptFailed):
                self._note_refusal(event)
                self._note_raised(state.steps[event.step], event.failure)
            elif isinstance(event, CallMade) and state.jobs[event.step].token is None:
                self._note_whole_attempt(entry, event)
            elif isinstance(event, CallMade | CallCancelled | CallUncaught):
                self.attempts[event.step][-1].reports.append(event)
            if isinstance(event, events.Answered | events.Resolved | events.Signalled):
                name = event.name if isinstance(event, events.Signalled) else event.step
                self._offers[name, event.digest] = entry
            step = state.steps.get(getattr(event, "step", ""))
            not_halted = (
                [saga for saga in step.frame.saga.lineage if not saga.halted] if step else []
            )
            was_cancelled = is_cancelled(state)
            self._decide(entry, step, not_halted)
            if was_cancelled and not is_cancelled(state):
                self.cancels_taken_back.add(entry.seq)
            self._halts |= {saga: step for saga in not_halted if step and saga.halted}
            if isinstance(event, events.Report):
                running, last = state.jobs.get(event.step), self.attempts[event.step][-1]
                if running is None or running.token != event.token:
                    last.end = last.end or entry

    @property
    def links(self) -> dict[str, str]:
        return self.state.links

    def _decide(self, entry: Entry, step: Step | None, not_halted: list[Saga]) -> None:
        """Apply an event, and note what it means for the subcalls around its step."""
        around = subcalls_around(step) if step else []
        counts = [len(orchestrator.outcomes) for _, orchestrator in around]
        decide(self.state, entry)
        if step is None:
            return
        if isinstance(entry.event, _ENDINGS):
            self.ended_at[step.id] = entry.seq
            self._last_to_end |= {saga: step.id for saga, _ in around if saga in not_halted}
        elif isinstance(entry.event, CallMade) and (own := orchestrator_of(step)):
            self.made_at[own.frames[-1].saga] = entry.seq
        for (saga, orchestrator), count in zip(around, counts, strict=True):
            if len(orchestrator.outcomes) > count and saga in self._last_to_end:
                self.ended_at[self._last_to_end[saga]] = entry.seq

    def _note_whole_attempt(self, entry: Entry, made: CallMade) -> None:
        job = self.state.jobs[made.step]
        suspended = implied_suspension(job)
        assert job.call is not None and suspended is not None
        whole = AttemptRecord(job.task, job.inputs, job.attempt, made.token, entry)
        whole.end, whole.log, whole.reports = entry._replace(event=suspended), job.call.log, [made]
        self.attempts.setdefault(made.step, []).append(whole)

    def _note_raised(self, step: Step, failure: Failure) -> None:
        if (orchestrator := orchestrator_of(step)) is None:
            return
        self.raised.pop(step, None)
        reports = self.attempts[step.id][-1].reports
        indexes = [one.index for one in reports if isinstance(one, CallUncaught)]
        # A function that made other calls before it raised, as in a `finally`, names no call.
        indexes = indexes or [one.index for one in orchestrator.outcomes if one.failure == failure]
        if indexes:
            self.raised[step] = orchestrator.frames[indexes[-1]].saga

    def _note_refusal(self, event: events.AttemptFailed) -> None:
        given = self._request_checked_by(self.state.jobs[event.step])
        if given and event.failure.kind is ErrorKind.CONTRACT:
            self.refused.add(given.seq)

    def _request_checked_by(self, job: Job) -> Entry | None:
        if job.task is not Task.ACCEPT or not job.subject:
            return None
        node = job.step.node
        name = node.text if node.kind is NodeKind.WAIT else job.step.id
        return self._offers.get((name, job.subject.digest))

    def last(self, step: str, *tasks: Task) -> AttemptRecord | None:
        return next((t for t in reversed(self.attempts.get(step, [])) if t.task in tasks), None)

    def sealing(self, version: Version) -> events.Sealed | None:
        event = self.history.entries[version.seq].event
        return event if isinstance(event, events.Sealed) else None

    def sealed_by(self, version: Version) -> AttemptRecord | None:
        tries = self.attempts.get(version.step, [])
        return next((one for one in tries if one.end and one.end.seq == version.seq), None)

    def chain(self, step: Step) -> list[Step]:
        """A step and those of its fallbacks that were reached."""
        first = step.primary or step
        names = (name + first.frame.suffix for name in first.node.fallbacks)
        return [first, *(self.state.steps[name] for name in names if name in self.state.steps)]

    def failed_step(self, saga: Saga) -> Step | None:
        """The step whose failure halted a saga. Behind an uncaught `CallError`, the callee's."""
        if saga.failure is None:
            return None
        steps = [self._halts[saga]] if saga in self._halts else []
        if steps and (call := self.raised.get(steps[0])) and call.failure == saga.failure:
            return self.failed_step(call)
        firsts = (step.primary or step for step in chain(steps, self.state.steps.values()))
        return next((step for step in firsts if step.node.stage == saga.failure.stage), None)

    def version_named(self, name: str) -> Version:
        """By its number, or by the step or stage that made it."""
        versions = self.history.versions
        if name.removeprefix("v").isdecimal() and len(name) < 20:
            if (number := int(name.removeprefix("v"))) < len(versions):
                return versions[number]
            raise NotFoundError(f"Run '{self.id}' has versions 0 to {len(versions) - 1}.")
        found = [v for v in versions if name in (v.stage, self.place_of(v))]
        if not found:
            raise NotFoundError(
                f"Run '{self.id}' has no version from {name!r:.80}. "
                f"It has versions from {listing([v.stage for v in versions])}."
            )
        if len(found) > 1:
            places = listing([f"{v.version} ({self.place_of(v)})" for v in found])
            raise InputError(f"'{name}' made several versions in run '{self.id}': {places}.")
        return found[0]

    def place_of(self, version: Version) -> str:
        """The step for which a version stands, even if a fallback made it."""
        if version.step == INPUT:
            return "input"
        step = self.state.steps[version.step]
        return (step.primary or step).id


def orchestrator_of(step: Step | None) -> Orchestrator | None:
    """The record of the step's calls, if it is an orchestrator that has begun."""
    return step.construct if step and isinstance(step.construct, Orchestrator) else None


def subcalls_around(step: Step) -> list[tuple[Saga, Orchestrator]]:
    """The saga of each subcall that the step is part of, and its caller. The outermost is first."""
    lineage = step.frame.saga.lineage
    return [(saga, caller) for saga in lineage if (caller := orchestrator_of(saga.opener))]


def loop_around(step: Step) -> Orchestrator | None:
    """The innermost agent loop that the step is part of."""
    return next((one for _, one in reversed(subcalls_around(step)) if one.step.node.role), None)


def stable_id(step: Step) -> str:
    """The step's id, with the key of each agent loop's call in the place of its index.

    The calls of one reply are numbered as they come, so their indexes differ from run to run.
    """
    indexes, inner = [], step
    while (opener := inner.frame.opener) is not None:
        caller = orchestrator_of(opener)
        key = caller.subcalls[inner.frame.index].key if caller else None
        indexes.append(f"[{key}]" if key else inner.frame.suffix.removeprefix(opener.frame.suffix))
        inner = opener
    return step.node.id + "".join(reversed(indexes))


def tool_of(step: Step) -> str | None:
    """The name of the agent's own tool that a step calls, which the step's id does not say."""
    return step.node.stage if step.node.role is Role.TOOL else None


def is_named(step: Step, name: str) -> bool:
    """People name a stage, one use of it in the graph, or one item or iteration of that."""
    return name in (step.node.stage, step.node.id, step.id)


def listing(names: list[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MOST_LISTED:,} more" if unique[_MOST_LISTED:] else ""
    return (", ".join(unique[:_MOST_LISTED]) or "none") + more
