"""Whether one party's load stays its own. Each shape runs at one and at ten times its size."""

import asyncio
import multiprocessing
import sqlite3
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.figures import at_most, interleaved
from podwall import Rate, Ref, Runtime, each, pipeline, stage, wait_for


@stage
async def quick(text: str) -> int:
    return len(text)


@stage(concurrency=1)
async def narrow(text: str) -> str:
    await asyncio.sleep(200)
    return text


@stage
async def endless(text: str) -> str:
    await asyncio.sleep(200)
    return text


@stage(rate=Rate("slow", per_second=1))
async def metered(text: str) -> str:
    return text


def around(step: Any) -> Any:
    def one(text: Ref[str]) -> Ref[str]:
        return step(text)

    return pipeline(name=f"{step.name}_pipeline")(one)


crowded, hanging, metering = around(narrow), around(endless), around(metered)


@pipeline
def signalled(text: Ref[str]) -> Ref[int]:
    return quick(wait_for("go", str))


@pipeline
def walk(texts: Ref[list[str]]) -> Ref[list[int]]:
    return each(texts, quick, concurrency=1)


@asynccontextmanager
async def new_ledger() -> AsyncIterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        yield f"{folder}/ledger.db"


async def wake_others(runtime: Runtime) -> float:
    """The seconds from a signal to the end of its run, on average."""
    ids = [(await runtime.run(signalled, "")).id for _ in range(20)]
    began = time.perf_counter()
    for run_id in ids:
        await runtime.signal(run_id, "go", "")
        await runtime.wait(run_id, ended=True)
    return (time.perf_counter() - began) / len(ids)


async def beside_waiting_calls(count: int) -> float:
    async with new_ledger() as ledger, Runtime(ledger, serve=[crowded], drain=0) as runtime:
        await asyncio.gather(*(runtime.start(crowded, "") for _ in range(count)))
        return await wake_others(runtime)


async def hang(ledger: str, count: int, ready: Any) -> None:
    async with Runtime(ledger, serve=[hanging]) as runtime:
        await asyncio.gather(*(runtime.start(hanging, "", id=str(n)) for n in range(count)))
        ready.set()
        await asyncio.Future()


def hang_apart(*arguments: Any) -> None:
    asyncio.run(hang(*arguments))


async def beside_suspects(count: int) -> float:
    processes = multiprocessing.get_context("spawn")
    async with new_ledger() as ledger:
        for _ in range(2):
            ready = processes.Event()
            worker = processes.Process(target=hang_apart, args=[ledger, count, ready])
            worker.start()
            ready.wait()
            worker.kill()
            worker.join()
        async with Runtime(ledger, serve=[hanging], drain=0) as runtime:
            await asyncio.sleep(1)
            return await wake_others(runtime)


async def through_lists(count: int) -> float:
    """Processor seconds."""
    lists = [[f"{run} {item} ".ljust(2000) for item in range(1000)] for run in range(count)]
    async with new_ledger() as ledger, Runtime(ledger) as runtime:
        began = time.process_time()
        await asyncio.gather(*(runtime.run(walk, texts) for texts in lists))
        return time.process_time() - began


async def after_cancelled_calls(count: int) -> float:
    """The seconds that the next call waits."""
    async with new_ledger() as ledger, Runtime(ledger, drain=0) as runtime:
        runs = await asyncio.gather(*(runtime.start(metering, "") for _ in range(count)))
        await asyncio.gather(*(runtime.cancel(run.id) for run in runs), return_exceptions=True)
        began = time.perf_counter()
        await runtime.run(metering, "")
        return time.perf_counter() - began


async def log_after_a_long_read(count: int) -> float:
    """In MB."""
    async with new_ledger() as ledger, Runtime(ledger) as runtime:
        with closing(sqlite3.connect(ledger)) as reader:
            reader.execute("BEGIN").execute("SELECT count(*) FROM runs").fetchall()
            for number in range(count):
                await runtime.run(walk, [str(number)])
        for _ in range(2):
            await runtime.run(walk, [])
        return Path(f"{ledger}-wal").stat().st_size / 1e6


def measure(shape: Callable[[int], Awaitable[float]], size: int) -> float:
    return asyncio.run(shape(size))  # type: ignore[arg-type]


def at_both_sizes(shape: Callable[[int], Awaitable[float]], size: int, rounds: int) -> list[float]:
    rivals = {each: partial(measure, shape, each) for each in (size, 10 * size)}
    return list(interleaved(rivals, rounds).values())


def main() -> None:
    few, many = at_both_sizes(beside_waiting_calls, 1100, 3)
    at_most(f"a signal beside 11,000 waiting calls, times 1,100 ({few:.3f} s)", many / few, 2)
    few, many = at_both_sizes(beside_suspects, 30, 3)
    at_most(f"a signal beside 300 suspects, times 30 ({few:.3f} s)", many / few, 2)
    few, many = at_both_sizes(through_lists, 3, 1)
    at_most(f"30 runs through lists of 2 MB, times 3 ({few:.1f} s)", many / few, 12)
    few, many = at_both_sizes(after_cancelled_calls, 40, 3)
    at_most(f"the wait after 400 cancelled calls, in slots ({few:.2f} after 40)", many, 1.1)
    few, many = at_both_sizes(log_after_a_long_read, 100, 1)
    at_most(f"the log after a read over 1,000 runs, MB ({few:.1f} over 100)", many, 9)


if __name__ == "__main__":
    main()
