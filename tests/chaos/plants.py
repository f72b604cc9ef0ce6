"""Faults planted in podwall's own code, one for each count, to show that the campaign can fail."""

import asyncio
import os
from random import Random

from podwall import Runtime
from podwall.core import events
from podwall.core.budget import Spending
from podwall.core.commands import Task
from podwall.define.context import Context
from podwall.work import tasks
from podwall.work.calls.attempt import Ending


def nothing():
    pass


def everything():
    acknowledge_too_early()
    deliver_twice()
    change_keys_with_the_worker()
    skip_undoing_without_a_result()
    forget_what_was_spent()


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
    Spending.settle = lambda self, step, seq, tokens: settle(self, step, seq, 0)
