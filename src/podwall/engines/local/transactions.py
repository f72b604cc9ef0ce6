"""The local engine's side of a commit: move a run as far as it goes, and say what to do next.

Everything here runs in the writer's thread and may be run again, so it changes nothing but the
ledger. The event loop acts on a `Dispatch` once it is committed.
"""

from dataclasses import dataclass, field

from podwall.core import events
from podwall.core.commands import Call, Interrupt
from podwall.engines.parking import is_moving
from podwall.ledger import workers
from podwall.ledger.journal import OpenRun
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.programs import Code
from podwall.work.runs import code_fit
from podwall.work.runs.starts import Start
from podwall.work.worker_context import WorkerContext


@dataclass(slots=True)
class Dispatch:
    """What the event loop must do for a run after a commit."""

    run: OpenRun
    summary: RunSummary
    held: bool = False  # this worker keeps the run in memory
    attempts: list[tuple[Attempt, bool]] = field(default_factory=list)  # and whether it has begun
    interrupts: list[str] = field(default_factory=list)
    wake_at: float | None = None


class Transactions:
    def __init__(self, worker: WorkerContext) -> None:
        self.may_begin = True  # False once the worker is about to leave
        self._worker, self._journal = worker, worker.ledger.journal

    def start(self, tx: Tx, start: Start) -> Dispatch:
        run, is_new = start.write(tx, self._worker, hold=True)
        return self._advance(tx, run, start.code) if is_new else self.wake(tx, run.id)

    def wake(self, tx: Tx, run_id: str) -> Dispatch:
        run, me = self._journal.open(tx, run_id), self._worker.name
        holder = workers.holder(tx, run_id)
        if run.state.ended or holder not in (None, me):
            return Dispatch(run, run.summary)
        if holder == me:
            code = self._worker.programs.bind(run.stored)
        else:
            code = code_fit.code_for(tx, run, self._worker)
            run.repeat_commands()
        if code is None:
            return Dispatch(run, run.summary)
        workers.hold(tx, run_id, me)
        return self._advance(tx, run, code)

    def begin(self, tx: Tx, attempt: Attempt) -> bool:
        """The run may have changed hands while the call waited, if this worker seemed dead."""
        is_ours = workers.holder(tx, attempt.run_id) == self._worker.name
        return is_ours and attempt.begin(tx, self._journal.open(tx, attempt.run_id))

    def finish(self, tx: Tx, attempt: Attempt, ending: Ending) -> Dispatch:
        run = self._journal.open(tx, attempt.run_id)
        if attempt.finish(tx, run, ending):
            return self._advance(tx, run, attempt.code)
        return self.wake(tx, run.id)

    def _advance(self, tx: Tx, run: OpenRun, code: Code) -> Dispatch:
        state, dispatch = run.state, Dispatch(run, run.summary)
        run.fire_timers(tx, self._worker.author(code))
        while commands := run.take_commands():
            for command in commands:
                if isinstance(command, Interrupt):
                    dispatch.interrupts.append(command.call)
                else:
                    self._add_call(tx, dispatch, code, command)
        dispatch.summary = run.summary
        if state.ended:
            return dispatch
        if self._worker.divergence(state):
            return self._give_up(tx, dispatch)
        timer = state.next_timer()
        dispatch.wake_at = timer[0] if timer else None
        dispatch.held = is_moving(state, tx.now)
        if not dispatch.held:
            workers.park(tx, run.id, self._worker.name, dispatch.wake_at)
        return dispatch

    def _give_up(self, tx: Tx, dispatch: Dispatch) -> Dispatch:
        """Start nothing, and hand the run back once its attempts have ended, to be declined."""
        run = dispatch.run
        run.repeat_commands()
        dispatch.attempts = [(attempt, begun) for attempt, begun in dispatch.attempts if begun]
        dispatch.held = any(job.token for job in run.state.jobs.values())
        if not dispatch.held:
            workers.park(tx, run.id, self._worker.name, tx.now)
        return dispatch

    def _add_call(self, tx: Tx, dispatch: Dispatch, code: Code, call: Call) -> None:
        run, worker = dispatch.run, self._worker
        job = run.state.jobs.get(call.step)
        if job is None or job.call is not call:
            return
        if job.token is not None and not worker.owns(job.token):
            # A run changes hands only when its calls have ended, or its worker has.
            run.append(tx, events.Crashed(call.step, job.token), worker.author(code))
            return
        attempt = Attempt(worker, code, run.id, call, job.token)
        dispatch.attempts.append((attempt, job.token is not None))

    def begin_at_once(self, tx: Tx, dispatch: Dispatch) -> Dispatch:
        """A result and the next stage's start share a commit, where no limit stands between."""
        limiter, run = self._worker.limiter, dispatch.run
        if self.may_begin and not any(
            attempt.call.must_run_alone for attempt, _ in dispatch.attempts
        ):
            for index, (attempt, begun) in enumerate(dispatch.attempts):
                if not begun and limiter.can_start_at_once(attempt.call, attempt.code):
                    begun = attempt.begin_unrecorded(run) or attempt.begin(tx, run)
                    dispatch.attempts[index] = (attempt, begun)
        return dispatch
