"""The Temporal engine's side of a commit: begin or end a call, and say what the run needs next.

Everything here runs in the writer's thread and may be run again, so it changes nothing but the
ledger.
"""

import time
from collections import OrderedDict
from collections.abc import Collection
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


@dataclass(frozen=True, slots=True)
class Handover:
    """A plan for the run's workflow, on the queue of the workers that have this code."""

    plan: Plan
    code: Code
    is_new: bool = False
    waits_for: str | None = None  # the limited stage, if the run waits for nothing else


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
        handover = Handover(plan, start.code, True, _limited_stage(run, start.code))
        return run.summary, None if plan.is_empty else handover

    def resume(self, tx: Tx, run_id: str) -> Handover | None:
        run, me = self._journal.open(tx, run_id), self._worker.name
        if run.state.ended or workers.holder(tx, run_id) not in (None, me):
            return None
        if not self.may_begin or (code := self._code(tx, run)) is None:
            return None
        workers.assign(tx, run_id, me, tx.now + RECHECK)
        if started := [job for job in run.state.jobs.values() if job.token]:
            living = workers.registered(tx)
            for job in started:
                if job.token and worker_of(job.token) not in living:
                    self._report_crash(tx, run, job, code)
        return Handover(
            self._plan(tx, run, code, with_started=True), code, False, _limited_stage(run, code)
        )

    def claim(self, tx: Tx, run_id: str, call_id: str, token: str) -> Claim | Plan:
        """Begin the call, unless it must wait for a limit. A `Plan` means the call is over."""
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
        attempt = Attempt(worker, code, run_id, job.call, token)
        if self.may_begin and worker.limiter.can_start_at_once(job.call, code):
            attempt.begin(tx, run)
        return Claim(run, run.state.seq, job.token, attempt)

    def finish(self, tx: Tx, attempt: Attempt, ending: Ending) -> Plan:
        run = self._journal.open(tx, attempt.run_id)
        was_checked = self._checked.get(run) == run.state.version_count
        if attempt.finish(tx, run, ending) and was_checked:
            self._checked[run] = run.state.version_count  # this code can read what it has written
        return self._plan(tx, run, attempt.code)

    def hold_run(self, tx: Tx, run_id: str) -> None:
        """Hold a run whose call only this worker knows of, so that it is woken if this one dies."""
        run = self._journal.open(tx, run_id)
        if not run.state.ended:
            workers.set_holder(tx, run_id, self._worker.name)
            workers.wake_by(tx, run_id, tx.now + RECHECK)

    def make_due(self, tx: Tx, run_id: str) -> None:
        self._journal.open(tx, run_id).wake_at(tx, tx.now)

    def review(self, tx: Tx, run_id: str, calls: Collection[str]) -> dict[str, tuple[str, bool]]:
        """For each call that the run still wants: its token or "", and if it is interrupted."""
        run = self._journal.open(tx, run_id)
        jobs = {call: _job_of(run, call) for call in calls}
        return {call: (job.token or "", job.interrupted) for call, job in jobs.items() if job}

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
        calls = chain((job.call for job in jobs if job.call and not job.token), begun)
        listed = [(call.id, _label(call)) for call in islice(calls, _MOST_CALLS)]
        return Plan(run.id, state.seq, listed, None if wake_at is None else wake_at - tx.now)


def _limited_stage(run: OpenRun, code: Code) -> str | None:
    stage = None
    for job in run.state.jobs.values():
        if job.call is not None:
            if job.token is not None or not is_limited(job.call, code):
                return None
            stage = stage or job.call.node.stage
    return stage


def _job_of(run: OpenRun, call_id: str) -> Job | None:
    job = None if call_id == TIMER else run.state.jobs.get(call_id.rpartition(":")[0])
    return job if job and job.call and job.call.id == call_id else None


def _label(call: Call) -> str:
    """The activity's type, which Temporal's own pages show."""
    stage = call.node.stage[-NAME_LENGTH:]
    return stage if call.task is Task.STAGE else f"{stage} ({call.task})"
