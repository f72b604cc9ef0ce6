"""`why`, `diff` and `pods`."""

import asyncio
from datetime import date

from podwall import Breaker, Claim, Ref, Runtime, ask, context, pipeline, stage, wait_for
from podwall.investigate import wording
from podwall.investigate.diff import changes, diff_runs
from podwall.investigate.pods import ENOUGH, pods
from tests.investigate.harness import Harness, decide, enter, hold, loan, payout, score
from tests.pods import triage
from tests.pods.triage import CASE, Verdict

FLAKY, BROKEN = Verdict.FLAKY, Verdict.BROKEN


def effects(found):
    return {effect["step"]: effect["state"] for effect in found["effects"]}


def commands(found):
    return [one["command"] for one in found["next"]]


async def test_a_failure_has_its_cause_inputs_effects_and_next_commands(harness):
    await harness.run(loan, 5, down=["decide"])
    found = harness.why()
    [cause] = found["causes"]
    assert (cause["step"], cause["message"]) == ("decide", "ConnectionError: decide is down")
    assert "in enter" in cause["traceback"]
    assert [(one["stage"], one["data"]["points"]) for one in cause["inputs"]] == [("score", 700)]
    assert (found["owner"], effects(found)) == ("credit", {"hold": "undone"})
    assert commands(found) == [
        "podwall replay APP r --stage decide",
        "podwall fork APP r --from hold",
    ]


async def test_a_failed_compensation_is_a_second_cause_with_the_key_to_look_for(harness):
    await harness.run(loan, 5, down=["decide", "release"])
    found = harness.why()
    assert [cause["kind"] for cause in found["causes"]] == ["exception", "compensation"]
    assert effects(found) == {"hold": "undo_failed"}
    assert [found["effects"][0]["key"]] == list(harness.world.holds)
    assert commands(found) == [
        "podwall retry r",
        "podwall resolve r hold --undone",
        "podwall resolve r hold --keep",
    ]


async def test_doubt_and_a_failure_after_an_irreversible_stage_are_told_apart(harness):
    await harness.run(payout, 5, down=["pay"])
    assert effects(harness.why()) == {"hold": "landed", "pay": "in_doubt"}
    assert "podwall resolve r pay --not-done" in commands(harness.why())
    await harness.run(payout, 5, id="s", down=["notify"])
    found = harness.why("s")
    assert wording.verdict(found) == "is stuck: notify failed after pay, which cannot be undone"
    assert commands(found)[0] == "podwall retry s"


async def test_an_open_breaker_is_explained_by_the_error_of_another_run(harness):
    guarded = stage(score.fn, breaker=Breaker("bureau", failures=1))

    @pipeline(owner="credit")
    def careful(amount: Ref[int]) -> Ref[dict[str, int] | None]:
        return guarded.or_skip()(amount)

    await harness.run(careful, 5, id="first", down=["score"])
    await harness.run(careful, 5)
    found = harness.why()
    assert [(one["kind"], one["served"]) for one in found["fallbacks"]] == [
        ("breaker_open", "skip")
    ]
    [change] = found["breakers"][0]["changes"]
    assert (change["run"], change["cause"]) == ("first", "ConnectionError: score is down")


async def test_a_completed_run_says_who_acted_on_what_and_who_answered(harness):
    @pipeline(owner="credit")
    def asking(amount: Ref[int]) -> Ref[int]:
        return hold(ask("desk", "How much?", decide(score(amount)), answer=int))

    await harness.run(asking, 5)
    assert wording.verdict(harness.why()) == "is waiting for desk"
    await harness.runtime.answer((await harness.runtime.inbox())[0].id, 3, by="ann")
    await harness.runtime.wait("r")
    found = harness.why()
    assert [(step["step"], step["inputs"], step["version"]) for step in found["steps"]] == [
        ("input", [], 0),
        ("score", [0], 1),
        ("decide", [1], 2),
        ("ask", [2], 3),
        ("hold", [3], 4),
    ]
    assert [wording.request(one) for one in found["requests"]] == ["ann answered ask"]


@pipeline(owner="desk")
def dates(number: Ref[int]) -> Ref[date]:
    return ask("desk", "When?", wait_for("sent", date), answer=date)


async def test_a_value_that_only_a_worker_could_refuse_is_marked(tmp_path):
    async def carry_on():
        async with Runtime(tmp_path / "ledger.db", engine="local") as worker:
            await worker.run(dates, 1, id="r")
            return Harness(worker, None).why()

    await carry_on()
    for request in ("signal", "answer"):
        for value in ("soon", "2030-01-31"):
            async with Runtime(tmp_path / "ledger.db", engine="local") as codeless:
                about = ("r", "sent") if request == "signal" else [(await codeless.inbox())[0].id]
                await getattr(codeless, request)(*about, value, by="ann")
            found = await carry_on()
    assert [wording.request(one) for one in found["requests"]] == [
        "ann gave the signal sent, but the value was refused",
        "ann gave the signal sent",
        "ann answered ask, but the value was refused",
        "ann answered ask",
    ]


def refuse(proposal, case: triage.Case):
    return "not_nondeterministic"


async def test_a_pod_shows_evidence_the_minority_and_who_gave_in(harness):
    members = triage.member("a", FLAKY), triage.member("b", BROKEN, FLAKY)
    await harness.run(
        triage.pipeline_of(triage.pod_of(*members, checkpoint=refuse), owner="ci"), CASE
    )
    [pod] = harness.why()["pods"]
    assert wording.ruling(pod) == 'checkpoint refuse rejected "flaky": not_nondeterministic'
    [cited] = pod["positions"][0]["claims"][0]["evidence"]
    assert cited == {"id": "log:17", "text": "ReadTimeout after 5 s"}
    assert [(one["member"], one["round"]) for one in pod["minority"]] == [("b", 1)]
    assert [(one["member"], one["new_evidence"]) for one in pod["changes"]] == [("b", [])]


async def test_made_up_evidence_is_the_walls_rejection(harness):
    liar = triage.member("a", FLAKY, claims=[Claim(statement="Seen", evidence=["log:99"])])
    await harness.run(triage.pipeline_of(triage.pod_of(liar), owner="ci"), CASE)
    [pod] = harness.why()["pods"]
    assert (pod["rejected_by"], pod["reason"]) == ("wall", "unknown_evidence")
    assert pod["positions"][0]["claims"][0]["evidence"] == [{"id": "log:99", "text": None}]


async def test_pods_counts_reasons_and_what_became_of_the_first_vote(harness):
    scripts = {
        "agreed": [[FLAKY], [FLAKY], [FLAKY]],
        "confirmed": [[FLAKY], [FLAKY], [BROKEN, FLAKY]],
        "changed": [[FLAKY, BROKEN], [FLAKY, BROKEN], [BROKEN]],
        "split": [[FLAKY], [FLAKY], [BROKEN]],
    }
    for name, said in scripts.items():
        members = (triage.member(who, *verdicts) for who, verdicts in zip("abc", said, strict=True))
        await harness.run(triage.pipeline_of(triage.pod_of(*members), owner="ci"), CASE, id=name)
    [pod] = harness.ask(pods)
    assert pod["first_vote"] == {"agreed": 1, "confirmed": 1, "changed": 1, "tied": 0}
    assert pod["reasons"] == [
        {"reason": "no_agreement", "debates": 1, "rate": 0.25, "run": "split"}
    ]
    assert (pod["rounds"]["mean"], pod["remarks"]) == (2, [])


async def test_pods_remarks_on_a_pod_that_never_argues_or_is_outgrown(harness):
    async def debate(name, number, *verdicts):
        members = (triage.member(who, one) for who, one in zip("ab", verdicts, strict=True))
        flow = triage.pipeline_of(triage.pod_of(*members, rounds=1), owner="ci")
        await asyncio.gather(*(harness.run(flow, CASE, id=f"{name}{n}") for n in range(number)))
        return [remark["kind"] for remark in harness.ask(pods)[0]["remarks"]]

    assert await debate("calm", ENOUGH, FLAKY, FLAKY) == ["not_worth_it"]
    assert await debate("split", 7, FLAKY, BROKEN) == ["not_worth_it", "outgrown"]


async def test_two_runs_part_where_equal_inputs_end_differently(harness):
    await harness.run(loan, 5)
    await harness.run(loan, 5, id="s", down=["decide"])
    await harness.run(loan, 6, id="t")
    found = {step["step"]: step["verdict"] for step in harness.ask(diff_runs, "r", "s")["steps"]}
    assert (found["score"], found["decide"], found["notify"]) == ("same", "diverged", "only_before")
    scored = harness.ask(diff_runs, "r", "t")["steps"][1]
    assert (scored["verdict"], scored["changes"][0]["path"]) == ("follows", "amount")


def test_values_differ_by_field_and_an_inserted_item_is_one_change():
    before = {"items": [{"a": 1}, {"a": 2}], "gone": None, "on": 1, "odd key": 1}
    after = {"items": [{"a": 0}, {"a": 1}, {"a": 2}], "on": True, "odd key": 2}
    assert changes(before, after) == [
        {"path": "items[0]", "after": {"a": 0}},
        {"path": "gone", "before": None},
        {"path": "on", "before": 1, "after": True},
        {"path": '["odd key"]', "before": 1, "after": 2},
    ]


async def test_runs_do_not_part_at_a_stage_that_was_stopped_for_anothers_failure(harness):
    begun = asyncio.Event()

    @stage
    async def slow(amount: int) -> int:
        if enter().down:
            begun.set()
            await asyncio.Event().wait()
        return amount

    @stage
    async def shaky(amount: int) -> int:
        if context().run_id == "bad":
            await begun.wait()
        enter()
        return amount

    @pipeline
    def pair(amount: Ref[int]) -> Ref[int]:
        slow(amount)
        return shaky(amount)

    await harness.run(pair, 1, "good")
    await harness.run(pair, 1, "bad", down=["shaky"])
    found = {
        step["step"]: step["verdict"] for step in harness.ask(diff_runs, "good", "bad")["steps"]
    }
    assert found == {"input": "same", "slow": "follows", "shaky": "diverged"}
