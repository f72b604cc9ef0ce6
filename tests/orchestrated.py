"""An orchestrator with a gather, a caught failure, a cancelled call and a wait, for its readers."""

import asyncio
from contextlib import suppress

from podwall import CallError, Fatal, Ref, ask, orchestrator, pipeline, stage


@stage(compensate=lambda: None)
async def book(n: int) -> int:
    return n + 1


@stage
async def refuse(note: str) -> int:
    raise Fatal("sold <out>")


@stage
async def spare(n: int) -> int:
    return n


@pipeline
def approval(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", n, answer=int)


@pipeline
def booked_approval(n: Ref[int]) -> Ref[int]:
    return ask("bystander", "Keep it?", book(n), answer=int)


@orchestrator(uses=[book, refuse, spare, booked_approval, approval], at_most=9)
async def plan(n: int) -> int:
    loser = asyncio.create_task(booked_approval.call(50))
    total = sum(await asyncio.gather(book.call(n), book.call(10)))
    with suppress(CallError):
        await refuse.call("<b>only an argument</b>")
    answer = await approval.call(total)
    loser.cancel()
    return await book.call(answer)


@pipeline(owner="desk")
def trip(n: Ref[int]) -> Ref[int]:
    return plan(n)


async def finish(runtime, run_id):
    """Answer the question of a run of `trip`, which then gives 8."""
    [question] = [item for item in await runtime.inbox("desk") if item.run == run_id]
    await runtime.answer(question.id, 7)
    assert (await runtime.wait(run_id, ended=True)).output == 8
