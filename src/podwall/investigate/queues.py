"""Queues, schedules and what a queued run waits for, as JSON data."""

from podwall.core.values import Status
from podwall.investigate.views import View, timestamp
from podwall.ledger import schedules
from podwall.ledger.queues import lanes, places
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.scheduling import ScheduleState


def queues(tx: Tx) -> list[View]:
    """`oldest` is since when a run has been queued."""
    return [
        {
            "name": queue.name,
            "concurrency": queue.concurrency,
            "active": queue.active,
            "queued": queue.queued,
            "oldest": timestamp(places.oldest(tx, queue.name)),
        }
        for queue in lanes.all_queues(tx)
    ]


def schedule(tx: Tx, state: ScheduleState) -> View:
    spec = state.spec
    ahead = None if state.paused_by else next(spec.instants(max(state.cursor, tx.now)), None)
    return {
        "name": spec.name,
        "pipeline": spec.pipeline,
        "cron": spec.cron,
        "tz": spec.tz,
        "served": bool(schedules.servers(tx, state)),
        "paused": state.paused_by is not None,
        "paused_by": state.paused_by,
        "next": timestamp(ahead),
        "last": timestamp(state.last),
        "last_run": None if state.last is None else spec.run_id(state.last),
        "skipped": timestamp(state.skipped),
        "skips": state.skips,
    }


def awaited(tx: Tx, run: RunSummary) -> View | None:
    """What a queued run waits for: the run `ahead` in its sequence, or else a place in `queue`.

    `runs` are some of those that must move first, and `text` says it all in a few words.
    """
    place = places.find(tx, run.id) if run.status is Status.QUEUED else None
    if place is None:
        return None
    if ahead := places.ahead_of(tx, run.id):
        text = f"its turn after run '{ahead.id}', which is {ahead.status}"
    else:
        queue = lanes.find(tx, place.queue or "")
        counts = f", which has {queue.active:,} active and {queue.queued:,} queued" if queue else ""
        text = f"a place in the queue '{place.queue}'{counts}"
    return {
        "queue": place.queue,
        "ahead": ahead.id if ahead else None,
        "since": timestamp(place.since),
        "runs": [one.id for one in places.awaited_by(tx, run.id)],
        "text": text,
    }
