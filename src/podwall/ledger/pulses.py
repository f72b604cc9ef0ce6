"""What workers on many hosts need to know of each other, and of the runs that others write to."""

import secrets
from collections.abc import Collection

from sqlalchemy import Double, bindparam, func, select, union
from sqlalchemy.dialects.postgresql import insert

from podwall.ledger import exports, schema
from podwall.ledger.schema import pulses, runs, workers
from podwall.ledger.sql import Query, Tx

_AT_ONCE = 500  # ids in one query

# Pulses are on PostgreSQL alone, and go by its clock whatever clock the runs go by.
_NOW = func.date_part("epoch", func.clock_timestamp())
_UNTIL = _NOW + bindparam("lease", type_=Double)
_RENEW = Query(
    insert(pulses)
    .values(worker=bindparam("me"), until=_UNTIL)
    .on_conflict_do_update(index_elements=[pulses.c.worker], set_={"until": _UNTIL})
)
_LIVING = select(pulses.c.worker).where(pulses.c.until > _NOW)
_SILENT = Query(
    union(
        select(workers.c.id).where(workers.c.id.not_in(_LIVING)),
        # One that was taken for dead may have taken a run before it died in earnest.
        select(runs.c.worker).where(
            runs.c.due <= bindparam("now"),
            runs.c.worker.is_not(None),
            runs.c.worker.not_in(_LIVING),
        ),
    )
)
_IDENTITY = Query(select(schema.identity.c.id))
_ADD_IDENTITY = Query(schema.identity.insert())


def renew(tx: Tx, worker: str, lease: float) -> None:
    tx.run(_RENEW, me=worker, lease=lease)


def silent(tx: Tx) -> list[str]:
    return [row[0] for row in tx.all(_SILENT, now=tx.now)]


def identity(tx: Tx) -> str:
    """The ledger's own name, which is made when it is first asked for."""
    tx.lock("identity")
    if row := tx.one(_IDENTITY):
        return str(row[0])
    name = secrets.token_hex(4)
    tx.run(_ADD_IDENTITY, id=name)
    return name


def last_events(tx: Tx, run_ids: Collection[str]) -> dict[str, int]:
    ids = list(run_ids)
    batches = (ids[at : at + _AT_ONCE] for at in range(0, len(ids), _AT_ONCE))
    return {run: seq for batch in batches for run, seq in exports.last_seqs(tx, batch).items()}
