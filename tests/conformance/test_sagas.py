"""Undoing a run that fails or is cancelled, and stopping where that cannot be done."""

import asyncio

import pytest

from podwall import (
    ConflictError,
    ContractError,
    Fatal,
    Ref,
    Resource,
    Retry,
    context,
    pipeline,
    stage,
)
from podwall.work.calls import attempt
from tests.conformance.effects import at_service, effect, error_of, refuse, total
from tests.conformance.site import until
from tests.conformance.world import world

a, b, c = map(effect, "abc")
pay = effect("pay", irreversible=True)


@pipeline(owner="oncall")
def three(n: Ref[int]) -> Ref[int]:
    return c(b(a(n)))


@pipeline(owner="oncall")
def paying(n: Ref[int]) -> Ref[int]:
    return c(pay(a(n)))


async def test_every_started_stage_is_undone_the_latest_first(site, runtime):
    site.world.set("fail b")
    assert error_of(await runtime.run(three, 0)) == ("failed", "b", "exception")
    assert site.world.notes() == ["a 0", "b 1", "undo b None", "undo a 1"]


async def test_siblings_have_ended_before_any_compensation_starts(site, runtime):
    def undo(_: int | None) -> None:
        world().note(f"undo {context().stage}")

    @stage(compensate=undo)
    async def waits(n: int) -> int:
        world().note("started")
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            world().note("ended waits")
            tasks.append(asyncio.current_task())
        return n

    @stage(compensate=undo)
    def blocks(n: int) -> int:
        world().note("started")
        world().block_until("go")
        world().note("ended blocks")
        return n

    @stage
    async def breaks(n: int) -> int:
        await until(lambda: len(world().notes("started")) == 2)
        raise Fatal("broke")

    @pipeline
    def fan(n: Ref[int]) -> Ref[int]:
        return total(total(waits(n), blocks(n)), breaks(n))

    tasks = []
    run = await runtime.start(fan, 0)
    await until(lambda: site.events(run.id, "interrupted"))
    site.world.set("go")
    assert error_of(await runtime.wait(run.id)) == ("failed", "breaks", "exception")
    assert site.world.notes()[2:] == ["ended waits", "ended blocks", "undo blocks", "undo waits"]
    assert [task.done() for task in tasks] == [True]


async def test_a_cancelled_run_is_undone_in_reverse_across_a_kill(site, runtime):
    site.world.set("hold c")
    site.world.set("kill undo a")
    first = site.spawn(three, start={"r": 0})
    await site.noted("c ")
    await runtime.cancel("r", by="ops")
    await first.killed()
    async with site.runtime(three) as second:
        run = await second.wait("r")
    assert (run.status, run.error) == ("cancelled", None)
    assert site.world.notes("undo") == ["undo c None", "undo b 2", "undo a 1", "undo a 1"]
    entries = site.history("r").entries
    assert [entry.actor for entry in entries if entry.event.kind == "cancel_requested"] == ["ops"]
    with pytest.raises(ConflictError, match="already ended"):
        await runtime.cancel("r")


def late(**options):
    def undo(result: int | None) -> None:
        world().note(f"undo {result}")

    @stage(timeout=0.05, compensate=undo, **options)
    def lands_late(n: int) -> int:
        world().note("call")
        world().block_until("go")
        world().note("landed")
        return n

    @pipeline(owner="oncall")
    def slow(n: Ref[int]) -> Ref[int]:
        return lands_late(n)

    return slow


async def test_an_effect_that_lands_after_its_timeout_is_undone_after_it_lands(
    site, runtime, monkeypatch
):
    monkeypatch.setattr(attempt, "OVERRUN_GRACE", 0.1)
    run = await runtime.run(late(), 0)
    assert error_of(run) == ("stuck", "lands_late", "timeout")
    assert site.world.notes() == ["call"]
    site.world.set("go")
    run = await runtime.wait(run.id, ended=True)
    assert error_of(run) == ("failed", "lands_late", "timeout")
    assert site.world.notes() == ["call", "landed", "undo None"]


async def test_a_retry_never_overlaps_an_attempt_that_may_have_an_effect(
    site, runtime, monkeypatch
):
    monkeypatch.setattr(attempt, "OVERRUN_GRACE", 0.1)
    run = await runtime.run(late(retry=Retry(2, delay=0)), 0)
    site.world.set("go")
    await runtime.wait(run.id, ended=True)
    assert site.world.notes()[:4] == ["call", "landed", "call", "landed"]


async def test_a_charge_and_its_refund_both_pass_a_service_that_drops_repeated_keys(site, runtime):
    def refund(_: int | None) -> None:
        at_service("refund", context().undo_key)
        world().note(f"of {context().key}")

    @stage(compensate=refund)
    def charge(n: int) -> int:
        at_service("charge", context().key)
        return n

    @pipeline
    def order(n: Ref[int]) -> Ref[int]:
        return refuse(charge(n))

    await runtime.run(order, 0)
    charged, refunded = (note.split() for note in site.world.notes("service"))
    assert (charged[1], refunded[1]) == ("charge", "refund")
    assert site.world.notes("of") == [f"of {charged[2]}"]


@pytest.mark.parametrize("mend", ["retry", "by hand"])
async def test_a_compensation_that_keeps_failing_waits_for_an_operator(site, runtime, mend):
    site.world.set("fail c")
    site.world.set("fail undo b")
    run = await runtime.run(three, 0)
    assert error_of(run) == ("stuck", "b", "compensation")
    assert not site.world.notes("undo a")
    [page] = await runtime.inbox("oncall")
    assert f"podwall retry {run.id}" in page.text
    if mend == "retry":
        site.world.clear("fail undo b")
        await runtime.retry(run.id)
    else:
        await runtime.resolve(run.id, "b", undone=True)
    assert error_of(await runtime.wait(run.id)) == ("failed", "c", "exception")
    assert len(site.world.notes("undo b")) == (2 if mend == "retry" else 1)
    assert site.world.notes("undo a") == ["undo a 1"]
    [page] = await runtime.inbox("oncall")
    assert "c broke" in page.text


async def test_an_irreversible_payment_that_times_out_is_in_doubt_and_never_falls_back(
    site, runtime
):
    @pipeline(owner="oncall")
    def payout(n: Ref[int]) -> Ref[int]:
        return effect("wire", irreversible=True, timeout=0.05).or_use(pay)(a(n))

    site.world.set("hold wire")
    run = await runtime.run(payout, 0)
    assert error_of(run) == ("stuck", "wire", "in_doubt")
    with pytest.raises(ConflictError, match="cannot retry"):
        await runtime.retry(run.id)
    site.world.set("free wire")

    async def late_page():
        return [page for page in await runtime.inbox() if "returned a result: 2" in page.text]

    await until(late_page)
    with pytest.raises(ContractError):
        await runtime.resolve(run.id, "wire", result="two")
    await runtime.resolve(run.id, "wire", result=2)
    assert (await runtime.wait(run.id)).output == 2
    assert site.world.notes() == ["a 0", "wire 1"]


async def test_an_irreversible_stage_is_not_started_again_after_a_kill(site):
    site.world.set("kill pay")
    await site.spawn(paying, start={"r": 0}).killed()
    async with site.runtime(paying) as runtime:
        assert error_of(await runtime.wait("r")) == ("stuck", "pay", "in_doubt")
        assert not site.world.notes("undo")
        await runtime.resolve("r", "pay", not_done=True)
        assert (await runtime.wait("r")).status == "failed"
    assert site.world.notes("pay") + site.world.notes("undo") == ["pay 1", "undo a 1"]


async def test_fatal_from_an_irreversible_stage_means_not_done(site, runtime):
    @pipeline
    def declined(n: Ref[int]) -> Ref[int]:
        return stage(refuse.fn, name="card", irreversible=True)(a(n))

    assert error_of(await runtime.run(declined, 0)) == ("failed", "card", "exception")
    assert site.world.notes("undo") == ["undo a 1"]


async def test_a_run_that_fails_after_a_payment_is_stuck_and_can_be_carried_on(site, runtime):
    site.world.set("fail c")
    run = await runtime.run(paying, 0)
    assert error_of(run) == ("stuck", "pay", "in_doubt")
    site.world.clear("fail c")
    await runtime.retry(run.id)
    assert (await runtime.wait(run.id)).output == 3
    assert site.world.notes() == ["a 0", "pay 1", "c 2", "c 2"]
    assert await runtime.inbox() == []


async def test_cancelling_never_interrupts_an_irreversible_stage(site, runtime):
    site.world.set("hold pay")
    run = await runtime.start(paying, 0)
    await site.noted("pay")
    await runtime.cancel(run.id)
    site.world.set("free pay")
    assert error_of(await runtime.wait(run.id)) == ("stuck", "pay", "in_doubt")
    await runtime.resolve(run.id, "pay", undone=True)
    assert (await runtime.wait(run.id)).status == "cancelled"
    assert site.world.notes() == ["a 0", "pay 1", "undo a 1"]


async def test_a_resource_that_is_missed_after_a_payment_does_not_mean_not_done(site, runtime):
    @stage(irreversible=True)
    def wire(n: int) -> int:
        world().note("wire")
        return Resource[int]("audit log").get()

    @pipeline
    def payout(n: Ref[int]) -> Ref[int]:
        return wire.or_use(pay)(n)

    assert error_of(await runtime.run(payout, 0)) == ("stuck", "wire", "in_doubt")
    assert site.world.notes() == ["wire"]
