"""A small shop in a SQLite file. A refund takes a key, and making one again changes nothing."""

import sqlite3
import threading
from contextlib import closing
from typing import Any

from pydantic import BaseModel

from podwall import Fatal

_TABLES = """
CREATE TABLE IF NOT EXISTS orders (id TEXT PRIMARY KEY, customer, item, euros, status);
CREATE TABLE IF NOT EXISTS refunds (key TEXT PRIMARY KEY, "order", euros, taken_back DEFAULT 0);
CREATE UNIQUE INDEX IF NOT EXISTS one_refund ON refunds ("order") WHERE NOT taken_back;
INSERT OR IGNORE INTO orders VALUES
    ('A1', 'c1@example.com', 'mug', 12, 'delivered'),
    ('A2', 'c1@example.com', 'teapot', 45, 'on its way'),
    ('B1', 'c2@example.com', 'espresso machine', 480, 'delivered'),
    ('B2', 'c2@example.com', 'grinder', 60, 'delivered');
"""
_REFUNDED = 'SELECT total(euros) FROM refunds WHERE "order" = orders.id AND NOT taken_back'


class Order(BaseModel):
    id: str
    item: str
    euros: int
    status: str
    refunded: int


class Shop:
    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path, timeout=60, check_same_thread=False)
        self._db.row_factory = sqlite3.Row
        self._db.executescript(_TABLES)
        self._lock = threading.Lock()  # sync stages run in threads

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def has_customer(self, address: object) -> bool:
        return bool(self._run("SELECT 1 FROM orders WHERE customer = ?", str(address)))

    def order(self, id: str, customer: str) -> Order | None:
        query = f"SELECT *, ({_REFUNDED}) AS refunded FROM orders WHERE id = ? AND customer = ?"
        return next((Order(**row) for row in self._run(query, id, customer)), None)

    def refund(self, key: str, order: str, euros: int) -> None:
        """The calls of one reply are checked side by side, so only the shop can stop a second."""
        self._run("INSERT OR IGNORE INTO refunds VALUES (?, ?, ?, 0)", key, order, euros)
        if not self._run("SELECT 1 FROM refunds WHERE key = ?", key):
            raise Fatal(f"Order {order} has had its refund.")

    def take_back(self, key: str) -> None:
        self._run("UPDATE refunds SET taken_back = 1 WHERE key = ?", key)

    def refunds(self) -> list[tuple[str, int, bool]]:
        rows = self._run('SELECT * FROM refunds ORDER BY "order"')
        return [(row["order"], row["euros"], bool(row["taken_back"])) for row in rows]

    def _run(self, statement: str, *values: object) -> list[Any]:
        with self._lock, self._db:
            return self._db.execute(statement, values).fetchall()


if __name__ == "__main__":
    with closing(Shop("shop.db")) as shop:
        for order, euros, taken_back in shop.refunds():
            print(order, euros, "taken back" if taken_back else "refunded")
