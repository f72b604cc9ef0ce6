"""Values as ordinary programs make them: numpy's, binary, changed unseen, or wrong in bulk."""

import json
import tracemalloc
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator, StrictBytes
from typing_extensions import TypeAliasType

from podwall import ContractError, contract
from podwall.define.contracts import Contract
from podwall.work.outside_values import as_json, check_against, check_spelling

BINARY = b"\xff\x00"
Blob = TypeAliasType("Blob", bytes)


class Words(BaseModel):
    words: list[str]


class Closed(BaseModel, extra="forbid"):
    name: str = ""


class Awkward(BaseModel):
    """Its fields have the names of a core schema's own keys."""

    type: list[str] = []
    default: list[str] = []
    config: dict[str, str] = {"type": "list"}


@pytest.mark.parametrize(
    ("annotation", "value", "place"),
    [
        (list[str], [1, 2], "[0]"),
        (Sequence[str], [1, 2], "[0]"),
        (deque[str], [1, 2], "[0]"),
        (set[str], [1, 2], "[0]"),
        (tuple[str, ...], [1, 2], "[0]"),
        (dict[str, str], {"a": 1, "b": 2}, "a"),
        (list[list[str]], [["a"], [1, 2], [3]], "[1][0]"),
        (dict[str, Words], {"a": {"words": [1, 2]}}, "a.words[0]"),
        (Awkward, {"type": [1, 2]}, "type[0]"),
        (Awkward, {"default": [1, 2]}, "default[0]"),
    ],
)
def test_checking_a_collection_stops_at_its_first_bad_item(annotation, value, place):
    checked, raw = Contract.of(annotation), as_json(value, "It").raw
    for attempt in (
        lambda: checked.parse(raw),
        lambda: checked.read(raw, {}),
        lambda: checked.seal(value, coerce=True),
    ):
        with pytest.raises(ContractError) as refused:
            attempt()
        assert str(refused.value) == f"field '{place}': Input should be a valid string, got 1"


def test_a_default_that_looks_like_a_schema_is_left_alone():
    assert Contract.of(Awkward).parse("{}").config == {"type": "list"}


def peak_of_refusing(attempt, message):
    tracemalloc.start()
    try:
        with pytest.raises(ContractError, match=message):
            attempt()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_unknown_fields_in_bulk_are_counted_and_only_five_are_spelt_out():
    checked, data = Contract.of(Closed), {f"k{n}": 1 for n in range(5000)}
    peak = peak_of_refusing(lambda: checked.check(data), r"^field 'k0': Extra.*; and 4995 more$")
    assert peak < 150 * len(data)


def test_a_schema_without_its_code_also_stops_at_the_first_bad_item():
    spec, data = Contract.of(dict[str, list[str]] | None).spec, {"a": [1] * 2000}
    check_against(spec, None)
    assert peak_of_refusing(lambda: check_against(spec, data), r"a\[0\]") < 200_000


class Pair(NamedTuple):
    left: int
    right: bool


@dataclass(frozen=True)
class Total:
    count: int


class Loose(BaseModel, extra="allow"):
    anything: Any


@pytest.mark.parametrize(
    ("annotation", "value", "raw"),
    [
        (int, np.arange(4).sum(), b"6"),
        (bool, np.arange(4).any(), b"true"),
        (int | None, np.uint8(3), b"3"),
        (list[int], list(np.arange(2)), b"[0,1]"),
        (dict[int, set[int]], {np.int64(1): {np.int32(2)}}, b'{"1":[2]}'),
        (Pair, Pair(np.int64(1), np.False_), b"[1,false]"),
        (Total, Total(np.int64(3)), b'{"count":3}'),
        (Loose, Loose(anything=np.int64(1), more=np.float32(0.5)), b'{"anything":1,"more":0.5}'),
    ],
)
def test_numpy_scalars_are_stored_as_pythons_own(annotation, value, raw):
    before = repr(value)
    assert Contract.of(annotation).seal(value).raw == raw
    assert repr(value) == before


@pytest.mark.parametrize(
    ("annotation", "value", "raw"),
    [
        (int | float, np.int64(3), b"3"),
        (int | float, np.int64(2**60 + 1), b"1152921504606846977"),
        (int | float, np.float32(3), b"3.0"),
        (float | bool, np.True_, b"true"),
        (dict[str, int | float], {"n": np.int64(3)}, b'{"n":3}'),
    ],
)
def test_a_numpy_scalar_keeps_its_type_in_a_union_with_float(annotation, value, raw):
    assert Contract.of(annotation).seal(value).raw == raw


def test_looking_for_numpy_refuses_no_value_that_refers_back_to_itself():
    class Reading(BaseModel):
        amount: int | float
        owner: Any = Field(None, exclude=True)

        def __eq__(self, other):
            return self.amount == other.amount

    reading = Reading(amount=3)
    reading.owner = reading
    assert Contract.of(Reading).seal(reading).raw == b'{"amount":3}'


def test_a_numpy_scalar_is_a_signal_or_progress_too():
    assert as_json({"done": np.int64(3)}, "The progress").raw == b'{"done":3}'


@pytest.mark.parametrize(
    "value", [np.float64(1.5), np.True_, np.timedelta64(3, "ns"), np.arange(1)]
)
def test_numpy_makes_no_integer_of_what_is_none(value):
    with pytest.raises(ContractError, match="valid integer"):
        Contract.of(int).seal(value)


class Upload(BaseModel, strict=True):
    name: bytes
    body: bytes = Field(max_length=2)


class Encoded(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    body: bytes


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (bytes, BINARY),
        (StrictBytes | None, BINARY),
        (list[int | bytes], [1, BINARY, b"text"]),
        (Sequence[bytes], [BINARY]),
        (tuple[Blob, Blob], (BINARY, b"")),
        (dict[str, Upload], {"a": Upload(name="é".encode(), body=BINARY)}),
        (tuple[bytes, Encoded], (BINARY, Encoded(body=BINARY))),
    ],
)
def test_any_bytes_come_back(annotation, value):
    checked = Contract.of(annotation)
    raw = checked.seal(value).raw
    assert checked.read(raw, {}) == checked.parse(raw) == checked.parse(raw.decode()) == value
    assert as_json(value, "The answer", binary=True).raw == raw or isinstance(value, set)
    check_against(checked.spec, json.loads(raw))
    check_spelling(checked.spec, json.loads(raw))


class Scanned(BaseModel):
    image: bytes = Field(alias="Image")
    price: Decimal


def test_binary_bytes_from_outside_keep_aliases_and_decimals_beside_them():
    checked, price = Contract.of(Scanned), "0.12345678901234567890123"
    value = checked.parse(f'{{"Image": {{"$podwall.base64": "/wA="}}, "price": {price}}}')
    assert (value.image, str(value.price)) == (BINARY, price)
    raw = as_json([value], "The answer", binary=True).raw
    assert json.loads(raw) == [{"Image": {"$podwall.base64": "/wA="}, "price": price}]


@pytest.mark.parametrize(("annotation", "text"), [(str, "/wA="), (bytes, "not base64")])
def test_a_schema_takes_base64_only_if_it_is_valid_and_for_bytes(annotation, text):
    with pytest.raises(ContractError, match="not of type 'string'"):
        check_against(Contract.of(annotation).spec, {"$podwall.base64": text})


def test_a_union_of_bytes_and_a_model_takes_base64_as_no_misspelt_field():
    check_spelling(Contract.of(bytes | Words).spec, {"$podwall.base64": "/wA="})
    with pytest.raises(ContractError, match="is none of 'words'"):
        check_spelling(Contract.of(bytes | Words).spec, {"base64": "/wA="})


@pytest.mark.parametrize(
    ("annotation", "value", "raw"),
    [
        (bytes, "é\0".encode(), '"é\\u0000"'.encode()),
        (bytes, b'{"$podwall.base64":"/wA="}', b'"{\\"$podwall.base64\\":\\"/wA=\\"}"'),
        (Encoded, Encoded(body=BINARY), b'{"body":"_wA="}'),
        (dict[str, str], {"$podwall.base64": "/wA="}, b'{"$podwall.base64":"/wA="}'),
        (bytes | dict[str, str], {"base64": "/wA="}, b'{"base64":"/wA="}'),
    ],
)
def test_what_could_always_be_stored_keeps_its_spelling_and_meaning(annotation, value, raw):
    checked = Contract.of(annotation)
    assert (checked.seal(value).raw, checked.read(raw, {})) == (raw, value)


def test_binary_bytes_have_one_spelling_and_the_same_schema_and_limits():
    assert Contract.of(bytes).seal(BINARY).raw == b'{"$podwall.base64":"/wA="}'
    assert Contract.of(bytes).spec.schema == {"format": "binary", "type": "string"}
    with pytest.raises(ContractError, match="at most 2 bytes"):
        Contract.of(Upload).seal(Upload.model_construct(name=b"", body=BINARY * 2))


def test_binary_bytes_pass_through_an_upgrade():
    @contract("Scan", version=2, upgrade=lambda old: {"image": old["body"]})
    class Scan(BaseModel):
        image: bytes

    assert Contract.of(Scan | int).read(b'{"body":{"$podwall.base64":"/wA="}}', {}).image == BINARY


@dataclass(unsafe_hash=True)
class Tally:
    name: str
    hits: int = field(init=False, default=0, compare=False)


class Account(BaseModel):
    id: int
    note: str = Field("", exclude=True)

    def __eq__(self, other):
        return self.id == other.id


def tally(hits):
    made = Tally("a")
    made.hits = hits
    return made


@pytest.mark.parametrize(
    ("annotation", "value", "name"),
    [
        (Tally, tally(3), "hits"),
        (list[Tally], [tally(0), tally(3), tally(4)], "[1].hits"),
        (set[Tally], {tally(3)}, "[0].hits"),
        (dict[str, Account], {"a": Account(id=1, note="private")}, "a.note"),
    ],
)
def test_a_change_that_equality_hides_is_warned_of_once_by_name(caplog, annotation, value, name):
    checked = Contract(annotation)
    assert checked.seal(value) == checked.seal(value)
    [warning] = caplog.messages
    assert f"field '{name}' does not come back" in warning
    assert "private" not in warning


def test_a_field_that_comes_back_is_not_warned_of(caplog):
    Contract(list[Tally | Account]).seal([tally(0), Account(id=1)])
    assert caplog.messages == []


def test_a_field_whose_equality_gives_no_bool_can_be_stored():
    @dataclass
    class Embedding:
        vector: Annotated[np.ndarray, PlainValidator(np.array), PlainSerializer(np.ndarray.tolist)]

    assert Contract.of(Embedding).seal(Embedding(np.arange(2))).raw == b'{"vector":[0,1]}'
