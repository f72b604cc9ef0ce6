"""What happens to a SQLite ledger's files, and who else uses it, while a worker has it open."""

import asyncio
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from podwall import ConflictError, LedgerError, Ref, Runtime, ask, pipeline
from podwall.ledger import runs, workers
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.conformance.effects import bystander, effect
from tests.conformance.site import Site, until

a, b, pay = effect("a"), effect("b"), effect("pay", irreversible=True)


@pytest.fixture(params=["local", pytest.param("temporal", marks=pytest.mark.servers)])
def site(request, tmp_path):
    """Each engine, but always on SQLite."""
    engine = "local" if request.param == "local" else request.getfixturevalue("temporal").url
    with closing(Site(tmp_path, tmp_path / "ledger.db", engine)) as site:
        yield site


@pipeline
def paying(n: Ref[int]) -> Ref[int]:
    return pay(b(a(n)))


@pipeline
def asking(n: Ref[int]) -> Ref[int]:
    return a(ask("desk", "How many?", n, answer=int))


def copy(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


def ids_in(ledger):
    with closing(Database(ledger)) as database, database.read() as tx:
        assert verify(database).problems == []
        return {run.id for run in runs.search(tx)}


@pytest.mark.parametrize("ending", ["", "-wal", "-shm"])
async def test_no_stage_starts_once_a_file_of_the_ledger_is_deleted(site, ending):
    site.world.set("hold a")
    async with site.runtime(drain=0) as runtime:
        under_way = asyncio.create_task(runtime.run(paying, 0))
        await site.noted("a ")
        os.remove(site.ledger + ending)
        site.world.set("free a")
        for run in (under_way, runtime.run(paying, 5)):
            with pytest.raises(LedgerError, match=f"ledger.db{ending} was deleted"):
                await run
    assert site.world.notes() == ["a 0"]


async def test_a_backup_that_is_moved_over_the_ledger_stays_whole_and_so_does_the_old_one(site):
    backup, old = site.folder / "backup.db", site.folder / "old.db"
    async with site.runtime(drain=0) as runtime:
        await runtime.run(bystander, 0, id="before")
        copy(site.ledger, backup)
        await runtime.run(bystander, 0, id="after")
        os.link(site.ledger, old)
        backup.replace(site.ledger)
        with pytest.raises(LedgerError, match="moved or replaced"):
            await runtime.run(paying, 0)
        with pytest.raises(LedgerError, match="belongs to the file that was there before"):
            Database(site.ledger)
    for ending in ("-wal", "-shm"):
        os.rename(site.ledger + ending, f"{old}{ending}")
    assert ids_in(site.ledger) == {"before"}
    assert ids_in(old) == {"before", "after"}


async def test_a_copy_of_all_the_files_of_an_open_ledger_opens_whole(site, tmp_path_factory):
    elsewhere = tmp_path_factory.mktemp("copy")
    async with site.runtime() as runtime:
        await runtime.run(bystander, 0, id="r")
        # By another process: closing a ledger's file in this one would drop SQLite's locks.
        subprocess.run(["cp", "-r", *site.folder.glob("ledger.db*"), elsewhere], check=True)
    assert ids_in(elsewhere / "ledger.db") == {"r"}


async def test_a_backup_that_is_restored_in_place_gets_no_event_from_the_lost_future(site):
    backup = site.folder / "backup.db"
    async with site.runtime(drain=0) as runtime:
        await runtime.run(asking, 0, id="asks")
        copy(site.ledger, backup)
        await runtime.run(bystander, 0, id="lost")
        await runtime.cancel("asks")
        await runtime.wait("asks", ended=True)
        copy(backup, site.ledger)
        await runtime.run(bystander, 0, id="new")
        with pytest.raises(LedgerError, match="restart the worker"):
            await runtime.cancel("asks")
    assert ids_in(site.ledger) == {"asks", "new"}


@pytest.mark.servers
async def test_a_run_stays_with_its_worker_and_is_taken_over_although_the_locks_were_removed(site):
    site.world.set("hold b")
    first = site.spawn(paying, start={"r": 0})
    await site.noted("b ")
    async with site.runtime(paying) as other:
        locks = Path(f"{site.ledger}-locks")
        shutil.rmtree(locks)
        await until(lambda: len(list(locks.glob("*-*"))) == 2 or site.events("r", "crashed"))
        await other.run(bystander, 0)
        assert not site.events("r", "crashed")
        first.kill()
        shutil.rmtree(locks)
        site.world.set("free b")
        assert (await other.wait("r")).output == 3
    assert site.world.notes("b ") == ["b 1", "b 1"]


@pytest.mark.servers
async def test_a_worker_that_was_taken_for_dead_is_watched_again(site):
    site.world.set("hold a")
    first = site.spawn(paying, start={"r": 0})
    await site.noted("a ")
    [name] = site.read(workers.registered)
    with closing(sqlite3.connect(site.ledger)) as ledger, ledger:
        ledger.execute("DELETE FROM workers")
    await until(lambda: name in site.read(workers.registered))
    first.kill()
    with closing(sqlite3.connect(site.ledger)) as ledger, ledger:
        ledger.execute("DELETE FROM workers")  # it still holds the run
    site.world.set("free a")
    async with site.runtime(paying) as other:
        assert (await other.wait("r")).output == 3


@pytest.mark.servers
async def test_a_worker_runs_no_stage_beside_one_of_the_other_engine(site, temporal, caplog):
    other_engine = temporal.url if site.engine == "local" else "local"
    async with site.runtime(engine=other_engine) as observer:  # it has run nothing, so is no rival
        async with site.runtime(asking) as first:
            await first.run(asking, 0, id="asks")
            newcomer = await site.runtime(paying, asking, engine=other_engine).__aenter__()
            assert "runs no stage while" in caplog.text
            for refused in (observer.run(paying, 0), newcomer.run(paying, 0), newcomer.idle()):
                with pytest.raises(ConflictError, match="same engine"):
                    await refused
            [question] = await newcomer.inbox()
            await newcomer.answer(question.id, 5)
            assert (await first.wait("asks", ended=True)).output == 6
            assert site.world.notes() == ["a 5"]
        try:
            await until(lambda: len(site.read(workers.registered)) == 2)
            assert (await newcomer.run(paying, 0)).output == 3
        finally:
            await newcomer.__aexit__()


async def test_the_log_shrinks_after_a_long_read(tmp_path):
    ledger, log = tmp_path / "ledger.db", tmp_path / "ledger.db-wal"

    @pipeline
    def keeping(text: Ref[str]) -> Ref[str]:
        return text

    async with Runtime(ledger) as runtime:
        with closing(Database(ledger)) as reader, reader.read() as tx:
            runs.search(tx)
            for letter in "abc":
                await runtime.run(keeping, letter * 5_000_000)
        assert log.stat().st_size > 15_000_000
        for letter in "abc":
            await runtime.run(keeping, letter)
        assert log.stat().st_size < 10_000_000
