"""Caps in dollars, token rates and cost reports, for calls that reserve by hand."""

import asyncio
from contextlib import closing
from decimal import Decimal

import pytest
from sqlalchemy import select

from podwall import (
    Budget,
    Position,
    Rate,
    Ref,
    Transcript,
    Usage,
    context,
    each,
    pipeline,
    stage,
)
from podwall.investigate.why import why
from podwall.investigate.wording import verdict
from podwall.ledger import costs, history, schema
from podwall.ledger.database import Database
from podwall.ledger.prune import prune
from podwall.ledger.sql import Query
from podwall.ledger.verify import verify
from tests.conformance.site import until
from tests.conformance.world import world
from tests.pods import triage

PRICES = {"small": (1, 10), "acme:large": (100, 1000)}
HOUR = 3600


@stage
async def call(model: str) -> str:
    """It costs 0.002 dollars with the small model, and reserves 0.02."""
    async with context().budget.reserve(2000, model=model or None) as spend:
        world().note(f"called {model}")
        spend.used(1100, output=100)
    return model


@pipeline(dollars=0.025, owner="desk")
def capped(models: Ref[list[str]]) -> Ref[list[str]]:
    return each(models, call)


@pipeline(owner="lab")
def free(models: Ref[list[str]]) -> Ref[list[str]]:
    return each(models, call)


@pipeline
def twice(lists: Ref[list[list[str]]]) -> Ref[list[list[str]]]:
    return each(lists, capped)


@pytest.fixture
async def runtime(site):
    async with site.runtime(prices=PRICES) as runtime:
        yield runtime


async def test_calls_take_turns_under_a_cap_in_dollars_until_it_is_spent(site, runtime):
    run = await runtime.run(capped, ["small"] * 9)
    assert (run.error.kind, run.usage) == ("limit", Usage(3300, Decimal("0.006")))
    assert "needs $0.02, and pipeline 'capped' has $0.019 of its $0.025 left" in run.error.message
    assert len(site.world.notes("called")) == 3
    assert site.history(run.id).graph.rules == 2  # an older podwall would ignore the cap


async def test_each_use_of_a_nested_pipeline_has_its_own_dollars(runtime):
    assert (await runtime.run(twice, [["small"] * 3] * 2)).usage.dollars == Decimal("0.012")
    assert (await runtime.run(twice, [["small"] * 4])).error.kind == "limit"


@pytest.mark.parametrize(("model", "words"), [("", "names no model"), ("odd", "no known price")])
async def test_a_call_without_a_price_is_refused_only_by_a_cap(site, runtime, model, words):
    refused = await runtime.run(capped, [model])
    assert words in refused.error.message and not site.world.notes("called")
    assert refused.usage == Usage(0, Decimal(0))
    assert (await runtime.run(free, ["small", model])).usage == Usage(2200, None)


async def test_a_pod_has_a_budget_in_dollars(runtime):
    async def wavers(
        case: triage.Case, talk: Transcript[triage.Verdict]
    ) -> Position[triage.Verdict]:
        async with context().budget.reserve(1000, model="small") as spend:
            spend.used(500)
        return triage.position(triage.Verdict.BROKEN)

    budget = Budget(dollars="0.016", seconds=120, rounds=5)
    pod = triage.pod_of(wavers, triage.member("b"), budget=budget)
    run = await runtime.run(triage.pipeline_of(pod), triage.CASE)
    assert (run.output.reason, run.usage) == ("budget_tokens", Usage(1000, Decimal("0.01")))


def report(site, by, **options):
    lines = site.read(lambda tx: costs.report(tx, by, **options))
    return [(key, runs, cost.tokens, cost.dollars) for key, runs, cost in lines]


async def test_a_charge_keeps_the_price_of_its_day(site, runtime):
    await runtime.run(free, ["small"], id="old")
    async with site.runtime(prices={"small": (2, 20)}) as dearer:
        assert (await dearer.run(free, ["small"])).usage.dollars == Decimal("0.004")
        assert (await dearer.get("old")).usage.dollars == Decimal("0.002")
    assert report(site, "model") == [("small", 2, 2200, "0.006")]


async def test_reports_keep_their_sums_when_runs_are_pruned(site, runtime):
    await runtime.run(free, ["small", "small", "acme:large"], labels={"customer": "ann"}, id="a")
    await runtime.run(free, ["small", "odd"], labels={"customer": "bob"})
    await runtime.run(capped, ["small"])
    reports = {by: report(site, by) for by in costs.COLUMNS}
    assert reports == {
        "pipeline": [("free", 2, 5500, None), ("capped", 1, 1100, "0.002")],
        "stage": [("call", 3, 6600, None)],
        "model": [
            ("acme:large", 1, 1100, "0.2"),
            ("small", 3, 4400, "0.008"),
            ("odd", 1, 1100, None),
        ],
    }
    by_customer = [("ann", 1, 3300, "0.204"), ("bob", 1, 2200, None), (None, 1, 1100, "0.002")]
    assert report(site, "customer") == by_customer
    assert report(site, "stage", owners=["desk"]) == [("call", 1, 1100, "0.002")]
    assert report(site, "stage", since=site.clock.now() + 60) == []
    with closing(Database(site.ledger, now=site.clock.now)) as database:
        assert prune(database, 0, "ann", pipeline="free").runs == 2
        assert not verify(database).problems
    assert {by: report(site, by) for by in costs.COLUMNS} == reports
    assert report(site, "customer") == [(None, 3, 6600, None)]
    assert report(site, "stage", owners=["desk"]) == [("call", 1, 1100, "0.002")]
    assert report(site, "stage", since=site.clock.now() + 2 * HOUR) == []
    totals = site.read(lambda tx: tx.all(Query(select(schema.cost_totals))))
    assert not {"a", "ann", "bob"} & {cell for row in totals for cell in row}


MINUTE = Rate("provider", tokens_per_minute=1000)


@stage(rate=MINUTE, timeout=1)
async def paced(tokens: tuple[int, int]) -> int:
    reserved, used = tokens
    async with context().budget.reserve(reserved) as spend:
        world().note(f"sent {context().run_id}")
        spend.used(used)
    return used


@pipeline
def limited(tokens: Ref[tuple[int, int]]) -> Ref[int]:
    return paced(tokens)


def sent(site):
    return [note.removeprefix("sent ") for note in site.world.notes("sent")]


async def test_a_rate_is_settled_to_what_was_used(site, runtime):
    for number, used in enumerate([0, 50, 50, 0]):
        await runtime.run(limited, (900, used), id=str(number))
    assert sent(site) == ["0", "1", "2", "3"]
    whole = await runtime.run(limited, (1001, 1))
    assert whole.error.kind == "limit" and "1,000 in a whole minute" in whole.error.message


async def test_calls_wait_in_order_across_workers_and_past_their_timeout(site, runtime):
    await runtime.run(limited, (600, 600), id="first")
    async with site.runtime() as other:
        order = {"large": 700, "cancelled": 1, "small": 100, "next": 300, "last": 100}
        for number, (id, tokens) in enumerate(order.items()):
            await (runtime, other)[number % 2].start(limited, (tokens, tokens), id=id)
            await until(lambda number=number: site.tickets() == number + 1)
        await other.cancel("cancelled")
        await until(lambda: site.tickets() == 4)
        await asyncio.sleep(1.2)
        assert sent(site) == ["first"]  # though the small ones would fit
        found = site.read(lambda tx: why(tx, history.load(tx, "next")))
        assert verdict(found).endswith("tokens of the rate 'provider', behind 2 other calls")
        site.clock.skip(60)
        await until(lambda: len(sent(site)) == 3 and site.tickets() == 2)
        await runtime.wait("large", ended=True), await runtime.wait("small", ended=True)
        assert sorted(sent(site)) == ["first", "large", "small"]
        site.clock.skip(61)
        ended = [await runtime.wait(id, ended=True) for id in ("large", "small", "next", "last")]
    assert [run.status for run in ended] == ["completed"] * 4


async def test_a_dead_workers_place_in_line_holds_nobody_up(site):
    worker = site.spawn(limited, start={"first": [600, 600], "second": [600, 600]})
    await until(lambda: len(sent(site)) == 1 and site.tickets() == 1)
    async with site.runtime() as runtime:
        worker.kill()
        with_room = asyncio.create_task(runtime.run(limited, (100, 100), id="small"))
        await until(lambda: len(sent(site)) > 1 or site.clock.skip(5))
        assert (await with_room).status == "completed"


@pytest.mark.servers
async def test_a_long_line_for_tokens_keeps_no_other_pipeline_waiting(site):
    async with site.runtime(drain=0) as runtime:
        await asyncio.gather(*(runtime.start(limited, (900, 900)) for _ in range(1100)))
        await until(lambda: site.tickets() >= 30)
        assert (await runtime.run(free, ["small"])).status == "completed"
        assert site.tickets() <= 200
