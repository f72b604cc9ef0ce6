"""`saga=`: a dead letter closes its correlation, and what was done in it is undone."""

import asyncio

import pytest

from podwall import Choreography, ConflictError, Ref, ask, pipeline
from podwall.investigate import wording
from podwall.investigate.why import why
from podwall.ledger import history, prune
from podwall.ledger.database import Database
from tests.choreography.shop import (
    Charged,
    Order,
    Reserved,
    Shipped,
    calls,
    charge,
    dead,
    fates,
    hybrid,
    redeliver,
    reserve,
    ship,
    subscriber,
    trace,
)
from tests.conformance.site import until

UNDONE = ["undo ship 1", "undo charge 1", "undo reserve 1"]


def closure(site, correlation="o"):
    return next(iter(trace(site, correlation)["closed"]), {})


async def undo_is(site, status):
    await until(lambda: closure(site).get("undo_status") == status)


async def test_effects_are_undone_before_their_causes_under_their_own_keys(site):
    site.world.set("fail ship")
    async with site.runtime(hybrid) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await runtime.idle()
        assert calls(site, "undo") == UNDONE
        assert len(set(site.world.notes("key charge"))) == 1
        assert (await runtime.get(closure(site)["undo"])).status == "cancelled"
        with pytest.raises(ConflictError, match="is closed"):
            await redeliver(runtime, dead(site)[0]["id"])
        site.world.clear("fail ship")
        await runtime.publish(Charged(n=2), correlation="o")
        await runtime.publish(Charged(n=3), id="other")
        await runtime.idle()
    assert calls(site, "ship") == ["ship 1", "ship 3"]
    assert ("Charged", "refused") in fates(site, "o")


async def test_a_subscriber_outside_the_saga_cannot_set_it_off(site):
    site.world.set("fail audit")
    async with site.runtime(hybrid) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await runtime.idle()
    assert [letter["subscriber"] for letter in dead(site)] == ["shop.audit"]
    assert (calls(site, "undo"), calls(site, "ship"), closure(site)) == ([], ["ship 1"], {})


async def test_a_running_delivery_is_awaited_and_undone_and_a_waiting_one_is_called_off(site):
    @pipeline
    def approve(event: Ref[Reserved]) -> Ref[Shipped]:
        return ask("desk", "Well?", event, answer=Shipped)

    doomed = subscriber("doomed", Reserved, None, undo=False)
    for flag in ("hold charge", "hold doomed", "fail doomed"):
        site.world.set(flag)
    shop = Choreography("shop", saga=[reserve, charge, ship, doomed, approve])
    async with site.runtime(shop) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await site.noted("charge")
        await until(lambda: runtime.inbox("desk"))
        site.world.set("free doomed")
        assert not (await until(lambda: closure(site)))["settled"]
        assert calls(site, "undo") == []
        site.world.set("free charge")
        await undo_is(site, "cancelled")
        assert await runtime.inbox("desk") == []
    assert (calls(site, "undo"), calls(site, "ship")) == (UNDONE[1:], [])


async def test_two_dead_letters_undo_once(site):
    twins = [subscriber(name, Reserved, None, undo=False) for name in ("left", "right")]
    for flag in ("hold left", "hold right", "fail left", "fail right"):
        site.world.set(flag)
    async with site.runtime(Choreography("shop", saga=[reserve, *twins])) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await asyncio.gather(site.noted("left"), site.noted("right"))
        site.world.set("free left")
        site.world.set("free right")
        await runtime.idle()
    assert (len(dead(site)), calls(site, "undo")) == (2, ["undo reserve 1"])


async def test_a_failing_compensation_is_stuck_until_it_is_retried(site):
    site.world.set("fail ship")
    site.world.set("fail undo charge")
    async with site.runtime(hybrid) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await undo_is(site, "stuck")
        assert closure(site)["undo"] in [page.run for page in await runtime.inbox("oncall")]
        assert calls(site, "undo reserve") == []
        site.world.clear("fail undo charge")
        await runtime.retry(closure(site)["undo"])
        await undo_is(site, "cancelled")
    assert calls(site, "undo")[-2:] == UNDONE[1:]


async def test_an_irreversible_effect_stops_the_undoing_for_a_person(site):
    pay = subscriber("pay", Reserved, Charged, undo=False, irreversible=True)
    site.world.set("fail ship")
    async with site.runtime(Choreography("shop", saga=[reserve, pay, ship])) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await undo_is(site, "stuck")
        assert calls(site, "undo") == ["undo ship 1"]
        await runtime.resolve(closure(site)["undo"], "pay", undone=True)
        await undo_is(site, "cancelled")
    assert calls(site, "undo") == ["undo ship 1", "undo reserve 1"]
    assert calls(site, "pay") == ["pay 1"]


async def test_the_undoing_goes_around_an_effect_that_a_person_keeps(site):
    pay = subscriber("pay", Reserved, Charged, undo=False, irreversible=True)
    site.world.set("fail ship")
    async with site.runtime(Choreography("shop", saga=[reserve, pay, ship])) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await undo_is(site, "stuck")
        await runtime.resolve(closure(site)["undo"], "pay", keep=True)
        await undo_is(site, "cancelled")
    assert calls(site, "undo") == ["undo ship 1", "undo reserve 1"]
    assert wording.undoing(closure(site)) == (
        "The rest has been undone. A person let the effect of pay stand."
    )


async def test_a_dead_letter_with_a_kept_effect_is_not_redelivered(site):
    site.world.set("fail reserve")
    site.world.set("fail undo reserve")
    async with site.runtime(Choreography("shop", stages=[reserve])) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await runtime.idle()
        [page] = await runtime.inbox()
        await runtime.resolve(page.run, "reserve", keep=True)
        await until(lambda: dead(site))
        with pytest.raises(ConflictError, match="would repeat the effect of 'reserve'"):
            await redeliver(runtime, dead(site)[0]["id"])
    advised = site.read(lambda tx: why(tx, history.load(tx, page.run)))["next"]
    assert advised[0]["command"].endswith("--discard")
    assert calls(site, "reserve") == ["reserve 1"]


async def test_a_correlation_in_which_nothing_was_done_opens_again(site):
    site.world.set("fail reserve")
    async with site.runtime(hybrid) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await runtime.idle()
        site.world.clear("fail reserve")
        await redeliver(runtime, "o:shop.reserve")
        await runtime.idle()
    assert (calls(site, "ship"), closure(site)) == (["ship 1"], {})


async def test_undoing_goes_on_after_a_kill(site):
    site.world.set("fail ship")
    site.world.set("kill undo charge")
    async with site.runtime() as runtime:
        await runtime.publish(Order(n=1), id="o")
    await site.spawn(hybrid).killed()
    async with site.runtime(hybrid):
        await undo_is(site, "cancelled")
    assert calls(site, "undo") == [*UNDONE[:2], *UNDONE[1:]]


async def test_prune_keeps_an_open_correlation_and_a_pruned_event_stays_done(site):
    def prune_all():
        site.clock.skip(100)
        database = Database(site.ledger, now=site.clock.now)
        try:
            return prune.prune(database, 0, "test")
        finally:
            database.close()

    async with site.runtime(hybrid) as runtime:
        await runtime.publish(Order(n=2), id="done")
        await runtime.idle()
        site.world.set("hold ship")
        await runtime.publish(Order(n=1), id="o")
        await site.noted("ship 1")
        await until(lambda: fates(site, "o")[1] == ("Reserved", "consumed"))
        pruned = prune_all()
        assert (pruned.runs, pruned.kept, pruned.correlations) == (4, 3, 1)
        site.world.set("fail ship")
        site.world.set("free ship")
        await runtime.publish(Order(n=2), id="done")
        await undo_is(site, "cancelled")
    assert (calls(site, "undo"), calls(site, "reserve")) == (UNDONE, ["reserve 2", "reserve 1"])
