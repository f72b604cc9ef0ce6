"""Orchestrators: plain code that picks its steps as it goes."""

import asyncio
import gc
import os
import signal
import weakref
from uuid import uuid4

import pytest
from pydantic import BaseModel

from podwall import (
    CallError,
    Fatal,
    Ref,
    Retry,
    ask,
    context,
    contract,
    each,
    orchestrator,
    pipeline,
    recover,
    stage,
    wait_for,
)
from podwall.ledger import journal, runs
from podwall.ledger.analysis import RunAnalysis
from podwall.work.orchestrators.execution import Execution
from tests.conformance.effects import at_service, bystander, effect, error_of, refuse
from tests.conformance.site import until
from tests.conformance.test_crashes import die_at_a_write, moments_to_die
from tests.conformance.world import World, world

a, b, c = map(effect, "abc")
pay = effect("pay", irreversible=True)


@pipeline
def approval(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", n, answer=int)


def around(fn, *uses, at_most=20):
    """A pipeline of one orchestrator, which may call `uses`."""
    made = orchestrator(uses=list(uses), at_most=at_most, name="plan")(fn)

    @pipeline
    def planned(n: Ref[int]) -> Ref[int]:
        return made(n)

    return planned


async def answer(runtime, value):
    [question] = [item for item in await runtime.inbox() if item.kind == "question"]
    await runtime.answer(question.id, value)
    return await runtime.wait(question.run)


async def test_a_call_starts_as_soon_as_it_is_made_and_waits_for_no_other(site, runtime):
    async def plan(n: int) -> int:
        slow = asyncio.create_task(a.call(n))
        quick = await c.call(await b.call(10))
        return quick + await slow

    site.world.set("hold a")
    await runtime.start(around(plan, a, b, c), 0, id="r")
    await until(lambda: len(site.events("r", "sealed")) == 2)
    await until(lambda: site.events("r", "suspended")[-1].received == 2)
    site.world.set("free a")
    assert (await runtime.wait("r")).output == 13
    versions = site.history("r").versions
    parents = {v.stage: {versions[parent].stage for parent in v.parents} for v in versions[1:]}
    assert parents == {"a": {"input"}, "b": {"input"}, "c": {"b"}, "plan": {"c", "a"}}


async def test_equal_calls_are_two_steps_with_keys_of_their_own(runtime):
    @stage
    async def key_of(n: int, label: str = "key") -> str:
        return f"{label} {context().key}"

    async def plan(n: int) -> int:
        keys = [*await asyncio.gather(key_of.call(n), key_of.call(n)), await key_of.call(n)]
        return len({key for key in keys if key.startswith("key ")})

    assert (await runtime.run(around(plan, key_of), 0)).output == 3


async def test_an_uncaught_failure_names_its_stage_and_every_call_is_undone(site, runtime):
    async def plan(n: int) -> int:
        return await refuse.call(await b.call(await a.call(n)))

    run = await runtime.run(around(plan, a, b, refuse), 0)
    assert (*error_of(run), run.error.message) == ("failed", "refuse", "exception", "refused")
    assert site.world.notes("undo") == ["undo b 2", "undo a 1"]


async def test_a_caught_failure_is_compensated_first_and_undoes_no_sibling(site, runtime):
    @pipeline
    def both(n: Ref[int]) -> Ref[int]:
        return refuse(b(n))

    @stage
    async def flaky(n: int) -> int:
        raise OSError("down")

    async def plan(n: int) -> int:
        calls = (a.call(n), both.call(5), flaky.call(n))
        done, *errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [(e.failure.stage, e.may_have_happened) for e in errors] == [
            ("both.refuse", False),
            ("flaky", True),
        ]
        return await c.call(done)

    assert (await runtime.run(around(plan, a, both, flaky, c), 0)).output == 2
    assert site.world.notes("undo") == ["undo b 6"]
    assert site.world.notes()[-1] == "c 1"


async def test_a_call_that_loses_a_race_is_stopped_and_undone_before_the_run_ends(site, runtime):
    @stage
    async def after_a(n: int) -> int:
        await until(lambda: world().notes("a "))
        return n

    async def plan(n: int) -> int:
        racers = [asyncio.create_task(racer.call(n)) for racer in (a, after_a)]
        [winner], _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        return await b.call(winner.result())

    site.world.set("hold a")
    assert (await runtime.run(around(plan, a, after_a, b), 7)).output == 8
    assert site.world.notes("undo") == ["undo a None"]


async def test_a_call_that_is_left_open_is_undone_even_if_it_has_sealed(site):
    @pipeline
    def bid(n: Ref[int]) -> Ref[int]:
        return ask("desk", "Take it?", a(n), answer=int, timeout=600, default=0)

    async def plan(n: int) -> int:
        bids = {asyncio.create_task(bid.call(n)): n for n in (10, 20)}
        [winner], _ = await asyncio.wait(bids, return_when=asyncio.FIRST_COMPLETED)
        return bids[winner]

    planned = around(plan, bid)
    async with site.runtime() as runtime:
        await runtime.run(planned, 0, id="r")
    site.clock.skip(600)  # so both time out in one commit, before the function runs again
    async with site.runtime(planned) as runtime:
        loser = 30 - (await runtime.wait("r", ended=True)).output
    assert len(site.history("r").state.steps["plan"].construct.results) == 2
    assert site.world.notes("undo") == [f"undo a {loser + 1}"]


async def test_an_irreversible_call_that_is_left_open_goes_on_and_stays(site, runtime):
    @stage
    async def after_pay(n: int) -> int:
        await until(lambda: world().notes("pay"))
        return n

    @pipeline
    def paying(n: Ref[int]) -> Ref[int]:
        return b(pay(a(n)))

    async def plan(n: int) -> int:
        payment = asyncio.create_task(paying.call(n))
        await after_pay.call(n)
        payment.cancel()
        return 99

    site.world.set("hold pay")
    await runtime.start(around(plan, paying, after_pay), 0, id="r")
    await until(lambda: site.events("r", "call_cancelled"))
    assert (await runtime.get("r")).status == "running"
    site.world.set("free pay")
    assert (await runtime.wait("r")).output == 99
    assert site.world.notes() == ["a 0", "pay 1", "b 2"]


async def test_doubt_cannot_be_caught(site, runtime):
    async def plan(n: int) -> int:
        try:
            return await pay.call(n)
        except CallError as error:
            return -1 - error.may_have_happened

    site.world.set("fail pay")
    assert error_of(await runtime.run(around(plan, pay), 0, id="r")) == ("stuck", "pay", "in_doubt")
    await runtime.resolve("r", "pay", not_done=True)
    assert (await runtime.wait("r")).output == -1


@pytest.mark.parametrize("is_undone", [False, True])
async def test_a_retry_makes_the_uncaught_call_again(site, runtime, is_undone):
    def last(n: int) -> int:
        world().note(f"last {context().key}")
        if not world().has("fixed"):
            raise OSError("down")
        return n

    last = stage(last, compensate=lambda: None) if is_undone else stage(last)

    async def plan(n: int) -> int:
        paid = await pay.call(n)
        async with asyncio.TaskGroup() as group:
            task = group.create_task(last.call(paid))
        return task.result()

    assert (await runtime.run(around(plan, pay, last), 0, id="r")).status == "stuck"
    site.world.set("fixed")
    await runtime.retry("r")
    assert (await runtime.wait("r")).output == 1
    first, second = site.world.notes("last")
    assert (first != second) == is_undone, "only a key that was undone is spent"
    assert site.world.notes("pay") == ["pay 0"]


async def test_its_bound_cannot_be_caught(site, runtime):
    async def plan(n: int) -> int:
        while True:
            try:
                n = await a.call(n)
            except BaseException:
                continue

    run = await runtime.run(around(plan, a, at_most=2), 0)
    assert error_of(run) == ("failed", "plan", "limit")
    assert site.world.notes() == ["a 0", "a 1", "undo a 2", "undo a 1"]


def test_a_function_that_swallows_every_cancellation_is_not_resumed_by_the_collector():
    raised = []

    async def plan(n: int) -> int:
        while not raised:
            try:
                n = await a.call(n)
            except asyncio.CancelledError:
                continue
            except BaseException as error:
                raised.append(error)
        return n

    execution = Execution(orchestrator(uses=[a], at_most=1)(plan)._function, 1, "r", "plan")
    execution.start([0], None)
    execution.close()
    del execution
    gc.collect()
    assert raised == []


async def test_a_parked_run_lets_siblings_end_and_its_finally_makes_no_call(site):
    async def plan(n: int) -> int:
        try:
            return sum(await asyncio.gather(approval.call(n), a.call(n)))
        finally:
            await b.call(100)

    planned = around(plan, approval, a, b)
    async with site.runtime() as runtime:
        assert (await runtime.run(planned, 0, id="r")).status == "waiting"
        await runtime.run(bystander, 0)
    assert site.world.notes() == ["a 0"]
    assert site.read(lambda tx: runs.get(tx, "r")).worker is None
    async with site.runtime(planned) as runtime:
        assert (await answer(runtime, 5)).output == 6
    assert site.world.notes() == ["a 0", "b 100"]


@stage(retry=Retry(2, delay=3600))
async def patient(n: int) -> int:
    if context().attempt == 1:
        raise OSError("down")
    return n


@pytest.mark.parametrize("waits", [approval, patient], ids=["question", "backoff"])
async def test_a_parked_function_is_dropped_from_memory(site, monkeypatch, waits):
    class Notes:
        pass

    alive = weakref.WeakSet()

    async def plan(n: int) -> int:
        alive.add(_notes := Notes())
        return await waits.call(await a.call(n))

    async def is_dropped():
        await runtime.run(bystander, 0)  # which takes its place among the recent runs
        gc.collect()
        return not alive

    monkeypatch.setattr(journal, "_RECENT_RUNS", 1)
    # Or else a run that is wrongly kept would be dropped after a while, as one that has moved on.
    monkeypatch.setattr("podwall.engines.temporal.transactions.RECHECK", 3600)
    async with site.runtime() as runtime:
        await runtime.start(around(plan, a, waits), 0, id="r")
        await until(lambda: len(site.events("r", "call_made")) == 2)
        await until(is_dropped)
        assert not site.history("r").state.ended


async def test_a_function_stays_alive_between_calls(site, runtime):
    starts = []

    async def plan(n: int) -> int:
        starts.append(n)
        return await c.call(await b.call(await a.call(n)))

    assert (await runtime.run(around(plan, a, b, c), 0)).output == 3
    assert starts == [0]


@orchestrator(uses=[a], at_most=4)
async def two_and_two(n: int) -> int:
    n = await a.call(await a.call(n))
    return sum(await asyncio.gather(a.call(n), a.call(n)))


@pipeline
def mixed(n: Ref[int]) -> Ref[int]:
    return two_and_two(n)


@pytest.mark.parametrize("site", ["local"], indirect=True)
async def test_a_living_function_s_next_call_is_one_event(site, runtime):
    assert (await runtime.run(mixed, 0, id="r")).output == 6
    own = [one.kind async for one in runtime.events("r") if one.stage == "two_and_two"]
    assert own[:8] == [
        *("attempt_started", "call_made", "suspended"),
        "call_made",
        *("attempt_started", "call_made", "call_made", "suspended"),
    ]
    attempts = RunAnalysis(site.history("r")).attempts["two_and_two"]
    assert [(len(one.reports), one.ending.received) for one in attempts[:3]] == [
        *((1, 0), (1, 1), (2, 2))
    ]


async def test_a_cancel_undoes_its_calls(site, runtime):
    async def plan(n: int) -> int:
        return await approval.call(await a.call(n))

    await runtime.run(around(plan, a, approval), 0, id="r")
    await runtime.cancel("r")
    assert (await runtime.wait("r", ended=True)).status == "cancelled"
    assert site.world.notes() == ["a 0", "undo a 1"]
    assert not await runtime.inbox()


async def test_each_of_its_waits_takes_a_signal_of_its_own(runtime):
    @pipeline
    def payment() -> Ref[int]:
        return wait_for("paid", int)

    async def plan(n: int) -> int:
        return await payment.call() + await payment.call()

    await runtime.run(around(plan, payment), 0, id="r")
    for amount in (1, 20):
        await runtime.signal("r", "paid", amount)
        run = await runtime.wait("r")
    assert run.output == 21


async def test_it_nests_in_and_around_other_constructs(site, runtime):
    @orchestrator(uses=[a, refuse], at_most=2)
    async def inner(n: int) -> int:
        done = await a.call(n)
        return await refuse.call(done) if n == 20 else done

    @pipeline
    def all_of(items: Ref[list[int]]) -> Ref[list[int]]:
        return each(items, lambda n: recover(lambda: inner(n), otherwise=lambda _: Ref.of(-1)))

    skippable = refuse.or_skip()

    async def plan(n: int) -> int:
        assert await skippable.call(n) is None
        return sum(await all_of.call([10, 20])) + await inner.call(30)

    assert (await runtime.run(around(plan, skippable, all_of, inner), 0)).output == 11 - 1 + 31
    assert site.world.notes("undo") == ["undo a 21"]


async def test_its_calls_share_the_runs_budget(runtime):
    @stage
    async def think(n: int) -> int:
        async with context().budget.reserve(3000):
            return n

    @orchestrator(uses=[think], at_most=3)
    async def plan(n: int) -> int:
        return sum([await think.call(n) for _ in range(3)])

    @pipeline(tokens=7000)
    def capped(n: Ref[int]) -> Ref[int]:
        return plan(n)

    assert error_of(await runtime.run(capped, 1)) == ("failed", "think", "limit")


@stage(compensate=lambda: world().note("undo send"))
def send(name: str) -> int:
    world().note(f"send {name}")
    return 0


async def test_a_function_that_does_not_repeat_itself_is_stuck_and_can_be_undone(site, runtime):
    async def plan(n: int) -> int:
        return await a.call(await approval.call(await send.call(str(uuid4()))))

    await runtime.run(around(plan, send, approval, a), 0, id="r")
    run = await answer(runtime, 1)
    assert error_of(run) == ("stuck", "plan", "incompatible")
    [sent] = site.world.notes()
    assert f'it was send("{sent.split()[1]}"), and now it is send("' in run.error.message
    await runtime.cancel("r")
    assert (await runtime.wait("r", ended=True)).status == "cancelled"
    assert site.world.notes() == [sent, "undo send"]


async def test_a_worker_whose_function_differs_leaves_the_run_to_one_that_fits(site):
    async def old(n: int) -> int:
        return await approval.call(await a.call(n))

    async def new(n: int) -> int:
        return await approval.call(await b.call(n))

    earlier, later = (around(fn, a, b, approval) for fn in (old, new))
    async with site.runtime() as runtime:
        await runtime.run(earlier, 0, id="r")
    async with site.runtime(later) as runtime:
        run = await answer(runtime, 5)
        assert "it was a(0), and now it is b(0)" in run.error.message
        async with site.runtime(earlier):
            assert (await runtime.wait("r", ended=True)).output == 5
    assert site.world.notes() == ["a 0"]


async def test_recorded_arguments_are_upgraded_before_they_are_compared(site):
    def release(version, upgrade=None, **fields):
        class Order(BaseModel):
            __annotations__ = dict.fromkeys(fields, int)

        Order = contract("Order", version=version, upgrade=upgrade)(Order)

        @stage
        def place(order: Order) -> int:
            world().note("place")
            return 1

        async def plan(n: int) -> int:
            return await approval.call(await place.call(Order(**fields)))

        return around(plan, place, approval)

    async with site.runtime() as runtime:
        await runtime.run(release(1, euros=2), 0, id="r")
    later = release(2, lambda old, _: {"cents": 100 * old["euros"]}, cents=200)
    async with site.runtime(later) as runtime:
        assert (await answer(runtime, 5)).output == 5
    assert site.world.notes() == ["place"]


def refund(charged: int | None) -> None:
    at_service("refund", context().undo_key)


@stage(compensate=refund, retry=Retry(1))
async def charge(n: int) -> int:
    world().note(f"call {context().run_id} {n}")
    at_service(f"charge {context().run_id}", context().key)
    if n == 13:
        raise Fatal("declined")
    return n + 1


@orchestrator(uses=[charge, approval], at_most=4)
async def shop(n: int) -> int:
    unanswered = asyncio.create_task(approval.call(n))
    first, declined = await asyncio.gather(charge.call(n), charge.call(13), return_exceptions=True)
    assert isinstance(declined, CallError)
    unanswered.cancel()
    return await charge.call(first)


@pipeline
def shopping(n: Ref[int]) -> Ref[int]:
    return shop(n)


@pytest.mark.timeout(900)
@pytest.mark.servers
async def test_a_kill_at_any_write_repeats_no_sealed_call_and_doubles_no_effect(site):
    def is_over(run_id):
        found = site.read(lambda tx: runs.find(tx, run_id))
        return found and found.status == "completed"

    def sealed_in(run_id):
        found = site.read(lambda tx: runs.find(tx, run_id))
        return {event.step for event in site.events(run_id, "sealed")} if found else set()

    seen = []
    for number, moment in enumerate(moments_to_die(seen, most=3)):
        run_id = f"r{number}"
        site.world.set(f"at {moment}")
        worker = site.spawn(shopping, start={run_id: 0}, prepare=die_at_a_write)
        await until(lambda w=worker, r=run_id: w.popen.poll() or is_over(r))
        worker.kill()
        site.world.clear(f"at {moment}")
        sealed, before = sealed_in(run_id), len(site.world.notes(f"call {run_id} "))
        async with site.runtime(shopping) as runtime:
            assert (await runtime.run(shopping, 0, id=run_id)).output == 2
            assert not await runtime.inbox(), "the cancelled call's question is closed"
        again = {note.split()[2] for note in site.world.notes(f"call {run_id} ")[before:]}
        steps = {"0": "charge[1]", "1": "charge[3]"}
        assert again - {"13"} == {n for n, step in steps.items() if step not in sealed}
        assert len(site.world.notes(f"service charge {run_id} ")) == 3
        assert len(site.world.notes("service refund")) == number + 1
        seen.append(len(sealed))
    assert set(seen) == {0, 1, 2, 3}


@orchestrator(uses=[a], at_most=1)
async def fragile(n: int) -> int:
    await a.call(n)
    os.kill(os.getpid(), signal.SIGKILL)
    return n


@pipeline
def dying(n: Ref[int]) -> Ref[int]:
    return fragile(n)


@pytest.mark.servers
@pytest.mark.parametrize("site", ["local"], indirect=True)
async def test_a_function_that_kills_its_worker_is_blamed_and_loses_no_result(site, runtime):
    for _ in range(1 + 5):  # the function was alive at the first, so that has no start on record
        await site.spawn(dying, start={"r": 0}).killed()
    site.spawn(dying)
    assert error_of(await runtime.wait("r")) == ("failed", "fragile", "crash")
    assert site.world.notes("a ") + site.world.notes("undo") == ["a 0", "undo a 1"]


@orchestrator(uses=[a], at_most=6)
async def unlucky(n: int) -> int:
    for _ in range(6):
        n = await a.call(n)
        World(os.environ["WORLD_FOLDER"]).die_once(f"died after {n}")
    return n


@pipeline
def often_dying(n: Ref[int]) -> Ref[int]:
    return unlucky(n)


@pytest.mark.servers
@pytest.mark.parametrize("site", ["local"], indirect=True)
async def test_its_count_of_crashes_restarts_at_each_sealed_call(site, runtime, monkeypatch):
    monkeypatch.setenv("WORLD_FOLDER", str(site.folder))
    for _ in range(6):
        await site.spawn(often_dying, start={"r": 0}).killed()
    site.spawn(often_dying)
    assert (await runtime.wait("r")).output == 6
    assert site.world.notes("a ") == [f"a {n}" for n in range(6)]
