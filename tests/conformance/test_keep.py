"""`resolve(keep=True)`: a saga is undone around an effect that stands."""

import asyncio

import pytest

from podwall import (
    CallError,
    ConflictError,
    Failure,
    Ref,
    each,
    orchestrator,
    pipeline,
    recover,
    stage,
    wait_for,
)
from podwall.define.pipeline import program_of
from podwall.investigate.fork import Fork
from podwall.investigate.why import why
from podwall.ledger import history
from tests.conformance.effects import effect, error_of, refuse
from tests.conformance.site import until
from tests.conformance.world import world

a, b, c = map(effect, "abc")
pay, send = (effect(name, irreversible=True) for name in ("pay", "send"))


@pipeline
def sale(n: Ref[int]) -> Ref[int]:
    return refuse(b(pay(a(n))))


async def keep(runtime, stage):
    await runtime.resolve("r", stage, keep=True, by="ann")
    return await runtime.wait("r")


def effects(site):
    found = site.read(lambda tx: why(tx, history.load(tx, "r")))["effects"]
    return {one["step"]: (one["state"], one["kept_by"]) for one in found}


UNDONE, KEPT = ("undone", None), ("kept", "ann")


async def test_a_failed_run_is_undone_around_the_effect(site, runtime):
    stuck = await runtime.run(sale, 0, id="r")
    assert "podwall resolve r pay --keep" in stuck.error.message
    assert error_of(await keep(runtime, "pay")) == ("failed", "refuse", "exception")
    assert site.world.notes() == ["a 0", "pay 1", "b 2", "refuse 1", "undo b 3", "undo a 1"]
    assert effects(site) == {"a": UNDONE, "pay": KEPT, "b": UNDONE}
    assert ["is stuck" in page.text for page in await runtime.inbox()] == [False]


async def test_a_cancelled_run_is_undone_once_each_landed_stage_is_resolved(site, runtime):
    @pipeline
    def waits(n: Ref[int]) -> Ref[int]:
        return b.after(send(pay(a(n))))(wait_for("go", int))

    await runtime.run(waits, 0, id="r")
    await runtime.cancel("r")
    assert error_of(await keep(runtime, "pay")) == ("stuck", "send", "in_doubt")
    assert site.world.notes("undo") == []
    await runtime.resolve("r", "send", undone=True)
    assert (await runtime.wait("r")).status == "cancelled"
    assert effects(site) == {"a": UNDONE, "pay": KEPT, "send": ("undone_by_hand", None)}


async def test_an_effect_in_doubt_needs_its_result_first(site, runtime):
    site.world.set("fail pay")
    await runtime.run(sale, 0, id="r")
    await runtime.cancel("r")
    with pytest.raises(ConflictError, match=r"say so first: podwall .*r pay --result JSON"):
        await keep(runtime, "pay")
    await runtime.resolve("r", "pay", result=2)
    await runtime.wait("r")
    assert (await keep(runtime, "pay")).status == "cancelled"
    assert site.world.notes() == ["a 0", "pay 1", "undo a 1"]


async def test_an_effect_whose_compensation_gave_up_is_kept_too(site, runtime):
    site.world.set("fail undo b")
    await runtime.run(sale, 0, id="r")
    stuck = await keep(runtime, "pay")
    assert error_of(stuck) == ("stuck", "b", "compensation")
    assert "podwall resolve r b --keep" in stuck.error.message
    assert (await keep(runtime, "b")).status == "failed"
    assert site.world.notes("undo") == ["undo b 3", "undo a 1"]
    assert effects(site) == {"a": UNDONE, "pay": KEPT, "b": KEPT}


async def test_no_fallback_serves_beside_a_kept_effect(site, runtime):
    @pipeline
    def either(n: Ref[int]) -> Ref[int]:
        return b.or_use(c)(pay(n))

    site.world.set("fail b")
    site.world.set("fail undo b")
    assert "--keep" not in (await runtime.run(either, 0, id="r")).error.message
    with pytest.raises(ConflictError, match="its fallback would make it again"):
        await keep(runtime, "b")
    await runtime.cancel("r")
    await keep(runtime, "b")
    with pytest.raises(ConflictError, match="a fallback would repeat the kept effect of 'b'"):
        await runtime.retry("r")
    assert (await keep(runtime, "pay")).status == "cancelled"
    assert site.world.notes("c") == []


async def test_the_name_of_a_stage_keeps_all_its_steps(site, runtime):
    @stage
    def count(sent: list[int]) -> int:
        return len(sent)

    @pipeline
    def mailing(numbers: Ref[list[int]]) -> Ref[int]:
        return refuse(a(count(each(numbers, send))))

    await runtime.run(mailing, [1, 2, 3], id="r")
    with pytest.raises(ConflictError, match="name one of those"):
        await runtime.resolve("r", "send", undone=True)
    await runtime.resolve("r", "send[1]", undone=True)
    assert (await keep(runtime, "send")).status == "failed"
    by_hand = ("undone_by_hand", None)
    assert effects(site) == {"send[0]": KEPT, "send[1]": by_hand, "send[2]": KEPT, "a": UNDONE}


async def test_a_recover_goes_on_and_a_later_failure_does_not_ask_again(site, runtime):
    @stage
    def instead(failure: Failure) -> int:
        return 10

    @pipeline
    def careful(n: Ref[int]) -> Ref[int]:
        return refuse(c(recover(lambda: sale(n), otherwise=instead)))

    await runtime.run(careful, 0, id="r")
    assert (await keep(runtime, "sale.pay")).status == "failed"
    assert site.world.notes()[4:] == ["undo b 3", "undo a 1", "c 10", "refuse 1", "undo c 11"]


def pipeline_of(function):
    @pipeline
    def planned(n: Ref[int]) -> Ref[int]:
        return function(n)

    return planned


async def test_an_orchestrators_other_calls_are_undone(site, runtime):
    @orchestrator(uses=[a, send], at_most=5)
    async def plan(n: int) -> int:
        await a.call(await send.call(await send.call(await a.call(n))))
        raise ValueError("no plan")

    assert (await runtime.run(pipeline_of(plan), 0, id="r")).status == "stuck"
    assert error_of(await keep(runtime, "send")) == ("failed", "plan", "exception")
    assert site.world.notes() == ["a 0", "send 1", "send 2", "a 3", "undo a 4", "undo a 1"]
    assert effects(site) == {"a[0]": UNDONE, "send[1]": KEPT, "send[2]": KEPT, "a[3]": UNDONE}


@pipeline
def paid(n: Ref[int]) -> Ref[int]:
    return b(pay(a(n)))


async def test_a_call_with_a_kept_effect_may_have_happened_also_in_a_fork(site, runtime):
    @orchestrator(uses=[paid], at_most=1)
    async def plan(n: int) -> int:
        try:
            return await paid.call(n)
        except CallError as error:
            return 100 if error.may_have_happened else -100

    @pipeline
    def planned(n: Ref[int]) -> Ref[int]:
        return c(plan(n))

    site.world.set("fail b")
    await runtime.run(planned, 0, id="r")
    assert (await keep(runtime, "paid.pay")).output == 101
    again = await Fork("r", program_of(planned), ["plan"]).start(runtime, "ann")
    fates = {one["step"]: one["fate"] for one in again["effects"]}
    assert (again["started"], fates["paid.pay[0]"]) == (False, "repeated")
    fork = await Fork("r", program_of(planned), ["c"]).start(runtime, "ann", despite_risks=True)
    assert (await runtime.wait(fork["id"])).output == 101
    assert site.world.notes("pay") == ["pay 1"]


async def test_a_retry_never_makes_a_call_with_a_kept_effect_again(site, runtime):
    @orchestrator(uses=[send, paid], at_most=2)
    async def plan(n: int) -> int:
        return await paid.call(await send.call(n))

    site.world.set("fail b")
    await runtime.run(pipeline_of(plan), 0, id="r")
    stuck = await keep(runtime, "paid.pay")
    assert stuck.error.stage == "send" and "podwall retry" not in stuck.error.message
    with pytest.raises(ConflictError, match=r"would repeat the kept effect of 'paid.pay\[1\]'"):
        await runtime.retry("r")
    assert error_of(await keep(runtime, "send")) == ("failed", "paid.b", "exception")


async def test_no_step_of_a_stage_is_kept_if_one_is_in_doubt(site, runtime):
    @stage(irreversible=True)
    async def wire(n: int) -> int:
        if n == 0:
            raise ConnectionError("no reply")
        await world().wait_until("go")
        return n

    @pipeline
    def wired(n: Ref[int]) -> Ref[int]:
        return refuse(wire(n))

    @orchestrator(uses=[wired], at_most=2)
    async def plan(n: int) -> int:
        return sum(await asyncio.gather(wired.call(0), wired.call(1)))

    await runtime.start(pipeline_of(plan), 0, id="r")
    await until(lambda: site.events("r", "attempt_failed"))
    site.world.set("go")
    await until(lambda: len(site.history("r").state.blockers) == 2)
    with pytest.raises(ConflictError, match=r"cannot keep the effect of 'wired.wire\[0\]'"):
        await keep(runtime, "wired.wire")
    assert site.events("r", "resolved") == []
    await keep(runtime, "wired.wire[1]")
    assert effects(site) == {"wired.wire[0]": ("in_doubt", None), "wired.wire[1]": KEPT}
