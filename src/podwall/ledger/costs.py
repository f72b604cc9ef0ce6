"""What runs have been charged, kept in step with their events so that a report needs no fold.

`costs` has a row for each run, stage, model and hour. When a run is removed, its rows are added
to `cost_totals`, which names no run and no label. Reports read both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

from sqlalchemy import (
    Dialect,
    Select,
    Table,
    bindparam,
    distinct,
    func,
    literal_column,
    null,
    select,
)

from podwall.base.errors import LedgerError
from podwall.core.budget import Charge, Cost, Reserved, Usage
from podwall.core.money import MICRODOLLAR
from podwall.core.state import RunState
from podwall.ledger import history, schema, token_rates
from podwall.ledger.runs import RunSummary
from podwall.ledger.schema import CHARGED, cost_totals, costs, events
from podwall.ledger.sql import Query, Row, Tx, chunks

COLUMNS = ("pipeline", "stage", "model")  # any other key of a report is a label

_HOUR = 3600
_MOST = 2**44  # of one charge in a column, so that no provider's wild count can overflow a sum


def _adding(table: Table) -> Query:
    """An insert that adds its numbers to those of a row with its key."""

    def build(dialect: Dialect) -> Any:
        insert = import_module(f"sqlalchemy.dialects.{dialect.name}").insert(table)
        counts = [c for c in table.c if c.name in CHARGED or c.name.endswith("_runs")]
        sums = {c.name: c + insert.excluded[c.name] for c in counts}
        latest = {"at": insert.excluded["at"]} if "at" in table.c else {}
        return insert.on_conflict_do_update(index_elements=table.primary_key, set_=sums | latest)

    return Query(build)


_ADD, _ADD_TOTAL = _adding(costs), _adding(cost_totals)
_SUMS_OF_RUN = Query(
    select(*(func.sum(costs.c[name]) for name in CHARGED)).where(costs.c.run == bindparam("run"))
)
_RESERVING = select(events.c.run).where(events.c.kind == Reserved.kind).distinct()
_ALL_THAT_RESERVED = Query(_RESERVING)
_HAS_RESERVED = Query(_RESERVING.where(events.c.run == bindparam("run")))


class Line(NamedTuple):
    """A line of a report. Its `key` is None for runs without the label, and calls of no model."""

    key: Any
    runs: int
    cost: Cost


def record(tx: Tx, state: RunState, charges: Iterable[Charge]) -> None:
    """Write charges that the state has just made."""
    for charge in charges:
        token_rates.settle(tx, state.run_id, charge)
        if any(charge.cost):
            tx.run(_ADD, **_row_of(state, charge))


def fold_into_totals(tx: Tx, run_ids: Sequence[str]) -> None:
    """Replace these runs' rows by totals that have no run's id and no label. It can be repeated."""
    for chunk in chunks(run_ids):
        these = costs.c.run.in_(chunk)
        rows = tx.all(Query(select(costs).where(these)))
        for total in _anonymous(dict(zip(costs.c.keys(), row, strict=True)) for row in rows):
            tx.run(_ADD_TOTAL, **total)
        tx.run(Query(costs.delete().where(these)))


def fill_from_events(tx: Tx) -> None:
    """Write the charges of a ledger that has just left format 1."""
    for state in _states_that_reserved(tx):
        record(tx, state, state.spending.charges)


def agree(tx: Tx, state: RunState) -> bool:
    """Whether a run's rows here say what its events do."""
    if tx.on_format_1:
        return True
    rows = [_row_of(state, charge) for charge in state.spending.charges]
    stored = [int(total or 0) for total in tx.all(_SUMS_OF_RUN, run=state.run_id)[0]]
    expected = [sum(row[name] for row in rows) for name in CHARGED]
    return stored == expected


def usage_of(tx: Tx, run: RunSummary) -> Usage:
    """The summary's own, except on format 1, which has only the events."""
    if tx.on_format_1 and tx.one(_HAS_RESERVED, run=run.id):
        with suppress(LedgerError):
            return history.load(tx, run.id).state.spending.usage
    return run.usage


def has_any(tx: Tx, owners: Collection[str] | None = None) -> bool:
    for table in (costs, cost_totals):
        some = select(table.c.hour).limit(1)
        if tx.one(Query(some if owners is None else some.where(table.c.owner.in_(owners)))):
            return True
    return False


def report(
    tx: Tx, by: str, *, since: float | None = None, owners: Collection[str] | None = None
) -> list[Line]:
    """The charges by one of `COLUMNS` or by a label, the dearest first.

    What one stage of a run was charged within one hour counts as charged at the last of that.
    """
    lines = _lines(_grouped(tx, by if by in COLUMNS else None, by, since, owners))
    return sorted(
        lines, key=lambda line: (-line.cost.picodollars, -line.cost.tokens, line.key or "")
    )


def by_day(tx: Tx, *, since: float, owners: Collection[str] | None = None) -> dict[int, Cost]:
    """The charges by the number of their day in UTC since 1970."""
    days: defaultdict[int, Cost] = defaultdict(Cost)
    for hour, _, cost in _lines(_grouped(tx, "hour", "", since, owners)):
        days[hour // 24] = days[hour // 24].plus(cost)
    return dict(days)


def _grouped(
    tx: Tx, column: str | None, label: str, since: float | None, owners: Collection[str] | None
) -> Iterator[Row]:
    """Rows of a key, a count of runs, and `CHARGED`. A key may come several times."""
    counter = f"{column if column in COLUMNS else 'pipeline'}_runs"
    if tx.on_format_1:
        states = _states_that_reserved(tx)
        rows = (_row_of(s, charge) for s in states for charge in s.spending.charges)
        rows = (row for row in rows if row["tokens"] and row["at"] >= (since or 0))
        for total in _anonymous(row for row in rows if owners is None or row["owner"] in owners):
            yield total.get(column or ""), total[counter], *(total[name] for name in CHARGED)
        return

    def summed(table: Table, key: Any, count: Any) -> Select[Any]:
        query = select(key, count, *(func.sum(table.c[name]) for name in CHARGED))
        return query if owners is None else query.where(table.c.owner.in_(owners))

    first: Any = literal_column("1")
    key: Any = costs.c[column] if column else schema.labels.c.value
    current = summed(costs, key, func.count(distinct(costs.c.run))).group_by(first)
    key = cost_totals.c[column] if column else null()
    past = summed(cost_totals, key, func.sum(cost_totals.c[counter]))
    if column:
        past = past.group_by(first)
    else:
        has_label = (schema.labels.c.run == costs.c.run) & (schema.labels.c.name == label)
        current = current.select_from(costs.outerjoin(schema.labels, has_label))
    if since is not None:
        current = current.where(costs.c.at >= since)
        past = past.where(cost_totals.c.hour >= int(since // _HOUR))
    yield from tx.all(Query(current))
    yield from (row for row in tx.all(Query(past)) if row[1] is not None)


def _lines(rows: Iterable[Row]) -> list[Line]:
    lines: dict[Any, Line] = {}
    for key, *sums in rows:
        count, *charged = map(int, sums)
        cost = Cost.of_columns(*charged)
        key = None if key == "" else key
        if known := lines.get(key):
            count, cost = count + known.runs, cost.plus(known.cost)
        lines[key] = Line(key, count, cost)
    return list(lines.values())


def _row_of(state: RunState, charge: Charge) -> dict[str, Any]:
    graph, cost = state.graph, charge.cost
    sums = (cost.tokens, *divmod(cost.picodollars, MICRODOLLAR), cost.unpriced)
    return {
        "run": state.run_id,
        "stage": graph.node_of(charge.reserved.step).stage,
        "model": charge.reserved.model or "",
        "hour": int(charge.at // _HOUR),
        "at": charge.at,
        "pipeline": graph.name,
        "owner": graph.owner,
        **{name: min(value, _MOST) for name, value in zip(CHARGED, sums, strict=True)},
    }


def _anonymous(rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Rows of `cost_totals`. A run is counted in its latest row of each pipeline, stage and model.

    So the counts of any key add up to its number of runs, from whichever hour a report begins.
    """
    keys = [column.name for column in cost_totals.primary_key]
    totals: dict[tuple[Any, ...], dict[str, Any]] = {}
    counted = set()
    for row in sorted(rows, key=lambda row: -row["hour"]):
        key = tuple(row[name] for name in keys)
        if key not in totals:
            totals[key] = {name: row[name] if name in keys else 0 for name in cost_totals.c.keys()}  # noqa: SIM118
        for name in CHARGED:
            totals[key][name] += row[name]
        for name in COLUMNS:
            totals[key][f"{name}_runs"] += (row["run"], name, row[name]) not in counted
            counted.add((row["run"], name, row[name]))
    return [totals[key] for key in sorted(totals)]  # in one order, so that writers cannot deadlock


def _states_that_reserved(tx: Tx) -> Iterator[RunState]:
    for (run_id,) in tx.all(_ALL_THAT_RESERVED):
        with suppress(LedgerError):  # one damaged run must not hide the others. `verify` names it
            yield history.load(tx, run_id).state
