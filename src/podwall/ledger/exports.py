"""The reads by which a copy of the ledger finds what it lacks.

The ledger has no global order, and on PostgreSQL neither times nor a sequence would give one, since
transactions commit out of order. But any snapshot holds a whole prefix of each run's events.
"""

from sqlalchemy import bindparam, func, select

from podwall.core.events import RunStarted
from podwall.ledger import codec, history
from podwall.ledger.history import Version
from podwall.ledger.schema import events, runs, tombstones, versions
from podwall.ledger.sql import Query, Tx

_EVER = Query(
    select(*(select(func.count()).select_from(t).scalar_subquery() for t in (runs, tombstones)))
)
_STARTS = select(runs.c.id, runs.c.created).order_by(runs.c.created)
_ALL_STARTS = Query(_STARTS)
_STARTS_SINCE = Query(_STARTS.where(runs.c.created >= bindparam("since")))
_PRUNED = Query(select(tombstones.c.run))
_FIRST_EVENT = Query(
    select(events.c.body).where(events.c.run == bindparam("run"), events.c.seq == 0)
)
_VERSIONS = Query(
    history.VERSIONS.where(
        versions.c.run == bindparam("run"), versions.c.seq > bindparam("after")
    ).order_by(versions.c.version)
)


def ever_started(tx: Tx) -> int:
    """Pruned runs count too, so the number only grows."""
    return sum(tx.all(_EVER)[0])


def starts(tx: Tx, since: float | None = None) -> dict[str, float]:
    """When each run began, the oldest first."""
    return dict(tx.all(_ALL_STARTS) if since is None else tx.all(_STARTS_SINCE, since=since))


def pruned(tx: Tx) -> list[str]:
    """Their ids' hashes, or on format 1 their ids."""
    return [run_id for (run_id,) in tx.all(_PRUNED)]


def start_event(tx: Tx, run_id: str) -> RunStarted:
    return codec.decode(RunStarted, tx.all(_FIRST_EVENT, run=run_id)[0][0])


def versions_after(tx: Tx, run_id: str, after: int) -> list[Version]:
    """Those that an event past the seq `after` sealed."""
    return [history.version_of(row) for row in tx.all(_VERSIONS, run=run_id, after=after)]
