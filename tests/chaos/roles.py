"""The campaign's processes: workers that get killed, and an operator who keeps runs moving."""

import asyncio
import os
import signal
import time
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from random import Random

from podwall import ConflictError, LedgerError, NotFoundError, Runtime, Schedule, Status
from podwall.core.requests import has_landed
from podwall.core.values import ACTIVE, ENDED
from podwall.ledger import history, runs, schedules
from podwall.ledger.database import Database
from tests.chaos.graphs import QUEUE, Receipt
from tests.chaos.outside import OUTSIDE, Outside
from tests.conformance.world import SkippingClock

OPEN = set(Status) - ENDED
ERASING = 0.05  # the share of workers that erase a run. Few, since the audit cannot see those runs
MOST_OPEN = 15  # or a slow machine would spend its time on the backlog


@dataclass
class Setup:
    folder: Path
    ledger: str
    engine: str
    pipelines: list

    @cached_property
    def schedule(self):
        return Schedule(self.pipelines[0], cron="*/2 * * * * *", input=lambda _: Receipt(call=0))

    def outside(self):
        return Outside(self.folder / "outside.db")

    def runtime(self, **options):
        clock = SkippingClock(self.folder)
        return Runtime(self.ledger, engine=self.engine, clock=clock, **options)


async def work(setup, run_id, plant):
    """Start a run or two, unless too many are open, and serve them all until killed."""
    plant()
    outside, rng = setup.outside(), Random(run_id)
    served = [*setup.pipelines, setup.schedule]
    async with setup.runtime(serve=served, resources={OUTSIDE: outside}) as runtime:
        has_room = len(await runtime._read(partial(runs.search, statuses=OPEN))) < MOST_OPEN
        chosen = rng.choice(setup.pipelines)
        for name in "ab"[: has_room * (1 + chosen._program.outline.is_gated)]:
            await runtime.start(chosen, Receipt(call=0), id=f"{run_id}{name}")
            outside.acknowledge(f"{run_id}{name}")
        if Random(f"fork {run_id}").random() < 0.2:
            await asyncio.to_thread(_fork_an_orphan, setup, runtime, run_id)
        (setup.folder / f"ready {run_id}").touch()
        if rng.random() < ERASING:
            await _erase_one(runtime, outside, rng)
        await asyncio.Event().wait()


async def _erase_one(runtime, outside, rng):
    for run in await runtime.runs(status=rng.choice(["completed", "failed"]), limit=1):
        outside.sql("INSERT OR IGNORE INTO erasures VALUES (?, 0)", run.id)
        with suppress(ConflictError):  # a later turn is open
            await runtime.erase(run=run.id, rewrite=rng.random() < 0.1)
            outside.sql("UPDATE erasures SET done = 1 WHERE run = ?", run.id)


async def warm_up(setup):
    """Workers are forks of this process, so what it has built once, none of them builds again."""
    outside = Outside(":memory:")
    outside.create()
    served = [*setup.pipelines, setup.schedule]
    async with Runtime(":memory:", serve=served, resources={OUTSIDE: outside}, drain=0) as runtime:
        for chosen in setup.pipelines[:10]:
            await runtime.start(chosen, Receipt(call=0))
        await runtime.idle()
    outside.close()


def _fork_an_orphan(setup, inherited, run_id):
    """The child outlives its parent, and then tries to start runs. Any that it may must last."""

    async def start(runtime, name):
        with suppress(LedgerError):
            async with nullcontext(runtime) if runtime is inherited else runtime:
                await runtime.start(setup.pipelines[0], Receipt(call=0), id=f"{run_id}-{name}")
                (setup.folder / f"started {run_id}-{name}").touch()

    parent = os.getpid()
    if os.fork():
        return
    try:
        (setup.folder / f"forked {run_id}").touch()
        while os.getppid() == parent:
            time.sleep(0.05)
        signal.alarm(20)
        if not (setup.folder / "last-round").exists():
            asyncio.run(start(inherited, "inherited"))
            if "://" not in setup.ledger:
                asyncio.run(start(setup.runtime(drain=0), "own"))
    finally:
        os._exit(0)


async def operate(setup, last_round):
    """Answer, cancel, retry and resolve. Once `last_round` is set, leave when no run is open."""
    outside = setup.outside()
    async with setup.runtime() as runtime:
        database = Database(setup.ledger)
        in_queue = {one.name for one in setup.pipelines if one._program.outline.queue}
        while True:
            if is_last := last_round.is_set():
                with database.write() as tx:
                    schedules.pause(tx, setup.schedule.name, "operator")
            with database.read() as tx:
                summaries = runs.search(tx, statuses=OPEN)
                stuck = [history.load(tx, s.id) for s in summaries if s.status is Status.STUCK]
                queuing = [s.id for s in summaries if s.status in ACTIVE and s.pipeline in in_queue]
                if len(queuing) > QUEUE.concurrency:  # a run that only compensates needs no place
                    crowd = [one for one in queuing if history.load(tx, one).state.has_place]
                    outside.sql("INSERT INTO crowds VALUES (?)", len(crowd))
            if is_last and not summaries:
                return
            requests = [_unblock(runtime, outside, past.state) for past in stuck]
            requests += [runtime.cancel(s.id) for s in summaries if _is_to_be_cancelled(s)]
            requests += [_attend_to(runtime, outside, item) for item in await runtime.inbox()]
            for request in requests:
                with suppress(ConflictError, NotFoundError):  # the run has moved on, or is erased
                    await request
            await asyncio.sleep(0.1)


async def _attend_to(runtime, outside, item):
    if item.kind == "page":
        await runtime.dismiss(item.id)
    elif item.owner != "approver":
        await runtime.answer(item.id, Receipt(call=-1))
    else:
        [call], approved = item.about, Random(item.id).random() < 0.7
        if approved:
            outside.tool(
                "approval", item.run, call["tool"], call["given"]["case"], **call["arguments"]
            )
        await runtime.answer(item.id, {"approved": approved})


def _is_to_be_cancelled(summary):
    return summary.status is Status.RUNNING and Random(f"cancel {summary.id}").random() < 0.1


async def _unblock(runtime, outside, state):
    if not state.blockers:
        return  # it is stranded, and the next worker adopts it
    step, blocker = next(iter(state.blockers.items()))
    place = (state.run_id, step)
    if blocker.job is not None:
        await runtime.retry(state.run_id)
    elif has_landed(blocker):
        outside.sql("UPDATE effects SET undone = 1 WHERE run = ? AND step = ?", *place)
        await runtime.resolve(*place, undone=True)
    elif paid := outside.sql("SELECT call FROM effects WHERE run = ? AND step = ?", *place):
        await runtime.resolve(*place, result=Receipt(call=paid[0][0]))
    else:
        await runtime.resolve(*place, not_done=True)
