import json
import math
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, get_args
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, PrivateAttr, RootModel, SecretStr, computed_field
from typing_extensions import TypedDict

from podwall import ContractError, DefinitionError, Ref, Require, contract
from podwall.base.errors import LimitError
from podwall.core.limits import PAYLOAD_BYTES, PAYLOAD_LEVELS
from podwall.define.contracts import Contract
from podwall.work.bus.cloudevents import BrokerMessage, decode

T = TypeVar("T")


class Grade(Enum):
    GOOD = "good"
    BAD = "bad"


class Point(NamedTuple):
    x: int
    tags: frozenset[str]


@dataclass
class Note:
    words: set[str]


class Labels(RootModel[set[str]]):
    pass


class Score(BaseModel):
    points: int = Field(default=0, alias="Points", ge=0)
    ratio: float | None = None
    extra: Any = None

    @computed_field
    def double(self) -> int:
        return self.points * 2


class Detailed(Score):
    reason: str = "thin file"


class Login(BaseModel):
    password: SecretStr


class Cached(BaseModel):
    _hits: int = PrivateAttr(0)


def with_hits():
    cached = Cached()
    cached._hits = 3
    return cached


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


def round_trip(annotation, value):
    checked = Contract.of(annotation)
    return checked.read(checked.seal(value).raw, checked.versions)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (None, None),
        (str, "Zoë \N{GRINNING FACE} \x00"),
        (int, 10**30),
        (Decimal, Decimal("0.10")),
        (bytes, b"text"),
        (datetime, datetime(2024, 2, 29, 1, 2, 3, 4, UTC)),
        (date | int, date(2024, 2, 29)),
        (timedelta, timedelta(days=1, microseconds=5)),
        (UUID, UUID(int=7)),
        (Grade, Grade.BAD),
        (dict[int, Grade], {10: Grade.GOOD, 9: Grade.BAD}),
        (tuple[int, str], (1, "a")),
        (Point, Point(1, frozenset("ab"))),
        (set[Point], {Point(1, frozenset("ab")), Point(0, frozenset())}),
        (Note, Note({"b", "a"})),
        (Score, Score(Points=750, extra={"a": [1]})),
    ],
)
def test_a_value_comes_back_equal_and_of_its_type(annotation, value):
    back = round_trip(annotation, value)
    assert (back, type(back)) == (value, type(value))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda inner: st.text() | st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(JSON)
def test_any_json_data_has_one_spelling(data):
    payload = Contract.of(Any).seal(data)
    assert json.loads(payload.raw) == data
    assert Contract.of(Any).seal(json.loads(payload.raw)) == payload


@pytest.mark.parametrize(
    ("annotation", "value", "raw"),
    [
        (dict[str, int], {"b": 1, "a": 2}, b'{"a":2,"b":1}'),
        (set[int], {16, 8, 100, 0}, b"[0,8,16,100]"),
        (set[int | str | None], {1, "a", None}, b'["a",1,null]'),
        (Labels, Labels(set("fedcba")), b'["a","b","c","d","e","f"]'),
        (list[Note], [Note(set("edcba"))], b'[{"words":["a","b","c","d","e"]}]'),
        (dict[int, set[int]], {1: {8, 1}}, b'{"1":[1,8]}'),
        (set[frozenset[int]], {frozenset({8, 1}), frozenset({0})}, b"[[0],[1,8]]"),
        (list[int], [2, 1], b"[2,1]"),
    ],
)
def test_keys_and_sets_are_sorted(annotation, value, raw):
    assert Contract.of(annotation).seal(value).raw == raw


@pytest.mark.parametrize(
    ("annotation", "value", "message"),
    [
        (float, math.nan, "the value is nan"),
        (list[float], [1.0, math.inf], r"field '\[1\]' is inf"),
        (Score, Score(ratio=math.nan), "field 'ratio' is nan"),
        (Score, Score(extra={"a": [-math.inf]}), r"field 'extra.a\[0\]' is -inf"),
        (Score, Score(extra=(1, 2)), r"field 'extra' is \(1, 2\), but would come back"),
        (Score, Score(extra={1: 2}), "field 'extra' .* would come back"),
        (Score, Score(extra=object()), "field 'extra' cannot be written"),
        (Score, Detailed(), "would come back"),
        (Score, Score.model_construct(points=-1), "field 'points': .* greater than or equal to 0"),
        (Login, Login(password="hunter2"), "field 'password' is a secret"),
        (Cached, with_hits(), "field '_hits' is 3"),
        (dict[str, Any], {"a": b"\xff"}, "field 'a' cannot be written"),
        (tuple[bytes, float], (b"\xff", math.nan), r"field '\[1\]' is nan"),
        (list[str], ["\ud800"], r"field '\[0\]'"),
        (int, "1", "valid integer, got '1'"),
        (int, None, "valid integer, got None"),
    ],
)
def test_a_value_that_would_not_survive_is_refused_by_its_field(annotation, value, message):
    with pytest.raises(ContractError, match=message):
        Contract.of(annotation).seal(value)


def test_every_reader_gets_its_own_copy():
    checked = Contract.of(Note)
    raw = checked.seal(Note({"a"})).raw
    checked.read(raw, {}).words.add("b")
    assert checked.read(raw, {}) == Note({"a"})


def test_outside_json_may_use_aliases_but_stored_json_uses_names():
    checked = Contract.of(Score)
    assert json.loads(checked.seal(checked.parse('{"Points": 3}')).raw)["points"] == 3


def test_a_payload_may_reach_its_limits():
    assert round_trip(Any, nested(PAYLOAD_LEVELS)) == nested(PAYLOAD_LEVELS)
    assert len(Contract.of(str).seal("x" * (PAYLOAD_BYTES - 2)).raw) == PAYLOAD_BYTES


def test_a_payload_past_its_size_is_refused():
    with pytest.raises(LimitError, match="16 MiB"):
        Contract.of(str).seal("é" * (PAYLOAD_BYTES // 2))


@pytest.mark.parametrize("levels", [PAYLOAD_LEVELS + 1, 300, 5000])
def test_a_payload_past_its_depth_is_refused(levels):
    checked = Contract.of(Any)
    with pytest.raises(LimitError, match="100 levels"):
        checked.seal(nested(levels))
    with pytest.raises(LimitError, match="100 levels"):
        checked.seal(checked.parse("[" * levels + "]" * levels))


def test_a_value_that_holds_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(LimitError, match="100 levels"):
        Contract.of(Any).seal(loop)


def test_a_type_that_pydantic_cannot_check_is_no_contract():
    class Connection:
        pass

    with pytest.raises(DefinitionError, match=r"Connection.* cannot be a contract"):
        Contract.of(list[Connection])


def test_require_is_judged_only_where_it_is_asked_for():
    checked = Contract.of(Annotated[int, Require(lambda n: n > 0, "it is not {positive}")])
    assert checked.read(b"0", {}) == 0
    assert checked.read(b"1", {}, require=True) == 1
    with pytest.raises(ContractError, match=r"^it is not \{positive\}$"):
        checked.read(b"0", {}, require=True)


def test_a_require_that_raises_refuses_the_value_and_names_its_field():
    checked = Contract.of(dict[str, Annotated[int, Require(lambda n: 1 / n, "it has an inverse")]])
    with pytest.raises(ContractError, match=r"field 'a': .*raised ZeroDivisionError"):
        checked.seal({"a": 0})


def from_older(data, version):
    return {"points": data["value"] * (10 if version == 1 else 1)}


@contract("Rating", version=3, upgrade=from_older)
class Rating(BaseModel):
    points: int


@contract("Limit", version=2, upgrade=lambda data: Limit(cents=data["euros"] * 100))
@dataclass
class Limit:
    cents: int


@contract("Row", version=2, upgrade=lambda data: {"name": data["title"]})
class Row(TypedDict):
    name: str


class Report(BaseModel):
    ratings: dict[str, list[Rating]]
    limit: Limit | None


@dataclass
class Box(Generic[T]):
    content: T


class Folder(TypedDict):
    rating: Annotated[Rating, "the latest"]


@pytest.mark.parametrize(
    ("annotation", "old", "stored", "new"),
    [
        (Rating, {"value": 7}, {}, Rating(points=70)),
        (Rating, {"value": 7}, {"Rating": 2}, Rating(points=7)),
        (Rating, {"points": 7}, {"Rating": 3, "Other": 2}, Rating(points=7)),
        (Limit, {"euros": 2}, {}, Limit(200)),
        (Row, {"title": "a"}, {}, {"name": "a"}),
        (Folder, {"rating": {"value": 1}}, {}, {"rating": Rating(points=10)}),
        (Rating | Limit, {"euros": 2}, {}, Limit(200)),
        (tuple[int, Limit], [1, {"euros": 2}], {}, (1, Limit(200))),
        (Box[Limit], {"content": {"euros": 2}}, {}, Box(Limit(200))),
        (
            Report,
            {"ratings": {"a": [{"value": 1}]}, "limit": None},
            {},
            Report(ratings={"a": [Rating(points=10)]}, limit=None),
        ),
    ],
)
def test_older_data_is_upgraded_wherever_it_lies(annotation, old, stored, new):
    assert Contract.of(annotation).read(json.dumps(old).encode(), stored) == new


@contract("Plain", version=2)
class Plain(BaseModel):
    points: int = 0


@pytest.mark.parametrize(
    ("annotation", "stored", "message"),
    [
        (Plain, {}, "it is Plain@v1, and this code's Plain@v2 has no upgrade="),
        (Plain, {"Plain": 3}, "it is Plain@v3, and this code's Plain@v2 is older"),
        (Rating, {}, "the upgrade to Rating@v3 raised KeyError"),
    ],
)
def test_data_that_cannot_be_upgraded_is_refused(annotation, stored, message):
    with pytest.raises(ContractError, match=message):
        Contract.of(annotation).read(b"{}", stored)


def test_a_contract_is_labelled_with_its_names_and_versions():
    class Child(Rating):
        pass

    assert Contract.of(list[Rating] | None).label == "list[Rating@v3] | None"
    assert Contract.of(Report).versions == {"Rating": 3, "Limit": 2}
    assert Contract.of(Child).label == "Child@v1"


def test_an_upgrade_gets_no_version_for_a_keyword_only_parameter():
    def add_region(old, *, region="north"):
        return old | {"region": region}

    @contract("Branch", version=2, upgrade=add_region)
    class Branch(BaseModel):
        region: str

    assert Contract.of(Branch).read(b"{}", {}) == Branch(region="north")


@pytest.mark.parametrize(
    ("earlier", "annotation", "label"),
    [
        (int | str, str | int, "str | int"),
        (list[int | str], list[str | int], "list[str | int]"),
        (Literal[1, 2], Literal[2, 1], "Literal[2, 1]"),
    ],
)
def test_a_label_does_not_depend_on_what_was_defined_earlier(earlier, annotation, label):
    Contract.of(*get_args(Ref[earlier]))
    assert Contract.of(*get_args(Ref[annotation])).label == label


def test_a_decimal_in_a_broker_message_keeps_its_digits():
    long = "12345678901234567.89"
    body = f'{{"b": [{long}, {long}, {long}], "a": [1, 0.5, "é"]}}'.encode()
    raw = decode(BrokerMessage("1", body, {}), "Prices").raw
    assert Contract.of(dict[str, tuple[Decimal, float, Any]]).parse(raw) == {
        "a": (1, 0.5, "é"),
        "b": (Decimal(long), float(long), float(long)),
    }


@pytest.mark.parametrize("fold", [0, 1])
def test_a_time_in_the_hour_that_a_clock_change_repeats_survives(fold):
    time = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=fold)
    [back] = round_trip(list[datetime], [time])
    assert back.timestamp() == time.timestamp()
