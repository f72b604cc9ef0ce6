"""Shared records: append-only values by name and key."""

import json
import secrets
from collections.abc import Iterable
from typing import NamedTuple

from sqlalchemy import bindparam, select

from podwall.ledger.runs import hashed
from podwall.ledger.schema import records
from podwall.ledger.sql import Among, Query, Row, Tx


class Stored(NamedTuple):
    version: int
    raw: bytes
    versions: dict[str, int]  # of its contracts


_STORED = select(*records.c["version", "data", "versions"])
_LATEST = Query(
    _STORED.where(records.c.name == bindparam("name"), records.c.key == bindparam("key"))
    .order_by(records.c.version.desc())
    .limit(1)
)
_BY_CALL = Query(_STORED.where(records.c.call == bindparam("call")))
_WRITTEN_IN = Among(select(*records.c["name", "key"]), records.c.run)
_DELETE = Query(records.delete().filter_by(name=bindparam("name"), key=bindparam("key")))
_ADD = Query(records.insert())


def latest(tx: Tx, name: str, key: str) -> Stored | None:
    return stored_of(tx.one(_LATEST, name=name, key=json.dumps(key)))


def latest_and_version(tx: Tx, name: str, key: str) -> tuple[Stored | None, int]:
    """An erasure leaves no value, but counts as a write, so that no version is used twice."""
    stored = latest(tx, name, key)
    last = stored or stored_of(tx.one(_LATEST, name=name, key=hashed(key)))
    return stored, last.version if last else 0


def latest_version(tx: Tx, name: str, key: str) -> int:
    return latest_and_version(tx, name, key)[1]


def erase(tx: Tx, name: str, key: str, actor: str) -> bool:
    """Remove every value. A row under the key's hash keeps the version. False if it had none."""
    tx.lock(f"record:{name}:{json.dumps(key)}")
    if (stored := latest(tx, name, key)) is None:
        return False
    tx.run(_DELETE, name=name, key=json.dumps(key))
    row = {"name": name, "key": hashed(key), "version": stored.version + 1, "data": b""}
    tx.run(_ADD, **row, versions="{}", at=tx.now, actor=actor, run=None, call=secrets.token_hex(16))
    return True


def written_in(tx: Tx, run_ids: Iterable[str]) -> list[tuple[str, str]]:
    """The name and key of each record that these runs have written."""
    return sorted({(name, json.loads(key)) for name, key in _WRITTEN_IN.all(tx, run_ids)})


def written_by(tx: Tx, call: str) -> Stored | None:
    return stored_of(tx.one(_BY_CALL, call=call))


def swap(
    tx: Tx, name: str, key: str, new: Stored, call: str, actor: str, run_id: str | None
) -> bool:
    """Write the next version, unless another writer has, or this call has written one before."""
    tx.lock(f"record:{name}:{json.dumps(key)}")
    if latest_version(tx, name, key) != new.version - 1 or written_by(tx, call):
        return False
    tx.run(
        _ADD,
        name=name,
        key=json.dumps(key),
        version=new.version,
        data=new.raw,
        versions=json.dumps(new.versions),
        at=tx.now,
        actor=actor,
        run=run_id,
        call=call,
    )
    return True


def stored_of(row: Row | None) -> Stored | None:
    if row is None:
        return None
    version, data, versions = row
    return Stored(version=version, raw=data, versions=json.loads(versions))
