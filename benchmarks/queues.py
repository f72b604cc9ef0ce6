"""Whether a deep queue and a search by label stay cheap, and a queue beside one of DBOS."""

import asyncio
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from benchmarks.errors import peak
from benchmarks.figures import at_least, at_most, interleaved
from benchmarks.investigate import in_process
from podwall import Queue, Ref, Runtime, pipeline, stage
from podwall.ledger import runs

DEEP, SHALLOW, RACED = 100_000, 100, 1000
TAKEN = 50  # runs in one timing of taking the next


class Job(BaseModel):
    tenant: int
    number: int


class Turnstile:
    """Lets so many runs end, and holds the one after them."""

    def __init__(self) -> None:
        self.tickets, self.arrived = asyncio.Semaphore(0), asyncio.Semaphore(0)


turnstiles: dict[int, Turnstile] = {}


@stage(timeout=3600)
async def held(job: Job) -> int:
    turnstile = turnstiles[job.number // DEEP // 10]
    turnstile.arrived.release()
    await turnstile.tickets.acquire()
    return job.number


@pipeline(
    labels=lambda job: {"tenant": job.tenant, "number": job.number},
    queue=Queue("deep", concurrency=1, fair_by="tenant", max_depth=2 * DEEP),
)
def deep(job: Ref[Job]) -> Ref[int]:
    return held(job)


@stage
async def double(number: int) -> int:
    return 2 * number


@pipeline(queue=Queue("raced", concurrency=50))
def raced(number: Ref[int]) -> Ref[int]:
    return double(number)


async def start(runtime: Runtime, numbers: range) -> None:
    for first in range(0, len(numbers), 200):
        jobs = (Job(tenant=n % 1000, number=n) for n in numbers[first : first + 200])
        await asyncio.gather(*(runtime.start(deep, job) for job in jobs))


async def take(runtime: Runtime, which: int) -> float:
    """Seconds for each run. The queue is then filled up again."""
    turnstile, began = turnstiles[which], time.perf_counter()
    for _ in range(TAKEN):
        turnstile.tickets.release()
        await turnstile.arrived.acquire()
    took = time.perf_counter() - began
    await start(runtime, range(which * 10 * DEEP + DEEP, which * 10 * DEEP + DEEP + TAKEN))
    return took / TAKEN


async def depth(small: Path, big: Path) -> None:
    turnstiles.update({0: Turnstile(), 1: Turnstile()})
    async with Runtime(big, drain=0) as long, Runtime(small, drain=0) as short:
        await start(short, range(10 * DEEP, 10 * DEEP + SHALLOW))
        await start(long, range(SHALLOW))
        before = peak()
        await start(long, range(SHALLOW, DEEP))
        grown = peak() - before
        at_most(f"MB that {DEEP:,} queued runs add to their worker", grown / 1e6, 20)
        for turnstile in turnstiles.values():
            await turnstile.arrived.acquire()
        rounds = [(await take(long, 0), await take(short, 1)) for _ in range(7)]
    slow, quick = (sorted(times)[3] for times in zip(*rounds, strict=True))
    what = f"the next run of {DEEP:,} against that of {SHALLOW} ({slow * 1000:.1f} ms)"
    at_most(what, slow / quick, 2)


async def podwall(path: Path) -> float:
    async with Runtime(path) as runtime:
        await runtime.run(raced, -1)
        began = time.perf_counter()
        for number in range(RACED):
            await runtime.start(raced, number)
        await runtime.idle()
        took = time.perf_counter() - began
        assert len(await runtime.runs(status="completed", limit=None)) == RACED + 1
        return took


async def dbos(path: Path) -> float:
    """Its queue polls once a second by default, which would be the whole result."""
    from dbos import DBOS

    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode=WAL")
    DBOS(config={"name": "bench", "system_database_url": f"sqlite:///{path}", "log_level": "ERROR"})
    step = DBOS.step()(double.fn)

    @DBOS.workflow()
    async def workflow(number: int) -> int:
        return await step(number)

    DBOS.launch()
    try:
        queue = await DBOS.register_queue_async("raced", concurrency=50, polling_interval_sec=0.05)
        await (await queue.enqueue_async(workflow, -1)).get_result(polling_interval_sec=0.05)
        began = time.perf_counter()
        handles = [await queue.enqueue_async(workflow, number) for number in range(RACED)]
        for handle in handles[::-1][:50]:
            await handle.get_result(polling_interval_sec=0.05)
        return time.perf_counter() - began
    finally:
        DBOS.destroy()


def seconds_of(rival: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.queues", rival, Path(folder, "store.db")]
        return float(json.loads(subprocess.check_output(command)))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, big = Path(folder, "small.db"), Path(folder, "big.db")
        asyncio.run(depth(small, big))
        searches = {
            path: partial(in_process, partial(runs.search, labels={"number": str(number)}), path)
            for path, number in ((small, 10 * DEEP + 70), (big, 70_000))
        }
        took = interleaved(searches, rounds=3)
        what = f"a search by label, in {DEEP:,} runs against {SHALLOW} ({took[big] * 1000:.2f} ms)"
        at_most(what, took[big] / took[small], 2)
    seconds = interleaved(
        {name: partial(seconds_of, name) for name in ("podwall", "dbos")}, rounds=3
    )
    rates = {name: RACED / taken for name, taken in seconds.items()}
    what = f"runs a second against DBOS ({rates['podwall']:.0f} and {rates['dbos']:.0f})"
    at_least(what, rates["podwall"] / rates["dbos"], 3)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(asyncio.run({"podwall": podwall, "dbos": dbos}[sys.argv[1]](Path(sys.argv[2]))))
    else:
        main()
