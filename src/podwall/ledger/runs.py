"""The row that sums up each run, and finding runs by it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from sqlalchemy import Text, bindparam, cast, exists, func, select, tuple_

from podwall.base.errors import ConflictError, NotFoundError
from podwall.core.budget import UNUSED, Cost, Usage
from podwall.core.values import ENDED, Failure, Status, Value, digest_of
from podwall.ledger import codec, schema
from podwall.ledger.schema import CHARGED, costs, events, runs, tombstones
from podwall.ledger.sql import Among, Query, Row, Tx, count_of

ERASED = "erased"  # in a tombstone, in place of the status


@dataclass(frozen=True, slots=True)
class RunSummary:
    id: str
    pipeline: str
    owner: str
    graph: str  # its digest
    status: Status
    created: float
    updated: float  # at the latest change of status
    output: Value | None = None
    error: Failure | None = None
    usage: Usage = UNUSED
    due: float | None = None
    worker: str | None = None
    starter: str | None = None
    labels: dict[str, str] = field(default_factory=dict, hash=False)


# The sums of a run's charges, as words of one text, so that they take one look at `costs`.
_SUMS: list[Any] = [cast(func.sum(costs.c[name]), Text) for name in CHARGED]
_USAGE = select(reduce(lambda text, more: text + " " + more, _SUMS)).where(costs.c.run == runs.c.id)
SUMMARIES = select(
    *(
        _USAGE.scalar_subquery() if name == "usage" else runs.c[name]
        for name in RunSummary.__slots__
    )
)
_GET = Query(SUMMARIES.where(runs.c.id == bindparam("run")))
_AMONG = Among(SUMMARIES, runs.c.id)
_LAST_EVENT = select(events.c.seq).where(events.c.run == runs.c.id).order_by(events.c.seq.desc())
_LAST_SEQS = Among(select(runs.c.id, _LAST_EVENT.limit(1).scalar_subquery()), runs.c.id)
_LAST_LINK = _LAST_EVENT.with_only_columns(events.c.hash).limit(1).scalar_subquery()
_HEADS = Among(select(runs.c.id, _LAST_LINK), runs.c.id)
_PRUNED = Query(
    select(tombstones.c.status).where(
        (tombstones.c.run == bindparam("run")) | (tombstones.c.run == bindparam("hashed"))
    )
)
_SOME = select(runs.c.status).where(runs.c.status == bindparam("status")).limit(bindparam("most"))
# A test of one of these cannot use its column's index. SQLite has no statistics, so a query that
# knows a better index must rule the others out.
UNINDEXED = {name: runs.c[name] + "" for name in ("status", "pipeline", "owner")}
_COUNT = count_of(_SOME)
_WITH_LABEL = select(schema.labels.c.run).filter_by(
    name=bindparam("name"), value=bindparam("value")
)
_LABELLED = count_of(_WITH_LABEL.limit(200))
_NEXT = {
    name: Query(select(func.min(runs.c[name])).where(runs.c[name] > bindparam("last")))
    for name in ("pipeline", "owner")
}


def summary_of(row: Row) -> RunSummary:
    id, pipeline, owner, graph, status, created, updated, output, error, usage, *rest = row
    due, worker, starter, labels = rest
    output, error = output and codec.decode(Value, output), error and codec.decode(Failure, error)
    with codec.reading(f"row of run {id!r}"):
        status = Status(status)
        usage = Cost.of_columns(*map(int, usage.split())).usage if usage else UNUSED
    return RunSummary(
        id=id,
        pipeline=pipeline,
        owner=owner,
        graph=graph,
        status=status,
        created=created,
        updated=updated,
        output=output,
        error=error,
        usage=usage,
        due=due,
        worker=worker,
        starter=starter,
        labels=codec.decode(dict[str, str], labels) if labels else {},
    )


def find(tx: Tx, run_id: str) -> RunSummary | None:
    row = tx.one(_GET, run=run_id) if run_id.isprintable() else None
    return summary_of(row) if row else None


def get(tx: Tx, run_id: str) -> RunSummary:
    if summary := find(tx, run_id):
        return summary
    fate = _fate_of(tx, run_id) if run_id.isprintable() else None
    raise NotFoundError(
        f"Run '{run_id}' has been {fate}."
        if fate
        else f"There is no run {run_id!r:.200} in this ledger. See: podwall runs"
    )


def hashed(name: str) -> str:
    """What stays of a removed run's id or an erased record's key, since those may name a person."""
    return f"sha256:{digest_of(name.encode())}"


def was_pruned(tx: Tx, run_id: str) -> bool:
    """Or erased."""
    return _fate_of(tx, run_id) is not None


def refuse_pruned(tx: Tx, run_id: str) -> None:
    if fate := _fate_of(tx, run_id):
        raise ConflictError(f"Run '{run_id}' has run and been {fate}, so it cannot run again.")


def _fate_of(tx: Tx, run_id: str) -> str | None:
    row = tx.one(_PRUNED, run=run_id, hashed=hashed(run_id))
    return None if row is None else ERASED if row[0] == ERASED else "pruned"


def tally(tx: Tx, pipelines: Collection[str], statuses: Collection[Status]) -> dict[Status, int]:
    query = select(runs.c.status, func.count()).group_by(runs.c.status)
    query = query.where(runs.c.pipeline.in_(list(pipelines)))
    query = query.where(runs.c.status.in_([status.value for status in statuses]))
    return {Status(status): number for status, number in tx.all(Query(query))}


def count_up_to(tx: Tx, status: Status, most: int, owners: Collection[str] | None = None) -> int:
    """The number of runs with a status, counted no further than `most`, to stay cheap."""
    query = _COUNT if owners is None else count_of(_SOME.where(UNINDEXED["owner"].in_(owners)))
    number: int = tx.all(query, status=status.value, most=most)[0][0]
    return number


def names(tx: Tx, column: Literal["pipeline", "owner"], most: int) -> list[str]:
    """A column's distinct values in order, by one index seek each. DISTINCT would scan it all."""
    found = [""]
    while len(found) <= most and (name := tx.all(_NEXT[column], last=found[-1])[0][0]):
        found.append(name)
    return found[1:]


def among(tx: Tx, ids: Sequence[str]) -> list[RunSummary]:
    return [summary_of(row) for row in _AMONG.all(tx, ids)]


def last_seqs(tx: Tx, ids: Collection[str]) -> dict[str, int]:
    """The seq of each run's last event."""
    return dict(_LAST_SEQS.all(tx, ids))


def heads(tx: Tx, ids: Collection[str]) -> dict[str, bytes]:
    """The hash of each run's last event."""
    return dict(_HEADS.all(tx, ids))


def search(
    tx: Tx,
    *,
    statuses: Collection[Status] = (),
    pipeline: str | None = None,
    owner: str | None = None,
    owners: Collection[str] | None = None,
    labels: Mapping[str, str] | None = None,
    since: float | None = None,
    before: float | None = None,
    past: RunSummary | None = None,
    limit: int | None = None,
) -> list[RunSummary]:
    """Matching runs, the newest first. To paginate, pass the last one seen as `past`."""
    query, created, run = _labelled(tx, labels or {})
    query = query.order_by(created.desc(), run.desc()).limit(limit)
    if statuses:
        query = query.where(runs.c.status.in_([status.value for status in statuses]))
    are_open = bool(statuses) and not any(status in ENDED for status in statuses)
    columns = UNINDEXED if are_open else runs.c  # the status has the shorter index for those
    pipeline_of, owner_of = columns["pipeline"], columns["owner"]
    if pipeline is not None:
        query = query.where(pipeline_of == pipeline)
    if owner is not None:
        query = query.where(owner_of == owner)
    if owners is not None:
        query = query.where(owner_of.in_(owners))
    if since is not None:
        query = query.where(created >= since)
    if before is not None:
        query = query.where(created < before)
    if past is not None:
        query = query.where(tuple_(created, run) < (past.created, past.id))
    return [summary_of(row) for row in tx.all(Query(query))]


def _labelled(tx: Tx, labels: Mapping[str, str]) -> tuple[Any, Any, Any]:
    """A query that walks the index of the rarest label, and the columns that order that index."""
    if not (pairs := list(labels.items())):
        return SUMMARIES, runs.c.created, runs.c.id
    if pairs[1:]:
        pairs.sort(key=lambda pair: tx.all(_LABELLED, name=pair[0], value=pair[1])[0][0])
    first, other = schema.labels.c, schema.labels.alias().c
    query = SUMMARIES.select_from(schema.labels.join(runs, runs.c.id == first.run))
    query = query.where(first.name == pairs[0][0], first.value == pairs[0][1])
    for name, value in pairs[1:]:
        query = query.where(
            exists().where(other.run == first.run, other.name == name, other.value == value)
        )
    return query, first.created, first.run
