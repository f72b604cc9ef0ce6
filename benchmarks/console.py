"""How long the console's pages take with 100,000 runs in the ledger, beside 100.

The 100 are run. The others are copies of their rows under other ids and earlier times, since
running them would take minutes. Pages list and count the copies, and open only the originals.
"""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

from pydantic import BaseModel

from benchmarks.figures import at_most, interleaved
from podwall import (
    Artifact,
    Budget,
    Choreography,
    Claim,
    Outcome,
    Pod,
    Position,
    Proposal,
    Ref,
    Runtime,
    Transcript,
    ask,
    pipeline,
    stage,
)

COPIES = 999
# By table: the columns that name a run or an event, and those that hold a time.
COPIED = {
    "runs": (["id"], ["created", "updated"]),
    "events": (["run"], ["at"]),
    "versions": (["run"], ["at"]),
    "inbox": (["id", "run"], []),
    "published": (["id", "correlation", "cause", "run"], ["at"]),
    "deliveries": (["id", "event", "correlation", "run"], ["at", "died"]),
}
PAGES = [
    *("/", "/?status=failed", "/?pipeline=counting", "/?owner=sales", "/?since=24h"),
    *("/runs/counting-1", "/runs/counting-1?version=1", "/runs/judging-1?pod=panel"),
    *("/inbox", "/inbox?owner=desk&order=newest", "/breakers", "/pods"),
    *("/traces", "/traces/sale-1", "/dead-letters"),
]


class Sale(BaseModel):
    number: int


@stage
async def count(number: int) -> int:
    if number % 10 == 0:
        raise ValueError("a round number")
    return number + 1


@stage
async def book(sale: Sale) -> None:
    await count.fn(sale.number)


@stage
async def gather(number: int) -> Artifact:
    return Artifact(id="log", text=str(number))


async def agree(case: Artifact, talk: Transcript[bool]) -> Position[bool]:
    claim = Claim(statement="It is in the log.", evidence=["log"])
    return Position(verdict=True, claims=[claim], dissent="The log may be old.")


async def concur(case: Artifact, talk: Transcript[bool]) -> Position[bool]:
    return await agree(case, talk)


def accept(proposal: Proposal[bool], case: Artifact) -> str | None:
    return None


@pipeline(owner="sales")
def counting(number: Ref[int]) -> Ref[int]:
    return count(number)


@pipeline(owner="sales")
def asking(number: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", number, answer=int)


@pipeline(owner="court")
def judging(number: Ref[int]) -> Ref[Outcome[bool]]:
    budget, members = Budget(tokens=1000, seconds=60, rounds=2), [agree, concur]
    terms = {"verdict": bool, "budget": budget, "checkpoint": accept, "default": False}
    return Pod("panel", owner="court", members=members, **terms)(gather(number))


async def run_a_hundred(ledger: Path) -> None:
    async with Runtime(ledger, serve=[Choreography("shop", stages=[book])]) as runtime:
        for number in range(1, 21):
            await runtime.publish(Sale(number=number), id=f"sale-{number}")
        await runtime.idle()
        for each, runs in ((judging, 20), (asking, 10), (counting, 50)):
            for number in range(1, runs + 1):
                await runtime.run(each, number, id=f"{each.name}-{number}")


def multiply(ledger: Path) -> None:
    with closing(sqlite3.connect(ledger)) as database, database:
        database.execute("CREATE TEMP TABLE copies (n INTEGER PRIMARY KEY)")
        database.executemany("INSERT INTO copies VALUES (?)", [(n + 1,) for n in range(COPIES)])
        for table, (names, times) in COPIED.items():
            changed = {name: f"printf('z%03d-', n) || {name}" for name in names}
            changed |= {name: f'"{name}" - 600 * n' for name in times}
            changed["opened"] = "opened - 10 * n"  # the inbox opens its newest entry
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
            values = ", ".join(changed.get(name, f'"{name}"') for name in columns)
            database.execute(f"INSERT INTO {table} SELECT {values} FROM copies CROSS JOIN {table}")
        assert database.execute("SELECT count(*) FROM runs").fetchone() == (100_000,)


@contextmanager
def console(ledger: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "podwall", "console", "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--ledger", ledger], **pipes) as process:
        try:
            yield json.loads(process.stdout.readline())["url"].removeprefix("http://")
        finally:
            process.terminate()


def milliseconds(address: str, page: str) -> float:
    with closing(HTTPConnection(address)) as connection:
        began = time.perf_counter()
        connection.request("GET", page)
        reply = connection.getresponse()
        assert reply.read() and reply.status == 200, page
        return 1000 * (time.perf_counter() - began)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.db"), Path(folder, "large.db")
        asyncio.run(run_a_hundred(small))
        multiply(shutil.copy(small, large))
        with console(small) as few, console(large) as many:
            print("Each page with 100,000 runs, times its time with 100:")
            for page in PAGES:
                taken = interleaved({at: partial(milliseconds, at, page) for at in (few, many)}, 25)
                at_most(f"  {page} ({taken[many]:.1f} ms)", taken[many] / taken[few], 2)


if __name__ == "__main__":
    main()
