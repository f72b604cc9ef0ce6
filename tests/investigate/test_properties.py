"""The static drill and forks on random pipelines. `PODWALL_SEEDS=30000` searches further."""

import os
import random
from typing import Any

from podwall import Fatal, InputError, Ref, context, pipeline
from podwall.core.commands import Task
from podwall.core.requests import has_landed
from podwall.define.pipeline import program_of
from podwall.investigate.drill import drill
from podwall.investigate.effects import GONE, effects_of
from podwall.investigate.fork import Fork
from podwall.investigate.why import why
from podwall.ledger import history
from podwall.ledger.analysis import RunAnalysis
from podwall.testing import Sandbox
from tests.core.graphs import COMPENSABLE, IRREVERSIBLE, PLAIN, _Drawing
from tests.core.simulation import Simulation

SEEDS = int(os.environ.get("PODWALL_SEEDS", 3000))
DRILLED = (Task.STAGE, Task.CHOOSE, Task.RECALL, Task.COMPENSATE)


class DrillableSimulation(Simulation):
    """Only the user's code and the cache fail in it, as in the drill."""

    def __init__(self, seed):
        super().__init__(seed)
        self.cancelling, self.crashiness, self.stuck_after = 0, 0, set()

    def ending(self, call):
        trouble, self.trouble = self.trouble, self.trouble * (call.task in DRILLED)
        ending, self.trouble = super().ending(call), trouble
        return ending

    def operate(self, step):
        if has_landed(blocker := self.state.blockers[step]):
            self.stuck_after.add(blocker.step.node.id)
        super().operate(step)


def test_the_drill_foresees_every_run_that_is_stuck_after_an_irreversible_stage():
    met = 0
    for seed in range(SEEDS // 15):
        night = DrillableSimulation(seed)
        if len(night.state.graph.nodes) < 30 and night.run().stuck_after:
            foreseen = {hazard["node"] for hazard in drill(night.state.graph)["hazards"]}
            assert night.stuck_after <= foreseen, f"seed {seed}"
            met += 1
    assert met >= 10


def pipeline_of(seed):
    drawn = _Drawing(random.Random(seed)).pipeline(depth=2)

    @pipeline
    def flow(given: Ref[Any]) -> Ref[Any]:
        return PLAIN[0](drawn(given))  # which fails, if the result is a field that is not there

    return flow


def arrange(sandbox, rng):
    def work(first=None, second=None):
        if rng.random() < 0.15:
            raise Fatal(f"{context().stage} broke")
        return rng.choice([[1, 2], [1, 2], [3], {"part": [1, 2]}])

    for one in (*PLAIN, *COMPENSABLE, *IRREVERSIBLE):
        sandbox._programs.overrides[one.name] = work
    sandbox._programs.overrides["holds"] = lambda value: rng.random() < 0.6
    sandbox._programs.overrides["colour"] = lambda value: rng.choice(["red", "green", "blue"])
    for name in ("desk", "go", "stop"):
        sandbox.reply(name, 1)


async def test_a_fork_calls_nothing_that_it_reuses_and_repeats_no_effect_unannounced():
    repeated = reused = 0
    async with Sandbox() as sandbox:
        arrange(sandbox, rng := random.Random(0))
        # Stages draw from `rng` in their threads' order, so a fixed set of seeds may miss a case.
        for seed in range(SEEDS // 10):
            if seed >= SEEDS // 100 and repeated and reused:
                break
            flow = pipeline_of(seed)
            run = await sandbox.run(flow, [1, 2], id=f"r{seed}")
            analysis = RunAnalysis(await sandbox._read(lambda tx, id=run.id: history.load(tx, id)))
            name = rng.choice(sorted(analysis.state.steps))
            try:
                fork = Fork(run.id, program_of(flow), [name])
                plan = await fork.start(sandbox, "ann", despite_risks=True)
            except InputError as error:
                assert "would run nothing" in str(error)
                continue
            await sandbox.wait(plan["id"])
            await sandbox._read(lambda tx, id=plan["id"]: why(tx, history.load(tx, id)))
            called = {c.step for c in sandbox.calls if c.run == plan["id"] and c._is_stage}
            stand = {step.id for step, effect in effects_of(analysis).items() if effect not in GONE}
            announced = {one["step"] for one in plan["effects"] if one["fate"] == "repeated"}
            assert called & stand <= announced, f"seed {seed}"
            assert not called & {one["step"] for one in plan["reused"]}, f"seed {seed}"
            repeated, reused = repeated + len(called & stand), reused + len(plan["reused"])
    assert repeated and reused
