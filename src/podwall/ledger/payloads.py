"""Payloads and graphs, each kept once under its SHA-256."""

import json
from typing import Any

from sqlalchemy import bindparam, select

from podwall.core.errors import ContractError, LedgerError
from podwall.core.graph import Graph, Path
from podwall.core.values import Value, digest_of
from podwall.ledger import codec
from podwall.ledger.schema import graphs, payloads
from podwall.ledger.sql import Append, Query, Tx, upsert

_PUT = Append(payloads, keep_first=True)
_GET = Query(select(payloads.c.data).where(payloads.c.digest == bindparam("digest")))
_PUT_GRAPH = upsert(graphs, overwrite=False)
_HAS_GRAPH = Query(select(graphs.c.digest).where(graphs.c.digest == bindparam("digest")))
_GET_GRAPH = Query(select(graphs.c.data).where(graphs.c.digest == bindparam("digest")))


class StoredGraph:
    def __init__(self, graph: Graph, raw: bytes | None = None) -> None:
        self.graph = graph
        self.raw = raw or codec.encode(graph).encode()
        self.digest = digest_of(self.raw)


def put(tx: Tx, digest: str, raw: bytes) -> None:
    tx.add(_PUT, digest, raw)


def get(tx: Tx, digest: str) -> bytes:
    return _checked(tx, _GET, digest)


def put_graph(tx: Tx, stored: StoredGraph) -> None:
    tx.run(_PUT_GRAPH, digest=stored.digest, data=stored.raw)


def has_graph(tx: Tx, digest: str) -> bool:
    return tx.one(_HAS_GRAPH, digest=digest) is not None


def get_graph(tx: Tx, digest: str) -> StoredGraph:
    raw = _checked(tx, _GET_GRAPH, digest)
    return StoredGraph(codec.decode(Graph, raw), raw)


def raw_of(tx: Tx, value: Value) -> bytes:
    """The canonical JSON that a value points to."""
    whole = get(tx, value.digest) if value.digest else (value.literal or "null").encode()
    return part_of(whole, value.path)


def shown(tx: Tx, value: Value) -> Any:
    """Its data for people, or None where a pick finds nothing: that may be why they are asked."""
    try:
        return json.loads(raw_of(tx, value))
    except ContractError:
        return None


def part_of(raw: bytes, path: Path) -> bytes:
    return pick(json.loads(raw), path) if path else raw


def pick(data: Any, path: Path) -> bytes:
    for key in path:
        try:
            data = data[key]
        except (LookupError, TypeError):
            raise ContractError(f"it has no field or item {key!r}") from None
    return compact(data)


def compact(data: Any) -> bytes:
    """A part of canonical JSON, which is canonical too."""
    return json.dumps(data, separators=(",", ":"), ensure_ascii=False).encode()


def _checked(tx: Tx, query: Query, digest: str) -> bytes:
    row = tx.one(query, digest=digest)
    if row is None or not isinstance(row[0], bytes) or digest_of(row[0]) != digest:
        raise LedgerError(f"The ledger has lost or changed {digest[:12]}. See: podwall verify")
    return row[0]
