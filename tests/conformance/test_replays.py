"""Random orchestrators make the same calls whether or not they are replayed on the way.

The test decides the order in which calls end, one at a time, so that two runs can be compared.
`PODWALL_FUZZ_ROUNDS` gives it more seeds.
"""

import asyncio
import os
import time
from random import Random

import pytest

from podwall import CallError, Fatal, Ref, ask, context, orchestrator, pipeline, stage
from podwall.core.commands import Task
from podwall.ledger import inbox
from podwall.work.orchestrators import attempt as attempts
from tests.conformance.site import TIMEOUT, Site

SEEDS = int(os.environ.get("PODWALL_FUZZ_ROUNDS", "0")) // 10 or 12
SHAPES = ["call", "fail", "ask", "row", "gather", "race", "semaphore", "group", "completed"]


def program(rng, depth):
    shape = rng.choice(SHAPES[3:] if depth == 0 else SHAPES[:3] if depth == 3 else SHAPES)
    parts = range(rng.randint(2, 3)) if shape in SHAPES[3:] else ()
    return shape, [program(rng, depth + 1) for _ in parts]


class Trial:
    """One run of one program, with the outside world that it acts on."""

    def __init__(self, seed):
        self.order, self.tree = Random(f"order {seed}"), program(Random(seed), 0)
        self.effects, self.undone, self.running, self.starts = {}, set(), {}, 0

        def undo():
            self.undone.add(context().key)

        @stage(compensate=undo)
        async def work(text: str, fails: bool = False) -> str:
            step = context()._step
            self.effects[context().key] = step, text
            try:
                await self.running.setdefault(step, asyncio.Event()).wait()
            finally:
                self.running.pop(step, None)
            if fails:
                raise Fatal(text)
            return f"{step}!"

        @pipeline
        def question(text: Ref[str]) -> Ref[str]:
            return ask("desk", "Well?", text, answer=str)

        self.work, self.question = work, question

        @orchestrator(uses=[work, question], at_most=100)
        async def plan(text: str) -> str:
            self.starts += 1
            return await self.caught(self.tree, text)

        @pipeline
        def planned(text: Ref[str]) -> Ref[str]:
            return plan(text)

        self.pipeline = planned

    async def caught(self, tree, text):
        try:
            return await self.play(tree, text)
        except* CallError as group:
            text = f"caught {len(group.exceptions)}"
        return text

    async def play(self, tree, text):
        """Each call is given what the calls before it gave, so any change of order shows."""
        shape, parts = tree
        if shape in ("call", "fail"):
            return await self.work.call(text, shape == "fail")
        if shape == "ask":
            return await self.question.call(text)
        if shape == "row":
            for part in parts:
                text = await self.caught(part, text)
            return text
        if shape == "gather":
            return "".join(await asyncio.gather(*(self.play(part, text) for part in parts)))
        if shape == "group":
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self.play(part, text)) for part in parts]
            return "".join(task.result() for task in tasks)
        if shape == "semaphore":
            places, ended = asyncio.Semaphore(2), []

            async def limited(part):
                async with places:
                    ended.append(await self.caught(part, text + "".join(ended)))

            await asyncio.gather(*map(limited, parts))
            return "".join(ended)
        tasks = [asyncio.create_task(self.caught(part, text)) for part in parts]
        if shape == "completed":
            return "".join([await each for each in asyncio.as_completed(tasks)])
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for loser in list(pending)[:1]:  # any other is left open
            loser.cancel()
        return await self.work.call("".join(task.result() for task in done))

    async def run(self, site):
        async with site.runtime() as runtime:
            await runtime.start(self.pipeline, "go", id="r")
            while not (state := await self.at_rest(site)).ended:
                step = self.order.choice(sorted([*state.jobs, *state.waits]))
                if step in state.jobs:
                    self.running.pop(step).set()
                else:
                    [asked] = [e for e in await runtime.inbox() if e.id == question_id(step)]
                    await runtime.answer(asked.id, f"{step}?")
            output = (await runtime.get("r")).output
        made = [(e.index, e.callee, e.digest, e.after) for e in site.events("r", "call_made")]
        cancelled = sorted(event.index for event in site.events("r", "call_cancelled"))
        return state.ended, output, made, cancelled, self.effects, self.undone

    async def at_rest(self, site):
        """The run's state, once every open call waits for the test."""
        deadline = time.monotonic() + TIMEOUT
        while True:
            state = site.history("r").state
            assert not state.stranded, state.error
            jobs = state.jobs.values()
            if all(
                j.task is Task.STAGE and not j.interrupted and j.step.id in self.running
                for j in jobs
            ):
                return state
            assert time.monotonic() < deadline, f"it never came to rest: {[*state.jobs]}"
            await asyncio.sleep(0.003)


def question_id(step):
    return inbox.id_of("r", "question", step)


@pytest.mark.servers
@pytest.mark.timeout(1800)
async def test_a_replay_at_every_point_changes_no_call_and_no_key(site, request, monkeypatch):
    def new_site(name):
        (folder := site.folder / name).mkdir()
        if site.engine == "local":
            return Site(folder, folder / "ledger.db", "local")
        return Site(folder, request.getfixturevalue("postgres").new_database(), site.engine)

    kept, replays, cancels, undone = attempts.kept_of, 0, 0, 0
    for seed in range(SEEDS if site.engine == "local" else 2):
        unbroken, replayed = Trial(seed), Trial(seed)
        monkeypatch.setattr(attempts, "kept_of", kept)
        expected = await unbroken.run(new_site(f"unbroken-{seed}"))
        monkeypatch.setattr(attempts, "kept_of", lambda attempt: {})
        assert await replayed.run(new_site(f"replayed-{seed}")) == expected, f"seed {seed}"
        assert expected[0] == "completed"
        replays += replayed.starts - unbroken.starts
        cancels, undone = cancels + len(expected[3]), undone + len(expected[5])
    assert replays and cancels and undone
