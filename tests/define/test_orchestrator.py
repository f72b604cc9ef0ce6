"""Misusing an orchestrator gives an error that names the line and the fix."""

import asyncio
import gc
import inspect
import re
import sys
from uuid import uuid4

import pytest

from podwall import DefinitionError, Ref, Resource, ask, context, orchestrator, pipeline, stage
from podwall.define.pipeline import program_of
from podwall.testing import Sandbox

POOL = Resource("pool")


@stage
async def double(n: int) -> int:
    return 2 * n


@stage
async def other(n: int) -> int:
    return n


@pipeline
def plain(n: Ref[int]) -> Ref[int]:
    return double(n)


def around(misuse):
    @orchestrator(uses=[double], at_most=5)
    async def plan(n: int) -> int:
        return await misuse()

    @pipeline
    def planned(n: Ref[int]) -> Ref[int]:
        return plan(n)

    return planned


async def in_timeout():
    async with asyncio.timeout(5):
        return await double.call(1)


@pytest.mark.parametrize(
    ("misuse", "fix"),
    [
        (lambda: other.call(1), "not in its uses="),
        (lambda: asyncio.gather(other.call(1)), "not in its uses="),
        (lambda: double.or_skip().call(1), "give it a name"),
        (lambda: double(1), r"await its \.call"),
        (lambda: ask("desk", "Well?", answer=int), "in a pipeline, and call that"),
        (lambda: double.call("one"), "'n' is no valid int"),
        (lambda: double.call(), r"takes \(n: int\)"),
        (lambda: asyncio.sleep(1), "cannot use a timer.*timeout="),
        (in_timeout, "cannot use a timer"),
        (lambda: asyncio.to_thread(print), "into a stage"),
        (lambda: asyncio.open_connection("127.0.0.1", 9), "into a stage"),
        (lambda: POOL.get(), "in a stage"),
        (lambda: context().progress(1), "in a stage"),
    ],
)
async def test_misuse_in_the_function_fails_it_with_the_line_and_the_fix(misuse, fix):
    async with Sandbox() as sandbox:
        run = await sandbox.run(around(misuse), 1)
    assert (run.status, run.error.stage) == ("failed", "plan")
    assert re.search(rf"{re.escape(__file__)}:\d+: .*{fix}", run.error.message), run.error.message


async def spin():
    call = asyncio.create_task(double.call(1))
    while not call.done():
        await asyncio.sleep(0)


async def await_cancelled():
    (task := asyncio.create_task(double.call(1))).cancel()
    return await task


async def leave():
    sys.exit(3)


@pytest.mark.parametrize(
    ("misuse", "cause"),
    [
        (lambda: asyncio.Event().wait(), "nothing could ever wake it"),
        pytest.param(spin, "do not poll", marks=pytest.mark.servers),
        (lambda: asyncio.create_task(leave()), "SystemExit"),
        (await_cancelled, "Catch CancelledError"),
    ],
)
async def test_a_function_that_cannot_end_fails_and_leaves_the_worker_alone(misuse, cause):
    async with Sandbox() as sandbox:
        assert cause in (await sandbox.run(around(misuse), 1)).error.message
        assert (await sandbox.run(plain, 1)).output == 2


@pytest.mark.filterwarnings("ignore:coroutine 'double.call' was never awaited")
async def test_a_bad_argument_is_a_breach_and_a_forgotten_await_is_named():
    async def forgetful():
        return double.call(1)

    async with Sandbox() as sandbox:
        assert (await sandbox.run(around(lambda: double.call("one")), 1)).error.kind == "contract"
        run = await sandbox.run(around(forgetful), 1)
    gc.collect()
    assert "double.call(...), not awaited" in run.error.message


async def test_it_cannot_start_runs():
    async with Sandbox() as sandbox:
        other = Sandbox()
        for misuse in (lambda: sandbox.start(plain, 1), other.__aenter__, other.__enter__):
            assert "cannot use a Runtime" in (await sandbox.run(around(misuse), 1)).error.message


async def test_a_sandbox_finds_a_function_that_would_not_repeat_itself():
    async with Sandbox() as sandbox:
        run = await sandbox.run(around(lambda: double.call(uuid4().int % 10**15)), 1)
        assert len(sandbox.calls) == 1
    assert (run.status, run.error.kind) == ("stuck", "incompatible")


def test_call_outside_an_orchestrator_names_the_line():
    line = inspect.currentframe().f_lineno + 2
    with pytest.raises(DefinitionError, match=rf":{line}: double.call works only inside"):
        double.call(1)


def test_what_cannot_be_an_orchestrator_is_refused_at_definition():
    def sync(n: int) -> int:
        return n

    async def fine(n: int) -> int:
        return n

    with pytest.raises(DefinitionError, match=r"test_orchestrator.py:\d+: .*async def"):
        orchestrator(uses=[double], at_most=1)(sync)
    with pytest.raises(DefinitionError, match="with @stage"):
        orchestrator(uses=[sync], at_most=1)(fine)
    with pytest.raises(DefinitionError, match="takes a list"):
        orchestrator(uses=double, at_most=1)
    with pytest.raises(DefinitionError, match="at_most"):
        orchestrator(uses=[double], at_most=0)


def test_it_cannot_be_run_without_a_pipeline():
    @orchestrator(uses=[double], at_most=1)
    async def alone(n: int) -> int:
        return n

    with pytest.raises(DefinitionError, match=r"'alone'> is not a pipeline.*Wire it into one"):
        program_of(alone)


def test_only_a_graph_that_has_one_needs_the_newer_rules():
    assert [program_of(each).graph.rules for each in (plain, around(None))] == [1, 2]


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: orchestrator(in_timeout),
        lambda: orchestrator([double], 5),
        lambda: orchestrator(uses=[double]),
    ],
)
def test_without_its_two_options_the_decorator_shows_how_to_write_them(misuse):
    with pytest.raises(DefinitionError, match=rf"{re.escape(__file__)}:\d+: .*uses=.*at_most=N"):
        misuse()
