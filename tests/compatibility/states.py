"""A program that leaves runs in the states that record.py does not, and is then killed.

Like app.py, it stands for a user's, so it must never need a change. Its stages misbehave only
while it runs as a script, which stands for the time before an upgrade.
"""

import asyncio
import os
import signal
import time
from pathlib import Path

from app import called

from podwall import Clock, Fatal, Ref, Retry, Runtime, context, pipeline, stage, wait_for

IS_BEFORE = __name__ == "__main__"


class HourAgo(Clock):
    """So that a backoff which is pending now is over for the next worker, and runs are old."""

    def now(self) -> float:
        return time.time() - 3600


def unbook() -> None:
    called("unbook")
    if IS_BEFORE and context().run_id == "not-undone":
        raise Fatal("The booking is locked.")


@stage(compensate=unbook)
def reserve(n: int) -> int:
    called("reserve")
    return n + 1


def work(n: int) -> int:
    called("work")
    if IS_BEFORE:
        match context().run_id:
            case "backing-off":
                raise ConnectionError("The service is down.")
            case "not-undone" | "past-return":
                raise Fatal("The service said no.")
            case "mid-stage" | "mid-payment" | "overdue":
                time.sleep(600)
    return n * 10


@stage(irreversible=True)
def charge(n: int) -> int:
    called("charge")
    return n


@pipeline
def plain(n: Ref[int]) -> Ref[int]:
    return stage(retry=Retry(2, delay=600))(work)(reserve(n))


@pipeline
def obsolete(n: Ref[int]) -> Ref[int]:
    return reserve(n)


@pipeline
def payment(n: Ref[int]) -> Ref[int]:
    return stage(irreversible=True)(work)(reserve(n))


@pipeline
def prepaid(n: Ref[int]) -> Ref[int]:
    return stage(work)(charge(n))


@pipeline
def hurried(n: Ref[int]) -> Ref[int]:
    return stage(timeout=2, retry=Retry(2, delay=0), compensate=unbook)(work)(reserve(n))


@pipeline
def patient(n: Ref[int]) -> Ref[int | None]:
    return wait_for("go", int, after=reserve(n))


@pipeline
def changing(n: Ref[int]) -> Ref[int]:
    return stage(work).after(wait_for("go", int))(reserve(n))


@pipeline(name="changing")
def changed(n: Ref[int]) -> Ref[int]:
    """It has lost a stage that a run of `changing` needs."""
    return reserve(n)


async def reach(runtime: Runtime, run_id: str, status: str) -> None:
    while (await runtime.get(run_id)).status != status:
        await asyncio.sleep(0.05)


async def main() -> None:
    async with Runtime(clock=HourAgo()) as runtime:
        await runtime.run(changing, 1, id="stranded")
    async with Runtime(clock=HourAgo(), serve=[changed]) as runtime:
        await runtime.start(hurried, 1, id="overdue")
        await runtime.start(plain, 1, id="mid-stage")
        await runtime.start(payment, 1, id="mid-payment")
        await runtime.start(plain, 1, id="backing-off")
        await runtime.run(obsolete, 1, id="pruned")
        await runtime.run(plain, 1, id="not-undone")
        await runtime.run(prepaid, 1, id="past-return")
        await runtime.run(patient, 1, id="cancelled")
        await runtime.cancel("cancelled")
        await runtime.signal("stranded", "go", 1)
        await reach(runtime, "cancelled", "cancelled")
        async for event in runtime.events("backing-off"):
            if event.kind == "retry_scheduled":
                break
        await reach(runtime, "stranded", "stuck")
        await reach(runtime, "overdue", "stuck")
        while Path("calls.log").read_text().count(" work ") < 6:
            await asyncio.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)


if IS_BEFORE:
    asyncio.run(asyncio.wait_for(main(), 90))
