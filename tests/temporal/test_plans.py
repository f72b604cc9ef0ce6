"""What the ledger tells a workflow to dispatch. No server is needed."""

from functools import partial

import pytest

from podwall import Ref, each, pipeline
from podwall.define.pipeline import program_of
from podwall.engines.temporal.transactions import Transactions
from podwall.engines.temporal.workflow import TIMER
from podwall.ledger import workers
from podwall.ledger.database import Database
from podwall.ledger.store import Ledger
from podwall.work.clock import Clock
from podwall.work.programs import ProgramRegistry
from podwall.work.runs.starts import Start
from podwall.work.tasks import perform
from podwall.work.worker_context import WorkerContext
from tests.conformance.effects import bystander, same


class Bench:
    """One run, whose calls the test makes in Temporal's place."""

    def __init__(self, ledger):
        self._write = ledger.write
        self._worker = WorkerContext(ledger, Clock(), ProgramRegistry(), {}, frozenset())
        self._transactions = Transactions(self._worker)

    async def start(self, pipeline, value):
        start = Start.of(self._worker.programs.add(program_of(pipeline)), value, "r")
        await self._write(partial(workers.register, worker=self._worker.name, serves=()))
        _, handover = await self._write(partial(self._transactions.start, start=start))
        return calls_of(handover.plan)

    async def claim(self, call):
        token = self._worker.new_token()
        self.claiming = partial(
            self._transactions.claim, run_id="r", call_id=call, token=token, tried=[]
        )
        return await self._write(self.claiming)

    async def make(self, call):
        attempt = (await self.claim(call)).attempt
        ending = await perform(attempt)
        self.finish = partial(self._transactions.finish, attempt=attempt, ending=ending, tried=[])
        plan, self.following = await self._write(self.finish)
        return calls_of(plan)

    async def resume(self):
        return calls_of((await self._write(partial(self._transactions.resume, run_id="r"))).plan)


def calls_of(plan):
    return [call for call, _ in plan.calls]


@pytest.fixture
async def bench():
    ledger = Ledger(Database(":memory:"))
    yield Bench(ledger)
    await ledger.close()


async def test_a_workflow_that_begins_behind_the_ledger_learns_of_the_calls_under_way(bench):
    [first] = await bench.start(bystander, 0)
    assert await bench.make(first) == []
    [second] = [claim.attempt.call.id for claim in bench.following]
    assert calls_of(await bench.claim(first)) == [second]
    assert calls_of(await bench.claim(TIMER)) == [second]


async def test_a_commit_whose_answer_was_lost_still_gives_the_calls_that_it_began(bench):
    [first] = await bench.start(bystander, 0)
    await bench.make(first)
    _, again = await bench._write(bench.finish)
    assert [claim.attempt for claim in again] == [bench.following[0].attempt]


async def test_a_claim_whose_answer_was_lost_gives_the_attempt_that_it_began(bench):
    [first] = await bench.start(bystander, 0)
    attempt = (await bench.claim(first)).attempt
    assert (await bench._write(bench.claiming)).attempt is attempt


@pipeline
def many(numbers: Ref[list[int]]) -> Ref[list[int]]:
    return each(numbers, same)


async def test_calls_under_way_do_not_crowd_the_others_out_of_a_plan(bench, monkeypatch):
    monkeypatch.setattr("podwall.engines.temporal.transactions._MOST_CALLS", 2)
    monkeypatch.setattr("podwall.engines.temporal.transactions._MOST_FOLLOWING", 2)
    [fan_out] = await bench.start(many, [1, 2, 3])
    begun = await bench.make(fan_out)
    for call in begun:
        await bench.claim(call)
    assert len(set(await bench.resume()) - set(begun)) == 1
