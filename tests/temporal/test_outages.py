"""Servers that go down, and messages that never reach Temporal."""

import asyncio
import os
import signal
from contextlib import closing

import pytest

from podwall import Ref, ask, context, pipeline, stage
from podwall.engines.temporal.queues import Queue
from podwall.engines.temporal.transactions import RECHECK
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.backends import Postgres, Temporal
from tests.conformance.effects import effect, total
from tests.conformance.site import Site, until
from tests.conformance.world import world
from tests.temporal.workflows import workflow_of

pytestmark = pytest.mark.servers

RUNS = {f"r{n}": n for n in range(12)}
a, b = map(effect, "ab")


def step(name):
    async def add_one(n: int) -> int:
        world().note(f"call {name} {context().run_id}")
        await world().wait_until(f"free {name}")
        return n + 1

    return stage(add_one, name=name)


@pipeline
def diamond(n: Ref[int]) -> Ref[int]:
    first = step("first")(n)
    return total(step("left")(first), step("right")(first))


def free(site, *names):
    for name in names:
        site.world.set(f"free {name}")


async def check_every_run_ends(site):
    async with site.runtime() as watcher:
        outputs = [(await watcher.wait(run_id)).output for run_id in RUNS]
    assert outputs == [2 * n + 4 for n in RUNS.values()]
    with closing(Database(site.ledger)) as database:
        assert verify(database).problems == []


async def workers_in_the_first_stage(site, count):
    starter = site.spawn(diamond, start=RUNS)
    for _ in range(count - 1):
        site.spawn(diamond)
    await site.noted("worker ready", count)
    await site.noted("call first", len(RUNS))
    return starter


async def test_postgresql_crashes_during_a_recovery_and_again_later(tmp_path, temporal):
    with Postgres() as server, closing(Site(tmp_path, server.url(), temporal.url)) as site:
        (await workers_in_the_first_stage(site, 3)).kill()
        server.stop(signal.SIGQUIT)
        free(site, "first")  # results that cannot be sealed yet
        await asyncio.sleep(1)
        server.start()
        await site.noted("call left", len(RUNS))
        await site.noted("call right", len(RUNS))
        server.stop(signal.SIGQUIT)
        free(site, "left", "right")
        await asyncio.sleep(9)  # longer than a lease
        server.start()
        await check_every_run_ends(site)
        assert len(site.world.notes("call left")) == len(RUNS), "an outage is no crash"
        assert len(site.world.notes("total")) == len(RUNS)


@pytest.mark.parametrize("persistent", [True, False], ids=["with its data", "without"])
async def test_temporal_is_killed_and_comes_back(tmp_path, postgres_url, persistent):
    with (
        Temporal(tmp_path, persistent=persistent) as server,
        closing(Site(tmp_path, postgres_url, server.url)) as site,
    ):
        await workers_in_the_first_stage(site, 2)
        server.kill()
        free(site, "first", "left", "right")
        await until(lambda: all(site.events(run_id, "sealed") for run_id in RUNS))
        server.start()
        if not persistent:
            site.clock.skip(int(RECHECK))
        await check_every_run_ends(site)
        assert len(site.world.notes("call")) == 3 * len(RUNS), "an outage is no crash"


@pipeline
def asking(n: Ref[int]) -> Ref[int]:
    return b(ask("desk", "How much?", a(n), answer=int))


def die_before_sending(site):
    Queue.hand_over = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)


async def test_a_start_and_an_answer_that_never_reached_temporal_are_swept_up(site):
    site.skips_leases = True
    await site.spawn(asking, start={"r": 0}, prepare=die_before_sending).killed()
    async with site.runtime(asking) as worker:
        assert (await worker.wait("r")).status == "waiting"
    async with site.runtime() as clerk:
        await clerk.answer((await clerk.inbox())[0].id, 7)
    await site.spawn(asking, prepare=die_before_sending).killed()
    async with site.runtime(asking) as worker:
        assert (await worker.wait("r")).output == 8
    assert site.world.notes("a ") + site.world.notes("b ") == ["a 0", "b 7"]


async def test_a_workflow_that_somebody_terminates_is_made_again(site):
    async with site.runtime(diamond) as worker:
        await worker.start(diamond, 0, id="r")
        await site.noted("call first")
        await (await workflow_of(site, "r")).terminate()
        free(site, "first", "left", "right")
        site.clock.skip(int(RECHECK))
        assert (await worker.wait("r")).output == 4
    assert len(site.world.notes("call")) == 3
