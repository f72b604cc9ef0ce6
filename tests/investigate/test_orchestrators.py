"""Every investigation, on an orchestrator that gathers, catches, cancels and waits."""

import asyncio
from typing import Annotated

import pytest
from pydantic import Field

from podwall import CallError, Fatal, InputError, Ref, ask, orchestrator, pipeline, recover, stage
from podwall.cli.commands.show import _show
from podwall.cli.explanation import Explanation
from podwall.define.pipeline import program_of
from podwall.investigate import deploys, wording
from podwall.investigate.bisect import bisect
from podwall.investigate.diff import diff_runs
from podwall.investigate.drawing import as_text, draw
from podwall.investigate.drill import drill
from tests.investigate.harness import WORLD, enter, hold, pay
from tests.investigate.test_fork import fates
from tests.investigate.test_replay import verdicts


@stage
async def look(n: int) -> int:
    world = enter()
    if f"look {n}" in world.down:
        raise Fatal("no luck")
    return n + 100 * (f"wrong {n}" in world.down)


@stage
async def flaky(n: int) -> int:
    enter()
    raise OSError("down")


@stage
async def endless(n: int) -> int:
    await asyncio.Event().wait()
    return n


@stage
async def write(n: int) -> int:
    enter()
    return n


@pipeline
def approval(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", n, answer=int)


def around(fn, *uses):
    made = orchestrator(uses=list(uses), at_most=50, name="plan")(fn)

    @pipeline
    def planned(n: Ref[int]) -> Ref[int]:
        return made(n)

    return planned


def research_with(last=lambda total: total, first=1):
    async def plan(n: int) -> int:
        loser = asyncio.create_task(endless.call(n))
        total = sum(await asyncio.gather(look.call(first), look.call(2), look.call(3)))
        loser.cancel()
        try:
            await flaky.call(total)
        except CallError as error:
            total += 10 * error.may_have_happened
        return last(await write.call(total + await approval.call(total)))

    return around(plan, endless, look, flaky, approval, write)


research = research_with()


async def answered(harness, run_id):
    [question] = [item for item in await harness.runtime.inbox() if item.kind == "question"]
    await harness.runtime.answer(question.id, 1000)
    return await harness.runtime.wait(run_id)


async def finished(harness, run_id="r", down=()):
    await harness.run(research, 0, run_id, down=down)
    run = await answered(harness, run_id)
    harness.world.calls = []
    return run


def steps_of(found):
    return {step["step"]: step for step in found["steps"]}


async def test_why_and_show_tell_of_a_wait_a_caught_failure_and_a_cancelled_call(harness, capsys):
    await harness.run(research, 0)
    found = harness.why()
    steps = steps_of(found)
    assert wording.verdict(found) == "is waiting for desk"
    assert (steps["plan"]["outcome"], steps["plan"]["attempts"]) == ("running", 0)
    assert steps["endless[0]"]["detail"] == "by plan, which cancelled the call"
    assert set(steps["flaky[4]"]["inputs"]) == {steps[f"look[{n}]"]["version"] for n in (1, 2, 3)}
    [caught] = found["fallbacks"]
    assert (caught["step"], wording.served(caught)) == ("flaky[4]", "caught by plan")
    assert (await answered(harness, "r")).output == 1016
    assert wording.verdict(harness.why()) == "completed, with 1 caught failure"
    harness.ask(_show, "r")
    lines = capsys.readouterr().out.splitlines()
    assert any(line.endswith("call 4: flaky(6), after 1, 2, 3") for line in lines)
    assert not [line for line in lines if " plan " in line and "attempt 1" in line]


async def test_why_names_the_call_that_broke_and_its_advice_reuses_the_others(harness, capsys):
    async def plan(n: int) -> int:
        try:
            await look.call(7)
        except CallError:
            n += await look.call(1)
        return n + await look.call(8)

    planned = around(plan, look)
    await harness.run(planned, 0, down=["look 7", "look 8"])
    found = harness.why()
    [cause] = found["causes"]
    assert (cause["step"], cause["inputs"][0]["data"], len(cause["attempts"])) == ("look[2]", 8, 1)
    assert [one["step"] for one in found["fallbacks"]] == ["look[0]"]
    assert found["next"][-1]["command"] == "podwall fork APP r --from 'look[2]'"
    Explanation(found).show()
    assert "arguments[0]  from plan  8" in capsys.readouterr().out
    _, run = await harness.fork(planned, "look[2]")
    assert (run.output, harness.world.calls) == (9, ["look"])


async def test_why_shows_a_functions_own_failure_without_attempts(harness):
    await harness.run(research_with(lambda total: total // 0), 0)
    await answered(harness, "r")
    [cause] = harness.why()["causes"]
    assert (cause["step"], cause["attempts"]) == ("plan", [])
    assert "total // 0" in cause["traceback"]


async def test_a_stuck_run_is_offered_a_retry_of_the_uncaught_call(harness):
    async def plan(n: int) -> int:
        return await look.call(await pay.call(await hold.call(n)))

    await harness.run(around(plan, hold, pay, look), 5, down=["look 5"])
    found = harness.why()
    assert wording.verdict(found) == "is stuck: look[2] failed after pay, which cannot be undone"
    follows = {one["command"]: one["follows"] for one in found["next"]}
    assert set(follows["podwall retry r"].split(" with ")[1][:-1].split(", ")) == {
        "look[2]",
        "plan",
    }
    undone = follows["podwall resolve r 'pay[1]' --undone"]
    assert undone == "A worker undoes hold[0]. The run ends as failed."


async def test_a_fork_repeats_a_caught_failure_as_the_function_saw_it(harness):
    await finished(harness)
    _, run = await harness.fork(research, "write")
    assert (run.output, harness.world.calls) == (1016, ["write"])
    assert {one["verdict"] for one in harness.ask(diff_runs, "r", run.id)["steps"]} <= {
        "same",
        "only_before",  # the call that was cancelled
    }


async def test_a_fork_from_one_call_reuses_those_beside_it_and_none_that_follow(harness):
    await finished(harness)
    plan, run = await harness.fork(research, "look[2]")
    assert {one["step"] for one in plan["reused"]} == {"look[1]", "look[3]"}
    assert (run.status, set(harness.world.calls)) == ("waiting", {"look", "flaky"})
    assert harness.world.calls.count("look") == 1


async def test_a_fork_sets_the_result_of_a_call(harness):
    await finished(harness)
    await harness.fork(research, "look[2]", change=50)
    assert (await answered(harness, "r-fork-1")).output == 1064
    assert "look" not in harness.world.calls


async def test_a_fork_from_a_call_that_the_function_gave_up_is_told_so(harness):
    await finished(harness)
    with pytest.raises(InputError, match=r"'plan' went on without endless\[0].*from 'plan'"):
        await harness.fork(research, "endless")


async def test_a_changed_function_forks_only_from_itself(harness):
    await finished(harness)
    changed = research_with(first=9)
    with pytest.raises(InputError, match=r"it was look\(1\), and now it is look\(9\).*from 'plan'"):
        await harness.fork(changed, "write")
    plan, _ = await harness.fork(changed, "plan")
    assert (plan["reused"], harness.world.calls.count("look")) == ([], 3)


async def test_a_fork_keeps_the_order_of_outcomes_even_behind_a_compensation(harness):
    async def until(is_so):
        while not is_so():
            await asyncio.sleep(0.001)

    async def undo_slowly(result: int | None) -> None:
        world = WORLD.get()
        world.calls.append("undoing")
        await until(lambda: "write" in world.calls)

    @stage(compensate=undo_slowly)
    async def early(n: int) -> int:
        raise Fatal("no")

    @stage
    async def late(n: int) -> int:
        await until(lambda: "undoing" in WORLD.get().calls)
        return n

    async def plan(n: int) -> int:
        failing, other = (asyncio.create_task(one.call(n)) for one in (early, late))
        await asyncio.wait([failing, other], return_when=asyncio.FIRST_COMPLETED)
        written = await write.call(2 if other.done() else 1)
        await asyncio.gather(failing, return_exceptions=True)
        return await look.call(written)

    planned = around(plan, early, late, write, look)
    assert (await harness.run(planned, 0)).output == 2
    _, run = await harness.fork(planned, "look")
    assert (run.output, harness.world.calls) == (2, ["look"])


async def test_a_fork_takes_over_whole_orchestrators_that_sealed_or_were_caught(harness):
    @orchestrator(uses=[look, flaky], at_most=5)
    async def inner(n: int) -> int:
        return await (flaky if n else look).call(await look.call(5))

    @pipeline
    def twice(n: Ref[int]) -> Ref[int]:
        first = inner(n)
        return write(recover(lambda: inner(first), otherwise=lambda _: first))

    await harness.run(twice, 0)
    _, run = await harness.fork(twice, "write")
    assert (run.output, harness.world.calls) == (5, ["write"])
    was, now = ([step["inputs"] for step in harness.why(one)["steps"]] for one in ("r", run.id))
    assert was == now


async def test_a_fork_reports_the_effects_of_calls_that_it_may_make_again(harness):
    async def plan(n: int) -> int:
        return await pay.call(await look.call(await hold.call(n)))

    planned = around(plan, hold, look, pay)
    await harness.run(planned, 5)
    plan, run = await harness.fork(planned, "look")
    assert (run, fates(plan)) == (None, {("hold[0]", "r"): "reused", ("pay[2]", "r"): "repeated"})
    assert plan["effects"][0]["handed_to"] == ["look[1]"]


async def test_diff_and_bisect_blame_the_call_and_not_the_orchestrator(harness):
    await finished(harness)
    await finished(harness, "s", down=["wrong 2"])
    found = verdicts(harness.ask(diff_runs, "r", "s"))
    assert [step for step, verdict in found.items() if verdict == "diverged"] == ["look[2]"]
    assert found["plan"] == "follows"
    first = harness.ask(bisect, "s", check=lambda seen: all(v["data"] < 100 for v in seen))["first"]
    assert (first["step"], first["inputs"][0]["data"]) == ("look[2]", 2)


async def test_replay_tries_the_function_on_its_recorded_outcomes(harness):
    await finished(harness)
    found = verdicts(await harness.replay(research))
    assert (found["plan"], found["look[2]"], set(found.values())) == ("same", "same", {"same"})
    harness.world.calls = []
    [step] = (await harness.replay(research_with(lambda n: -n), stage="plan"))["steps"]
    assert (step["kind"], step["after"]) == ("orchestrator", {"result": -1016})
    [step] = (await harness.replay(research_with(first=9), stage="plan"))["steps"]
    assert "it was look(1), and now it is look(9)" in step["after"]["error"]["message"]
    assert harness.world.calls == []


async def refuses_its_input(n: Annotated[int, Field(gt=9)]) -> int:
    return n


async def gives_text(n: int) -> int:
    return "text"


async def fails_twice(n: int) -> int:
    errors = []
    for callee in (flaky, look):
        try:
            await callee.call(n)
        except CallError as error:
            errors.append(error)
    raise ExceptionGroup("Both failed.", errors)


@pytest.mark.parametrize("plan", [refuses_its_input, gives_text, fails_twice])
async def test_replay_finds_no_change_in_a_function_that_fails_as_it_did(harness, plan):
    planned = around(plan, flaky, look)
    assert (await harness.run(planned, 1, down=["look 1"])).status == "failed"
    [step] = (await harness.replay(planned, stage="plan"))["steps"]
    assert (step["verdict"], step["after"]) == ("same", step["before"])


async def test_replay_skips_a_call_that_may_have_been_handed_an_effect(harness):
    async def plan(n: int) -> int:
        held = await hold.call(await look.call(n))
        await look.call(0)
        return await write.call(held)

    planned = around(plan, look, hold, write)
    await harness.run(planned, 5)
    found = verdicts(await harness.replay(planned))
    assert (found["look[0]"], found["write[3]"]) == ("same", "skipped")


async def test_check_replays_a_parked_run(harness):
    await harness.run(research, 0)
    assert harness.ask(deploys.check, programs=[program_of(research)]).ok
    [stranded] = harness.ask(deploys.check, programs=[program_of(research_with(first=9))]).stranded
    assert "it was look(1), and now it is look(9)" in stranded.error.message


async def test_check_names_the_exception_that_keeps_a_function_from_its_calls(harness):
    async def plan(n: int) -> int:
        raise KeyError("bug")

    await harness.run(research, 0)
    broken = around(plan, endless, look, flaky, approval, write)
    [stranded] = harness.ask(deploys.check, programs=[program_of(broken)]).stranded
    assert "now it makes none, since it fails (KeyError: 'bug')." in stranded.error.message


def test_the_graph_takes_the_result_from_the_function():
    graph = program_of(research).graph
    assert "  plan(input) -> int  [orchestrator, at most 50 calls]" in as_text(graph).splitlines()
    assert "      look(arguments[0]) -> int" in as_text(graph).splitlines()
    assert [one.source for one in draw(graph).arrows if one.target == "$output"] == ["plan"]


def test_the_drill_says_what_it_assumed_and_only_warns_of_that_order():
    @orchestrator(uses=[hold, pay, look], at_most=3)
    async def plan(n: int) -> int: ...

    @pipeline
    def then_write(n: Ref[int]) -> Ref[int]:
        return write(plan(n))

    found = drill(program_of(then_write).graph)
    warnings = {one["kind"]: one["nodes"] for one in found["warnings"]}
    assert warnings["assumed_order"] == ["hold", "pay", "look"]
    assert set(warnings["may_fail_after_irreversible"]) == {"plan", "look"}
    assert [one["nodes"] for one in found["hazards"]] == [["write"]]
    [refused] = [one for one in found["outcomes"] if one["mishap"] == "refuses"]
    assert (refused["status"], refused["served"], refused["undone"]) == ("failed", None, ["hold"])
    drilled = {one["node"] for one in drill(program_of(research).graph)["outcomes"]}
    assert drilled == {"plan", "endless", "look", "flaky", "write"}
