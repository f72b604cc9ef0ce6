from datetime import date
from decimal import Decimal
from itertools import combinations
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field, TypeAdapter

from podwall import InputError
from podwall.base.errors import ContractError
from podwall.console.excerpts import excerpt
from podwall.console.forms import form_of, value_of
from podwall.console.layout import HEIGHT, lay_out
from podwall.define import decimals
from podwall.define.pipeline import program_of
from podwall.investigate.drawing import draw
from tests.console.apps import Terms, forty, orders


class Tree(BaseModel):
    name: str
    child: "Tree | None" = None


class Limits(BaseModel):
    cap: int | None = 5


class Offer(BaseModel):
    limits: Limits = Field(default_factory=Limits)
    loan_amount: Decimal = Field(Decimal("1.50"), alias="loanAmount")
    apr: float = Field(1, title="APR in percent")


def read(annotation, posted):
    return value_of(form_of(TypeAdapter(annotation).json_schema(), "Answer"), posted)


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (bool, "1", False),
        (bool | None, "", None),
        (int, "007", 7),
        (float, ".5", 0.5),
        (str, "null", "null"),
        (str, " a\n", " a\n"),
        (date, " 2030-01-31\n", "2030-01-31"),
        (Decimal, ".10", 0.1),
        (Decimal, "12345678901234567.89", "12345678901234567.89"),
        (Decimal, "1e" + "9" * 30, "1e" + "9" * 30),
        (Decimal | None, "", None),
        (float | str, "2.5", 2.5),
        (float | str, "about two", "about two"),
        (str | float, "nan", "nan"),
        (Literal["a", 2], "1", 2),
        (list[str], " a\n\nb ", ["a", "b"]),
        (list[str], "", []),
        (list[int], "[1]", [1]),
        (Any, '{"a": null}', {"a": None}),
    ],
)
def test_what_is_typed_becomes_a_value(annotation, typed, value):
    assert repr(read(annotation, {"value": typed})) == repr(value)


def test_what_is_left_blank_is_left_to_the_contract():
    assert read(Terms, {"value.0": "1", "value.3": "", "value.5.0": ""}) == {"units": 1}
    nested = read(Tree, {"value.0": "a", "value.1.0": "b"})
    assert nested == {"name": "a", "child": {"name": "b"}}


@pytest.mark.parametrize(
    ("posted", "cause"),
    [
        ({}, "Fill in field 'units'"),
        ({"value.0": "1,5"}, "Type a number for field 'units'"),
        ({"value.0": "1", "value.1": "9"}, "choices for field 'carrier'"),
        ({"value.0": "1", "value.5.1": "2"}, "Fill in field 'address.street'"),
        ({"value.0": "1", "value.6": "{a"}, "field 'weights' is not JSON"),
    ],
)
def test_a_form_that_cannot_be_read_names_the_field(posted, cause):
    with pytest.raises(InputError, match=cause):
        read(Terms, posted)


def test_a_decimal_that_is_typed_as_json_loses_no_digits():
    value = read(list[Decimal], {"value": "[12345678901234567.89]"})
    with pytest.raises(ContractError, match=r"'\[0\]' would lose digits"):
        decimals.check(value, TypeAdapter(list[Decimal]).json_schema())


@pytest.mark.parametrize("pipeline", [forty, orders])
def test_no_nodes_overlap_and_every_arrow_points_down(pipeline):
    drawing = draw(program_of(pipeline).graph)
    widths = {box.id: 60 + 8 * len(box.title) for box in drawing.boxes}
    corners = lay_out(drawing, widths).corners
    for left, right in combinations(sorted(corners, key=corners.get), 2):
        (x, y), (other_x, other_y) = corners[left], corners[right]
        assert x + widths[left] < other_x or abs(y - other_y) > HEIGHT
    assert all(corners[arrow.source][1] < corners[arrow.target][1] for arrow in drawing.arrows)


def test_a_value_that_an_arm_passes_on_has_its_arrow():
    arrows = draw(program_of(orders).graph).arrows
    assert ("ship", "$output") in {(arrow.source, arrow.target) for arrow in arrows}


def test_an_excerpt_keeps_the_fields_after_a_long_one():
    assert excerpt({"a": [1, {"b": None}], "c": ""}) == ({"a": [1, {"b": None}], "c": ""}, False)
    part, is_cut = excerpt({"items": list(range(10_000)), "text": "x" * 10**6, "total": 5})
    assert (is_cut, part["total"]) == (True, 5)
    assert len(str(part)) < 50_000


def test_a_default_that_is_cleared_within_an_optional_group_becomes_null():
    assert read(Offer, {"value.0.0": "5"}) == {}
    assert read(Offer, {"value.0.0": ""}) == {"limits": {"cap": None}}


def test_fields_are_labelled_in_words_and_show_their_defaults():
    fields = form_of(Offer.model_json_schema(), "Answer").fields
    shown = [(field.label, field.initial) for field in fields]
    assert shown == [("Limits", ""), ("Loan amount", "1.50"), ("APR in percent", "1")]
