"""Which tables a statement uses, and which modules may use the `payloads` table."""

import ast
import re
from pathlib import Path

import pytest
from sqlalchemy import column, exists, literal, select, text, union

import podwall
from podwall.ledger import schema
from podwall.ledger.database import Database
from podwall.ledger.sql import Append, Query

RATES = schema.rates
ALIAS = RATES.alias("other")
NAMES = select(RATES.c.name)
READS = {
    "plain": NAMES,
    "alias": select(ALIAS.c.name),
    "subquery": select(NAMES.subquery().c.name),
    "alias in a subquery": select(select(ALIAS.c.name).subquery().c.name),
    "scalar subquery": select(select(ALIAS.c.name).scalar_subquery()),
    "exists": select(literal("slow")).where(exists().where(ALIAS.c.free_at > 0)),
    "in": select(literal("slow")).where(literal("slow").in_(select(ALIAS.c.name))),
    "from only": select(column("name")).select_from(ALIAS),
    "cte": select(NAMES.cte().c.name),
    "union": union(select(schema.workers.c.id), select(ALIAS.c.name)),
    "text": text("SELECT name FROM rates"),
}


@pytest.fixture
def tx():
    database = Database(":memory:")
    with database.write() as tx:
        yield tx
    database.close()


@pytest.mark.parametrize("statement", READS.values(), ids=READS)
def test_a_query_sees_a_row_that_waits_to_be_inserted(tx, statement):
    tx.add(Append(RATES), name="slow", free_at=1.0)
    assert tx.all(Query(statement)) == [("slow",)]


def test_a_query_of_another_table_leaves_the_row_waiting(tx):
    tx.add(append := Append(RATES), name="slow", free_at=1.0)
    tx.all(Query(select(schema.workers.c.id)))
    assert list(tx._waiting) == [append]


def uses_payloads_table(node):
    match node:
        case ast.ImportFrom(module="podwall.ledger.schema"):
            return any(alias.name in ("payloads", "*") for alias in node.names)
        case ast.Attribute(attr="payloads"):
            return ast.unparse(node.value).endswith("schema")
        case ast.Constant(value=str(sql)):
            return bool(re.search(r'\b(FROM|JOIN|INTO|UPDATE|TABLE)\s+"?payloads\b', sql))
    return False


def test_only_the_payload_store_uses_the_payloads_table():
    root = Path(podwall.__file__).parent
    users = {
        path.relative_to(root).as_posix()
        for path in root.rglob("*.py")
        if "payloads" in (source := path.read_text(encoding="utf-8"))
        and any(map(uses_payloads_table, ast.walk(ast.parse(source))))
    }
    assert {user for user in users if "migrations" not in user} == {"ledger/payloads.py"}
