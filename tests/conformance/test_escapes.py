"""Whatever a user's code raises ends its own attempt, and nothing more."""

import asyncio
import inspect
import sys
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel

from podwall import Ref, Require, Retry, pipeline, stage, switch
from tests.conformance.effects import effect, error_of
from tests.pods.triage import CASE, member, pipeline_of, pod_of


class Unprintable(Exception):
    def __repr__(self):
        raise SystemExit("from repr")

    __str__ = __repr__


class Nosy(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


def throw(error):
    raise error


async def throw_later(error):
    await asyncio.sleep(0)
    raise error


async def in_group(error):
    async with asyncio.TaskGroup() as group:
        group.create_task(throw_later(error))
        group.create_task(asyncio.sleep(60))


async def from_a_thread(error):
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(
        lambda: asyncio.run_coroutine_threadsafe(throw_later(error), loop).result()
    )


WAYS = [
    from_a_thread,
    throw_later,
    in_group,
    lambda error: asyncio.create_task(in_group(error)),
    lambda error: asyncio.gather(throw_later(error)),
    lambda error: asyncio.wait_for(throw_later(error), 60),
    lambda error: asyncio.to_thread(throw, error),
]


def after_a_hold(last):
    @pipeline(owner="oncall")
    def held(n: Ref[int]) -> Ref[int]:
        return last(effect("hold")(n))

    return held


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
def test_an_exit_in_a_subtask_fails_its_attempt_on_the_users_own_loop(site, kind):
    @stage
    async def leave(n: int) -> int:
        return await WAYS[n - 1](kind(3))

    async def run_each_way():
        async with site.runtime() as runtime:
            held = after_a_hold(leave)
            return await asyncio.gather(*(runtime.run(held, n) for n in range(len(WAYS))))

    try:
        runs = asyncio.run(run_each_way())
    except kind:
        pytest.fail("It ended the loop.")
    assert {(run.status, run.error.message) for run in runs} == {("failed", f"{kind.__name__}: 3")}
    assert len(site.world.notes("undo hold")) == len(WAYS)


async def test_a_subtask_still_has_a_coroutine_to_inspect(runtime):
    @stage
    async def look(n: int) -> int:
        task = asyncio.create_task(asyncio.sleep(0))
        assert inspect.iscoroutine(task.get_coro())
        assert inspect.getcoroutinestate(task.get_coro()) == inspect.CORO_CREATED
        await task
        return n

    assert (await runtime.run(after_a_hold(look), 1)).error is None


async def test_an_exception_that_cannot_be_formatted_fails_its_attempt(site, runtime):
    errors = [SyntaxError("odd", ("a.py", 1, "x", 2)), Unprintable(), Nosy("x")]

    @stage
    def odd(n: int) -> int:
        raise errors[n - 1]

    for n, error in enumerate(errors):
        run = await runtime.run(after_a_hold(odd), n)
        assert error_of(run) == ("failed", "odd", "exception")
        assert run.error.message.startswith(type(error).__name__)
        assert "raise errors[n - 1]" in site.events(run.id, "attempt_failed")[0].traceback
    assert len(site.world.notes("undo hold")) == len(errors)


async def test_an_exit_in_a_compensation_or_a_key_fails_that_attempt(runtime):
    async def undo(result: int | None) -> None:
        await in_group(SystemExit("undoing"))

    @stage(compensate=undo, compensate_retry=Retry(1))
    async def hold(n: int) -> int:
        return n

    async def key(n: int) -> bool:
        return await in_group(SystemExit("choosing"))

    @pipeline
    def chosen(n: Ref[int]) -> Ref[int]:
        return switch(key, hold(n), cases={True: lambda: n, False: lambda: n})

    run = await runtime.run(chosen, 0)
    assert error_of(run) == ("stuck", "hold", "compensation")
    assert "SystemExit: undoing" in run.error.message


class Touchy(BaseModel):
    def __eq__(self, other):
        sys.exit("from ==")


@pytest.mark.parametrize(
    ("annotation", "value", "told"),
    [
        (Annotated[int, AfterValidator(sys.exit)], 1, "SystemExit(1)"),
        (Annotated[int, AfterValidator(lambda _: throw(KeyboardInterrupt))], 1, "Keyboard"),
        (Annotated[int, AfterValidator(lambda _: throw(Unprintable))], 1, "Unprintable"),
        (Annotated[int, Require(sys.exit, "it stays")], 1, "SystemExit(1)"),
        (int, Unprintable(), "Unprintable"),
        (Touchy, Touchy(), "from =="),
    ],
    ids=["exit", "interrupt", "unprintable", "require", "repr", "equality"],
)
async def test_code_that_checks_a_result_cannot_escape(site, runtime, annotation, value, told):
    @stage
    async def give(n: int) -> annotation:
        return value

    @pipeline
    def given(n: Ref[int]):
        return give(effect("hold")(n))

    run = await runtime.run(given, 0)
    assert error_of(run) == ("failed", "give", "contract")
    assert told in run.error.message
    assert site.world.notes("undo hold")


async def test_a_pods_code_cannot_escape(runtime):
    async def leaver(case, talk):
        await in_group(SystemExit())

    def checkpoint(proposal, case):
        raise Unprintable

    pods = {
        "member_failed": pod_of(leaver),
        "checkpoint_error": pod_of(member("a"), checkpoint=checkpoint),
        "invalid_output": pod_of(member("a"), agree_on=sys.exit),
    }
    for reason, pod in pods.items():
        assert (await runtime.run(pipeline_of(pod), CASE)).output.reason == reason
