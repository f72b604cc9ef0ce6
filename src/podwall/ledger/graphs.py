"""Graphs, each kept once under its SHA-256. A run names the one that it started with."""

from dataclasses import dataclass

from sqlalchemy import bindparam, select

from podwall.base.errors import LedgerError
from podwall.core.events import RULES
from podwall.core.graph import Graph
from podwall.core.values import digest_of
from podwall.ledger import codec, payloads
from podwall.ledger.schema import graphs
from podwall.ledger.sql import Query, Tx, upsert

_THIS = graphs.c.digest == bindparam("digest")
_PUT = upsert(graphs, overwrite=False)
_HAS = Query(select(graphs.c.digest).where(_THIS))
_GET = Query(select(graphs.c.data).where(_THIS))
_ALL = Query(select(graphs.c.digest))


class StoredGraph:
    """A graph with the bytes and the digest that it has in a ledger."""

    def __init__(self, graph: Graph, raw: bytes | None = None) -> None:
        self.graph = graph
        self.raw = raw or codec.encode(graph).encode()
        self.digest = digest_of(self.raw)


@dataclass(frozen=True, slots=True)
class _Header:
    """What every version of podwall can read of a graph."""

    name: str
    rules: int = 1


def put(tx: Tx, stored: StoredGraph) -> None:
    tx.run(_PUT, digest=stored.digest, data=stored.raw)


def has(tx: Tx, digest: str) -> bool:
    return tx.one(_HAS, digest=digest) is not None


def get(tx: Tx, digest: str) -> StoredGraph:
    raw = payloads.checked(digest, tx.one(_GET, digest=digest))
    header = codec.decode(_Header, raw)
    if header.rules > RULES:  # first, or a kind of node that is unknown here would read as damage
        raise LedgerError(f"Pipeline '{header.name}' is from a newer podwall. Upgrade podwall.")
    return StoredGraph(codec.decode(Graph, raw), raw)


def is_intact(tx: Tx, digest: str) -> bool:
    row = tx.one(_GET, digest=digest)
    return row is not None and payloads.is_intact(digest, row[0])


def digests(tx: Tx) -> list[str]:
    return [digest for (digest,) in tx.all(_ALL)]
