from typing import Literal

import pytest
from pydantic import BaseModel

from podwall import (
    Breaker,
    Choreography,
    Outcome,
    Ref,
    Retry,
    ask,
    branch,
    each,
    pipeline,
    recover,
    repeat,
    stage,
    switch,
)
from podwall.define.pipeline import program_of
from podwall.investigate.drill import drill, drill_subscribers
from tests.pods import triage


def never(number: int) -> int:
    raise AssertionError("the static drill calls nothing")


def is_large(number: int) -> bool:
    raise AssertionError("the static drill calls nothing")


def lane(number: int) -> Literal["a", "b", "c"]:
    raise AssertionError("the static drill calls nothing")


check = stage(never, name="check", retry=Retry(attempts=1000), breaker=Breaker("bureau"))
mail = stage(never, name="mail")
hold = stage(never, name="hold", compensate=never)
book = stage(never, name="book", compensate=never)
pay = stage(never, name="pay", irreversible=True)


def drilled(body):
    @pipeline(owner="desk")
    def flow(number: Ref[int]) -> Ref[object]:
        return body(number)

    return drill(program_of(flow).outline)


def outcome(found, node, fault="fails"):
    [one] = (o for o in found["outcomes"] if (o["node"], o["mishap"]) == (node, fault))
    return {key: value for key, value in one.items() if value and key not in ("node", "mishap")}


def hazards(found):
    return {(hazard["kind"], *hazard["nodes"]) for hazard in found["hazards"]}


def test_each_fault_says_what_is_undone_left_and_paged():
    found = drilled(lambda n: pay(check(book(hold(n)))))
    undone = {"status": "failed", "undone": ["book", "hold"], "paged": ["desk"]}
    for fault in ("fails", "times_out", "breaker_open"):
        assert outcome(found, "check", fault) == undone
    assert outcome(found, "pay", "refuses") == undone
    stuck = {"status": "stuck", "paged": ["desk"]}
    assert outcome(found, "book", "undo_fails") == stuck | {
        "stuck_at": ["book"],
        "left": ["hold", "book"],
    }
    assert outcome(found, "pay", "times_out") == stuck | {
        "stuck_at": ["pay"],
        "left": ["hold", "book", "pay"],
    }
    assert found["hazards"] == []


LATE = {("fails_after_irreversible", "mail")}
ITEMS = Ref.of([1, 2, 3])


def caught(body):
    return recover(body, otherwise=lambda failure: Ref.of(0))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda n: mail(pay(n)), LATE),
        (lambda n: [mail(n), pay(n)][1], LATE),  # beside it, so it can end later
        (lambda n: pay.after(mail(n))(n), set()),
        (lambda n: mail.or_skip()(pay(n)), set()),
        (lambda n: mail.or_ask("desk")(pay(n)), set()),
        (
            lambda n: mail.or_ask("desk", timeout=60)(pay(n)),
            {("fails_after_irreversible", "mail|ask")},
        ),
        (lambda n: (lambda paid: caught(lambda: mail(paid)))(pay(n)), set()),
        (lambda n: caught(lambda: mail(pay(n))), LATE),
        (lambda n: branch(is_large, n, then=lambda: pay(n), otherwise=lambda: mail(n)), set()),
        (lambda n: mail(branch(is_large, n, then=lambda: n, otherwise=lambda: pay(n))), LATE),
        (lambda n: mail(recover(lambda: hold(n), otherwise=lambda failure: pay(n))), LATE),
        (lambda n: mail(check.or_use(pay)(n)), LATE),
        (lambda n: each(ITEMS, pay), {("irreversible_in_loop", "pay")}),
        (lambda n: each(ITEMS, lambda one: caught(lambda: pay(one))), set()),
    ],
)
def test_a_hazard_is_a_failure_that_can_follow_an_irreversible_stage(body, expected):
    assert hazards(drilled(body)) == expected


def test_arms_that_end_differently_are_told_apart():
    def body(n):
        return mail(switch(lane, n, {"a": lambda: hold(n), "b": lambda: book(n), "c": lambda: n}))

    found = [o for o in drilled(body)["outcomes"] if (o["node"], o["mishap"]) == ("mail", "fails")]
    assert {one["arms"]["lane"]: one["undone"] for one in found} == {
        '"a"': ["hold"],
        '"b"': ["book"],
        '"c"': [],
    }


def test_fallbacks_loops_and_recovers_carry_a_run_on():
    def body(n):
        looped = repeat(check.or_cached(max_age=60)(n), hold, until=is_large, at_most=10_000)
        return caught(lambda: mail(book(looped)))

    found = drilled(body)
    assert outcome(found, "check") == {"status": "completed", "served": "check|cached"}
    assert outcome(found, "check|cached", "misses")["status"] == "failed"
    assert outcome(found, "repeat", "reaches_limit")["undone"] == ["hold"]
    assert outcome(found, "mail") == {
        "status": "completed",
        "served": "recover",
        "undone": ["book"],
    }


def test_a_rejected_pod_pages_its_own_owner():
    @pipeline(owner="desk")
    def decide(case: Ref[triage.Case]) -> Ref[Outcome[triage.Verdict]]:
        return triage.pod_of(triage.member("a"))(case)

    found = drill(program_of(decide).outline)
    assert outcome(found, "triage", "rejected") == {"status": "completed", "paged": ["ci-oncall"]}


def test_warnings_are_no_hazards():
    fragile = stage(never, name="fragile", compensate=never, compensate_retry=Retry(attempts=1))
    found = drilled(lambda n: ask("boss", "Go?", fragile(n), answer=int))
    assert [(one["kind"], one["nodes"]) for one in found["warnings"]] == [
        ("endless_wait", ["fragile"]),
        ("single_undo", ["fragile"]),
    ]
    assert found["hazards"] == []


def test_twenty_branches_in_a_row_take_two_routes_and_not_a_million():
    def body(n):
        for _ in range(20):
            n = branch(is_large, n, then=lambda n=n: mail(n), otherwise=lambda n=n: n)
        return n

    assert drilled(body)["dry_runs"] <= 2 * (20 * 3 + 1)


class Order(BaseModel):
    units: int


class Paid(BaseModel):
    units: int


@stage(irreversible=True)
def charge(order: Order) -> Paid: ...


@stage
def ship(paid: Paid) -> None: ...


@pytest.mark.parametrize(
    ("saga", "expected"), [([ship], [["shop.ship"]]), ([charge], []), ([], [])]
)
def test_in_a_choreography_only_a_saga_undoes_across_subscribers(saga, expected):
    shop = Choreography("shop", stages=[charge, ship], saga=saga)
    graphs = {program.outline.name: program.outline for program in shop._programs}
    found = drill_subscribers(shop._spec, graphs)
    assert [hazard["nodes"] for one in found for hazard in one["hazards"]] == expected
