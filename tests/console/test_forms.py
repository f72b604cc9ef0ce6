"""From a contract to a form, and from what is typed to a value."""

import os
import subprocess
import sys
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, NaiveDatetime

from podwall import InputError
from podwall.console.form_values import value_of
from podwall.console.forms import form_of
from podwall.define.contracts import Contract
from tests.cli.shell import ROOT
from tests.console.apps import Terms


class Tree(BaseModel):
    name: str
    child: "Tree | None" = None


class Limits(BaseModel):
    cap: int | None = 5


class Offer(BaseModel):
    limits: Limits = Field(default_factory=lambda: Limits(cap=7))
    loan_amount: Decimal = Field(Decimal("1.50"), alias="loanAmount")
    apr: float = Field(1, title="APR in percent")
    reference: UUID = Field(default_factory=uuid4)
    desks: set[str] = Field(default_factory=lambda: {"a", "b", "c", "d", "e"})


def form(annotation):
    spec = Contract.of(annotation).spec_with_form
    return form_of(spec.form or spec.schema, "Answer")


def read(annotation, posted):
    return value_of(form(annotation), posted)


@pytest.mark.parametrize(
    ("annotation", "typed", "value"),
    [
        (bool, "1", False),
        (bool | None, "", None),
        (None, "", None),
        (int, "007", 7),
        (int, "1e30", 10**30),
        (float, ".5", 0.5),
        (str, "null", "null"),
        (str, " a\n", " a\n"),
        (date, " 2030-01-31\n", "2030-01-31"),
        (datetime, "2030-01-31T09:30+01:00", "2030-01-31T09:30:00+01:00"),
        (NaiveDatetime, "2030-01-31T09:30", "2030-01-31T09:30"),
        (Decimal, "12.50", "12.50"),
        (Decimal, "12345678901234567.89", "12345678901234567.89"),
        (Decimal | None, "", None),
        (float | str, "2.5", 2.5),
        (float | str, "007", "007"),
        (float | str, "about two", "about two"),
        (str | float, "nan", "nan"),
        (Literal["a", 2], "1", 2),
        (list[str], " a\n\nb ", ["a", "b"]),
        (list[str], "", []),
        (list[int], "[1]", [1]),
        (list[float], "[1.50]", [1.5]),
        (list[Decimal], "[12.50, 12345678901234567.89]", ["12.50", "12345678901234567.89"]),
        (Any, '{"a": null}', {"a": None}),
    ],
)
def test_what_is_typed_becomes_a_value(annotation, typed, value):
    assert repr(read(annotation, {"value": typed})) == repr(value)


@pytest.mark.parametrize(
    ("zone", "offset"), [("Europe/Berlin", "+02:00"), ("utc", "Z"), ("-03:30", "-03:30"), ("", "")]
)
def test_a_time_is_in_the_zone_beside_it(zone, offset):
    posted = {"value": "2030-07-01T09:30", "value:zone": zone}
    assert read(datetime, posted) == f"2030-07-01T09:30:00{offset}"


@pytest.mark.parametrize(
    ("annotation", "posted", "cause"),
    [
        (Terms, {}, "Fill in field 'units'"),
        (Terms, {"value.0": "1,5"}, "Type a number for field 'units'"),
        (Terms, {"value.0": "1", "value.1": "9"}, "choices for field 'carrier'"),
        (Terms, {"value.0": "1", "value.5.1": "2"}, "Fill in field 'address.street'"),
        (Terms, {"value.0": "1", "value.6": "{a"}, "field 'weights' is not JSON"),
        (Offer, {"value.2": ""}, "Fill in field 'apr'"),
        (Decimal, {"value": "1e" + "9" * 30}, "Type a number"),
        (date, {"value": "0"}, "Type a date"),
        (datetime, {"value": "20300131"}, "Type a time"),
        (datetime, {"value": "2030-02-30T09:30"}, "is no time, for the value: day .* range"),
        (datetime, {"value": "2030-10-27T02:30", "value:zone": "Europe/Berlin"}, "clocks change"),
        (datetime, {"value": "2030-01-31T09:30", "value:zone": "Europe"}, "a name such as"),
        (list[datetime], {"value": '["20300131"]'}, r"Type a date .* field '\[0\]'"),
    ],
)
def test_a_form_that_cannot_be_read_names_the_field(annotation, posted, cause):
    with pytest.raises(InputError, match=cause):
        read(annotation, posted)


def test_defaults_are_sent_as_shown_and_only_one_that_varies_is_left_to_the_contract():
    shown = {"limits": {"cap": 7}, "loanAmount": "1.50", "apr": 1, "desks": [*"abcde"]}
    assert read(Offer, {}) == shown
    assert read(Offer, {"value.0.0": "", "value.4": ""}) == shown | {
        "limits": {"cap": None},
        "desks": [],
    }
    labels = [field.label for field in form(Offer).fields]
    assert labels == ["Limits", "Loan amount", "APR in percent", "Reference", "Desks"]


def test_a_graph_that_lacks_the_defaults_of_factories_offers_to_leave_them_out():
    released = form_of(Offer.model_json_schema(), "Answer")
    assert value_of(released, {}) == {"loanAmount": "1.50", "apr": 1}
    assert value_of(released, {"value.4:switch": "given", "value.4": ""})["desks"] == []


def test_a_contract_that_holds_itself_is_filled_in_as_deep_as_is_chosen():
    assert read(Tree, {"value.0": "a"}) == {"name": "a", "child": None}
    posted = {"value.0": "a", "value.1:switch": "given", "value.1.0": "b"}
    assert read(Tree, posted)["child"] == {"name": "b", "child": None}
    assert read(Tree, posted | {"value.1:switch": "none"})["child"] is None


@pytest.mark.servers
def test_a_stored_form_is_the_same_in_every_process():
    code = f"from {__name__} import *; print(Contract.of(Offer).spec_with_form.form)"
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": path},
        )
        for seed in "12"
    }
    assert len(printed) == 1
