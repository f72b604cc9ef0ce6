"""What a test's author expects: context variables, tracebacks, one stage alone, and Ctrl-C."""

import asyncio
import signal
import sys
from contextlib import contextmanager
from contextvars import ContextVar

import pytest

from podwall import (
    Choreography,
    ContractError,
    Fatal,
    InputError,
    Ref,
    Resource,
    Retry,
    Runtime,
    context,
    contract,
    pipeline,
    stage,
    wait_for,
)
from podwall.define.contracts import Contract
from podwall.testing import Sandbox
from tests.pods import triage

pytest_plugins = ["podwall.testing.plugin"]

MODEL = ContextVar("model", default="real")
RATES = Resource[dict]("rates")


@contextmanager
def faked(name):
    token = MODEL.set(name)
    yield
    MODEL.reset(token)


@stage
def model(n: int | None) -> str:
    return MODEL.get()


@stage(retry=Retry(2))
def convert(amount: int, currency: str = "EUR") -> str:
    return f"{amount * RATES.get()[currency]} in attempt {context().attempt}"


def alone(one):
    @pipeline
    def single(n: Ref[int]):
        return one(n)

    return single


async def test_each_run_has_the_context_variables_of_its_own_caller(podwall_sandbox):
    async def run_with(name):
        with faked(name):
            return (await podwall_sandbox.run(alone(model), 0)).output

    assert await asyncio.gather(run_with("one"), run_with("two")) == ["one", "two"]
    assert podwall_sandbox.run_sync(alone(model), 0).output == "real"


async def test_whoever_wakes_a_run_adds_variables(podwall_sandbox):
    @pipeline
    def later(n: Ref[int]) -> Ref[str]:
        return model(wait_for("go", int))

    run = await podwall_sandbox.run(later, 0)
    with faked("fake"):
        await podwall_sandbox.signal(run.id, "go", 1)
    assert (await podwall_sandbox.wait(run.id)).output == "fake"


async def test_variables_reach_checkpoints_and_subscribers():
    seen = []

    def checkpoint(proposal, case):
        seen.append(MODEL.get())

    @stage
    def subscriber(case: triage.Case) -> None:
        seen.append(MODEL.get())

    pod = triage.pod_of(triage.member("a"), checkpoint=checkpoint)
    async with Sandbox(serve=[Choreography("desk", stages=[subscriber])]) as sandbox:
        with faked("fake"):
            await sandbox.run(triage.pipeline_of(pod), triage.CASE)
            await sandbox.publish(triage.CASE)
        await sandbox.idle()
    assert seen == ["fake", "fake"]


def test_a_stages_traceback_is_logged_with_secrets_masked(podwall_sandbox, caplog, monkeypatch):
    monkeypatch.setenv("BANK_TOKEN", secret := "0123456789abcdef")

    @stage
    def look_up(n: int) -> int:
        return {}[secret]

    podwall_sandbox.run_sync(alone(look_up), 0, id="r")
    [logged] = caplog.messages
    assert logged.startswith("Stage 'look_up' raised in attempt 1 of run 'r':\nTraceback")
    assert "return {}[secret]" in logged
    assert logged.endswith("KeyError: '***'")


def test_failures_on_purpose_are_no_warnings(podwall_sandbox, caplog):
    @stage(retry=Retry(2))
    def decline(n: int) -> int:
        raise Fatal("declined")

    podwall_sandbox.fail(decline, times=1)
    assert podwall_sandbox.run_sync(alone(decline), 0).error.message == "declined"
    assert caplog.messages == []


def test_call_runs_one_stage_with_its_context_and_its_retries(podwall_sandbox):
    podwall_sandbox.provide(RATES, {"EUR": 2, "USD": 3})
    assert podwall_sandbox.call(convert, 5) == "10 in attempt 1"
    podwall_sandbox.fail(convert, times=1)
    assert podwall_sandbox.call(convert, 5, "USD") == "15 in attempt 2"
    assert podwall_sandbox.call(convert.or_skip(), 5, "GBP") is None
    with pytest.raises(KeyError, match="GBP") as raised:
        podwall_sandbox.call(convert, 5, "GBP")
    assert raised.traceback[-1].name == "convert"
    with pytest.raises(ContractError, match="valid integer"):
        podwall_sandbox.call(convert, "five")
    with pytest.raises(InputError, match="takes amount, currency, and call was given 0"):
        podwall_sandbox.call(convert)


async def test_acall_is_for_a_sandbox_on_the_tests_own_loop():
    @stage
    async def key() -> str:
        return context().key

    async with Sandbox() as sandbox:
        assert await sandbox.acall(key) != await sandbox.acall(key)


@pytest.mark.parametrize("upgrade", [sys.exit, lambda old: object()])
def test_a_broken_upgrade_is_a_refusal(upgrade):
    @contract("Case", version=2, upgrade=upgrade)
    class Case(triage.Case):
        pass

    with pytest.raises(ContractError, match=r"the upgrade.* raised"):
        Contract.of(Case).read(b"{}", {})


@pytest.mark.servers
@pytest.mark.parametrize("in_subtask", [False, True])
@pytest.mark.parametrize(
    ("handler", "ending"),
    [(signal.default_int_handler, KeyboardInterrupt), (lambda *_: sys.exit(), SystemExit)],
)
def test_a_real_signal_that_lands_in_a_stage_ends_the_program(handler, ending, in_subtask):
    async def press():
        signal.raise_signal(signal.SIGINT)

    @stage
    async def busy(n: int) -> None:
        await (asyncio.create_task(press()) if in_subtask else press())

    async def main():
        signal.signal(signal.SIGINT, handler)
        async with Runtime(":memory:", engine="local", drain=0) as runtime:
            await runtime.run(alone(busy), 0)

    before = signal.getsignal(signal.SIGINT)
    try:
        with pytest.raises(ending):
            asyncio.run(main())
    finally:
        signal.signal(signal.SIGINT, before)


def test_the_users_own_tasks_and_task_factory_work_as_without_us():
    made, running, factories = [], asyncio.Event(), []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def subtask(n):
        if n:
            running.set()
            await asyncio.sleep(60)

    @stage
    async def parent(n: int) -> None:
        await asyncio.create_task(subtask(n))

    async def own():
        await running.wait()
        sys.exit(7)

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(factory)
        async with Runtime(":memory:", engine="local", drain=0) as runtime:
            await runtime.run(alone(parent), 0)
            factories.append(loop.get_task_factory())
            await runtime.start(alone(parent), 1)
            await asyncio.gather(own(), return_exceptions=True)

    with pytest.raises(SystemExit, match="7"):
        asyncio.run(main())
    assert factories == [factory]
    assert {"subtask", "own"} <= set(made)
