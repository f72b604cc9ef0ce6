"""Publishing and delivering, with the ledger as the bus."""

import asyncio
from typing import Annotated

import pytest
from pydantic import BaseModel

from podwall import (
    Choreography,
    ConflictError,
    ContractError,
    InputError,
    Ref,
    Require,
    ask,
    contract,
    pipeline,
    stage,
)
from podwall.base import trace_context as trace_ids
from podwall.ledger.bus.routing import Bus
from tests.choreography.shop import (
    Charged,
    Order,
    Reserved,
    Shipped,
    audit,
    calls,
    chain,
    charge,
    dead,
    fates,
    redeliver,
    reserve,
    ship,
    subscriber,
    trace,
)
from tests.conformance.site import until
from tests.conformance.world import world

WHOLE = [("Order", "consumed"), ("Reserved", "consumed"), ("Charged", "consumed")]
WHOLE += [("Shipped", "no_subscriber")]


async def test_an_event_passes_down_a_chain_once_however_often_it_is_published(site):
    async with site.runtime(chain) as runtime:
        await asyncio.gather(*(runtime.publish(Order(n=1), id="o") for _ in range(3)))
        with pytest.raises(ConflictError, match="exists with other data"):
            await runtime.publish(Order(n=2), id="o")
        with pytest.raises(ConflictError, match="exists in the correlation 'o'"):
            await runtime.publish(Order(n=1), id="o", correlation="other")
        await runtime.idle()
        assert (await runtime.get("o:shop.reserve")).status == "completed"
    assert calls(site) == ["reserve 1", "charge 1", "ship 1"]
    assert fates(site, "o") == WHOLE
    events = trace(site, "o")["events"]
    assert [event["cause"] for event in events] == [None, *(event["id"] for event in events[:-1])]
    assert [event["duplicates"] for event in events] == [2, 0, 0, 0]
    assert trace(site, events[2]["id"]) == trace(site, events[2]["run"]) == trace(site, "o")
    links = [site.history(event["run"]).state.links for event in events[1:]]
    assert len({trace_ids.parent_of(each).trace_id for each in links}) == 1


async def test_a_subscriber_is_added_by_another_team_and_nobody_else_changes(site):
    async with site.runtime(chain) as shop, site.runtime(Choreography("b", stages=[audit])) as b:
        await shop.publish(Order(n=1), id="o")
        await shop.idle()
        await b.idle()
    assert sorted(calls(site)) == ["audit 1", "charge 1", "reserve 1", "ship 1"]


async def test_an_event_waits_for_its_first_subscriber_and_for_a_worker(site):
    async with site.runtime() as publisher:
        await publisher.publish(Order(n=1), id="early")
        assert fates(site, "early") == [("Order", "no_subscriber")]
        async with site.runtime(chain) as runtime:
            await runtime.idle()
        await publisher.publish({"n": 2}, id="late", contract=Order)
    never = [(name, "never_published") for name in ("Reserved", "Charged", "Shipped")]
    assert fates(site, "late") == [("Order", "pending"), *never]
    async with site.runtime(chain) as runtime:
        await runtime.idle()
    assert fates(site, "early") == fates(site, "late") == WHOLE


async def test_an_early_event_reaches_every_choreography_of_its_first_worker(site, monkeypatch):
    """Even if that worker broke down once, between two of them."""
    both, subscribe = (chain, Choreography("b", stages=[audit])), Bus.subscribe

    def break_down(bus, wiring, **options):
        if wiring.name == "b":
            raise RuntimeError("broke down")
        return subscribe(bus, wiring, **options)

    async with site.runtime() as publisher:
        await publisher.publish(Reserved(n=1))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="broke down"):
        patch.setattr(Bus, "subscribe", break_down)
        async with site.runtime(*both):
            pass
    async with site.runtime(*both) as runtime:
        await runtime.idle()
    assert sorted(calls(site)) == ["audit 1", "charge 1", "ship 1"]


async def test_a_union_a_list_and_none_are_published_as_what_they_are(site):
    @stage
    async def sort(order: Order) -> list[Reserved | Charged] | Shipped | None:
        return [None, Shipped(n=1), [Reserved(n=2), Charged(n=2), Reserved(n=2)], []][order.n]

    @stage
    async def watcher(event: Reserved | Charged | Shipped) -> None:
        world().note(f"{type(event).__name__} {event.n}")

    async with site.runtime(Choreography("c", stages=[sort, watcher])) as runtime:
        await asyncio.gather(*(runtime.publish(Order(n=n)) for n in range(4)))
        await runtime.idle()
    assert sorted(calls(site)) == ["Charged 2", "Reserved 2", "Reserved 2", "Shipped 1"]


async def test_a_pipeline_subscribes_and_waits_for_a_person(site):
    @pipeline(owner="desk")
    def approve(order: Ref[Order]) -> Ref[Charged]:
        return ask("desk", "Charge it?", reserve(order), answer=Charged)

    async with site.runtime(Choreography("c", stages=[approve, ship])) as runtime:
        await runtime.publish(Order(n=1), id="o")
        (question,) = await until(runtime.inbox)
        assert trace(site, "o")["events"][0]["deliveries"][0]["run_status"] == "waiting"
        await runtime.answer(question.id, {"n": 7})
        await site.noted("ship")
    assert calls(site) == ["reserve 1", "ship 7"]


async def test_a_fallback_publishes_in_its_stages_place(site):
    first = subscriber("first", Order, Charged, undo=False)
    second = subscriber("second", Order, Charged, undo=False)
    asked = subscriber("asked", Reserved, Charged, undo=False)
    skipped = subscriber("skipped", Order, Reserved, undo=False)
    stages = [first.or_use(second), asked.or_ask("desk"), skipped.or_skip(), ship]
    for name in ("first", "asked", "skipped"):
        site.world.set(f"fail {name}")
    async with site.runtime(Choreography("c", stages=stages)) as runtime:
        await runtime.publish(Order(n=1))
        await runtime.publish(Reserved(n=2))
        await runtime.idle()
        (question,) = await runtime.inbox("desk")
        await runtime.answer(question.id, {"n": 3})
        await runtime.idle()
    assert (calls(site, "ship"), dead(site)) == (["ship 1", "ship 3"], [])


async def test_a_dead_letter_pages_blocks_nothing_and_can_be_redelivered(site):
    site.world.set("fail charge")
    async with site.runtime(chain) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await runtime.publish(Charged(n=2))
        await runtime.idle()
        (letter,) = dead(site)
        assert (letter["subscriber"], letter["data"]) == ("shop.charge", {"n": 1})
        assert "charge broke" in letter["error"]["message"]
        assert [page.owner for page in await runtime.inbox()] == ["oncall"]
        assert fates(site, "o")[1:3] == [("Reserved", "dead"), ("Charged", "never_published")]
        site.world.clear("fail charge")
        await redeliver(runtime, letter["id"])
        with pytest.raises(ConflictError, match="no dead letter"):
            await redeliver(runtime, letter["id"])
        await runtime.idle()
        assert await runtime.inbox() == []
    assert (fates(site, "o"), calls(site, "ship")) == (WHOLE, ["ship 2", "ship 1"])
    assert calls(site, "reserve") == ["reserve 1"]


async def test_an_event_that_a_subscriber_refuses_is_dead_for_it_alone(site):
    @stage
    async def picky(order: Annotated[Order, Require(lambda o: o.n > 5, "it is small")]) -> None:
        world().note("picky")

    async with site.runtime(Choreography("c", stages=[picky, reserve])) as runtime:
        await runtime.publish(Order(n=1))
        await runtime.idle()
    (letter,) = dead(site)
    assert (letter["error"]["kind"], calls(site)) == ("contract", ["reserve 1"])
    assert "it is small" in letter["error"]["message"]


async def test_an_older_version_is_upgraded_and_a_newer_one_is_dead(site):
    @contract("Order", version=2, upgrade=lambda data, *_: {"units": data["n"]})
    class Second(BaseModel):
        units: int

    @contract("Order", version=3)
    class Third(BaseModel):
        units: int

    @stage
    async def count(order: Second) -> None:
        world().note(f"count {order.units}")

    async with site.runtime(Choreography("c", stages=[count])) as runtime:
        await runtime.publish(Third(units=3))
        await runtime.publish(Order(n=1))
        await runtime.idle()
    (letter,) = dead(site)
    assert "unknown version Order@v3" in letter["error"]["message"]
    assert calls(site) == ["count 1"]


async def test_a_cycle_ends_at_the_hop_limit(site):
    back = subscriber("back", Reserved, Order)
    async with site.runtime(Choreography("c", stages=[reserve, back], max_hops=3)) as runtime:
        await runtime.publish(Order(n=1))
        await runtime.idle()
        (page,) = await runtime.inbox()
    assert calls(site) == ["reserve 1", "back 1", "reserve 1"]
    assert [letter["error"]["kind"] for letter in dead(site)] == ["limit"]
    assert "max_hops is 3" in page.text


async def test_a_bad_event_is_refused_and_the_longest_id_is_not(site):
    longest = "x" * 200
    async with site.runtime(Choreography("c", stages=[reserve, charge])) as runtime:
        with pytest.raises(ContractError, match="no valid Order: field 'n'"):
            await runtime.publish({"n": "many"}, contract=Order)
        with pytest.raises(InputError, match="does not say which event"):
            await runtime.publish({"n": 1})
        with pytest.raises(InputError, match="An event's id"):
            await runtime.publish(Order(n=1), id=longest + "x")
        await runtime.publish(Order(n=1), id=longest)
        await runtime.idle()
        assert (await runtime.get(f"{longest}:c.reserve")).status == "completed"
    assert calls(site) == ["reserve 1", "charge 1"]


async def test_a_retired_subscriber_gets_no_more_events(site):
    async with site.runtime(Choreography("b", stages=[audit])):
        pass
    async with site.runtime(Choreography("b")) as runtime:
        await runtime.publish(Reserved(n=1), id="r")
    assert fates(site, "r") == [("Reserved", "no_subscriber")]


async def test_the_publishers_span_is_the_parent_of_the_delivery(site):
    from opentelemetry.trace import NonRecordingSpan, SpanContext, use_span

    async with site.runtime(Choreography("c", stages=[audit])) as runtime:
        with use_span(NonRecordingSpan(SpanContext(0xABC, 0xDE, is_remote=False))):
            await runtime.publish(Reserved(n=1), id="r")
    parent = trace_ids.parent_of(site.history("r:c.audit").state.links)
    assert (int(parent.trace_id, 16), int(parent.span_id, 16)) == (0xABC, 0xDE)


async def test_a_killed_worker_loses_no_event_and_repeats_only_the_stage_that_ran(site):
    site.world.set("kill charge")
    async with site.runtime() as runtime:
        await runtime.publish(Order(n=1), id="o")
    await site.spawn(chain).killed()
    await until(lambda: not trace(site, "o")["events"][1]["deliveries"][0]["served"])
    async with site.runtime(chain):
        await until(lambda: fates(site, "o") == WHOLE)
    assert calls(site) == ["reserve 1", "charge 1", "charge 1", "ship 1"]
    assert len(set(site.world.notes("key charge"))) == 1
