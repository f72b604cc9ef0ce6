import pytest
from pydantic import BaseModel

from podwall import (
    Choreography,
    ConflictError,
    ContractError,
    InputError,
    NotFoundError,
    Ref,
    ask,
    branch,
    contract,
    each,
    pipeline,
    recover,
    repeat,
    stage,
    wait_for,
)
from podwall.investigate import wording
from podwall.investigate.fork import Fork
from podwall.testing import Sandbox
from tests.investigate.harness import decide, enter, hold, loan, notify, payout, score
from tests.pods import triage


def fates(plan):
    return {(effect["step"], effect["run"]): effect["fate"] for effect in plan["effects"]}


@stage
async def grow(number: int) -> int:
    enter()
    return number + 1


async def test_a_fork_reuses_what_is_upstream_and_is_linked(harness):
    await harness.run(loan, 5)
    plan, run = await harness.fork(loan, "decide")
    assert (run.id, run.output, harness.world.calls) == ("r-fork-1", "yes", ["decide", "notify"])
    found = harness.why(run.id)
    assert found["links"]["forked_from"] == "r"
    assert found["steps"][1]["origin"] == {"run": "r", "version": 1}
    assert fates(plan) == {("hold", "r"): "reused"}


async def test_a_fork_that_fails_does_not_undo_the_effect_of_its_original(harness):
    await harness.run(loan, 5)
    harness.world.down = {"notify"}
    _, run = await harness.fork(loan, "decide")
    assert (run.status, list(harness.world.holds.values())) == ("failed", [5])
    assert [effect["state"] for effect in harness.why(run.id)["effects"]] == ["reused"]


async def test_an_effect_is_repeated_only_when_forced(harness):
    await harness.run(payout, 5)
    plan, run = await harness.fork(payout, "hold")
    assert fates(plan) == {("hold", "r"): "repeated", ("pay", "r"): "repeated"}
    assert (run, harness.world.calls) == (None, [])
    await harness.fork(payout, "pay", force=True)
    assert (harness.world.payments, len(harness.world.holds)) == ([5, 5], 1)


async def test_an_undone_effect_is_not_reused_but_can_be_made_anew_once(harness):
    await harness.run(loan, 5, down=["notify"])
    plan, run = await harness.fork(loan, "notify")
    assert (run, fates(plan)) == (None, {("hold", "r"): "reused_undone"})
    plan, run = await harness.fork(loan, "hold")
    assert (run.output, fates(plan)) == ("yes", {("hold", "r"): "made_anew"})
    plan, run = await harness.fork(loan, "hold")
    assert (run, fates(plan)["hold", "r-fork-1"]) == (None, "repeated")
    assert len(harness.world.holds) == 1


async def test_a_fork_of_a_fork_knows_whose_effect_it_has(harness):
    await harness.run(loan, 5, down=["notify"])
    await harness.fork(loan, "notify", force=True)
    plan, run = await harness.fork(loan, "notify", run="r-fork-1")
    assert (run, fates(plan)) == (None, {("hold", "r"): "reused_undone"})


async def test_an_original_that_may_still_make_the_effect_is_a_risk(harness):
    @pipeline(owner="credit")
    def slow(amount: Ref[int]) -> Ref[int]:
        return hold(ask("desk", "How much?", grow(amount), answer=int))

    await harness.run(slow, 5)
    plan, run = await harness.fork(slow, "ask", change=9)
    assert (run, fates(plan)) == (None, {("hold", "r"): "raced"})


async def test_an_effect_that_its_run_may_yet_undo_is_a_risk(harness):
    await harness.run(loan, 5, down=["notify", "release"])
    plan, run = await harness.fork(loan, "notify")
    assert (run, fates(plan)) == (None, {("hold", "r"): "reused_open"})


async def test_set_lays_fields_over_the_old_result_and_the_stage_is_not_called(harness):
    @pipeline(owner="credit")
    def plain(amount: Ref[int]) -> Ref[str]:
        return notify(decide(score(amount)))

    await harness.run(plain, 5)
    _, run = await harness.fork(plain, "score", change={"points": 400})
    assert (run.output, harness.world.calls) == ("no", ["decide", "notify"])
    assert harness.why(run.id)["steps"][1]["detail"] == '{"amount":5,"points":400}'
    said = [wording.request(one).strip() for one in harness.why(run.id)["requests"]]
    assert said == ["ann started this fork", "ann set the result of score"]
    _, run = await harness.fork(plain, "input", change=8)
    assert harness.why(run.id)["steps"][1]["detail"] == '{"amount":8,"points":700}'


async def test_what_cannot_be_meant_is_refused_by_name(harness):
    class Score(BaseModel):
        points: int

    @stage
    async def typed(amount: int) -> Score:
        return Score(points=1)

    def is_large(amount: int) -> bool:
        return amount > 100

    @pipeline(owner="credit")
    def checked(amount: Ref[int]) -> Ref[Score]:
        branch(is_large, amount, then=lambda: grow(amount))
        return typed(amount)

    await harness.run(checked, 5)
    for error, words, names, options in [
        (NotFoundError, "no stage 'tpyed'. It has input, ", ["tpyed"], {}),
        (ContractError, "field 'points'", ["typed"], {"change": {"points": "many"}}),
        (ContractError, "no field 'pionts'", ["typed"], {"change": {"pionts": 2}}),
        (InputError, "is a switch", ["is_large"], {"change": True}),
        (InputError, "one step its result", ["typed", "is_large"], {"change": 1}),
        (InputError, "would run nothing", ["grow"], {}),
        (ConflictError, "is not this fork", ["typed"], {"id": "r"}),
    ]:
        with pytest.raises(error, match=words):
            await harness.fork(checked, *names, **options)
    with pytest.raises(InputError, match="of the pipeline 'checked', not 'loan'"):
        await harness.fork(loan, "score")


async def test_a_verdict_cannot_be_set_past_the_wall(harness):
    debate = triage.pipeline_of(triage.pod_of(triage.member("a")), owner="ci")
    await harness.run(debate, triage.CASE)
    with pytest.raises(InputError, match="is a pod"):
        await harness.fork(debate, "triage", change={"accepted": True})


async def test_the_same_id_joins_the_fork_and_repeats_nothing(harness):
    await harness.run(loan, 5, down=["notify"])
    runs = [(await harness.fork(loan, "hold", id="again"))[1] for _ in range(2)]
    assert runs[0] == runs[1]
    assert harness.world.calls == ["hold", "decide", "notify"]


async def test_answers_signals_and_fallbacks_are_reused(harness):
    @pipeline(owner="credit")
    def patient(amount: Ref[int]) -> Ref[str]:
        approved = decide.or_ask("desk")(score(amount))
        return notify.after(wait_for("go", int), grow.or_skip()(amount))(approved)

    await harness.run(patient, 5, down=["decide", "grow"])
    [question] = await harness.runtime.inbox()
    await harness.runtime.answer(question.id, False)
    await harness.runtime.signal("r", "go", 1)
    await harness.runtime.wait("r", ended=True)
    _, run = await harness.fork(patient, "notify")
    assert (run.output, harness.world.calls) == ("no", ["notify", "notify"])
    assert {one["served"] for one in harness.why(run.id)["fallbacks"]} == {"ask", "skip"}
    assert await harness.runtime.inbox() == []


async def test_one_item_or_iteration_can_be_run_again(harness):
    def is_enough(number: int) -> bool:
        return number >= 4

    @pipeline(owner="credit")
    def loops(numbers: Ref[list[int]]) -> Ref[list[int]]:
        return each(numbers, lambda one: repeat(one, grow, until=is_enough, at_most=9))

    await harness.run(loops, [0, 2, 7])
    _, run = await harness.fork(loops, "grow[0][2]")
    assert (run.output, len(harness.world.calls)) == ([4, 4, 8], 2)
    _, run = await harness.fork(loops, "grow[1][0]", change=20)
    assert (run.output, len(harness.world.calls)) == ([4, 20, 8], 2)


async def test_a_caught_failure_stays_caught_unless_the_fork_begins_inside_it(harness):
    @pipeline(owner="credit")
    def guarded(amount: Ref[int]) -> Ref[int]:
        def body():
            held = hold(amount)
            notify.after(held)(Ref.of(True))
            return held

        return grow(recover(body, otherwise=lambda failure: Ref.of(0)))

    await harness.run(guarded, 5, down=["notify"])
    plan, run = await harness.fork(guarded, "grow")
    assert (run.output, plan["effects"], harness.world.calls) == (1, [], ["grow"])
    plan, run = await harness.fork(guarded, "notify")
    assert (run, fates(plan)) == (None, {("hold", "r"): "reused_undone"})


async def test_todays_graph_and_contracts_are_used(harness):
    def first_code():
        class Score(BaseModel):
            value: int

        @stage
        async def rate(amount: int) -> Score:
            return Score(value=amount)

        @pipeline(owner="credit")
        def rated(amount: Ref[int]) -> Ref[Score]:
            return rate(amount)

        return rated

    @contract("Score", version=2, upgrade=lambda old, *_: {"points": old["value"]})
    class Score(BaseModel):
        points: int

    @stage
    async def rate(amount: int) -> Score:
        raise AssertionError("it is upstream")

    @stage
    async def double(score: Score) -> int:
        return 2 * score.points

    @pipeline(owner="credit")
    def rated(amount: Ref[int]) -> Ref[int]:
        return double(rate(amount))

    await harness.run(first_code(), 5)
    assert (await harness.fork(rated, "double"))[1].output == 10


async def test_a_delivery_is_not_forked():
    class Order(BaseModel):
        units: int

    @stage
    def pack(order: Order) -> None: ...

    shop = Choreography("shop", stages=[pack])
    async with Sandbox(serve=[shop]) as sandbox:
        sandbox.fail(pack)
        await sandbox.publish(Order(units=1), id="e")
        await sandbox.idle()
        [call] = sandbox.calls
        with pytest.raises(InputError, match="podwall dead-letters"):
            await Fork(call.run, shop._programs[0], ["pack"]).start(sandbox, "ann")


async def test_an_effect_stands_for_the_whole_line_of_forks(harness):
    await harness.run(loan, 5, down=["decide"])
    harness.world.down = {"decide"}
    await harness.fork(loan, "hold", id="failed")
    await harness.fork(loan, "hold", id="failed too")
    harness.world.down = set()
    await harness.fork(loan, "hold", run="failed", id="good")
    for run in ("r", "failed", "failed too"):
        plan, forked = await harness.fork(loan, "hold", run=run)
        assert forked is None
        assert [(e["run"], e["fate"]) for e in plan["effects"] if e["risky"]] == [
            ("good", "repeated")
        ]
    assert len(harness.world.holds) == 1
