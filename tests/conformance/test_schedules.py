import asyncio
from contextlib import AsyncExitStack, closing
from datetime import datetime

import pytest

from podwall import ConflictError, Ref, Schedule, context, pipeline, stage
from podwall.investigate import queues
from podwall.ledger import schedules
from podwall.ledger.database import Database
from tests.conformance.site import until
from tests.conformance.world import world


@stage
async def report(instant: datetime) -> str:
    world().note(f"report {context().run_id}")
    return instant.isoformat()


@stage(irreversible=True)
async def pay(instant: datetime) -> str:
    raise ConnectionError("the line went dead")


@pipeline
def nightly(instant: Ref[datetime]) -> Ref[str]:
    return report(instant)


@pipeline(owner="finance")
def payroll(instant: Ref[datetime]) -> Ref[str]:
    return pay(instant)


def go_to(site, moment):
    site.clock.skip(int(datetime.fromisoformat(moment).timestamp() - site.clock.now()) + 1)


def fired(site):
    return [note.partition("@")[2] for note in site.world.notes("report")]


def state(site):
    return site.read(lambda tx: queues.schedule(tx, schedules.all_schedules(tx)[0]))


def write(site, change):
    with closing(Database(site.ledger, now=site.clock.now)) as database, database.write() as tx:
        return change(tx)


async def test_three_workers_fire_each_instant_once_over_a_restart_and_both_clock_changes(site):
    berlin = Schedule(nightly, cron="30 2 * * *", tz="Europe/Berlin", catch_up=0)
    rounds = {
        "2040-03-24T12:00Z": ["2040-03-25T01:00:00Z", "2040-03-26T00:30:00Z"],
        "2040-10-27T12:00Z": [
            "2040-10-28T00:30:00Z",
            "2040-10-28T01:30:00Z",
            "2040-10-29T01:30:00Z",
        ],
    }
    for began, moments in rounds.items():
        go_to(site, began)
        async with AsyncExitStack() as stack:
            three = [await stack.enter_async_context(site.runtime(berlin)) for _ in range(3)]
            for moment in moments:
                go_to(site, moment)
                await asyncio.gather(*(worker.idle() for worker in three))
            last = await three[0].wait(f"nightly@{moments[-1]}")
    assert fired(site) == [m for ms in rounds.values() for m in ms if m != "2040-10-28T01:30:00Z"]
    assert last.output == "2040-10-29T02:30:00+01:00"


async def test_after_downtime_the_latest_instants_run_and_a_new_schedule_has_missed_none(site):
    hourly = Schedule(nightly, cron="0 * * * *", catch_up=2)
    for moment in ("2040-01-01T00:30Z", "2040-01-01T05:00:10Z"):
        go_to(site, moment)
        async with site.runtime(hourly) as runtime:
            await runtime.idle()
            assert state(site)["served"]
    assert fired(site) == ["2040-01-01T04:00:00Z", "2040-01-01T05:00:00Z"]


async def test_skipping_behind_a_stuck_run_pages_once(site):
    go_to(site, "2040-01-01T00:30Z")
    async with site.runtime(Schedule(payroll, cron="0 * * * *")) as runtime:

        async def pages():
            return [item for item in await runtime.inbox("finance") if item.run is None]

        for hour in (1, 2, 3):
            go_to(site, f"2040-01-01T0{hour}:00Z")
            await runtime.idle()
            if hour == 2:
                [page] = await pages()
                await runtime.dismiss(page.id)
        assert "since 'payroll@2040-01-01T01:00:00Z' is stuck" in page.text
        assert (await pages(), state(site)["skips"], len(await runtime.runs())) == ([], 2, 1)
        with pytest.raises(ConflictError, match="do not overlap"):
            write(site, lambda tx: schedules.ask_for_run(tx, "payroll", "ann"))


async def test_a_paused_schedule_fires_only_on_request_and_catches_nothing_up(site):
    go_to(site, "2040-01-01T00:30Z")
    async with site.runtime(Schedule(nightly, cron="0 * * * *")) as runtime:
        write(site, lambda tx: schedules.pause(tx, "nightly", "ann"))
        go_to(site, "2040-01-01T02:10Z")
        asked = write(site, lambda tx: schedules.ask_for_run(tx, "nightly", "ann"))
        await site.noted(f"report {asked}")
        write(site, lambda tx: schedules.resume(tx, "nightly"))
        await runtime.idle()
        assert len(fired(site)) == 1
        assert state(site)["next"].startswith("2040-01-01T03:00")


@pytest.mark.parametrize(
    ("cron", "catch_up", "left"), [("0 9 * * *", 3, 0), ("0 * * * *", 1, 1), ("0 * * * *", 0, 0)]
)
def test_a_deploy_drops_what_the_new_schedule_would_not_catch_up(site, cron, catch_up, left):
    def serve(moment, **options):
        go_to(site, moment)
        write(site, lambda tx: schedules.serve(tx, Schedule(nightly, **options)._spec, "w"))
        return site.read(lambda tx: schedules.get(tx, "nightly").backlog)

    serve("2040-01-01T00:30Z", cron="0 * * * *", catch_up=3)
    missed = serve("2040-01-01T05:30Z", cron="0 * * * *", catch_up=3)
    assert len(missed) == 3
    assert serve("2040-01-01T05:31Z", cron=cron, catch_up=catch_up) == missed[3 - left :]


@pytest.mark.parametrize("error", [ZeroDivisionError, asyncio.CancelledError])
async def test_an_input_that_raises_pages_and_the_schedule_goes_on(site, error):
    async def only_even(instant):
        if instant.hour % 2:
            raise error
        return instant

    go_to(site, "2040-01-01T00:30Z")
    async with site.runtime(Schedule(nightly, cron="0 * * * *", input=only_even)) as runtime:
        go_to(site, "2040-01-01T01:00Z")
        [page] = await until(runtime.inbox)
        assert error.__name__ in page.text
        go_to(site, "2040-01-01T02:00Z")
        await runtime.idle()
        assert (fired(site), await runtime.inbox()) == (["2040-01-01T02:00:00Z"], [])
