"""Labels, queues and sequences."""

import asyncio
import random
from contextlib import closing

import pytest
from pydantic import BaseModel

from podwall import (
    Choreography,
    ConflictError,
    Fatal,
    Queue,
    Ref,
    Resource,
    ask,
    branch,
    context,
    pipeline,
    stage,
)
from podwall.core import events
from podwall.core.values import ENDED
from podwall.define.pipeline import program_of
from podwall.investigate import queues
from podwall.investigate.fork import Fork
from podwall.investigate.why import why
from podwall.ledger import history, runs
from podwall.ledger.bus import messages
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.conformance.world import WORLD, world

RUNTIME = Resource("runtime")


class Task(BaseModel):
    tenant: str = "t"
    chat: str = "c"
    asks: bool = False
    fails: bool = False
    seconds: float = 0


async def undo(result: Task | None) -> None:
    world().note(f"undo {context().run_id}")


@stage(compensate=undo)
async def work(task: Task) -> Task:
    run = context().run_id
    world().note(f"work {run}")
    await asyncio.sleep(task.seconds)
    if world().has(f"hold {run}"):
        await world().wait_until(f"free {run}")
    return task


@stage
async def finish(task: Task, approved: bool = True) -> None:
    world().note(f"finish {context().run_id}")
    if task.fails:
        raise Fatal("no")


def asks(task: Task) -> bool:
    return task.asks


def steps(task: Ref[Task]) -> Ref[None]:
    done = work(task)
    return branch(
        asks,
        done,
        then=lambda: finish(done, ask("boss", "Go on?", done, answer=bool)),
        otherwise=lambda: finish(done),
    )


def labels(task):
    return {"tenant": task.tenant, "chat": task.chat}


def gated(name, **options):
    return pipeline(name=name, labels=labels, **options)(steps)


queued = gated("queued", queue=Queue("q", concurrency=1, fair_by="tenant", max_depth=8))
in_turn = gated("in_turn", one_at_a_time="chat")
both = gated("both", queue=Queue("wide", concurrency=3, fair_by="tenant"), one_at_a_time="chat")


def order(site, what="work"):
    return [note.split()[1] for note in site.world.notes(f"{what} ")]


def counts(site):
    return [(one["active"], one["queued"]) for one in site.read(queues.queues)]


def problems(site):
    with closing(Database(site.ledger)) as database:
        return verify(database).problems


async def block(site, runtime, gate, run_id="first", task=None):
    site.world.set(f"hold {run_id}")
    await runtime.start(gate, task or Task(tenant="first"), id=run_id)
    await site.noted(f"work {run_id}")


async def approve(runtime):
    [question] = [item for item in await runtime.inbox() if item.kind == "question"]
    return await runtime.answer(question.id, True)


async def test_runs_are_found_by_their_labels_and_a_join_changes_none(runtime):
    await runtime.run(queued, Task(tenant="a"), id="1", labels={"batch": 7})
    await runtime.run(queued, Task(tenant="b", fails=True), id="2", labels={"batch": 7})
    await runtime.run(in_turn, Task(tenant="a"), id="3")
    joined = await runtime.run(queued, Task(tenant="a"), id="1", labels={"batch": 8})
    assert joined.labels == {"tenant": "a", "chat": "c", "batch": "7"}

    async def found(**filters):
        return [run.id for run in await runtime.runs(**filters)]

    assert await found(labels={"tenant": "a"}) == ["3", "1"]
    assert await found(labels={"chat": "c", "batch": 7}, limit=1) == ["2"]
    assert await found(labels={"batch": "7"}, status="completed") == ["1"]
    assert await found(labels={"tenant": "a"}, pipeline=in_turn) == ["3"]
    assert await found(labels={"batch": 8}) == []


async def test_priority_goes_first_and_then_tenants_take_turns(site, runtime):
    await block(site, runtime, queued)
    for run_id in ("a1", "a2", "a3", "a4", "b1", "b2"):
        assert (await runtime.start(queued, Task(tenant=run_id[0]), id=run_id)).status == "queued"
    await runtime.start(queued, Task(tenant="a"), id="low", priority=-1)
    await runtime.start(queued, Task(tenant="a"), id="high", priority=5)
    assert counts(site) == [(1, 8)]
    with pytest.raises(ConflictError, match="queue 'q' is full"):
        await runtime.start(queued, Task(), id="refused")
    assert (await runtime.start(queued, Task(tenant="a"), id="a1")).status == "queued"
    assert site.read(lambda tx: why(tx, history.load(tx, "b1")))["queued"]["runs"] == ["first"]
    assert (await runtime.cancel("a3")).status == "cancelled"
    site.world.set("free first")
    await runtime.idle()
    assert order(site) == ["first", "high", "a1", "b1", "a2", "b2", "a4", "low"]
    assert counts(site) == [(0, 0)]
    assert problems(site) == []


async def test_a_run_that_waits_gives_up_its_place_and_gets_the_next_free_one(site, runtime):
    assert (await runtime.run(queued, Task(asks=True), id="asker")).status == "waiting"
    await block(site, runtime, queued)
    await runtime.start(queued, Task(), id="later", priority=9)
    assert (await approve(runtime)).status == "queued"
    site.world.set("free first")
    await runtime.idle()
    assert order(site, "finish") == ["first", "asker", "later"]


async def test_compensation_never_queues(site, runtime):
    await runtime.run(queued, Task(asks=True), id="asker")
    await block(site, runtime, queued)
    await approve(runtime)
    await runtime.cancel("asker")
    assert (await runtime.wait("asker")).status == "cancelled"
    assert (order(site, "undo"), counts(site)) == (["asker"], [(1, 0)])
    site.world.set("free first")


async def test_the_latest_workers_settings_hold_and_it_takes_the_queued_runs(site, runtime):
    await block(site, runtime, queued)
    await runtime.start(queued, Task(), id="second")
    wider = gated("other", queue=Queue("q", concurrency=2))
    async with site.runtime(wider):
        assert (await runtime.wait("second")).status == "completed"
    assert (await runtime.run(queued, Task())).status == "completed"
    site.world.set("free first")


async def test_a_sequence_keeps_its_order_and_a_waiting_run_keeps_its_turn(site, runtime):
    await runtime.run(both, Task(asks=True), id="1")
    assert (await runtime.run(both, Task(fails=True), id="2")).status == "queued"
    await runtime.start(both, Task(), id="3", priority=9)
    assert (await runtime.run(both, Task(chat="other"), id="x")).status == "completed"
    await runtime.idle()
    assert counts(site) == [(0, 2)]
    assert site.read(lambda tx: why(tx, history.load(tx, "3")))["queued"]["ahead"] == "1"
    await approve(runtime)
    assert (await runtime.wait("3")).status == "completed"
    assert order(site) == ["1", "x", "2", "3"]
    assert site.world.notes()[-3:] == ["undo 2", "work 3", "finish 3"]


async def test_a_fork_inherits_labels_and_takes_its_turn(site, runtime):
    await runtime.run(in_turn, Task(), id="r", labels={"batch": "b"})
    await block(site, runtime, in_turn)
    await Fork("r", program_of(in_turn), ["finish#2"], id="f").start(runtime, "ann")
    fork = await runtime.get("f")
    assert (fork.status, fork.labels["batch"]) == ("queued", "b")
    site.world.set("free first")
    assert (await runtime.wait("f")).status == "completed"
    assert order(site, "finish") == ["r", "first", "f"]


@stage
async def nest(task: Task) -> str:
    try:
        await RUNTIME.get().run(queued if task.chat == "queue" else nesting, task)
    except ConflictError as error:
        return str(error)
    return "no error"


@pipeline(labels=labels, queue=Queue("q", concurrency=1))
def nesting_in_queue(task: Ref[Task]) -> Ref[str]:
    return nest(task)


@pipeline(labels=labels, one_at_a_time="chat")
def nesting(task: Ref[Task]) -> Ref[str]:
    return nest(task)


async def test_a_stage_that_awaits_its_own_queue_or_sequence_is_refused(site):
    resources = {WORLD: site.world}
    async with site.runtime(resources=resources) as runtime:
        resources[RUNTIME] = runtime
        assert "own queue, 'q'" in (await runtime.run(nesting_in_queue, Task(chat="queue"))).output
        assert "own sequence" in (await runtime.run(nesting, Task())).output
        assert len(await runtime.runs()) == 2


async def test_deliveries_enter_in_order_past_the_depth_and_need_their_label(site):
    shallow = gated("shallow", queue=Queue("s", concurrency=5, max_depth=1), one_at_a_time="chat")
    async with site.runtime(Choreography("desk", stages=[shallow])) as runtime:
        site.world.set("hold e0:desk.shallow")
        for number in range(4):
            await runtime.publish(Task(), id=f"e{number}")
        await runtime.publish(Task(chat=""), id="empty")
        assert counts(site) == [(1, 3)]
        site.world.set("free e0:desk.shallow")
        await runtime.idle()
    assert order(site) == [f"e{number}:desk.shallow" for number in range(4)]
    [dead] = site.read(messages.dead)
    assert "label 'chat', which is missing or empty" in dead.failure.message


def spans_of(site, run_id):
    """From each admission to the next change that gives the place up, in the ledger's time."""
    began = None
    for entry in site.history(run_id).entries:
        if isinstance(entry.event, events.Admitted):
            began = entry.at
        elif began and getattr(entry.event, "status", None) in {*ENDED, "waiting", "stuck"}:
            yield began, entry.at
            began = None


@pytest.mark.servers
@pytest.mark.timeout(300)
async def test_under_kills_no_bound_is_passed_no_place_leaks_and_no_turn_is_lost(site):
    chance = random.Random(1)
    tasks = {
        f"r{n:02}": Task(tenant=f"t{n % 2}", chat=f"c{n % 7}", asks=n % 9 == 0, seconds=0.25)
        for n in range(56)
    }
    workers = [site.spawn(both) for _ in range(3)]
    await site.noted("worker ready", 3)
    async with site.runtime() as runtime:
        for run_id, task in tasks.items():
            await runtime.start(both, task, id=run_id)
    kills = 0
    async with site.runtime() as runtime:
        while site.read(lambda tx: runs.tally(tx, ["both"], ENDED)) != {"completed": 56}:
            for item in await runtime.inbox():
                await runtime.answer(item.id, True)
            holders = {run.worker for run in site.read(runs.search) if run.worker}
            busy = [w for w in workers if any(f"-{w.popen.pid}-" in name for name in holders)]
            if busy and kills < 6:
                victim, kills = chance.choice(busy), kills + 1
                victim.kill()
                workers[workers.index(victim)] = site.spawn(both)
            await asyncio.sleep(chance.uniform(0.3, 0.9))
    assert kills >= 3
    spans = [span for run_id in tasks for span in spans_of(site, run_id)]
    assert max(sum(a <= began < b for a, b in spans) for began, _ in spans) == 3
    for chat in {task.chat for task in tasks.values()}:
        own = [run_id for run_id, task in tasks.items() if task.chat == chat]
        seen = [n.split()[1] for n in site.world.notes() if n.split()[1] in own]
        assert seen == sorted(seen)
        assert {*seen} == {*own}
    assert counts(site) == [(0, 0)]
    assert problems(site) == []
