"""A file as people save it reads like a clean one, or the message says why not."""

import datetime
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field

from podwall import InputError
from podwall.cli.batch import read_batch, read_json
from podwall.define.contracts import Contract


class Order(BaseModel):
    order_id: str
    units: int
    size: Literal["small", "large"] = "small"
    weight: float | None = None
    price: Decimal | None = None
    due: datetime.date | None = None
    gift: bool = False
    tags: list[str] = []
    fees: dict[str, list[Decimal]] = {}


ORDERS = [Order(order_id="007", units=2), Order(order_id="é,x", units=30)]


@pytest.fixture
def read(tmp_path):
    def read(name, content, kind=Order):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return [row.value for row in read_batch(str(tmp_path / name), Contract.of(kind)).rows]

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'order_id,units\n007,2\n"é,x",30'),
        ("a.CSV", "\ufeffOrder ID;UNITS\r\n007;2\r\n;\r\n\r\né,x;30\r\n"),
        ("a.csv", "sep=;\nOrders of May\n\nunits;order-id;\n2;007;\n30.0;é,x;\n"),
        ("a.csv", 'order_id, units\r007, 2 \rorder_id, units\r"é,x", 30\r'),
        ("a.tsv", "\torder_id\tunits\tsize\n0\t007\t2\t\n1\té,x\t30\tSmall\n"),
        ("a.jsonl", '\ufeff{"order_id":"007","units":2}\r\n\r\n{"order_id":"é,x","units":30}'),
        ("a.csv", 'order_id,units\n007 ,2\n" é,x",30'),
        ("a.jsonl", '[\n{"order_id":"007","units":2},\n{"order_id":"é,x","units":30}\n]'),
        ("a.json", '[{"order_id":"007","units":2},\n{"order_id":"é,x","units":30}]'),
        ("a.json", '{"order_id":"007",\n"units":2}\n{"order_id":"é,x","units":30}'),
    ],
)
def test_every_spelling_of_a_batch_reads_alike(read, name, content):
    assert read(name, content) == ORDERS


def test_cells_take_the_types_of_their_fields(read):
    header = "order_id;units;weight;price;due;gift;tags\n"
    [order] = read("a.csv", header + 'a;1;2,5;0,10;2024-01-31;TRUE;"[""x""]"')
    assert (order.weight, str(order.price), order.due.day) == (2.5, "0.10", 31)
    assert order.gift is True and order.tags == ["x"]


@pytest.mark.parametrize("cell", ["1.2E+01", "1,20E+01", "120e-1", "12e0"])
def test_scientific_notation_with_every_digit_is_an_integer(read, cell):
    assert read("a.csv", f"order_id;units\na;{cell}") == [Order(order_id="a", units=12)]


def test_between_tabs_only_quotes_around_a_whole_cell_are_not_text(read):
    cells = ['"Best" shop', '"open', '5" nail', '"""Best"" shop"', '"two\nlines"', '"last']
    orders = read("a.tsv", "order_id\tunits\n" + "".join(f"{cell}\t1\r\n" for cell in cells))
    wanted = ['"Best" shop', '"open', '5" nail', '"Best" shop', "two\nlines", '"last']
    assert [order.order_id for order in orders] == wanted


def test_csv_rows_that_two_stray_quotes_may_have_joined_are_pointed_out(read, capsys):
    assert len(read("a.csv", 'order_id,units\n"two\nlines",1\n"a,1\n12",3')) == 2
    [warning] = capsys.readouterr().err.splitlines()
    assert "a.csv, line 4: a quote joins" in warning


def test_a_row_of_totals_is_pointed_out(read, capsys):
    assert len(read("a.csv", "order_id,units\ntotal recall,1\nb,2\nTotal,3")) == 3
    [warning] = capsys.readouterr().err.splitlines()
    assert "a.csv, line 4: this looks like a total" in warning


def test_a_float_is_rounded_and_a_decimal_keeps_its_digits(read):
    long, fitting = "12345678901234567.89", "0.30000000000000004"
    fees = f'{{"x":[{fitting},{long},"{long}"]}}'
    numbers = f'"weight":{long},"price":{long},"fees":{fees}'
    for [order] in (
        read("a.json", f'{{"order_id":"a","units":1,{numbers}}}'),
        read("a.csv", f"order_id;units;weight;price;fees\na;1;{long};{long};{fees}"),
    ):
        assert (order.weight, order.price) == (float(long), Decimal(long))
        assert order.fees == {"x": [Decimal(fitting), Decimal(long), Decimal(long)]}


def test_a_strict_model_can_be_read_from_csv(read):
    class Strict(BaseModel):
        model_config = ConfigDict(strict=True)
        units: int
        gift: bool

    assert read("a.csv", "units,gift\n3,no", Strict) == [Strict(units=3, gift=False)]


def test_a_list_is_one_input_when_the_pipeline_takes_a_list(read):
    assert read("a.json", "[1, 2]", list[int]) == [[1, 2]]
    assert read("a.json", "[1, 2]", int) == [1, 2]


def test_a_line_separator_inside_a_string_does_not_end_the_line(read):
    assert read("a.jsonl", '"a\u2028b"\n', str) == ["a\u2028b"]


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("a.csv", "order_id,size\na,small", "a.csv, line 1: the header lacks 'units'"),
        ("a.csv", 'order_id,units\n"a\nb",1\n\nc,x', "a.csv, line 5: field 'units'"),
        ("a.csv", "order_id,units\na,", "line 2: field 'units' is empty"),
        ("a.csv", "order_id,units\na,1.000", "line 2: field 'units': 1.000 may have"),
        ("a.csv", "order_id;units;weight\na;1;1,250", "field 'weight': 1,250 may have"),
        ("a.csv", "order_id,units,due\na,1,0", "field 'due': write the date 0 as"),
        ("a.csv", "order_id,units,due\na,1,01/02/2024", "date 01/02/2024 as YYYY-MM-DD"),
        ("a.csv", "order_id,units,due\na,1,20240131", "date 20240131 as YYYY-MM-DD"),
        ("a.csv", "order_id,units\na,1.23457E+11", "'units': 1.23457E+11 may be rounded"),
        ("a.csv", "order_id,units\na,1.2E+03", "'units': 1.2E+03 may be rounded"),
        ("a.csv", "order_id,units\na,1.25E+01", "line 2: field 'units'"),
        ("a.tsv", 'order_id\tunits\n"a\t1\nb\t2\n12"\t3', "line 2: a quote joins the next lines"),
        ("a.tsv", 'order_id\tunits\n"a\t1\nb\tx', "line 3: field 'units'"),
        ("a.csv", "order_id;units\na;2,000", "Write 2000 or 2."),
        ("a.csv", "order_id,units,weight\na,1,1e999", "line 2: field 'weight'"),
        ("a.csv", "order_id,units\na,1,000", "line 2: the row has 3 cells"),
        ("a.csv", "order_id,units,size\na,1", "line 2: the row has 2 cells"),
        ("a.csv", "order_id,units,Units\na,1,2", "more than one column for 'units'"),
        ("a.csv", 'order_id,units\n"a,1\nb,2', "line 2: this is not CSV"),
        ("a.csv", "order_id,units\né,1".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.csv", "order_id,units\n", "holds no input"),
        ("a.csv", "", "is empty"),
        ("a.jsonl", '{"order_id":"a","units":1}\n{"order_id":', "a.jsonl, line 2, column 13"),
        ("a.jsonl", '\n{"order_id":"a"}', "a.jsonl, line 2: field 'units'"),
        ("a.json", '[{"order_id":"a","units":1},\n\n{"units":1}]', "line 3: field 'order_id'"),
        ("a.json", '{"order_id":"a","units":1,"units":2}', "field 'units' is given twice"),
        ("a.json", '{"order_id":"a","units":1,"weight":NaN}', "field 'weight'"),
        ("a.json", '{"order_id":"\\ud800","units":1}', "a.json, line 1"),
        pytest.param("a.json", "[" * 100_000, "100 levels", id="deep"),
    ],
)
def test_bad_input_is_refused_with_its_place_and_cause(read, name, content, told):
    with pytest.raises(InputError) as refusal:
        read(name, content)
    assert told in str(refusal.value)


def test_several_bad_rows_are_named_at_once(read):
    with pytest.raises(InputError, match=r"(?s)line 2.*line 11.*There are more"):
        read("a.csv", "order_id,units\n" + "a,x\n" * 50)


def test_a_column_that_no_field_takes_is_pointed_out(read, capsys):
    assert read("a.csv", "order_id,units,wieght\n007,2,1") == ORDERS[:1]
    assert "'wieght'" in capsys.readouterr().err


def test_a_json_key_that_no_field_takes_is_pointed_out_but_an_alias_is_not(read, capsys):
    class Aliased(Order):
        kind: str = Field("", alias="class")

    rows = [f'{{"order_id":"a","units":1,"{key}":"x"}}\n' for key in ("class", "kind", "knid")]
    assert [order.kind for order in read("a.jsonl", "".join(rows), Aliased)] == ["x", "x", ""]
    assert capsys.readouterr().err.endswith("has no field for 'knid'.\n")


def test_a_value_is_json_text_or_a_file(tmp_path):
    (tmp_path / "a.json").write_text('{"a": 1}')
    assert read_json(str(tmp_path / "a.json")) == read_json('{"a": 1}') == {"a": 1}
    with pytest.raises(InputError, match=r"b\.json cannot be read"):
        read_json(str(tmp_path / "b.json"))
    with pytest.raises(InputError, match=r"b\.xlsx cannot be read: No such file"):
        read_json("b.xlsx")
    with pytest.raises(InputError, match="double quotes"):
        read_json("yes")
