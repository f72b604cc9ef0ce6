"""Input for mypy, and never run. Each line that it must refuse says so, and why."""

import asyncio
from typing import Annotated, assert_type

from pydantic import BaseModel

from podwall.core.values import Failure
from podwall.define.context import Resource, context
from podwall.define.contracts import Require
from podwall.define.flow import branch, each, recover, repeat, switch
from podwall.define.orchestrator import orchestrator
from podwall.define.pipeline import pipeline
from podwall.define.policies import Breaker, Retry
from podwall.define.refs import Ref, pick
from podwall.define.stage import stage
from podwall.define.waits import ask, wait_for


class Application(BaseModel):
    amount: int


class Score(BaseModel): ...


class Risk(BaseModel): ...


class Hold(BaseModel): ...


class Decision(BaseModel): ...


class Bank:
    def hold(self, amount: int, idempotency_key: str) -> Hold:
        return Hold()

    def release(self, key: str, idempotency_key: str) -> None: ...


BANK = Resource[Bank]("bank")


def is_fresh(score: Score) -> bool:
    return True


def is_large(decision: Decision) -> bool:
    return True


@stage(
    timeout=5,
    retry=Retry(attempts=3, delay=0.2),
    breaker=Breaker("bureau", failures=5, cooldown=60),
)
async def credit_score(app: Application) -> Score:
    return Score()


@stage
def assess_risk(score: Annotated[Score, Require(is_fresh, "score is over a day old")]) -> Risk:
    return Risk()


@stage
def verify_income(app: Application, *, strict: bool = True) -> int:
    return 0


@stage
async def detect_fraud(app: Application, score: Score) -> bool:
    return False


def release(hold: Hold | None, app: Application) -> None:
    BANK.get().release(context().key, idempotency_key=context().undo_key)


@stage(compensate=release)
def hold_funds(app: Application) -> Hold:
    return BANK.get().hold(app.amount, idempotency_key=context().key)


@stage
def decide(income: int, risk: Risk | None, fraud: bool, hold: Hold) -> Decision:
    return Decision()


@pipeline(owner="credit-oncall")
def loan(app: Ref[Application]) -> Ref[Decision]:
    score = credit_score.or_cached(max_age=86_400)(app)
    draft = decide(
        verify_income(app),
        assess_risk.or_skip()(score),
        detect_fraud.or_ask("fraud-desk")(app, score),
        hold_funds(app),
    )
    return branch(
        is_large,
        draft,
        then=lambda: ask("credit-committee", "Approve this loan?", draft, answer=Decision),
        otherwise=lambda: draft,
    )


def inferred(app: Ref[Application], apps: Ref[list[Application]], score: Ref[Score]) -> None:
    assert_type(loan(app), Ref[Decision])
    assert_type(verify_income(app), Ref[int])
    assert_type(credit_score.after(score)(app), Ref[Score])
    assert_type(assess_risk.or_skip()(score), Ref[Risk | None])
    assert_type(pick(app, lambda p: p.amount), Ref[int])
    assert_type(each(apps, credit_score), Ref[list[Score]])
    assert_type(each(apps, loan), Ref[list[Decision]])
    assert_type(each(apps, lambda one: detect_fraud(one, score)), Ref[list[bool]])
    assert_type(branch(is_fresh, score, then=lambda: app), Ref[Application | None])
    assert_type(switch(is_fresh, score, {True: lambda: app}), Ref[Application])
    assert_type(repeat(score, lambda s: s, until=is_fresh, at_most=3), Ref[Score])
    assert_type(recover(lambda: app, otherwise=lambda why: why), Ref[Application | Failure])
    assert_type(wait_for("paid", Hold, timeout=5), Ref[Hold | None])


def miswired(app: Ref[Application], scores: Ref[list[Score]], score: Ref[Score]) -> None:
    detect_fraud(score, app)  # refused: swapped
    detect_fraud(app)  # refused: missing
    credit_score(app, score)  # refused: one too many
    assess_risk(app)  # refused: of the wrong type
    assess_risk(Score())  # refused: no Ref
    assess_risk(credit_score.or_skip()(app))  # refused: may be None
    loan(score)  # refused: of the wrong type for a pipeline
    each(scores, credit_score)  # refused: items of the wrong type
    branch(is_large, score, then=lambda: app)  # refused: a test of another type
    credit_score.or_use(hold_funds)  # refused: a fallback with another result
    pick(app, lambda p: p.amonut)  # refused: no such field
    print(app.amount)  # refused: a Ref is no value
    stage(is_fresh, retry=3)  # refused: an option of the wrong type


@pipeline
def wrong_result(app: Ref[Application]) -> Ref[Decision]:
    return credit_score(app)  # refused: not the declared result


@orchestrator(uses=[credit_score, assess_risk, loan], at_most=10)
async def planned(app: Application) -> Score:
    score = await credit_score.call(app)
    assert_type(score, Score)
    assert_type(await credit_score.or_skip().call(app), Score | None)
    assert_type(await asyncio.create_task(loan.call(app)), Decision)
    await credit_score.call(score)  # refused: an argument of the wrong type
    await credit_score.call()  # refused: missing
    await loan.call(app, app)  # refused: one too many
    return await loan.call(app)  # refused: a result of the wrong type


def wired_like_a_stage(app: Ref[Application], score: Ref[Score]) -> None:
    assert_type(planned(app), Ref[Score])
    planned(score)  # refused: of the wrong type for an orchestrator
