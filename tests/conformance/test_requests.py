"""A request that contradicts the ledger is refused, and what `why` says of one comes true."""

from typing import Annotated

import pytest
from pydantic import AfterValidator

from podwall import ConflictError, Ref, Status, ask, pipeline, stage
from podwall.console.timeline import timeline_of
from podwall.investigate import wording
from podwall.investigate.why import why
from podwall.ledger import history, inbox
from podwall.ledger.analysis import RunAnalysis
from tests.conformance.effects import effect, refuse

hold, pay = effect("hold"), effect("pay", irreversible=True)


@pipeline
def booking(n: Ref[int]) -> Ref[int]:
    return refuse(hold(n))


@pipeline
def sale(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How many?", pay(hold(n)), answer=int)


def explained(site):
    return site.read(lambda tx: why(tx, history.load(tx, "r")))


def follows(site):
    return {one["command"]: one.get("follows") for one in explained(site)["next"]}


async def test_a_stage_whose_result_is_sealed_cannot_be_found_not_done(site, runtime):
    site.world.set("fail undo hold")
    assert (await runtime.run(booking, 1, id="r")).status is Status.STUCK
    with pytest.raises(ConflictError, match="has the result of 'hold' already"):
        await runtime.resolve("r", "hold", not_done=True)
    assert wording.leftovers(explained(site)) == "Effects: 1 standing."
    assert follows(site)["podwall resolve r hold --undone"] == "The run ends as failed."
    assert (await runtime.resolve("r", "hold", undone=True)).status is Status.FAILED


async def test_a_stage_whose_result_came_late_cannot_be_found_not_done(site, runtime):
    site.world.set("fail pay")
    await runtime.run(sale, 1, id="r")
    await runtime._worker.ledger.write(lambda tx: inbox.page(tx, "r", "desk", "late:pay", "Late."))
    with pytest.raises(ConflictError, match="had a late result from 'pay'"):
        await runtime.resolve("r", "pay", not_done=True)
    assert "podwall resolve r pay --not-done" not in follows(site)


async def test_a_cancel_after_an_irreversible_stage_and_its_retry_are_foretold(site, runtime):
    await runtime.run(sale, 1, id="r")
    assert follows(site)["podwall cancel r"] == (
        "The run is stuck at pay, which cannot be undone. "
        "Until that is settled, nothing undoes hold."
    )
    assert (await runtime.cancel("r")).status is Status.STUCK
    with pytest.raises(ConflictError, match="has been cancelled already, and is stuck"):
        await runtime.cancel("r")
    assert follows(site)["podwall retry r"].startswith("This takes the cancellation back.")
    assert (await runtime.retry("r", by="desk")).status is Status.WAITING
    told = wording.request(explained(site)["requests"][-1])
    assert told == "desk asked for a retry, which took the cancellation back"
    assert site.world.notes("undo") == []


def positive(n):
    if n <= 0:
        raise ValueError("must be positive")
    return n


@stage(irreversible=True)
async def wire(n: int) -> Annotated[int, AfterValidator(positive)]:
    raise ConnectionError("the bank hung up")


@pipeline
def transfer(n: Ref[int]) -> Ref[int]:
    return wire(n)


async def test_a_refused_result_is_no_attempt_and_a_settled_doubt_is_no_doubt(site):
    async with site.runtime(transfer) as runtime:
        await runtime.run(transfer, 1, id="r")
        async with site.runtime() as without_code:
            await without_code.resolve("r", "wire", result=-1)
        run = await runtime.wait("r")
        [cause] = explained(site)["causes"]
        assert len(cause["attempts"]) == 1
        assert cause["message"] == "ConnectionError: the bank hung up"
        assert ["must be positive" in reason for reason in cause["refused"]] == [True]
        assert "the bank hung up" in run.error.message and "must be positive" in run.error.message
        assert "the bank hung up" in explained(site)["steps"][-1]["detail"]
        assert [row.attempts for row in timeline_of(RunAnalysis(site.history("r")), 0).rows] == [1]
        assert "may or may not" in wording.cause_title(cause)
        await runtime.resolve("r", "wire", not_done=True)
    [cause] = explained(site)["causes"]
    assert wording.cause_title(cause).endswith("a person found that it never happened")
