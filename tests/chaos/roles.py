"""The campaign's processes: workers that get killed, and an operator who keeps runs moving."""

import asyncio
import os
import signal
import time
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from podwall import ConflictError, LedgerError, Runtime, Status
from podwall.core.requests import has_landed
from podwall.ledger import history, runs
from podwall.ledger.database import Database
from tests.chaos.graphs import Receipt
from tests.chaos.outside import OUTSIDE, Outside
from tests.conformance.world import SkippingClock

OPEN = [Status.RUNNING, Status.COMPENSATING, Status.WAITING, Status.STUCK]
MOST_OPEN = 15  # or a slow machine would spend its time on the backlog


@dataclass
class Setup:
    folder: Path
    ledger: str
    engine: str
    pipelines: list

    def outside(self):
        return Outside(self.folder / "outside.db")

    def runtime(self, **options):
        clock = SkippingClock(self.folder)
        return Runtime(self.ledger, engine=self.engine, clock=clock, **options)


async def work(setup, run_id, plant):
    """Start one run, unless too many are open, and serve them all until killed."""
    plant()
    outside = setup.outside()
    async with setup.runtime(serve=setup.pipelines, resources={OUTSIDE: outside}) as runtime:
        with closing(Database(setup.ledger)) as database, database.read() as tx:
            has_room = len(runs.search(tx, statuses=OPEN)) < MOST_OPEN
        if has_room:
            await runtime.start(Random(run_id).choice(setup.pipelines), Receipt(call=0), id=run_id)
            outside.acknowledge(run_id)
        if Random(f"fork {run_id}").random() < 0.2:
            await asyncio.to_thread(_fork_an_orphan, setup, runtime, run_id)
        (setup.folder / f"ready {run_id}").touch()
        await asyncio.Event().wait()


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
        while True:
            with database.read() as tx:
                summaries = runs.search(tx, statuses=OPEN)
                stuck = [history.load(tx, s.id) for s in summaries if s.status is Status.STUCK]
            if not summaries and last_round.is_set():
                return
            requests = [_unblock(runtime, outside, past.state) for past in stuck]
            requests += [runtime.cancel(s.id) for s in summaries if _is_to_be_cancelled(s)]
            for item in await runtime.inbox():
                answer = runtime.answer if item.kind == "question" else None
                requests.append(
                    answer(item.id, Receipt(call=-1)) if answer else runtime.dismiss(item.id)
                )
            for request in requests:
                with suppress(ConflictError):  # the run has moved on
                    await request
            await asyncio.sleep(0.1)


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
