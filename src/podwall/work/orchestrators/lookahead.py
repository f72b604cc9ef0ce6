"""Letting a stage's result and the orchestrator's next call share one commit.

Calls in a row would each take two commits: one for the result, and one for the call that follows.
So once the result is queued for the ledger, the function is given it at once. If it is done before
the writer gets to the result, its next calls go into the same transaction.

The result never waits for this, and the function has no effects, so nothing is less durable. When
the writer is quicker, or the ledger records something else, an ordinary attempt follows.
"""

from podwall.core import events
from podwall.core.subcalls import SubcallOutcome, Suspended
from podwall.core.values import Value
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.orchestrators import attempt as attempts
from podwall.work.orchestrators.replay import DivergedError, Replay, is_same_outcome


def look_ahead(attempt: Attempt, ending: Ending) -> None:
    """Call it right after queueing the write of an ending, before anything is awaited."""
    sealed, payload = ending.event, ending.payload
    if attempt.call.subcall is None or payload is None or not isinstance(sealed, events.Sealed):
        return
    (step, index), kept = attempt.call.subcall, attempts.kept_of(attempt)
    replay: Replay | None = kept.get(step)
    # With another call open, the ledger might put that one's outcome first.
    if (
        replay is None
        or replay.recorded != replay.progress
        or replay.execution.open.keys() != {index}
    ):
        return
    replay.skip_comparing()
    before, token = replay.progress, attempt.worker.new_token()
    outcome = SubcallOutcome(index, Value(None, payload.digest, None, sealed.versions))
    try:
        replay.deliver_one(outcome, lambda _: payload.raw)
        replay.check_wired(before.made)
    except DivergedError:
        del kept[step]  # the ordinary attempt finds it again, and says so
        return
    if replay.execution.is_over:
        return
    reports = attempts.Reports(attempt, replay, step, token, before.made)

    def write(tx: Tx, run: OpenRun) -> None:
        job = run.state.jobs.get(step)
        if job is None or job.token is not None or job.call is None or not (log := job.call.log):
            return
        is_as_assumed = (log.outcome_count, log.subcall_count) == (before.received + 1, before.made)
        if is_as_assumed and is_same_outcome(log.outcomes[before.received], outcome):
            started = events.AttemptStarted(step, token, job.call.attempt, job.call.id)
            run.append(tx, started, attempt.author)
            reports.append(tx, run)
            run.append(tx, Suspended(step, token, log.outcome_count), attempt.author)

    attempt.after_ending = write
