"""Questions, signals and timers."""

import asyncio
from datetime import date
from typing import Any

import pytest
from pydantic import BaseModel

from podwall import (
    ConflictError,
    ContractError,
    NotFoundError,
    Ref,
    ask,
    branch,
    pipeline,
    stage,
    wait_for,
)
from tests.conformance.effects import effect, error_of, total
from tests.conformance.site import until

a, b, c = map(effect, "abc")
pay = effect("pay", irreversible=True)


class Verdict(BaseModel):
    approved: bool


def is_approved(verdict: Verdict) -> bool:
    return verdict.approved


@pipeline
def approval(n: Ref[int]) -> Ref[int]:
    verdict = ask("committee", "Approve?", a(n), answer=Verdict)
    return branch(is_approved, verdict, then=lambda: pay(n), otherwise=lambda: b(n))


@pipeline
def thrice(n: Ref[int]) -> Ref[int]:
    for one in (a, b, c):
        n = ask("desk", "And now?", one(n), answer=int)
    return n


@pipeline
def half_asked(n: Ref[int]) -> Ref[int]:
    return total(a(n), ask("desk", "How much?", answer=int))


@pytest.mark.servers
async def test_effects_between_questions_happen_once_each_across_restarts(site, runtime):
    for number in range(3):
        worker = site.spawn(thrice, start={"r": 0})
        [question] = await until(runtime.inbox)
        worker.kill()
        assert question.about == [10 * number + 1]
        await runtime.answer(question.id, 10 * (number + 1))
    assert (await runtime.run(thrice, 0, id="r")).output == 30
    assert [note for note in site.world.notes() if note[1] == " "] == ["a 0", "b 10", "c 20"]


async def test_of_two_answers_one_wins_and_one_arm_runs(site):
    site.spawn(approval)
    await site.noted("worker ready")
    async with site.runtime(approval) as one, site.runtime(approval) as two:
        run = await one.run(approval, 0)
        [question] = await one.inbox("committee")
        yes, no = await asyncio.gather(
            one.answer(question.id, {"approved": True}, by="yes"),
            two.answer(question.id, Verdict(approved=False), by="no"),
            return_exceptions=True,
        )
        assert isinstance(yes, ConflictError) != isinstance(no, ConflictError)
        assert (await two.wait(run.id, ended=True)).status == "completed"
    winner, arm = ("no", "b 0") if isinstance(yes, ConflictError) else ("yes", "pay 0")
    assert site.world.notes("pay") + site.world.notes("b ") == [arm]
    entries = site.history(run.id).entries
    assert [entry.actor for entry in entries if entry.event.kind == "answered"] == [winner]


async def test_a_join_that_waits_for_a_person_gets_each_value_once_after_a_restart(site, runtime):
    worker = site.spawn(half_asked, start={"r": 0})
    await site.noted("worker ready")
    assert (await runtime.wait("r")).status == "waiting"
    worker.kill()
    await runtime.answer((await runtime.inbox())[0].id, 5)
    assert (await runtime.run(half_asked, 0, id="r")).output == 6
    assert site.world.notes("a ") + site.world.notes("total") == ["a 0", "total 1 5"]


async def test_a_wrong_answer_is_refused_by_field_and_the_question_stays(site, runtime):
    run = await runtime.run(approval, 0)
    async with site.runtime() as without_code:
        for answerer in (runtime, without_code):
            [question] = await answerer.inbox()
            with pytest.raises(ContractError, match="approved"):
                await answerer.answer(question.id, {"approved": "perhaps"})
            with pytest.raises(ContractError, match="field 'approved'"):
                await answerer.answer(question.id, {})
            with pytest.raises(ContractError, match="field 'reson' is none of 'approved'"):
                await answerer.answer(question.id, {"approved": True, "reson": "known to us"})
    assert (await runtime.get(run.id)).status == "waiting"
    assert await runtime.inbox() == [question]


async def test_a_cancelled_run_withdraws_its_question(site, runtime):
    run = await runtime.run(approval, 0)
    [question] = await runtime.inbox()
    await runtime.cancel(run.id)
    assert (await runtime.wait(run.id)).status == "cancelled"
    assert (await runtime.inbox(), site.world.notes("undo")) == ([], ["undo a 1"])
    with pytest.raises(ConflictError):
        await runtime.answer(question.id, {"approved": True})


@pytest.mark.parametrize("default", [{}, {"default": 7}])
async def test_a_question_times_out_in_whichever_worker_serves_it(site, default):
    @pipeline
    def hurried(n: Ref[int]) -> Ref[int]:
        return ask("desk", "How much?", n, answer=int, timeout=3600, **default)

    async with site.runtime() as first:
        assert (await first.run(hurried, 0, id="r")).status == "waiting"
    async with site.runtime(hurried) as second:
        site.clock.skip(3601)
        run = await second.wait("r", ended=True)
        assert [item.kind for item in await second.inbox()] == ([] if default else ["page"])
    assert run.output == 7 if default else error_of(run) == ("failed", "ask", "timeout")


@stage
def or_zero(n: int | None) -> int:
    return n or 0


@pipeline
def signing(n: Ref[int]) -> Ref[int]:
    return or_zero(wait_for("signed", int, timeout=3600, after=[a(n)]))


async def test_an_early_signal_is_kept_and_the_first_wins(site, runtime):
    site.world.set("hold a")
    run = await runtime.start(signing, 0)
    with pytest.raises(ContractError):
        await runtime.signal(run.id, "signed", "soon")
    with pytest.raises(NotFoundError, match="It takes 'signed'"):
        await runtime.signal(run.id, "singed", 1)
    await runtime.signal(run.id, "signed", 1)
    with pytest.raises(ConflictError, match="already has"):
        await runtime.signal(run.id, "signed", 2)
    site.world.set("free a")
    assert (await runtime.wait(run.id, ended=True)).output == 1


async def test_a_signal_from_elsewhere_wakes_a_waiting_run(site, runtime):
    run = await runtime.run(signing, 0)
    assert run.status == "waiting"
    async with site.runtime() as without_code:
        await without_code.signal(run.id, "signed", 3)
    assert (await runtime.wait(run.id, ended=True)).output == 3


async def test_a_wait_without_its_signal_is_a_timer(site, runtime):
    run = await runtime.run(signing, 0)
    site.clock.skip(3601)
    assert (await runtime.wait(run.id, ended=True)).output == 0


async def test_a_signal_that_only_the_worker_can_refuse_pages_the_owner(site):
    @pipeline(owner="oncall")
    def due(n: Ref[int]) -> Ref[date | None]:
        return wait_for("due", date)

    async with site.runtime() as runtime:
        await runtime.run(due, 0, id="r")
    async with site.runtime() as without_the_code:
        await without_the_code.signal("r", "due", "31/01/2024")
    async with site.runtime(due) as runtime:
        [page] = await until(runtime.inbox)
        assert page.owner == "oncall" and "refused the signal 'due'" in page.text
        await runtime.signal("r", "due", "2024-01-31")
        assert (await runtime.wait("r", ended=True)).output == date(2024, 1, 31)
        assert await runtime.inbox() == []


async def test_bytes_that_are_no_text_can_be_a_signal_an_answer_and_a_resolved_result(runtime):
    @stage(irreversible=True)
    def send(scan: bytes, signature: bytes) -> bytes:
        raise OSError("The reply was lost.")

    @pipeline
    def signed(n: Ref[int]) -> Ref[bytes]:
        scan = wait_for("scan", bytes)
        wait_for("note", Any, timeout=0)
        return send(scan, ask("desk", "Sign it?", scan, answer=bytes))

    await runtime.run(signed, 1, id="r")
    with pytest.raises(ContractError, match="cannot be written as JSON"):
        await runtime.signal("r", "note", b"\xff")  # it would come back as a dict
    await runtime.signal("r", "scan", b"\xff")
    await runtime.wait("r")
    [question] = await runtime.inbox("desk")
    await runtime.answer(question.id, b"\xfe")
    assert (await runtime.wait("r")).status == "stuck"
    await runtime.resolve("r", "send", result=b"\xff\x00")
    assert (await runtime.wait("r")).output == b"\xff\x00"
