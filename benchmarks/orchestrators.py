"""What an orchestrator's calls cost, and what its parked runs hold. Memory figures need Linux.

Times are processor time, so they leave out the waits for the disk.
"""

import asyncio
import gc
import tempfile
import time
from functools import partial
from typing import Any

from benchmarks.figures import at_most, interleaved
from benchmarks.scale import apart, asking, chain_of, memory, step
from podwall import Ref, Runtime, orchestrator, pipeline


@orchestrator(uses=[step], at_most=10_000)
async def in_a_row(count: int) -> str:
    text = ""
    for _ in range(count):
        text = await step.call(text)
    return text


@orchestrator(uses=[step], at_most=10_000)
async def all_at_once(count: int) -> int:
    return len(await asyncio.gather(*(step.call(str(number)) for number in range(count))))


@orchestrator(uses=[step, asking], at_most=2)
async def patient(text: str) -> str:
    draft = await step.call(text)
    notes = draft * 100  # 100 KB, which a function that stayed alive would keep
    return await asking.call(draft) + notes[:1]


@pipeline
def sequential(count: Ref[int]) -> Ref[str]:
    return in_a_row(count)


@pipeline
def gathered(count: Ref[int]) -> Ref[int]:
    return all_at_once(count)


@pipeline
def parking(text: Ref[str]) -> Ref[str]:
    return patient(text)


def seconds_of(graph: Any, value: object) -> float:
    async def one_run(ledger: str) -> float:
        async with Runtime(ledger) as runtime:
            began = time.process_time()
            assert (await runtime.run(graph, value)).status == "completed"
            return time.process_time() - began

    with tempfile.TemporaryDirectory() as folder:
        return asyncio.run(one_run(f"{folder}/ledger.db"))


async def park(first: int, then: int) -> tuple[float, float]:
    """The MB of the worker that starts them, when `first` are parked and after `then` more.

    The first ones fill its bounded caches, which takes about 2,000.
    """
    with tempfile.TemporaryDirectory() as folder:
        async with Runtime(f"{folder}/ledger.db") as runtime:
            found = []
            for count in (first, then):
                for _ in range(count // 50):
                    runs = await asyncio.gather(*(runtime.run(parking, "") for _ in range(50)))
                    assert {run.status for run in runs} == {"waiting"}
                gc.collect()
                found.append(memory("VmRSS"))
    return found[0], found[1]


def main() -> None:
    rivals = {
        "chain": partial(seconds_of, chain_of(1000), ""),
        "sequential": partial(seconds_of, sequential, 1000),
        "gathered": partial(seconds_of, gathered, 1000),
    }
    seconds = interleaved(rivals)
    print(f"a stage of a fixed chain: {seconds['chain']:.2f} ms")
    for name, graph in (("sequential", sequential), ("gathered", gathered)):
        at_most(f"a call, {name}, times that", seconds[name] / seconds["chain"], 1.5)
        sizes = interleaved({n: partial(seconds_of, graph, n) for n in (1000, 10_000)}, 1)
        at_most("  10,000 calls, times 1,000", sizes[10_000] / sizes[1000], 12)
    few, many = apart(park, 2500, 5000)
    at_most(f"5,000 more parked orchestrators, MB added to {few:.0f}", many - few, 5)


if __name__ == "__main__":
    main()
