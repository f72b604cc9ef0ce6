"""Workers that are killed, slow, or leaving."""

import asyncio
import itertools
import os
import signal
from contextlib import contextmanager

import pytest

from podwall import Ref, context, pipeline, stage
from podwall.ledger import runs
from podwall.ledger.database import Database
from tests.conformance.effects import bystander, effect, error_of, total
from tests.conformance.site import until
from tests.conformance.world import world

a, b, c = map(effect, "abc")


@pipeline
def diamond(n: Ref[int]) -> Ref[int]:
    first = a(n)
    return total(b(first), c(first))


async def test_a_slow_stage_runs_once_although_another_worker_is_idle(site):
    site.world.set("hold b")
    site.spawn(diamond, start={"r": 0})
    await site.noted("b ")
    async with site.runtime(diamond) as other:
        joined = asyncio.create_task(other.run(diamond, 0, id="r"))
        for _ in range(3):
            site.clock.skip(3600)
            await other.run(bystander, 0)
            await asyncio.sleep(0.15)
        site.world.set("free b")
        assert (await joined).output == 4
    assert site.world.notes("b ") == ["b 1"]


async def test_a_living_worker_takes_over_and_a_crash_costs_no_attempt(site):
    site.world.set("hold b")
    first = site.spawn(diamond, start={"r": 0})
    await until(lambda: site.world.notes("b ") and len(site.events("r", "sealed")) == 2)
    async with site.runtime(diamond) as other:
        first.kill()
        site.world.set("free b")
        assert (await other.wait("r")).output == 4
    assert [len(site.world.notes(f"{name} ")) for name in "abc"] == [1, 2, 1]
    assert {event.attempt for event in site.events("r", "attempt_started")} == {1}


def die_at_a_write(site):
    """The flag `at N` picks the Nth moment: just before or just after each commit of a write."""
    moments, write = itertools.count(), Database.write

    def pass_by():
        if site.world.has(f"at {next(moments)}"):
            os.kill(os.getpid(), signal.SIGKILL)

    @contextmanager
    def mortal_write(self, *line):
        with write(self, *line) as tx:
            yield tx
            pass_by()
        pass_by()

    Database.write = mortal_write


def moments_to_die(seen, most):
    """Each moment in turn, until a kill has left every count of sealed steps up to `most`.

    The caller appends each kill's count to `seen`. A worker may write more than the one before,
    as when it renews its lease, so a count can be passed over. Then this goes back for it.
    """
    moment = 0
    while (missing := set(range(most + 1)) - set(seen)) and len(seen) < 100:
        if seen:
            moment += 1 if seen[-1] < min(missing) else -1
        yield moment


@stage
def first_step(n: int) -> int:
    world().note(f"call {context().run_id} {context().stage}")
    return n + 1


@pipeline
def chain(n: Ref[int]) -> Ref[int]:
    return stage(first_step.fn, name="second_step")(first_step(n))


@pytest.mark.timeout(600)
@pytest.mark.servers
async def test_a_kill_at_any_write_changes_no_output_and_repeats_no_sealed_stage(site):
    def sealed_in(run_id):
        found = site.read(lambda tx: runs.find(tx, run_id))
        return {event.step for event in site.events(run_id, "sealed")} if found else set()

    seen = []
    for number, moment in enumerate(moments_to_die(seen, most=2)):
        run_id = f"r{number}"
        site.world.set(f"at {moment}")
        worker = site.spawn(chain, start={run_id: 0}, prepare=die_at_a_write)
        await until(lambda w=worker, r=run_id: w.popen.poll() or len(sealed_in(r)) == 2)
        worker.kill()
        site.world.clear(f"at {moment}")
        sealed = sealed_in(run_id)
        before = len(site.world.notes(f"call {run_id} "))
        async with site.runtime(chain) as runtime:
            assert (await runtime.run(chain, 0, id=run_id)).output == 2
        again = {note.split()[2] for note in site.world.notes(f"call {run_id} ")[before:]}
        assert again == {"first_step", "second_step"} - sealed
        seen.append(len(sealed))
    assert set(seen) == {0, 1, 2}


@stage
async def fragile(n: int) -> int:
    await world().wait_until("all started")
    if n == 13:
        os.kill(os.getpid(), signal.SIGKILL)
    await asyncio.sleep(0.01)
    return n


@pipeline
def risky(n: Ref[int]) -> Ref[int]:
    return fragile(n)


@pytest.mark.timeout(600)
@pytest.mark.servers
async def test_an_input_that_kills_its_worker_fails_alone(site, runtime):
    worker = site.spawn(risky, start={f"r{n}": n for n in range(200)})
    await site.noted("worker ready")
    site.world.set("all started")
    for _ in range(5):
        await worker.killed()
        worker = site.spawn(risky)
    ended = [await runtime.wait(f"r{n}") for n in range(200)]
    assert error_of(ended.pop(13)) == ("failed", "fragile", "crash")
    assert [run.output for run in ended] == [n for n in range(200) if n != 13]


async def test_a_worker_that_leaves_finishes_what_it_can(site):
    site.world.set("hold a")
    async with site.runtime(drain=120) as runtime:
        await runtime.start(diamond, 0, id="r")
        await site.noted("a ")
        asyncio.get_running_loop().call_later(0.1, site.world.set, "free a")
    assert site.events("r", "sealed")[0].step == "a"
    assert not site.events("r", "interrupted")


async def test_a_worker_that_leaves_hands_back_what_takes_too_long(site):
    site.world.set("hold a")
    async with site.runtime(drain=0.1) as runtime:
        await runtime.start(diamond, 0, id="r")
        await site.noted("a ")
    site.world.set("free a")
    async with site.runtime(diamond) as runtime:
        assert (await runtime.wait("r")).output == 4
    assert not site.world.notes("undo")
    assert not site.events("r", "crashed")
