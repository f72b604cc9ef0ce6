"""The Sandbox and the live drill, on orchestrators."""

import asyncio
from uuid import uuid4

import pytest

from podwall import (
    CallError,
    Fatal,
    InputError,
    PodwallError,
    Ref,
    Resource,
    ask,
    context,
    orchestrator,
    pipeline,
    stage,
    wait_for,
)
from podwall.testing import DrillError, Sandbox, drill

HELD = Resource[dict]("held")


def release() -> None:
    HELD.get().pop(context().key, None)


@stage(compensate=release)
async def hold(n: int) -> int:
    HELD.get()[context().key] = n
    return n


@stage
def double(n: int) -> int:
    return 2 * n


@stage(irreversible=True)
def pay(n: int) -> int:
    return n


@pipeline
def approval(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", n, answer=int)


@pipeline
def bid() -> Ref[int]:
    return wait_for("bid", int)


@orchestrator(uses=[hold, double, approval, bid], at_most=10)
async def book(n: int) -> list[int]:
    """It has a gather, a caught failure, a cancelled call and a wait."""
    unanswered = asyncio.create_task(bid.call())
    held = await asyncio.gather(*(hold.call(n + i) for i in range(3)), return_exceptions=True)
    unanswered.cancel()
    held = [await double.call(0) if isinstance(one, CallError) else one for one in held]
    return [*held, await approval.call(n)]


@pipeline
def booking(n: Ref[int]) -> Ref[list[int]]:
    return book(n)


@pytest.fixture
def sandbox():
    with Sandbox(resources={HELD: {}}) as sandbox:
        sandbox.reply("desk", 9)
        yield sandbox


@pytest.mark.parametrize(("name", "held"), [(hold, [0, 0, 0]), ("hold[2]", [1, 0, 3])])
def test_a_fault_strikes_a_called_stage_or_one_call(sandbox, name, held):
    sandbox.fail(name, after=True)
    assert sandbox.run_sync(booking, 1).output == [*held, 9]


def test_an_override_replaces_a_called_stage_or_one_call(sandbox):
    async def seven(n):
        return 7

    sandbox.override("hold[1]", lambda n: -n)
    sandbox.fail("hold[3]")
    sandbox.override("double[4]", seven)
    assert sandbox.call(book, 1) == [-1, 2, 7, 9]
    sandbox.override(hold, lambda n: 10 * n)
    assert sandbox.call(book, 1) == [-1, 20, 7, 9]


def test_an_orchestrator_is_overridden_and_each_wait_gets_its_own_reply(sandbox):
    async def bids(n: int) -> list[int]:
        return [await bid.call(), await bid.call(), await approval.call(n)]

    for fake in (bids, orchestrator(uses=[bid, approval], at_most=3)(bids)):
        sandbox.reply("bid", 1, 2)
        sandbox.override(book, fake)
        assert sandbox.run_sync(booking, 1).output == [1, 2, 9]


@pytest.mark.parametrize("name", [book, "book"])
def test_a_fault_at_the_orchestrator_itself_is_refused(name):
    with pytest.raises(InputError, match="Aim it at a stage that it calls"), Sandbox() as sandbox:
        sandbox.crash(name)
        sandbox.run_sync(booking, 1)


def test_an_override_of_a_step_that_nothing_has_is_refused():
    refused = pytest.raises(InputError, match=r"They have .*hold, hold\[N]")
    with refused, Sandbox(overrides={"hlod[1]": abs}) as sandbox:
        sandbox.run_sync(booking, 1)


def test_call_raises_what_failed_the_orchestrator_and_not_what_it_caught(sandbox):
    @orchestrator(uses=[double], at_most=1)
    async def gives_up(n: int) -> int:
        try:
            return await double.call(n)
        except CallError:
            raise Fatal("No luck.") from None

    sandbox.fail(double)
    with pytest.raises(PodwallError, match=r"failed at 'gives_up'.*No luck"):
        sandbox.call(gives_up, 1)


def test_a_function_that_does_not_repeat_its_calls_is_found(sandbox):
    @orchestrator(uses=[double], at_most=1)
    async def by_chance() -> int:
        return await double.call(uuid4().int % 10**12)

    with pytest.raises(PodwallError, match="does not repeat call 0"):
        sandbox.call(by_chance)


def arrange(sandbox):
    sandbox.reply("desk", 9)
    return sandbox.provide(HELD, {})


def holds_what_it_reports(held, run):
    assert sorted(held.values()) == [n for n in (run.output or [])[:3] if n]


@pytest.mark.servers
def test_the_drill_strikes_every_call_and_what_follows_a_caught_failure():
    report = drill(booking, 1, arrange=arrange, invariant=holds_what_it_reports)
    ended = {trial.faults: trial.run.status for trial in report.trials}
    assert [ended[f"hold[{i}] fails after its effect",] for i in (1, 2, 3)] == ["completed"] * 3
    assert {end for faults, end in ended.items() if "double[4] fails" in faults} == {"failed"}
    assert any("approval" in fault for faults in ended for fault in faults)
    assert report.unreached == []


@pytest.mark.servers
def test_the_drill_finds_an_effect_that_a_caught_failure_leaves():
    def careless(n):
        HELD.get()["mine"] = n
        return n

    def arrange_careless(sandbox):
        sandbox.override("hold[2]", careless)
        return arrange(sandbox)

    with pytest.raises(DrillError) as raised:
        drill(booking, 1, arrange=arrange_careless, invariant=holds_what_it_reports)
    assert ("hold[2] fails after its effect",) in [t.faults for t in raised.value.report.broken]


@pytest.mark.servers
def test_the_drill_strikes_a_cancelled_call_and_retries_an_uncaught_one():
    @pipeline
    def offer(n: Ref[int]) -> Ref[int]:
        return wait_for("taken", int, after=hold(n))

    @orchestrator(uses=[offer, approval, pay, hold], at_most=4)
    async def settle(n: int) -> int:
        loser = asyncio.create_task(offer.call(n))
        approved = await approval.call(n)
        loser.cancel()
        return await hold.call(await pay.call(approved))

    @pipeline
    def settling(n: Ref[int]) -> Ref[int]:
        return settle(n)

    def only_the_winner_holds(held, run):
        assert list(held.values()) == [9] * (run.status == "completed")

    report = drill(settling, 1, arrange=arrange, invariant=only_the_winner_holds)
    ended = {trial.faults: trial.run.status for trial in report.trials}
    assert ended["hold[3] fails after its effect",] == "completed"
    assert ended["the compensation of offer.hold[1] fails",] == "completed"
    assert not any(".1]" in fault for faults in ended for fault in faults)
