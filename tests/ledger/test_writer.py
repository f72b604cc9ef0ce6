"""Jobs share commits, but never each other's failures."""

import asyncio
import threading
from contextlib import closing
from functools import partial

import pytest
from sqlalchemy import text

from podwall import ConflictError, LedgerError
from podwall.core.values import digest_of
from podwall.ledger import payloads, rates, writer
from podwall.ledger.database import Database, UnavailableError
from podwall.ledger.sql import Query
from podwall.ledger.store import Ledger
from tests.ledger.direct import connect, execute


@pytest.fixture
async def ledger(ledger_location):
    opened = Ledger(Database(ledger_location))
    yield opened
    await opened.close()


def job(name, then=lambda tx: None):
    def write(tx):
        rates.take(tx, name, 1)
        then(tx)
        return name

    return write


def sql(statement):
    return lambda tx: tx.run(Query(text(statement)))


def refuse(tx):
    raise ConflictError("A rival came first.")


async def test_one_jobs_bad_write_never_fails_another(ledger, ledger_location):
    gate = threading.Event()
    held = ledger.write(lambda tx: gate.wait())  # so that the rest queue up as one batch
    jobs = [
        job("a"),
        job("bug", lambda tx: 1 / 0),
        job("b"),
        job("constraint", sql("INSERT INTO rates VALUES ('constraint', 0)")),
        job("no table", sql("DELETE FROM nowhere")),
        job("refused", refuse),
        job("c"),
    ]
    writes = [ledger.write(write, retry_forever=True) for write in jobs]
    gate.set()
    _, *endings = await asyncio.gather(held, *writes, return_exceptions=True)
    assert [ending if isinstance(ending, str) else type(ending) for ending in endings] == [
        *("a", ZeroDivisionError, "b", LedgerError, LedgerError, ConflictError, "c")
    ]
    written = execute(ledger_location, "SELECT name FROM rates ORDER BY name")
    assert written == [("a",), ("b",), ("c",), ("refused",)]


async def commits_of(ledger, *writes):
    """Queue named writes behind a busy writer. Gives their names, grouped by commit."""
    gate, busy, commits = threading.Event(), threading.Event(), {}

    def run(name, then, tx):
        then(tx)
        commits.setdefault(tx, []).append(name)

    queued = [ledger.write(lambda tx: busy.set() or gate.wait())]
    busy.wait()
    queued += [ledger.write(partial(run, name, then), **how) for name, then, how in writes]
    gate.set()
    await asyncio.gather(*queued)
    return list(commits.values())


async def test_begun_work_overtakes_new_work_which_keeps_its_order(ledger):
    new = [(n, lambda tx: None, {"is_new_work": True}) for n in range(20)]
    commits = await commits_of(ledger, *new, ("begun", lambda tx: None, {}))
    assert commits == [["begun", *range(16)], [16, 17, 18, 19]]


async def test_on_a_server_a_lock_that_was_not_announced_ends_the_shared_commit(ledger):
    def locking(name, run_id=None):
        return name, lambda tx: tx.lock(name), {"run_id": run_id}

    writes = locking("run:b", "b"), locking("run:a", "a"), locking("queue:q"), locking("run:c", "c")
    sizes = [len(commit) for commit in await commits_of(ledger, *writes)]
    assert sizes == ([4] if ledger.database.path else [3, 1])


async def test_a_locked_ledger_fails_a_caller_but_not_a_worker(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "OUTAGE_TIMEOUT", 0)
    path = str(tmp_path / "ledger.db")
    ledger = Ledger(Database(path))
    with closing(connect(path)) as rival:
        rival.execute("BEGIN IMMEDIATE")
        workers = ledger.write(job("worker"), retry_forever=True)
        with pytest.raises(UnavailableError, match="locked"):
            await ledger.write(job("caller"))
    assert await workers == "worker"
    await ledger.close()
    assert execute(path, "SELECT name FROM rates") == [("worker",)]


async def test_an_epoch_ends_when_another_connection_writes(tmp_path):
    ledger = Ledger(Database(tmp_path / "ledger.db"))
    first, second = [await ledger.write(lambda tx: tx.epoch) for _ in range(2)]
    with ledger.database.write() as tx:
        payloads.put(tx, digest_of(b"1"), b"1")
    third = await ledger.write(lambda tx: tx.epoch)
    await ledger.close()
    assert first is second is not third


def test_rows_that_wait_for_the_commit_are_seen_by_their_own_transaction(database):
    raws = [str(number).encode() for number in [*range(150), 7]]
    with database.write() as tx:
        for raw in raws:
            payloads.put(tx, digest_of(raw), raw)
        assert [payloads.raw(tx, digest_of(raw)) for raw in raws] == raws


async def test_a_deferred_write_goes_just_before_the_next_one_or_the_close(ledger_location):
    ledger, order = Ledger(Database(ledger_location)), []
    ledger.writer.defer(lambda tx: order.append("deferred"))
    await ledger.read(lambda tx: None)
    assert not order
    await ledger.write(lambda tx: order.append("next"))
    ledger.writer.defer(lambda tx: order.append("last"))
    await ledger.close()
    assert order == ["deferred", "next", "last"]
