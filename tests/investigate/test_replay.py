import asyncio

import pytest

from podwall import InputError, NotFoundError, Records, Ref, branch, context, each, pipeline, stage
from tests.investigate import harness as old
from tests.investigate.harness import enter, hold, loan, notify, payout, score
from tests.pods import triage
from tests.pods.triage import CASE, Verdict


def verdicts(found):
    return {step["step"]: step["verdict"] for step in found["steps"]}


def loan_with(decide, score=score):
    @pipeline(owner="credit")
    def loan(amount: Ref[int]) -> Ref[str]:
        scored = score(amount)
        return notify(decide.after(hold.after(scored)(amount))(scored))

    return loan


def contents(harness):
    with harness.database.read() as tx:
        return list(tx._cursor.connection.iterdump())


async def test_each_stage_gets_its_stored_inputs_and_the_difference_is_by_field(harness):
    @stage(name="score")
    async def stricter(amount: int) -> dict[str, int]:
        return {"points": 500, "amount": amount}

    await harness.run(loan, 5)
    found = await harness.replay(loan_with(old.decide, stricter))
    assert verdicts(found) == {
        "score": "changed",
        "hold": "skipped",
        "decide": "same",
        "notify": "same",
    }
    assert found["steps"][0]["changes"] == [{"path": "points", "before": 700, "after": 500}]


async def test_no_effect_is_called_even_by_name_or_if_only_one_side_declares_it(harness):
    await harness.run(payout, 5)
    for name in ("hold", "pay"):
        assert verdicts(await harness.replay(payout, stage=name)) == {name: "skipped"}
    await harness.run(loan, 5, id="s")
    now_an_effect = stage(old.decide.fn, irreversible=True)
    assert verdicts(await harness.replay(loan_with(now_an_effect), "s", stage="decide")) == {
        "decide": "skipped"
    }
    assert harness.world.calls == []


async def test_a_stage_that_is_handed_an_effect_is_called_only_by_name(harness):
    @stage
    async def settle(held: int) -> int:
        enter()
        return held

    @pipeline(owner="credit")
    def settled(amount: Ref[int]) -> Ref[int]:
        return settle(hold(amount))

    await harness.run(settled, 5)
    assert verdicts(await harness.replay(settled))["settle"] == "skipped"
    assert verdicts(await harness.replay(settled, stage="settle")) == {"settle": "same"}
    assert harness.world.calls == ["settle"]


async def test_it_writes_nothing_and_sees_keys_and_records_as_they_were(harness):
    totals, rates = Records("totals", int), Records("rates", int)

    @stage
    def add(amount: int) -> tuple[int, int | None, str]:
        context().progress("adding")
        with context().budget.reserve(10) as spend:
            spend.used(3)
        total = totals.update("all", lambda old: (old or 0) + amount)
        return total, rates.read("eur"), context().key

    @pipeline(owner="credit", tokens=100)
    def count(amount: Ref[int]) -> Ref[tuple[int, int | None, str]]:
        return add(amount)

    await harness.run(count, 5)
    await harness.runtime.update_record(rates, "eur", lambda old: 2)
    await harness.run(count, 7, id="s")
    before = contents(harness)
    found = await harness.replay(count, "r", "s")
    assert [step["after"]["result"][:2] for step in found["steps"]] == [[5, None], [12, 2]]
    assert found["stages"][0]["same"] == 2
    assert contents(harness) == before


async def test_a_mended_failure_and_a_new_one_are_changes(harness):
    await harness.run(loan, 5, down=["decide"])
    [mended] = (await harness.replay(loan, stage="decide"))["steps"]
    assert (mended["before"]["error"]["kind"], mended["after"]) == ("exception", {"result": True})
    harness.world.down = {"decide", "score"}
    assert verdicts(await harness.replay(loan)) == {
        "score": "changed",
        "hold": "skipped",
        "decide": "same",
    }


async def test_a_test_that_would_take_the_other_arm_is_a_change(harness):
    def code(limit):
        def is_large(amount: int) -> bool:
            return amount > limit

        @pipeline(owner="credit")
        def sized(amount: Ref[int]) -> Ref[int | None]:
            return branch(is_large, amount, then=lambda: hold(amount))

        return sized

    await harness.run(code(10), 5)
    [step] = (await harness.replay(code(1)))["steps"]
    assert step["changes"] == [{"path": "", "before": False, "after": True}]


async def test_a_backtest_names_the_decisions_that_a_new_checkpoint_flips(harness):
    def lenient(proposal, case: triage.Case):
        return "noted" if "c" in case.notes else None

    def strict(proposal, case: triage.Case):
        return "too risky" if {"a", "c"} & {*case.notes} else None

    def mute(case, talk):
        raise AssertionError("no member is called")

    strict.__name__ = "lenient"
    then = triage.pipeline_of(
        triage.pod_of(triage.member("a", Verdict.FLAKY), checkpoint=lenient), owner="ci"
    )
    ids = [f"{note}{number}" for note in "abc" for number in range(3)]
    cases = [CASE.model_copy(update={"notes": [one[0]]}) for one in ids]
    await asyncio.gather(*(harness.run(then, *pair) for pair in zip(cases, ids, strict=True)))
    now = triage.pipeline_of(triage.pod_of(mute, checkpoint=strict), owner="ci")
    found = await harness.replay(now, *ids)
    assert [step["run"] for step in found["steps"] if step["flipped"]] == ["a0", "a1", "a2"]
    [total] = found["stages"]
    assert (total["same"], total["changed"], total["flipped"]) == (3, 6, 3)


async def test_a_wrong_name_or_app_is_refused(harness):
    await harness.run(loan, 5)
    with pytest.raises(NotFoundError, match=r"no stage 'scroe'\. It has score, "):
        await harness.replay(loan, stage="scroe")
    with pytest.raises(InputError, match="is of 'loan', which this app does not have"):
        await harness.replay(payout)


async def test_effects_that_an_each_has_gathered_are_still_effects(harness):
    @stage
    async def settle(held: list[int]) -> int:
        enter()
        return sum(held)

    @pipeline
    def batch(amounts: Ref[list[int]]) -> Ref[int]:
        held = each(amounts, hold)
        each(held, score)
        return settle(held)

    await harness.run(batch, [1, 2])
    assert set(verdicts(await harness.replay(batch)).values()) == {"skipped"}
    assert harness.world.calls == []
    plan, _ = await harness.fork(batch, "settle")
    assert {e["step"]: set(e["handed_to"]) for e in plan["effects"]} == {
        "hold[0]": {"settle", "score[0]"},
        "hold[1]": {"settle", "score[1]"},
    }
