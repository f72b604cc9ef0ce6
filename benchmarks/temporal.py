"""podwall on Temporal and PostgreSQL: `python -m benchmarks.temporal [race] [distant] [starved]`.

race     Beside a hand-written workflow on the same server. Both do A -> (B, C) -> D on payloads of
         1 KB. Temporal keeps its data in a file. It also counts what a stage costs both servers.
distant  One worker's stages per second, with 1 ms added to each round trip to PostgreSQL.
starved  Progress with more and more runs in flight, on a Temporal that runs 7% of the time.

PostgreSQL has fsync on.
"""

import asyncio
import os
import secrets
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import psycopg
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.figures import at_least
from benchmarks.runners import expected, work_on
from podwall import Pipeline, Ref, Runtime, pipeline, stage
from podwall.ledger.database import Database
from podwall.ledger.schema import versions
from podwall.ledger.sql import count_of
from tests.backends import Postgres, Temporal

RUNS, IN_FLIGHT, ROUNDS, STAGES = 100, 50, 3, 4
CHAIN = 20  # stages
STARVED_SECONDS = 45

Run = Callable[[str], Awaitable[str | None]]


@activity.defn
async def a(text: str) -> str:
    return work_on(text)


@activity.defn
async def b(text: str) -> str:
    return work_on(text, step="b")


@activity.defn
async def c(text: str) -> str:
    return work_on(text, step="c")


@activity.defn
async def d(left: str, right: str) -> str:
    return work_on(left, right)


@pipeline
def diamond(text: Ref[str]) -> Ref[str]:
    first = stage(a)(text)
    return stage(d)(stage(b)(first), stage(c)(first))


@pipeline
def gated(text: Ref[str]) -> Ref[str]:
    """The worst case: with a limit on each stage, each is an activity of its own."""
    limited = partial(stage, concurrency=1000)
    first = limited(a)(text)
    return limited(d)(limited(b)(first), limited(c)(first))


@pipeline
def chain(text: Ref[str]) -> Ref[str]:
    for _ in range(CHAIN):
        text = stage(a)(text)
    return text


@workflow.defn
class Diamond:
    @workflow.run
    async def run(self, text: str) -> str:
        def call(function: Callable[..., Awaitable[str]], *texts: str) -> Awaitable[str]:
            limit = timedelta(seconds=10)  # about as soon as podwall notices a lost worker
            return workflow.execute_activity(function, args=texts, start_to_close_timeout=limit)

        first = await call(a, text)
        return await call(d, *await asyncio.gather(call(b, first), call(c, first)))


async def rate(run: Run, runs: int) -> float:
    room = asyncio.Semaphore(IN_FLIGHT)

    async def one(text: str) -> None:
        async with room:
            assert await run(text) == expected("diamond", text)

    began = time.perf_counter()
    await asyncio.gather(*(one(work_on(secrets.token_hex())) for _ in range(runs)))
    return runs / (time.perf_counter() - began)


async def rates_of_rivals(temporal: Temporal, ledger: str) -> dict[str, float]:
    client = await Client.connect(temporal.address)
    worker = Worker(
        client,
        task_queue="by-hand",
        workflows=[Diamond],
        activities=[a, b, c, d],
        workflow_runner=UnsandboxedWorkflowRunner(),  # its faster setting
    )

    async def by_hand(text: str) -> str:
        name = secrets.token_hex()
        return await client.execute_workflow(Diamond.run, text, id=name, task_queue="by-hand")

    async def by_podwall(text: str) -> str | None:
        return (await runtime.run(diamond, text)).output

    rivals = {"hand-written": by_hand, "podwall": by_podwall}
    rates: dict[str, list[float]] = {name: [] for name in rivals}
    async with worker, Runtime(ledger, engine=temporal.url, serve=[diamond]) as runtime:
        for run in rivals.values():
            await rate(run, 5)
        for _ in range(ROUNDS):
            for name, run in rivals.items():
                rates[name].append(await rate(run, RUNS))
                await asyncio.sleep(1)  # what the server still has to do is not the next one's
    return {name: median(taken) for name, taken in rates.items()}


def ledger_totals(ledger: str) -> dict[str, int]:
    """A backend reports its counts as it exits, so no worker may be connected."""
    queries = {
        "write transactions": "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint",
        "rows written": "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del) FROM pg_stat_user_tables",
        "bytes of WAL": "SELECT pg_current_wal_lsn() - '0/0'",
        "bytes kept": "SELECT pg_database_size(current_database())",
    }
    time.sleep(0.5)
    with psycopg.connect(ledger) as connection:
        return {what: int(*connection.execute(sql).fetchone()) for what, sql in queries.items()}


def race(folder: str, postgres: Postgres) -> None:
    ledger = postgres.new_database()
    Database(ledger).close()
    before = ledger_totals(ledger)
    with Temporal(folder, persistent=True) as temporal:
        rates = asyncio.run(rates_of_rivals(temporal, ledger))
        after = ledger_totals(ledger) | asyncio.run(history_totals(temporal))
    for name, figure in rates.items():
        print(f"{name:12} {figure:6.1f} runs per second")
    at_least("times a hand-written workflow", rates["podwall"] / rates["hand-written"], 1.5)
    for what in after:
        each = (after[what] - before.get(what, 0)) / ((5 + RUNS * ROUNDS) * STAGES)
        print(f"{what} per stage: {each:,.2f}")


async def history_totals(temporal: Temporal) -> dict[str, int]:
    client = await Client.connect(temporal.address)
    ours = client.list_workflows("WorkflowType = 'podwall'").map_histories()
    events = [event async for history in ours for event in history.events]
    scheduled = sum(event.HasField("activity_task_scheduled_event_attributes") for event in events)
    return {"activities": scheduled, "history events": len(events)}


async def stages_in(seconds: float, runtime: Runtime, flow: Pipeline[str, str], runs: int) -> int:
    """The results sealed in so long, with so many runs in flight all the time."""

    async def keep_running() -> None:
        while True:
            await runtime.run(flow, work_on(secrets.token_hex()))

    tasks = [asyncio.create_task(keep_running()) for _ in range(runs)]
    await asyncio.sleep(seconds)
    results = count_of(versions.select().where(versions.c.version > 0))
    [(sealed,)] = await runtime._read(lambda tx: tx.all(results))
    for task in tasks:
        assert task.cancel(), task.exception()
    return int(sealed)


def processor_time(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


@contextmanager
def counting_statements() -> Iterator[Counter[str]]:
    """By the name of the thread that sends them."""
    counts, execute = Counter[str](), psycopg.Cursor.execute

    def counted(*arguments: Any, **options: Any) -> Any:
        counts[threading.current_thread().name] += 1
        return execute(*arguments, **options)

    with patch.object(psycopg.Cursor, "execute", counted):
        yield counts


def distant(folder: str, postgres: Postgres) -> None:
    async def measure(url: str, flow: Pipeline[str, str]) -> None:
        async with Runtime(url, engine=temporal.url, serve=[flow], drain=0) as runtime:
            pids = {"the worker": os.getpid(), "Temporal": temporal.process.pid}
            before = {name: processor_time(pid) for name, pid in pids.items()}
            with counting_statements() as threads:
                sealed = await stages_in(15, runtime, flow, 100)
            spent = {name: processor_time(pid) - before[name] for name, pid in pids.items()}
        at_least(f"{flow.name}, stages per second", sealed / 15, 250)
        print(f"  round trips of the writer per stage: {threads['podwall-ledger'] / sealed:.1f}")
        for name, seconds in spent.items():
            print(f"  processor time of {name} per stage: {1000 * seconds / sealed:.1f} ms")

    with Temporal(folder) as temporal:
        for flow in (chain, diamond, gated):
            with postgres.delayed(postgres.new_database(), 0.001) as url:
                asyncio.run(measure(url, flow))


def starved(folder: str, postgres: Postgres) -> None:
    async def progress(flow: Pipeline[str, str], runs: int) -> int:
        with Temporal(folder) as temporal:  # a new one, with nothing left to do
            options = {"engine": temporal.url, "serve": [flow], "drain": 0}
            async with Runtime(postgres.new_database(), **options) as runtime:
                await runtime.run(flow, "warm")
                with temporal.starved(0.07):
                    return await stages_in(STARVED_SECONDS, runtime, flow, runs) - STAGES

    for flow in (diamond, gated):
        few, *many = (asyncio.run(progress(flow, runs)) for runs in (10, 100, 300))
        print(f"{flow.name}, stages in {STARVED_SECONDS} s with 10, 100 and 300:", few, *many)
        for runs, stages in zip((100, 300), many, strict=True):
            at_least(f"{flow.name}, {runs} in flight against 10", stages / few, 0.7)


def main() -> None:
    parts = {part.__name__: part for part in (race, distant, starved)}
    with tempfile.TemporaryDirectory() as folder, Postgres(fsync=True) as postgres:
        for name in sys.argv[1:] or parts:
            parts[name](folder, postgres)


if __name__ == "__main__":
    main()
