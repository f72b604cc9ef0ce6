"""Finding an earlier result for the cached fallback."""

from sqlalchemy import bindparam

from podwall.core.events import AttemptStarted, RecordRead, Sealed
from podwall.ledger import history, payloads, records
from podwall.ledger.history import VERSIONS, Version, version_of
from podwall.ledger.schema import versions
from podwall.ledger.sql import Query, Tx

# A result that was itself recalled has no `call`, so age counts from the original computation.
_LATEST = Query(
    VERSIONS.where(versions.c.call == bindparam("call"), versions.c.at >= bindparam("since"))
    .order_by(versions.c.at.desc())
    .limit(1)
)


def earlier_result(tx: Tx, call: bytes, max_age: float) -> tuple[Version, bytes] | None:
    """The latest result of the same call, unless it is too old or read an outdated record."""
    row = tx.one(_LATEST, call=call, since=tx.now - max_age)
    if row is None:
        return None
    version = version_of(row)
    seen = _records_seen(tx, version)
    current = all(records.latest_version(tx, *record) == read for record, read in seen.items())
    return (version, payloads.raw(tx, version.digest)) if current else None


def _records_seen(tx: Tx, version: Version) -> dict[tuple[str, str], int]:
    """The version of each record that the sealing attempt read.

    Only that attempt's events are loaded, since every item of an `each` may look up the same long
    run.
    """
    events = (entry.event for entry in history.backwards(tx, version.run, version.seq))
    sealed = next(events)
    assert isinstance(sealed, Sealed)
    seen: dict[tuple[str, str], int] = {}
    for event in events:
        if isinstance(event, RecordRead) and event.token == sealed.token:
            seen.setdefault((event.name, event.key), event.version)
        elif isinstance(event, AttemptStarted) and event.token == sealed.token:
            break
    return seen
