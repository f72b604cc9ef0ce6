"""Two workers, of which one is killed, frozen or replaced."""

import asyncio
import os
import signal
import time
from datetime import timedelta

import pytest

from podwall import Records, Ref, context, pipeline, stage
from podwall.engines.temporal import transactions, workflow
from podwall.engines.temporal.activities import Activities
from podwall.ledger import workers
from tests.conformance.effects import effect, error_of, refuse
from tests.conformance.site import until
from tests.conformance.world import world

pytestmark = pytest.mark.servers

a, b, c, spare = map(effect, ["a", "b", "c", "spare"])
SCORES = Records("scores", int)


@pipeline
def chain(n: Ref[int]) -> Ref[int]:
    return c(b.or_use(spare)(a(n)))


@pipeline
def doomed(n: Ref[int]) -> Ref[int]:
    return refuse(b(a(n)))


async def take_over(site, pipeline, call):
    """Kill the worker that is in this call. The run, as the other worker ends it."""
    site.world.set(f"hold {call}")
    first = site.spawn(pipeline, start={"r": 0})
    await site.noted(f"{call} ")
    async with site.runtime(pipeline) as other:
        first.kill()
        killed = time.monotonic()
        site.world.set(f"free {call}")
        run = await other.wait("r", ended=True)
        assert time.monotonic() - killed < 15
    return run


def calls(site):
    return [note for note in site.world.notes() if note != "worker ready"]


async def test_a_kill_in_a_stage_is_made_good_within_fifteen_seconds(site):
    assert (await take_over(site, chain, "b")).output == 3
    assert calls(site) == ["a 0", "b 1", "b 1", "c 2"]


async def test_a_kill_in_a_compensation_is_made_good_within_fifteen_seconds(site):
    assert error_of(await take_over(site, doomed, "undo b")) == ("failed", "refuse", "exception")
    assert site.world.notes("undo") == ["undo b 2", "undo b 2", "undo a 1"]


def never_answer(site):
    async def swallow(self, call):
        site.world.note("swallowed")
        await asyncio.Future()

    Activities._run_call = swallow


async def test_tasks_that_a_killed_worker_had_only_received_are_made_by_the_runs_holder(site):
    lost = site.spawn(chain, prepare=never_answer)
    await site.noted("worker ready")
    async with site.runtime(chain) as holder:
        ids = []
        while not site.world.notes("swallowed"):
            ids.append(f"r{len(ids)}")
            await holder.start(chain, 0, id=ids[-1])
            await asyncio.sleep(0.05)
        lost.kill()
        async with asyncio.timeout(15):
            assert {(await holder.wait(run_id)).output for run_id in ids} == {3}
    assert len(site.world.notes("a ")) == len(ids)


def forget(result: int | None) -> None:
    world().note("forgotten")


@stage(compensate=forget)
async def sign(n: int) -> int:
    world().note(f"sign {os.getpid()}")
    await world().wait_until("go on")
    context().progress(os.getpid())
    try:
        await SCORES.aupdate("ann", lambda old: os.getpid())
    finally:
        world().note(f"tried {os.getpid()}")
    return os.getpid()


@pipeline
def signing(n: Ref[int]) -> Ref[int]:
    return a(sign(n))


async def test_a_frozen_worker_that_wakes_cannot_write_and_then_serves_again(site):
    site.world.set("hold a")
    frozen = site.spawn(signing, start={"r": 0})
    await site.noted("sign ")
    async with site.runtime(signing) as other:
        frozen.popen.send_signal(signal.SIGSTOP)
        async with asyncio.timeout(15):  # although Temporal gives tasks to its open polls
            await site.noted("sign ", 2)
        site.world.set("go on")
        await site.noted("a ")
        before = site.history("r").entries

        frozen.popen.send_signal(signal.SIGCONT)  # the run is still open, so only tokens fence it
        await site.noted(f"tried {frozen.popen.pid}")
        await until(lambda: len(site.read(workers.registered)) == 2)
        assert site.history("r").entries == before
        site.world.set("free a")
        assert (await other.wait("r")).output == os.getpid() + 1
        assert await other.read_record(SCORES, "ann") == os.getpid()
    site.world.clear("go on")
    async with site.runtime(drain=0) as starter:
        await starter.start(signing, 0, id="next")
    site.world.set("go on")
    async with site.runtime() as watcher:
        assert (await watcher.wait("next")).output == frozen.popen.pid + 1


def die_before_telling_temporal(site):
    perform = Activities._perform

    async def perform_and_die(self, call, attempt):
        plan = await perform(self, call, attempt)
        if attempt.call.node.stage == "b":
            site.world.die_once("died")
        return plan

    Activities._perform = perform_and_die
    transactions._MOST_FOLLOWING = 0  # so that only Temporal's answer leads to the next stage


async def test_a_death_between_sealing_and_telling_temporal_repeats_nothing(site):
    await site.spawn(chain, start={"r": 0}, prepare=die_before_telling_temporal).killed()
    assert [event.step for event in site.events("r", "sealed")] == ["a", "b"]
    async with site.runtime(chain) as other:
        async with asyncio.timeout(30):  # Temporal would wait for a minute
            assert (await other.wait("r")).output == 3
    assert calls(site) == ["a 0", "b 1", "c 2"]
    assert not site.events("r", "crashed")


@stage
async def blocks_the_loop(n: int) -> int:
    world().note("blocking")
    world().block_until("unblock")
    return n + 1


@pipeline
def careless(n: Ref[int]) -> Ref[int]:
    return blocks_the_loop(n)


def be_impatient(site):
    workflow.PATIENCE = timedelta(seconds=5)


async def test_a_stage_that_stops_its_workers_heartbeats_is_not_started_twice(site):
    site.spawn(careless, start={"r": 0}, prepare=be_impatient)
    await site.noted("blocking")
    async with site.runtime(careless) as other:
        await until(lambda: len(other._worker.engine._activities))  # Temporal has given it up
        await asyncio.sleep(5)  # and by now, a lease that was not renewed would be over
        site.world.set("unblock")
        assert (await other.wait("r")).output == 1
    assert calls(site) == ["blocking"]


def next_release():
    @pipeline
    def chain(n: Ref[int]) -> Ref[int]:
        return a(c(b.or_use(spare)(a(n))))

    return chain


async def test_a_rolling_deploy_hands_a_run_on_and_repeats_nothing(site):
    release = next_release()
    site.world.set("hold b")
    old = site.spawn(chain, start={"r": 0}, drain=60)
    await site.noted("b ")
    async with site.runtime(release) as new:
        old.popen.terminate()
        name = new._worker.context.name
        await until(lambda: site.read(lambda tx: workers.holder(tx, "r")) == name)
        site.world.set("free b")
        assert (await new.wait("r")).output == 3, "it keeps the graph that it started with"
        assert await old.ended() == 0
        assert calls(site) == ["a 0", "b 1", "c 2"]
        assert (await new.run(release, 0)).output == 4
    sealers = [e.actor for e in site.history("r").entries if e.event.kind == "sealed"]
    assert sealers[0] == sealers[1] != sealers[2]
