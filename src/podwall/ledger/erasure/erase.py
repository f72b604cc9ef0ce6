"""Removing a scope and records, and then the bytes that SQLite leaves behind."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from sqlalchemy import func, select

from podwall.base.errors import ConflictError, InputError, LedgerError
from podwall.base.shell import command
from podwall.core.values import ErrorKind, Failure
from podwall.ledger import inbox, payloads, records, references, removal, runs, schema
from podwall.ledger.bus import messages
from podwall.ledger.database import Database
from podwall.ledger.erasure.scope import Scope, contradicts
from podwall.ledger.sql import Query, Tx, chunks

_AT_ONCE = 50  # chosen runs in one transaction, each with all that goes with it
_LISTED = 20
_PREVIEW = 60  # characters of a kept payload
_TRIVIAL = 5  # bytes of a payload, such as null or false, that says nothing of anybody

_log = schema.erasures.c
_ADD = Query(schema.erasures.insert())
_COUNT = Query(select(func.count()).select_from(schema.erasures))
_HISTORY = Query(
    select(_log.at, _log.actor, func.sum(_log.runs), func.sum(_log.records))
    .group_by(_log.at, _log.actor)
    .order_by(_log.at)
)


@dataclass
class Erased:
    """What `Runtime.erase` has removed, or in a dry run would remove.

    Attributes:
        dry_run: Whether nothing was changed.
        runs: How many runs, with those that had copied their values or taken their events.
        records: How many records.
        payloads: How many stored values.
        kept: What had to remain, each as `{"kind", "id", "why"}`.
    """

    dry_run: bool
    runs: int = 0
    records: int = 0
    payloads: int = 0
    kept: list[dict[str, str]] = field(default_factory=list)


def erase(
    database: Database,
    actor: str,
    *,
    labels: Mapping[str, str],
    run_ids: Sequence[str] = (),
    record: tuple[str, str] | None = None,
    dry_run: bool = False,
    rewrite: bool = True,
) -> Erased:
    if not (labels or run_ids or record):
        raise InputError("Say what to erase: runs by their labels or ids, or a record.")
    with database.read() as tx:
        for run_id in run_ids:
            is_gone = run_id.isprintable() and runs.was_pruned(tx, run_id)
            if not (is_gone or messages.find_delivery(tx, run_id)):
                runs.get(tx, run_id)
        chosen = [*run_ids, *(run.id for run in (runs.search(tx, labels=labels) if labels else ()))]
        scope = _closed(Scope(tx, chosen, labels))
        erased, began = _plan(tx, scope, record), tx.now
        _warn_of_others(tx, scope, labels)
    if dry_run:
        return erased
    erased = Erased(False, kept=erased.kept)

    def logged(tx: Tx, ids: list[str]) -> tuple[int, int, int]:
        scope, unused = _erase_runs(tx, ids, labels, actor)
        gone = len(scope.runs)
        values = int(not ids and record is not None and records.erase(tx, *record, actor))
        if gone or values or scope.events:
            tx.run(_ADD, id=secrets.token_hex(8), at=began, actor=actor, runs=gone, records=values)
        return gone, values, unused

    for ids in [*chunks(chosen, _AT_ONCE), *([[]] if record else ())]:
        gone, values, unused = removal.write(database, partial(logged, ids=ids))
        erased.runs += gone
        erased.records += values
        erased.payloads += unused
    if database.path and rewrite:  # also with nothing left to erase, as after a kill
        database.rewrite()
    elif database.path:
        why = "The file was not rewritten, so its unused space may still hold erased bytes."
        erased.kept.append({"kind": "file", "id": database.name, "why": why})
    return erased


def count(tx: Tx) -> int:
    """A number that grows with every erasure."""
    number: int = tx.all(_COUNT)[0][0]
    return number


def history(tx: Tx) -> list[tuple[float, str, int, int]]:
    """When each erasure began, who made it, and how many runs and records it took."""
    return [(at, actor, int(gone), int(values)) for at, actor, gone, values in tx.all(_HISTORY)]


def _closed(scope: Scope) -> Scope:
    if scope.open:
        lines = [f"'{run_id}' {why}" for run_id, why in sorted(scope.open.items())]
        more = [f"and {len(lines) - _LISTED:,} more"] if lines[_LISTED:] else []
        raise ConflictError(
            "\n  ".join(["These runs must end before the erasure:", *lines[:_LISTED], *more])
            + f"\nLet them end, or cancel each: {command('cancel', min(scope.open))}"
        )
    return scope


def _plan(tx: Tx, scope: Scope, record: tuple[str, str] | None) -> Erased:
    named = removal.payloads_of(tx, scope.runs) | {one.digest for one in scope.events.values()}
    shared = removal.other_users(tx, named, scope.runs, scope.events)
    kept = [
        ("run", run_id, f"It published an erased event: {_erase_command('--run', run_id)}")
        for run_id in sorted(scope.publishers)
    ]
    kept += [
        (
            "record",
            f"{name} {key}",
            f"An erased run wrote it: {_erase_command('--record', name, key)}",
        )
        for name, key in records.written_in(tx, scope.runs)
        if (name, key) != record
    ]
    kept += [
        ("payload", digest, f"The {shared[digest]} has the same value{_preview(tx, digest)}")
        for digest, size in sorted(payloads.sizes_of(tx, shared).items())
        if size > _TRIVIAL
    ]
    return Erased(
        dry_run=True,
        runs=len(scope.runs),
        records=int(record is not None and records.latest(tx, *record) is not None),
        payloads=len(named) - len(shared),
        kept=[{"kind": kind, "id": name, "why": why} for kind, name, why in kept],
    )


def _preview(tx: Tx, digest: str) -> str:
    """A digest alone would not tell whether the value is personal."""
    with suppress(LedgerError):  # damage is for `verify` to report
        text = payloads.raw(tx, digest).decode()
        return f": {text[:_PREVIEW]}{'...' if text[_PREVIEW:] else ''}"
    return "."


def _warn_of_others(tx: Tx, scope: Scope, labels: Mapping[str, str]) -> None:
    others = sorted(run.id for run in runs.among(tx, [*scope.runs]) if contradicts(run, labels))
    if others:
        logging.getLogger("podwall").warning(
            "The erasure also takes runs that have another value of the label, since they share "
            "a value or an event with these: %s%s",
            ", ".join(map(repr, others[:_LISTED])),
            f" and {len(others) - _LISTED:,} more" if others[_LISTED:] else "",
        )


def _erase_command(*options: str) -> str:
    return command("erase", options=options)


def _erase_runs(tx: Tx, ids: list[str], labels: Mapping[str, str], actor: str) -> tuple[Scope, int]:
    """Gives what went, and the number of payloads."""
    scope = Scope(tx, ids, labels)
    while scope.lock():
        scope = Scope(tx, ids, labels)
    named = removal.remove_runs(tx, _closed(scope).runs, actor, fate=runs.ERASED)
    _erase_events(tx, scope, actor)
    _erase_mentions(tx, scope)
    named.update(one.digest for one in scope.events.values())
    return scope, len(removal.remove_unused(tx, named))


def _erase_events(tx: Tx, scope: Scope, actor: str) -> None:
    for one in scope.deliveries:
        # One that had no run gets a tombstone too, since a repeated erasure may name it.
        if not (runs.was_pruned(tx, one.id) or runs.find(tx, one.id)):
            removal.add_tombstone(tx, one.id, one.subscriber, runs.ERASED, actor)
    deliveries = {one.id for one in scope.deliveries}
    for table, ids in ((schema.published, scope.events), (schema.deliveries, deliveries)):
        for chunk in chunks(ids):
            tx.run(Query(table.delete().where(table.c.id.in_(chunk))))
    for correlation in scope.correlations.values():
        for closure in correlation.closures:
            if correlation.events.keys() <= scope.events.keys():
                messages.reopen(tx, closure)
                continue
            if closure.closing.delivery in deliveries:  # the rest of it stays closed
                failure = Failure(closure.closing.failure.stage, ErrorKind.EXCEPTION, "Erased.")
                closure = replace(
                    closure, closing=replace(closure.closing, delivery="", failure=failure)
                )
            if closure.undo and closure.undo in scope.runs:
                closure = replace(closure, undo=runs.hashed(closure.undo))
            messages.put_closure(tx, closure)


def _erase_mentions(tx: Tx, scope: Scope) -> None:
    """Take the ids out of the rows that stay."""
    stones = schema.tombstones
    for chunk in chunks(scope.runs | scope.pruned):
        for column in references.MENTION_COLUMNS:
            tx.run(Query(column.table.update().where(column.in_(chunk)).values({column: None})))
        plain = stones.delete().where(stones.c.run.in_(chunk)).returning(*stones.c)
        for run_id, *rest in tx.all(Query(plain)):
            tx.run(Query(stones.insert().values((runs.hashed(run_id), *rest))))
    names = {*scope.runs, *scope.pruned, *scope.events}
    for page in inbox.about_no_run(tx):
        if any(f"'{name}'" in page.text for name in names):
            inbox.delete(tx, page.id)
            if (
                page.opened
                and page.subject.startswith("dead:")
                and messages.dead(tx, subscriber=page.subject[5:], limit=1)
            ):
                text = f"'{page.subject[5:]}' has dead letters. See: podwall dead-letters"
                inbox.page(tx, None, page.owner, page.subject, text)
