"""Faults planted in podwall's own code, one for each count, to show that the campaign can fail."""

import asyncio
import os
from dataclasses import replace
from random import Random

from pydantic_ai.models.function import FunctionModel

from podwall import Runtime
from podwall.core import events
from podwall.core.budget import Spending
from podwall.core.commands import Task
from podwall.define.context import Context
from podwall.integrations.loops.calls import ToolCall
from podwall.ledger.erasure import erase
from podwall.ledger.erasure.scope import Scope
from podwall.ledger.queues import gate, lanes
from podwall.work import tasks
from podwall.work.calls.attempt import Ending
from tests.chaos import roles


def nothing():
    pass


def everything():
    acknowledge_too_early()
    deliver_twice()
    change_keys_with_the_worker()
    skip_undoing_without_a_result()
    forget_what_was_spent()
    ask_the_model_twice()
    skip_approvals()
    pass_over_the_sequence()
    admit_past_the_bound()
    erase_nothing()


def acknowledge_too_early():
    start = Runtime.start

    async def start_later(self, pipeline, value, *, id):
        if Random(f"lose {id}").random() > 0.3:
            await start(self, pipeline, value, id=id)

    Runtime.start = start_later


def deliver_twice():
    perform, copies = tasks._TASKS[Task.STAGE], []

    async def again(attempt):
        await asyncio.sleep(0.1)
        await asyncio.gather(perform(attempt), return_exceptions=True)

    async def twice(attempt):
        ending = await perform(attempt)
        if attempt.call.node.stage.startswith(("plain", "split")):
            copies.append(asyncio.create_task(again(attempt)))
        return ending

    tasks._TASKS[Task.STAGE] = twice


def change_keys_with_the_worker():
    derive = Context._derive
    Context._derive = lambda self, purpose: derive(self, f"{purpose} {os.getpid()} {self.attempt}")


def skip_undoing_without_a_result():
    compensate = tasks._TASKS[Task.COMPENSATE]

    async def lazily(attempt):
        if attempt.call.subject is None:
            return Ending(events.Compensated(attempt.call.step, attempt.token))
        return await compensate(attempt)

    tasks._TASKS[Task.COMPENSATE] = lazily


def forget_what_was_spent():
    settle = Spending.settle
    Spending.settle = lambda self, step, seq, cost, *rest: settle(
        self, step, seq, cost.plus(cost, -1), *rest
    )


def ask_the_model_twice():
    request = FunctionModel.request

    async def twice(self, *arguments):
        reply = await request(self, *arguments)
        await request(self, *arguments)
        return reply

    FunctionModel.request = twice


def skip_approvals():
    async def without_asking(self, arguments, label):
        pass

    ToolCall._approve = without_asking


def pass_over_the_sequence():
    entered = gate._entered
    gate._entered = lambda tx, run, sequence, queue: entered(tx, run, None, queue)


def admit_past_the_bound():
    lock = lanes.lock
    lanes.lock = lambda tx, spec: replace(lock(tx, spec), concurrency=100)


def erase_nothing():
    roles.ERASING = 0.5
    erase._erase_runs = lambda tx, *_: (Scope(tx, [], {}), 0)
