"""Breakers, rates and limits on concurrency."""

import asyncio
import itertools
import time
from functools import partial
from typing import Annotated

import pytest

from podwall import Breaker, Fatal, Rate, Ref, Require, Retry, each, pipeline, stage
from podwall.core.breaker import PROBE_CLAIM
from podwall.ledger import breakers
from tests.conformance.effects import error_of
from tests.conformance.site import until
from tests.conformance.world import world

COOLDOWN = 3600
BUREAU = Breaker("bureau", failures=2, cooldown=COOLDOWN)


@stage(breaker=BUREAU)
async def score(how: Annotated[str, Require(bool, "it is empty")]) -> str:
    world().note(f"call {how}")
    if how == "slow":
        await world().wait_until("go")
    if how == "down":
        raise ConnectionError
    if how == "fatal":
        raise Fatal("no such customer")
    return how


@pipeline
def scoring(how: Ref[str]) -> Ref[str]:
    return score(how)


async def kinds(runtime, *hows):
    runs = [await runtime.run(scoring, how) for how in hows]
    return [run.error.kind if run.error else "ok" for run in runs]


def position(site):
    return site.read(lambda tx: breakers.circuit(tx, "bureau")).position


async def test_a_breaker_opens_for_every_worker_and_closes_after_a_good_probe(site, runtime):
    assert await kinds(runtime, "down", "up", "down") == ["exception", "ok", "exception"]
    async with site.runtime() as other:
        assert await kinds(other, "down", "up") == ["exception", "breaker_open"]
    site.clock.skip(COOLDOWN)
    assert await kinds(runtime, "down", "up") == ["exception", "breaker_open"]
    site.clock.skip(COOLDOWN)
    probe = await runtime.run(scoring, "up")
    assert [e.position for e in site.events(probe.id, "breaker_changed")] == ["half_open", "closed"]
    assert len(site.world.notes("call up")) == 2


async def test_fatal_errors_and_refused_inputs_do_not_count(site, runtime):
    assert await kinds(runtime, "fatal", "fatal", "", "", "up") == [
        *["exception"] * 2, *["contract"] * 2, "ok"
    ]  # fmt: skip


async def test_a_slow_success_from_before_leaves_the_breaker_open(site, runtime):
    slow = await runtime.start(scoring, "slow")
    await site.noted("call slow")
    await kinds(runtime, "down", "down")
    site.world.set("go")
    assert (await runtime.wait(slow.id)).status == "completed"
    assert await kinds(runtime, "up") == ["breaker_open"]


async def test_one_of_twenty_callers_probes_and_another_after_it_is_killed(site):
    async with site.runtime() as runtime:
        await kinds(runtime, "down", "down")
    site.clock.skip(COOLDOWN)
    starts = [{f"{side}{n}": "slow" for n in range(10)} for side in "xy"]
    workers = [site.spawn(scoring, start=start) for start in starts]
    await site.noted("worker ready", 2)
    async with site.runtime() as runtime:

        async def nineteen_refused():
            runs = [await runtime.get(run_id) for run_id in itertools.chain(*starts)]
            return sum(bool(run.error and run.error.kind == "breaker_open") for run in runs) == 19

        await until(nineteen_refused)
        await site.noted("call slow")
        assert len(site.world.notes("call slow")) == 1
        for worker in workers:
            worker.kill()
        assert position(site) == "half_open"
        site.clock.skip(int(PROBE_CLAIM) + 1)
        site.world.set("go")
        await kinds(runtime, "up")  # on Temporal, the killed probe's own run may get there first
        await until(lambda: position(site) == "closed")


async def test_retries_stop_once_the_breaker_has_opened(site, runtime):
    @pipeline
    def insisting(how: Ref[str]) -> Ref[str]:
        return stage(score.fn, breaker=BUREAU, retry=Retry(9, delay=0))(how)

    assert error_of(await runtime.run(insisting, "down")) == ("failed", "score", "breaker_open")
    assert len(site.world.notes("call")) == 2


@stage(rate=Rate("quota", per_second=20))
async def metered(n: int) -> int:
    world().note(f"at {time.time()}")
    return n


@pipeline
def metering(items: Ref[list[int]]) -> Ref[list[int]]:
    return each(items, metered)


async def test_two_workers_share_a_rate(site):
    async with site.runtime() as one, site.runtime() as two:
        began = time.time()
        await asyncio.gather(one.run(metering, [0] * 10), two.run(metering, [0] * 10))
    times = sorted(float(note.split()[1]) for note in site.world.notes("at"))
    assert len(times) == 20
    assert all(at - began >= 0.99 * index / 20 for index, at in enumerate(times))


def pipeline_around(step, name):
    def through(n: Ref[int]) -> Ref[int]:
        return step(n)

    return pipeline(name=name)(through)


@pytest.mark.parametrize("is_faked", [False, True])
async def test_a_stage_keeps_its_concurrency_over_all_pipelines_of_a_worker(site, is_faked):
    running, most = set(), []

    @stage(concurrency=2)
    async def narrow(n: int) -> int:
        running.add(n)
        most.append(len(running))
        await asyncio.sleep(0.02)
        running.remove(n)
        return n

    flows = [pipeline_around(narrow, name) for name in "ab"]
    async with site.runtime(overrides={narrow: partial(narrow.fn)} if is_faked else {}) as runtime:
        await asyncio.gather(*(runtime.run(flows[n % 2], n) for n in range(8)))
    assert (len(most), max(most) <= 2) == (8, True)


async def test_two_stages_of_one_name_have_a_limit_each(runtime):
    both_inside = asyncio.Barrier(2)

    def namesake():
        @stage(concurrency=1, timeout=20)
        async def meet(n: int) -> int:
            return await both_inside.wait()

        return meet

    runs = await asyncio.gather(*(runtime.run(pipeline_around(namesake(), n), 0) for n in "ab"))
    assert {run.output for run in runs} == {0, 1}
