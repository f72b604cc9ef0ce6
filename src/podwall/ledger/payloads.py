"""The payload store: canonical JSON, kept once under its SHA-256, and checked at every read.

No other module touches the `payloads` table. A payload enters with the event that names it, through
`OpenRun.append`. A worker reads through `work.payload_cache`, and everyone else from here.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from sqlalchemy import bindparam, exists, func, select, text

from podwall.base.errors import ContractError, LedgerError
from podwall.core.graph import Path
from podwall.core.values import Value, digest_of
from podwall.ledger.references import PAYLOAD_COLUMNS
from podwall.ledger.schema import names_payload, payloads
from podwall.ledger.sql import Among, Append, Query, Tx, chunks

Address = str | Value  # a whole payload's digest, or a value: part of a payload, or a constant

_PUT = Append(payloads, keep_first=True)
_GET = Query(select(payloads.c.data).where(payloads.c.digest == bindparam("digest")))
_SIZE = select(payloads.c.digest, func.length(payloads.c.data))
_SIZES = Query(_SIZE)
_SIZES_OF = Among(_SIZE, payloads.c.digest)
_IS_NAMED = [
    exists().where(names_payload(payloads.c.digest)),
    *(exists().where(by == payloads.c.digest) for by in PAYLOAD_COLUMNS),
]
_UNUSED = Among(select(payloads.c.digest).where(*(~one for one in _IS_NAMED)), payloads.c.digest)

# PostgreSQL's advisory lock for a digest. Digests share them, since the server has room for few.
# They are taken in the digests' order, as inserts take them.
LOCK_KEY = "hashtextextended('payload:' || left({}, 3), 0)"
_LOCK = Query(
    text(
        f"SELECT pg_advisory_xact_lock({LOCK_KEY.format('prefix')}) FROM "
        "(SELECT DISTINCT left(digest, 3) AS prefix "
        "FROM unnest(CAST(:digests AS text[])) AS digest ORDER BY prefix) AS prefixes"
    )
)


def put(tx: Tx, digest: str, raw: bytes) -> None:
    tx.add(_PUT, digest=digest, data=raw)


def raw(tx: Tx, address: Address) -> bytes:
    """Canonical JSON. A value whose path finds nothing raises `ContractError`."""
    if isinstance(address, Value):
        whole = raw(tx, address.digest) if address.digest else constant(address)
        return pick(json.loads(whole), address.path) if address.path else whole
    return checked(address, tx.one(_GET, digest=address))


def data(tx: Tx, address: Address) -> Any:
    """Like `raw`, but parsed."""
    return json.loads(raw(tx, address))


def shown(tx: Tx, value: Value) -> Any:
    """A value's data for display, or None if its path finds nothing."""
    try:
        return data(tx, value)
    except ContractError:
        return None


def constant(value: Value) -> bytes:
    """The JSON of a constant, which is kept in the graph and has no payload."""
    return (value.literal or "null").encode()


def pick(parsed: Any, path: Path) -> bytes:
    for key in path:
        try:
            parsed = parsed[key]
        except (LookupError, TypeError):
            raise ContractError(f"it has no field or item {key!r}") from None
    return compact(parsed)


def compact(part: Any) -> bytes:
    """Write a part of parsed canonical JSON. Its keys are in order, so it is canonical too."""
    return json.dumps(part, separators=(",", ":"), ensure_ascii=False).encode()


def checked(digest: str, row: Sequence[Any] | None) -> bytes:
    """The bytes in a row that was found by its digest, if they still have that digest."""
    if row is None or not is_intact(digest, row[0]):
        raise LedgerError(f"The ledger has lost or changed {digest[:12]}. See: podwall verify")
    found: bytes = row[0]
    return found


def is_intact(digest: str, found: object) -> bool:
    return isinstance(found, bytes) and digest_of(found) == digest


def damage(tx: Tx, digest: str) -> str | None:
    """Whether a payload is "lost" or "changed"."""
    row = tx.one(_GET, digest=digest)
    return "lost" if row is None else None if is_intact(digest, row[0]) else "changed"


def sizes(tx: Tx) -> Iterator[tuple[str, int]]:
    """The digest and size of every payload. No other query may run until all are read."""
    return tx.stream(_SIZES)


def sizes_of(tx: Tx, digests: Iterable[str]) -> dict[str, int]:
    return dict(_SIZES_OF.all(tx, digests))


def unused(tx: Tx, digests: Iterable[str]) -> list[str]:
    """Those that are stored, and that nothing names."""
    return [digest for (digest,) in _UNUSED.all(tx, digests)]


def lock(tx: Tx, digests: Sequence[str]) -> None:
    """Wait for every insert of these that is in flight, and hold back new ones."""
    if tx.dialect != "sqlite":  # there a writer has the whole ledger already
        tx.all(_LOCK, digests=list(digests))


def delete(tx: Tx, digests: Iterable[str]) -> None:
    """The caller has lifted the triggers."""
    for chunk in chunks(digests):
        tx.run(Query(payloads.delete().where(payloads.c.digest.in_(chunk))))
