"""A ledger's own name, which keeps its workflows apart from another's in one Temporal namespace."""

import secrets

from sqlalchemy import select

from podwall.ledger.schema import identity
from podwall.ledger.sql import Query, Tx

_GET = Query(select(identity.c.id))
_ADD = Query(identity.insert())


def of_ledger(tx: Tx) -> str:
    """The ledger's name, which is made on first use."""
    tx.lock("identity")
    if row := tx.one(_GET):
        return str(row[0])
    name = secrets.token_hex(4)
    tx.run(_ADD, id=name)
    return name
