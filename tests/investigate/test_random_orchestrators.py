"""The readers, on runs of random orchestrators. `PODWALL_FUZZ_ROUNDS` gives them more seeds."""

import asyncio
from random import Random
from types import SimpleNamespace

import pytest

from podwall import Fatal, InputError, Ref, context, orchestrator, pipeline, stage
from podwall.cli.commands.show import _show
from podwall.cli.explanation import Explanation
from podwall.console import create_app
from tests.conformance.test_replays import SEEDS, Trial
from tests.console.serving import client_of


def random_pipeline(seed, standing):
    """Its calls are stages, pipelines and orchestrators. `standing` gets their effects' keys."""
    trial, delays = Trial(seed), Random(seed)

    @stage(compensate=lambda: standing.discard(context().key))
    async def hold(text: str) -> str:
        standing.add(context().key)
        await asyncio.sleep(delays.random() / 200)
        return text[-30:]

    @stage
    async def look(text: str, fails: bool) -> str:
        await asyncio.sleep(delays.random() / 200)
        if fails:
            raise Fatal(text)
        return text[-20:] + context()._step

    @pipeline
    def in_a_row(text: Ref[str], fails: Ref[bool]) -> Ref[str]:
        return look(hold(text), fails)

    @orchestrator(uses=[hold, look], at_most=2)
    async def together(text: str, fails: bool) -> str:
        return "".join(await asyncio.gather(hold.call(text), look.call(text, fails)))

    callees = [look, in_a_row, together]
    trial.work = SimpleNamespace(
        call=lambda text, fails=False: callees[(len(text) + seed) % 3].call(text, fails)
    )

    @orchestrator(uses=[*callees, trial.question], at_most=100)
    async def plan(text: str) -> str:
        return await (trial.caught if seed % 4 else trial.play)(trial.tree, text)

    @pipeline
    def planned(text: Ref[str]) -> Ref[str]:
        return plan(text)

    return planned


async def read_and_end(harness, run, rng, *, cancels=False):
    """Answer its questions in some order, and show it each time that it is at rest."""
    runtime = harness.runtime
    console = client_of(create_app(runtime), "127.0.0.1", "http://localhost")
    while True:
        Explanation(found := harness.why(run.id)).show()
        harness.ask(_show, run.id)
        (await console.get(f"/runs/{run.id}")).raise_for_status()
        if run.status != "waiting":
            assert run.status != "stuck", run.error
            return found
        if cancels:
            await runtime.cancel(run.id)
        else:
            asked = [one.id for one in await runtime.inbox() if one.run == run.id]
            await runtime.answer(rng.choice(asked), "yes")
        run = await runtime.wait(run.id, ended=cancels)


def landed(found):
    return {one["step"]: one["key"] for one in found["effects"] if one["state"] == "landed"}


@pytest.mark.servers
@pytest.mark.parametrize("seed", range(SEEDS))
async def test_why_replay_and_fork_agree_with_what_the_run_did(harness, seed):
    rng, standing = Random(seed), set()
    planned = random_pipeline(seed, standing)
    found = await read_and_end(
        harness, await harness.run(planned, "go"), rng, cancels=seed % 7 == 0
    )
    assert set(landed(found).values()) == standing
    assert found["status"] == "completed" or not standing
    assert "changed" not in {one["verdict"] for one in (await harness.replay(planned))["steps"]}

    names = [one["step"] for one in found["steps"]]
    for name in rng.sample(names, min(4, len(names))):
        try:
            plan, fork = await harness.fork(planned, name, force=True)
        except InputError as error:
            assert f"went on without {name}" in str(error)
            continue
        made_twice = landed(await read_and_end(harness, fork, rng)).keys() & landed(found).keys()
        assert made_twice <= {one["step"] for one in plan["effects"] if one["fate"] == "repeated"}
