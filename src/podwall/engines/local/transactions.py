"""The local engine's side of a commit: move a run as far as it goes, and say what to do next.

Everything here runs in the ledger's thread and may be run again, so it changes nothing but the
ledger. The event loop acts on a `Plan` once it is committed.
"""

from dataclasses import dataclass, field

from podwall.core import events
from podwall.core.commands import Call, Interrupt
from podwall.core.values import ACTIVE
from podwall.ledger import workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.programs import Code
from podwall.work.runs import claims
from podwall.work.runs.starts import Start
from podwall.work.worker_context import WorkerContext

_WORTH_HOLDING = 1.0  # seconds of backoff, past which a run is parked and costs no memory


@dataclass(slots=True)
class Plan:
    run: OpenRun
    summary: RunSummary
    held: bool = False
    attempts: list[tuple[Attempt, bool]] = field(default_factory=list)  # and whether it has begun
    interrupts: list[str] = field(default_factory=list)
    wake_at: float | None = None


class Transactions:
    def __init__(self, worker: WorkerContext) -> None:
        self.may_begin = True  # False once the worker is about to leave
        self._worker, self._journal = worker, worker.ledger.journal

    def start(self, tx: Tx, start: Start) -> Plan:
        run, is_new = start.write(tx, self._worker, hold=True)
        return self._advance(tx, run, start.code) if is_new else self.wake(tx, run.id)

    def wake(self, tx: Tx, run_id: str) -> Plan:
        run, me = self._journal.open(tx, run_id), self._worker.name
        holder = workers.holder(tx, run_id)
        if run.state.ended or holder not in (None, me):
            return Plan(run, run.summary)
        if holder == me:
            code = self._worker.programs.bind(run.stored)
        else:
            code = claims.code_for(tx, run, self._worker)
            run.repeat_commands()
        if code is None:
            return Plan(run, run.summary)
        workers.hold(tx, run_id, me)
        return self._advance(tx, run, code)

    def begin(self, tx: Tx, attempt: Attempt) -> bool:
        """The run may have changed hands while the call waited, if this worker seemed dead."""
        is_ours = workers.holder(tx, attempt.run_id) == self._worker.name
        return is_ours and attempt.begin(tx, self._journal.open(tx, attempt.run_id))

    def finish(self, tx: Tx, attempt: Attempt, ending: Ending) -> Plan:
        run = self._journal.open(tx, attempt.run_id)
        if attempt.finish(tx, run, ending):
            return self._advance(tx, run, attempt.code)
        return self.wake(tx, run.id)

    def _advance(self, tx: Tx, run: OpenRun, code: Code) -> Plan:
        state, plan = run.state, Plan(run, run.summary)
        run.fire_timers(tx, self._worker.author(code))
        while commands := run.take_commands():
            for command in commands:
                if isinstance(command, Interrupt):
                    plan.interrupts.append(command.call)
                else:
                    self._plan_call(tx, plan, code, command)
        plan.summary = run.summary
        if state.ended:
            return plan
        timer = state.next_timer()
        plan.wake_at = timer[0] if timer else None
        soon = state.status in ACTIVE and timer is not None and timer[0] - tx.now < _WORTH_HOLDING
        plan.held = soon or any(job.call for job in state.jobs.values())
        if not plan.held:
            workers.park(tx, run.id, self._worker.name, plan.wake_at)
        return plan

    def _plan_call(self, tx: Tx, plan: Plan, code: Code, call: Call) -> None:
        run, worker = plan.run, self._worker
        job = run.state.jobs.get(call.step)
        if job is None or job.call is not call:
            return
        if job.token is not None and not worker.owns(job.token):
            # A run changes hands only when its calls have ended, or its worker has.
            run.append(tx, events.Crashed(call.step, job.token), worker.author(code))
            return
        attempt = Attempt(worker, code, run.id, call, job.token)
        plan.attempts.append((attempt, job.token is not None))

    def begin_at_once(self, tx: Tx, plan: Plan) -> Plan:
        """A result and the next stage's start share a commit, where no gate stands between."""
        limiter = self._worker.limiter
        if self.may_begin and not any(attempt.call.must_run_alone for attempt, _ in plan.attempts):
            for index, (attempt, begun) in enumerate(plan.attempts):
                if not begun and limiter.can_start_at_once(attempt.call, attempt.code):
                    plan.attempts[index] = (attempt, attempt.begin(tx, plan.run))
        return plan
