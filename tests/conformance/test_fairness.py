"""One party's load is its own: it fills no bound that the others need."""

import asyncio
import json

import pytest

from podwall import (
    Breaker,
    Rate,
    Ref,
    Retry,
    context,
    each,
    pipeline,
    stage,
    wait_for,
)
from tests.conformance.effects import bystander, same
from tests.conformance.world import world


@stage(concurrency=1, timeout=600)
async def narrow(n: int) -> int:
    world().note("narrow")
    await world().wait_until("free")
    return n


@pipeline
def crowded(n: Ref[int]) -> Ref[int]:
    return same(narrow(n))


@pipeline
def signalled(n: Ref[int]) -> Ref[int]:
    return same(wait_for("go", int))


@pytest.mark.servers
@pytest.mark.timeout(600)
async def test_runs_that_wait_for_one_stage_keep_no_other_pipeline_waiting(site):
    async with site.runtime(crowded, signalled, drain=0) as runtime:
        await runtime.run(signalled, 0, id="other")
        await asyncio.gather(*(runtime.start(crowded, n) for n in range(1100)))
        await site.noted("narrow")
        await runtime.signal("other", "go", 7)
        async with asyncio.timeout(90):
            assert (await runtime.wait("other", ended=True)).output == 7
        assert len(site.world.notes("narrow")) == 1


@pytest.mark.servers
async def test_a_long_line_at_one_stage_is_worked_off_by_the_next_worker_too(site):
    first = site.spawn(crowded, start={f"r{n}": n for n in range(80)})
    await site.noted("narrow")
    await site.noted("worker ready")
    async with site.runtime(crowded) as runtime:
        await runtime.run(bystander, 0)
        first.kill()
        await site.noted("narrow", 2)
        site.world.set("free")
        assert [(await runtime.wait(f"r{n}")).output for n in range(80)] == list(range(80))


@pytest.mark.servers
async def test_a_long_line_of_one_runs_items_is_worked_off(site, runtime):
    @pipeline
    def wide(items: Ref[list[int]]) -> Ref[list[int]]:
        return each(items, narrow, concurrency=60)

    await runtime.start(wide, list(range(60)), id="wide")
    await site.noted("narrow")
    await runtime.run(bystander, 0)
    site.world.set("free")
    assert (await runtime.wait("wide")).output == list(range(60))
    assert len(site.world.notes("narrow")) == 60


@stage
def blocking(n: int) -> int:
    world().note("blocking")
    world().block_until("free")
    return n


@stage
def quick(n: int) -> int:
    return n


@pytest.mark.servers
@pytest.mark.parametrize("site", ["local"], indirect=True)  # the threads know no engine
async def test_a_stage_that_fills_the_threads_leaves_one_for_another(site, runtime):
    @pipeline
    def many(items: Ref[list[int]]) -> Ref[list[int]]:
        return each(items, blocking, concurrency=260)

    @pipeline
    def one(n: Ref[int]) -> Ref[int]:
        return quick(n)

    await runtime.start(many, [0] * 260, id="many")
    await site.noted("blocking", 256)
    assert (await asyncio.wait_for(runtime.run(one, 4), 60)).output == 4
    assert len(site.world.notes("blocking")) == 256
    site.world.set("free")
    assert (await runtime.wait("many")).status == "completed"


@stage(timeout=600)
async def slow(n: int) -> int:
    world().note(f"slow {context().run_id}")
    await world().wait_until("free")
    return n


@pipeline
def slowly(n: Ref[int]) -> Ref[int]:
    return slow(n)


@pytest.mark.servers
async def test_suspects_run_one_at_a_time_while_other_runs_go_on(site):
    for round in (1, 2):
        worker = site.spawn(slowly, start={f"r{n}": n for n in range(3)})
        await site.noted("slow", 3 * round)
        worker.kill()
    async with site.runtime(slowly) as runtime:
        await site.noted("slow", 7)
        assert (await asyncio.wait_for(runtime.run(bystander, 0), 60)).status == "completed"
        assert len(site.world.notes("slow")) == 7
        site.world.set("free")
        assert [(await runtime.wait(f"r{n}")).output for n in range(3)] == [0, 1, 2]


@pytest.mark.servers
async def test_the_attempt_whose_crash_would_fail_a_stage_has_no_neighbour(site):
    @pipeline
    def neighbour(n: Ref[int]) -> Ref[int]:
        return same(n)

    for round in range(1, 5):
        worker = site.spawn(slowly, start={"innocent": 0})
        await site.noted("slow", round)
        worker.kill()
    async with site.runtime(slowly) as runtime:
        await site.noted("slow", 5)
        await runtime.start(neighbour, 0, id="neighbour")
        await asyncio.sleep(1)
        assert not site.events("neighbour", "attempt_started")
        site.world.set("free")
        assert (await runtime.wait("innocent")).status == "completed"
        assert (await runtime.wait("neighbour")).status == "completed"


async def test_each_list_is_parsed_once_however_many_runs_go_through_theirs(site, monkeypatch):
    parsed, loads = [], json.loads

    def counting(raw, **options):
        if isinstance(raw, bytes) and raw.startswith(b"[7"):
            parsed.append(raw)
        return loads(raw, **options)

    @pipeline
    def walk(items: Ref[list[int]]) -> Ref[int]:
        return same.after(each(items, same, concurrency=1))(Ref.of(0))

    monkeypatch.setattr(json, "loads", counting)
    async with site.runtime() as runtime:
        await asyncio.gather(*(runtime.run(walk, [7000 + n, *range(5)]) for n in range(10)))
    assert len(parsed) <= 10 * 2  # once to count the items, and once to take them


HOURLY = Rate("hourly", per_second=1 / 3600)


@stage(rate=HOURLY)
async def metered(n: int) -> int:
    return n


@pipeline
def metering(n: Ref[int]) -> Ref[int]:
    return metered(n)


async def test_calls_that_are_cancelled_use_no_slot_of_their_rate(site, runtime):
    await runtime.run(metering, 0)
    for n in range(4):
        await runtime.start(metering, n, id=f"r{n}")
        await runtime.run(bystander, 0)
    for n in range(4):
        await runtime.cancel(f"r{n}")
        await runtime.wait(f"r{n}", ended=True)
    site.clock.skip(3600)
    assert (await asyncio.wait_for(runtime.run(metering, 9), 30)).output == 9


async def test_calls_that_a_breaker_stops_use_no_slot_of_their_rate(site, runtime):
    @stage(rate=HOURLY, breaker=Breaker("down", failures=1, cooldown=10**6), retry=Retry(1))
    async def broken(n: int) -> int:
        raise OSError("down")

    @pipeline
    def breaking(n: Ref[int]) -> Ref[int]:
        return broken(n)

    await runtime.run(breaking, 0)
    site.clock.skip(3600)
    async with asyncio.timeout(30):
        stopped = await asyncio.gather(*(runtime.run(breaking, n) for n in range(3)))
        assert (await runtime.run(metering, 9)).output == 9
    assert {run.error.kind for run in stopped} == {"breaker_open"}
