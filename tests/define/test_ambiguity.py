"""A reader never gets one member of its union for another."""

from datetime import date
from decimal import Decimal
from typing import Literal
from uuid import UUID

import pytest
from pydantic import BaseModel, create_model

from podwall import DefinitionError, Ref, branch, pipeline, stage
from podwall.define.contracts import Contract

Approved = create_model("Approved", reason=str)
Rejected = create_model("Rejected", reason=str)
Noted = create_model("Noted", reason=str, note=(str, ""))
Appealed = create_model("Appealed", reason=str, court=str)
Yes = create_model("Yes", reason=str, kind=(Literal["yes"], "yes"))
No = create_model("No", reason=str, kind=(Literal["no"], "no"))


class Nothing(BaseModel):
    pass


def hand_over(given, wanted):
    def make(n: int) -> given: ...
    def take(value: wanted) -> int: ...

    @pipeline
    def both(n: Ref[int]) -> Ref[int]:
        return stage(take)(stage(make)(n))


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (Rejected, Approved | Rejected),
        (Rejected, Noted | Rejected | None),
        (list[Rejected], list[Approved | Rejected]),
        (list[Rejected], list[Approved] | list[Rejected]),
        (date, str | date),
        (str, date | str),
        (list[str], list[bytes | str]),
        (str, str | UUID),
    ],
)
def test_a_type_that_would_pass_for_another_is_refused(given, wanted):
    with pytest.raises(DefinitionError, match="would pass for"):
        hand_over(given, wanted)


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (No(reason="r"), Yes | No),
        (Rejected(reason="r"), Appealed | Rejected),
        (Appealed(reason="r", court="c"), Rejected | Appealed),
        (Rejected(reason="r"), Nothing | Rejected),
        ("2024-01-31", str | date),
        (1.5, Decimal | float),
    ],
)
def test_what_is_let_through_comes_back_as_itself(value, wanted):
    hand_over(type(value), wanted)
    raw = Contract.of(type(value)).seal(value).raw
    assert type(Contract.of(wanted).read(raw, {})) is type(value)


def test_the_arms_that_give_a_pipelines_result_must_differ():
    def is_big(n: int) -> bool: ...

    yes, no = Ref.of(Approved(reason="")), Ref.of(Rejected(reason=""))
    with pytest.raises(DefinitionError, match=r"Approved .* would pass for Rejected"):

        @pipeline
        def judge(n: Ref[int]):
            return branch(is_big, n, then=lambda: yes, otherwise=lambda: no)
