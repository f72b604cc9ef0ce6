"""The Temporal engine's side of a commit: begin or end a call, and say what the run needs next.

Everything here runs in the writer's thread and may be run again, so it changes nothing but the
ledger.
"""

import time
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from weakref import WeakKeyDictionary

from podwall.core import events
from podwall.core.commands import Call, Task
from podwall.core.limits import NAME_LENGTH
from podwall.core.state import Job
from podwall.core.values import ACTIVE
from podwall.engines.parking import is_moving
from podwall.engines.temporal.workflow import TIMER, Plan
from podwall.ledger import workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.limits.limiter import is_limited
from podwall.work.programs import Code
from podwall.work.runs import code_fit
from podwall.work.runs.starts import Start
from podwall.work.worker_context import WorkerContext, worker_of

RECHECK = 30.0  # seconds after which a run's holder makes sure that it still has a workflow
_MOST_CALLS = 500  # in one plan; the plans that follow have the rest
_MOST_FOLLOWING = 4  # calls that a worker begins by itself; Temporal spreads a wider fan-out


@dataclass(frozen=True, slots=True)
class Handover:
    """A plan for the run's workflow, on the queue of the workers that have this code."""

    plan: Plan
    code: Code
    unstarted: Sequence[str]  # those of the plan's calls that no worker has begun
    backlog: str | None  # what it would wait for, unless it has a call under way or none at all
    is_orphaned: bool = False  # Temporal may have given its tasks to a worker that is gone


@dataclass(frozen=True, slots=True)
class Claim:
    """A call that this worker is to make, or, if `attempt` is None, that another is making."""

    run: OpenRun  # so that the journal keeps its state
    seq: int
    token: str | None
    attempt: Attempt | None = None


class Transactions:
    def __init__(self, worker: WorkerContext) -> None:
        self.may_begin = True  # False once the worker is about to leave
        self._worker, self._journal = worker, worker.ledger.journal
        # How many of a run's versions this code is known to read. Other workers add to them.
        self._checked: WeakKeyDictionary[OpenRun, int] = WeakKeyDictionary()
        # Nothing else refers to a run between two activities, and folding it anew for each would
        # make a long run quadratic. So it is kept, with the time of its last plan, while it moves.
        self._moving: OrderedDict[str, tuple[OpenRun, float]] = OrderedDict()

    def start(self, tx: Tx, start: Start) -> tuple[RunSummary, Handover | None]:
        run, is_new = start.write(tx, self._worker, hold=True)
        if not is_new:
            handover = self.resume(tx, run.id)
            return run.summary, handover
        run.wake_at(tx, tx.now + RECHECK)
        plan = self._plan(tx, run, start.code)
        return run.summary, None if plan.is_empty else _handover(run, start.code, plan)

    def resume(self, tx: Tx, run_id: str) -> Handover | None:
        run, me = self._journal.open(tx, run_id), self._worker.name
        holder, due = workers.holder_and_due(tx, run_id)
        if run.state.ended or holder not in (None, me):
            return None
        if not self.may_begin or (code := self._code(tx, run)) is None:
            return None
        workers.assign(tx, run_id, me, tx.now + RECHECK)
        is_orphaned = due == workers.ORPHANED
        if started := [job for job in run.state.jobs.values() if job.token]:
            living = workers.registered(tx)
            for job in started:
                if job.token and worker_of(job.token) not in living:
                    self._report_crash(tx, run, job, code)
                    is_orphaned = True
        return _handover(run, code, self._plan(tx, run, code, with_started=True), is_orphaned)

    def claim(
        self, tx: Tx, run_id: str, call_id: str, token: str, tried: list[Attempt]
    ) -> Claim | Plan:
        """Begin the call, unless it must wait for a limit. A `Plan` means the call is over.

        `tried` is as for `finish`.
        """
        run, worker = self._journal.open(tx, run_id), self._worker
        if run.state.ended or (code := self._code(tx, run)) is None:
            return Plan(run_id, run.state.seq)
        job = _job_of(run, call_id)
        if job is None or job.call is None:
            return self._plan(tx, run, code, with_started=True)
        if job.token not in (None, token):
            if not worker.owns(job.token) and worker_of(job.token) in workers.registered(tx):
                return Claim(run, run.state.seq, job.token)  # a live worker is making it
            self._report_crash(tx, run, job, code)
            return self._plan(tx, run, code, with_started=True)
        if job.token is None:
            tried.append(Attempt(worker, code, run_id, job.call, token))
        attempt = tried[-1]  # which knows what else its start has written
        if self.may_begin and worker.limiter.can_start_at_once(job.call, code):
            attempt.begin(tx, run)
        return Claim(run, run.state.seq, job.token, attempt)

    def finish(
        self, tx: Tx, attempt: Attempt, ending: Ending, tried: list[Attempt]
    ) -> tuple[Plan, list[Claim]]:
        """End an attempt, and begin here the calls that follow, if nothing stands in their way.

        `tried` collects those over the tries of this write: a commit may succeed unanswered.
        """
        run = self._journal.open(tx, attempt.run_id)
        state, before = run.state, run.state.seq
        was_checked = self._checked.get(run) == state.version_count
        if attempt.finish(tx, run, ending) and was_checked:
            self._checked[run] = state.version_count  # this code can read what it has written
        for call in self._following(tx, run, attempt.code, before):
            tried.append(following := Attempt(self._worker, attempt.code, run.id, call))
            following.begin(tx, run)
        plan = self._plan(tx, run, attempt.code)
        begun = (each for each in tried if _token_of(run, each.call.id) == each.token)
        return plan, [Claim(run, state.seq, each.token, each) for each in begun]

    def hold_run(self, tx: Tx, run_id: str) -> None:
        """Hold a run whose call only this worker knows of, so that it is woken if this one dies."""
        run = self._journal.open(tx, run_id)
        if not run.state.ended:
            workers.set_holder(tx, run_id, self._worker.name)
            workers.wake_by(tx, run_id, tx.now + RECHECK)

    def make_due(self, tx: Tx, run_id: str, is_orphaned: bool) -> None:
        if not self._journal.open(tx, run_id).state.ended:
            workers.wake_by(tx, run_id, workers.ORPHANED if is_orphaned else tx.now)

    def review(self, tx: Tx, run_id: str, calls: Collection[str]) -> dict[str, tuple[str, bool]]:
        """For each call that the run still wants: its token or "", and if it is interrupted."""
        run = self._journal.open(tx, run_id)
        jobs = {call: _job_of(run, call) for call in calls}
        return {call: (job.token or "", job.interrupted) for call, job in jobs.items() if job}

    def _following(self, tx: Tx, run: OpenRun, code: Code, since: int) -> list[Call]:
        """All of the run's unstarted calls, or none.

        Those from before the event `since` may have activities, and are left to them.
        """
        state, worker = run.state, self._worker
        if not self.may_begin or state.ended or state.stranded or worker.divergence(state):
            return []
        run.fire_timers(tx, worker.author(code))  # a deadline may have passed
        calls = list(islice(_unstarted(run), _MOST_FOLLOWING + 1))
        if not 0 < len(calls) <= _MOST_FOLLOWING or not all(
            call.issued > since and worker.limiter.can_start_at_once(call, code) for call in calls
        ):
            return []
        if code.incompatibility(tx, state, self._checked.get(run, 0)):  # with others' results
            return []
        self._checked[run] = state.version_count
        return calls

    def _code(self, tx: Tx, run: OpenRun) -> Code | None:
        code = code_fit.code_for(tx, run, self._worker, self._checked.get(run, 0))
        if code is None:
            workers.assign(tx, run.id, None, None if run.state.stranded else tx.now)
        else:
            self._checked[run] = run.state.version_count
        return code

    def _keep_while_moving(self, tx: Tx, run: OpenRun) -> None:
        now, moving = time.monotonic(), self._moving
        moving.pop(run.id, None)
        while moving and now - next(iter(moving.values()))[1] > 2 * RECHECK:
            moving.popitem(last=False)  # another worker has carried it on
        if run.state.status in ACTIVE and is_moving(run.state, tx.now):
            moving[run.id] = run, now

    def _report_crash(self, tx: Tx, run: OpenRun, job: Job, code: Code) -> None:
        assert job.token is not None
        run.append(tx, events.Crashed(job.step.id, job.token), self._worker.author(code))

    def _plan(self, tx: Tx, run: OpenRun, code: Code, *, with_started: bool = False) -> Plan:
        """What the run needs now.

        Started calls already have activities, so they are listed only `with_started`, for a
        workflow that may be new.
        """
        state = run.state
        self._keep_while_moving(tx, run)
        if state.stranded:
            return Plan(run.id, state.seq)
        run.fire_timers(tx, self._worker.author(code))
        run.repeat_commands()  # plans come from the state, so commands need not pile up
        if state.ended:
            return Plan(run.id, state.seq)
        wake_at = timer[0] if (timer := state.next_timer()) else None
        if not any(job.call for job in state.jobs.values()):
            workers.assign(tx, run.id, None, wake_at)
        elif wake_at is not None:
            workers.wake_by(tx, run.id, wake_at)
        jobs = state.jobs.values()
        begun = (job.call for job in jobs if job.call and job.token) if with_started else ()
        calls = chain(_unstarted(run), begun)
        listed = [(call.id, label_of(call)) for call in islice(calls, _MOST_CALLS)]
        return Plan(run.id, state.seq, listed, None if wake_at is None else wake_at - tx.now)


def _unstarted(run: OpenRun) -> Iterator[Call]:
    return (job.call for job in run.state.jobs.values() if job.call and not job.token)


def _handover(run: OpenRun, code: Code, plan: Plan, is_orphaned: bool = False) -> Handover:
    unstarted = [call for call, _ in plan.calls if _token_of(run, call) is None]
    return Handover(plan, code, unstarted, _backlog_of(run, code), is_orphaned)


def _backlog_of(run: OpenRun, code: Code) -> str | None:
    """Runs that wait for different things have different backlogs, and so pass each other."""
    calls = list(_unstarted(run))
    if not calls or any(job.token for job in run.state.jobs.values()):
        return None
    if all(call.is_suspect or is_limited(call, code) for call in calls):
        return calls[0].node.stage
    return "(new)" if run.state.version_count == 1 else "(woken)"


def _token_of(run: OpenRun, call_id: str) -> str | None:
    return job.token if (job := _job_of(run, call_id)) else None


def _job_of(run: OpenRun, call_id: str) -> Job | None:
    job = None if call_id == TIMER else run.state.jobs.get(call_id.rpartition(":")[0])
    return job if job and job.call and job.call.id == call_id else None


def label_of(call: Call) -> str:
    """The activity's type, which Temporal's own pages show."""
    stage = call.node.stage[-NAME_LENGTH:]
    return stage if call.task is Task.STAGE else f"{stage} ({call.task})"
