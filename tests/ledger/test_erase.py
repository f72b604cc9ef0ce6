"""Erasure is checked by planting a marker, and searching all that the database holds for it."""

import asyncio
import gc
import itertools
import os
import random
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from pydantic import BaseModel

from podwall import (
    Choreography,
    ConflictError,
    InputError,
    NotFoundError,
    Ref,
    Runtime,
    pipeline,
    stage,
)
from podwall.investigate import views
from podwall.ledger import history, records, runs
from podwall.ledger.bus import messages
from podwall.ledger.database import Database
from podwall.ledger.erasure import erase as erasure
from podwall.ledger.verify import verify
from tests.conformance.site import until
from tests.ledger import customers
from tests.ledger.customers import NOTES, Artifact, Case
from tests.ledger.direct import execute

ANN, BOB = "ANNMARKER", "BOBMARKER"
SEEDS = int(os.environ.get("PODWALL_FUZZ_ROUNDS", 100)) // 100


def holders_of(location, marker):
    """The files or tables that have it."""
    if "://" in location:
        tables = execute(location, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        rows = {name: str(execute(location, f"SELECT * FROM {name}")) for (name,) in tables}
        return [name for name in rows if marker in rows[name]]
    # In another process, since closing a file here would drop this process's SQLite locks.
    files = [f"{location}{ending}" for ending in ("", "-wal", "-shm")]
    found = subprocess.run(["grep", "-las", marker, *files], capture_output=True, text=True)
    return found.stdout.split()


def read(location, query):
    with closing(Database(location)) as database, database.read() as tx:
        return query(tx)


def problems(location):
    with closing(Database(location)) as database:
        return verify(database).problems


def case_of(name):
    return Case(customer=name, text=Artifact(id="letter", text=name))


@stage
async def same(number: int) -> int:
    return number


@pipeline
def bystander(number: Ref[int]) -> Ref[int]:
    return same(number)


@pytest.fixture
def site(ledger_location, request):
    engine = request.getfixturevalue("temporal").url if "://" in ledger_location else "local"
    return lambda *serve: Runtime(ledger_location, engine=engine, serve=serve)


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_one_customer_leaves_no_trace_and_the_other_reads_the_same(
    site, ledger_location, seed
):
    def about_bob(tx):
        details = [views.detail(tx, history.load(tx, run.id)) for run in runs.search(tx)]
        return [one for one in details if BOB in str(one)], records.latest(tx, "notes", BOB)

    async with site(customers.events, bystander) as runtime:
        scenes = [scene for name in (ANN, BOB) for scene in customers.scenes(runtime, name)]
        for scene in random.Random(seed).sample(scenes, len(scenes)):
            await scene()
        before = read(ledger_location, about_bob)
        assert holders_of(ledger_location, ANN)
        asked = {"labels": {"customer": ANN}, "record": (NOTES, ANN)}
        planned = await runtime.erase(**asked, dry_run=True)
        erasing = asyncio.ensure_future(runtime.erase(**asked, by="privacy"))
        for number in itertools.takewhile(lambda _: not erasing.done(), itertools.count()):
            assert (await runtime.run(bystander, number)).output == number
        erased = erasing.result()
        assert holders_of(ledger_location, ANN) == []
        assert vars(erased) == vars(planned) | {"dry_run": False}
        assert (erased.runs, erased.records) == (len(before[0]), 1)
        assert {one["kind"] for one in erased.kept} == {"payload"}
        assert read(ledger_location, about_bob) == before
        assert problems(ledger_location) == []
        assert (await runtime.erase(**asked)).runs == 0
        with pytest.raises(ConflictError, match="has run and been erased"):
            await runtime.run(customers.scored, case_of(BOB), id=f"{ANN}-1")
    assert [row[1:] for row in read(ledger_location, erasure.history)] == [
        ("privacy", erased.runs, 1)
    ]


async def test_no_copy_stays_in_the_unused_space_of_a_page(tmp_path):
    """Runs that overlap make SQLite rebalance its pages, which leaves such copies."""
    location = str(tmp_path / "ledger.db")
    async with Runtime(location) as runtime:
        for first in range(0, 300, 30):
            names = {number: (ANN, BOB, BOB)[number % 3] for number in range(first, first + 30)}
            await asyncio.gather(
                *(
                    runtime.run(bystander, n, id=f"{n:03}{who}", labels={"who": who})
                    for n, who in names.items()
                )
            )
        left = await runtime.erase(labels={"who": ANN}, rewrite=False)
        assert (left.runs, left.kept[-1]["kind"]) == (100, "file")
        assert holders_of(location, ANN)
        await runtime.erase(labels={"who": ANN})
        assert holders_of(location, ANN) == []


async def test_it_is_refused_while_a_run_or_a_later_turn_is_open(tmp_path):
    async with Runtime(tmp_path / "ledger.db") as runtime:
        first = await runtime.run(customers.chat, case_of(ANN), id="first")
        await customers.answer(runtime, first, {"approved": True})
        await runtime.run(customers.chat, case_of(ANN), id="second")
        with pytest.raises(ConflictError, match="'second' is waiting"):
            await runtime.erase(labels={"customer": ANN})
        with pytest.raises(ConflictError, match="'second' comes after 'first'"):
            await runtime.erase(run="first")
        with pytest.raises(NotFoundError):
            await runtime.erase(run="frist")
        assert len(await runtime.runs()) == 2


class Batch(BaseModel):
    names: list[str]


@stage
async def split(batch: Batch) -> list[customers.Assessed]:
    return [customers.Assessed(**dict(case_of(name))) for name in batch.names]


async def test_a_run_that_published_for_others_too_is_kept_and_named(tmp_path):
    async with Runtime(
        tmp_path / "l.db", serve=[Choreography("c", stages=[split, customers.book])]
    ) as runtime:
        await runtime.publish(Batch(names=[ANN, BOB]), id="batch")
        await runtime.idle()
        erased = await runtime.erase(labels={"customer": ANN})
        assert (erased.runs, erased.kept[0]["id"]) == (1, "batch:c.split")
        assert [run.labels for run in await runtime.runs()] == [{"customer": BOB}, {}]


async def test_a_records_versions_go_on_and_what_read_it_is_no_longer_cached(tmp_path):
    location = str(tmp_path / "ledger.db")
    async with Runtime(location) as runtime:
        await runtime.run(customers.scored, case_of(ANN), id="r")
        kept = (await runtime.erase(run="r", dry_run=True)).kept
        assert kept[0]["why"].endswith(f"podwall erase --record notes {ANN}")
        assert (await runtime.erase(record=("notes", ANN))).records == 1
        assert await runtime.read_record(NOTES, ANN) is None
        customers.down.add(ANN)
        assert (await runtime.run(customers.unlabelled, case_of(ANN))).status == "failed"
        customers.down.remove(ANN)
        assert await runtime.update_record(NOTES, ANN, lambda old: f"after {old}") == "after None"
    assert read(location, lambda tx: records.latest_version(tx, "notes", ANN)) == 3


async def test_another_worker_drops_it_from_its_caches(tmp_path):
    async with Runtime(tmp_path / "l.db") as worker, Runtime(tmp_path / "l.db") as other:
        await worker.run(customers.scored, case_of(ANN), id="r")
        cache, journal = worker._worker.context.payloads, worker._worker.ledger.journal
        assert cache._raw and journal.in_memory("r")
        await other.erase(run="r")
        await until(lambda: not cache._raw and gc.collect() >= 0 and not journal.in_memory("r"))


async def test_a_waiter_hears_of_a_run_that_ends_and_goes_between_two_polls(tmp_path, monkeypatch):
    async with Runtime(tmp_path / "l.db") as worker, Runtime(tmp_path / "l.db") as other:
        await worker.run(customers.chat, case_of(ANN), id="r")
        watcher = other._worker.watcher
        with monkeypatch.context() as unpolled:
            unpolled.setattr("podwall.work.runs.watcher._HELD_POLL_EVERY", 10**9)
            unpolled.setattr(watcher, "is_held", lambda run_id: True)
            waiting = asyncio.ensure_future(other.wait("r", ended=True))
            await until(lambda: watcher._found)
            await worker.cancel("r")
            await worker.wait("r", ended=True)
            await worker.erase(run="r", rewrite=False)
        with pytest.raises(NotFoundError, match="pruned or erased"):
            await asyncio.wait_for(waiting, 30)


async def test_a_dry_run_names_other_peoples_runs_that_go_and_shows_what_stays(tmp_path, caplog):
    async def look_up_for(customer, pipeline):
        await runtime.run(pipeline, case_of("all"), id=customer, labels={"who": customer})

    async with Runtime(tmp_path / "l.db") as runtime:
        await look_up_for(ANN, customers.unlabelled)
        customers.down.add("all")
        await look_up_for(BOB, customers.unlabelled)  # it falls back on Ann's result
        await look_up_for("cat", customers.scored)
        customers.down.remove("all")
        planned = await runtime.erase(labels={"who": ANN}, dry_run=True)
    assert planned.runs == 2
    assert caplog.messages[-1].endswith(f"a value or an event with these: '{BOB}'")
    shared = """The run 'cat' has the same value: {"customer":"all","""
    assert any(one["why"].startswith(shared) for one in planned.kept)


# It dies just before its first commit, or just after.
ERASE_AND_DIE = """
import contextlib, os, signal, sys
from podwall.ledger.database import Database
from podwall.ledger.erasure import erase
location, customer, moment = sys.argv[1:]
write = Database.write

@contextlib.contextmanager
def mortal_write(self):
    with write(self) as tx:
        yield tx
        if moment == "before":
            os.kill(os.getpid(), signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)

Database.write, erase._AT_ONCE = mortal_write, 3
erase.erase(Database(location), "me", labels={"customer": customer})
"""


@pytest.mark.servers
async def test_a_kill_leaves_whole_runs_and_a_repeat_finishes(site, ledger_location):
    async with site(customers.events) as runtime:
        for scene in customers.scenes(runtime, ANN):
            await scene()
    left = []
    for moment in itertools.cycle(("before", "after")):
        done = subprocess.run([sys.executable, "-c", ERASE_AND_DIE, ledger_location, ANN, moment])
        assert problems(ledger_location) == []
        left.append(len(read(ledger_location, runs.search)))
        assert done.returncode == -signal.SIGKILL
        if not left[-1]:
            break
    assert len({*left}) > 2
    with closing(Database(ledger_location)) as database:
        erasure.erase(database, "me", labels={"customer": ANN}, record=("notes", ANN))
    assert holders_of(ledger_location, ANN) == []


async def test_a_dead_letter_that_never_became_a_run_is_erased_by_its_id(site, ledger_location):
    async with site(Choreography("c", stages=[customers.audit])) as runtime:
        for name in (BOB, ANN):
            too_long = Artifact(id="x" * 201, text=name)  # for a label
            await runtime.publish(customers.Booked(customer=name, text=too_long), id=name)
        assert await runtime.runs() == []
        planned = await runtime.erase(run=f"{ANN}:c.audit", dry_run=True)
        erased = await runtime.erase(run=f"{ANN}:c.audit", by="privacy")
        assert (planned.payloads, erased.payloads, erased.runs) == (1, 1, 0)
        assert holders_of(ledger_location, ANN) == []
        assert (await runtime.erase(run=f"{ANN}:c.audit")).payloads == 0
        assert [page.kind for page in await runtime.inbox()] == ["page"]
    assert [one.event for one in read(ledger_location, messages.dead)] == [BOB]
    assert [row[1:] for row in read(ledger_location, erasure.history)] == [("privacy", 0, 0)]
    assert problems(ledger_location) == []


@stage
async def note(case: customers.Booked) -> None:
    pass


async def test_an_unrelated_run_that_had_a_deliverys_id_stays(site, ledger_location):
    async with site(Choreography("c", stages=[customers.audit, note])) as runtime:
        await runtime.run(bystander, 7, id="e:c.audit")
        await runtime.publish(customers.Booked(customer=ANN, text=case_of(ANN).text), id="e")
        await runtime.wait("e:c.note", ended=True)
        assert (await runtime.erase(run="e:c.note")).runs == 1
        assert holders_of(ledger_location, ANN) == []
        assert (await runtime.get("e:c.audit")).output == 7
        assert (await runtime.erase(run="e:c.audit")).runs == 1
    assert problems(ledger_location) == []


async def test_an_argument_of_the_wrong_shape_is_named():
    async with Runtime(":memory:", engine="local") as runtime:
        for record in ("ab", ("profiles",), ()):
            with pytest.raises(InputError, match=r"record= takes \(records, key\)"):
                await runtime.erase(record=record)
        with pytest.raises(InputError, match="pipeline= takes a pipeline or its name"):
            await runtime.runs(pipeline=["chat"])
