"""CSV rows as JSON objects. The contract says which row is the header and what cells mean."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from podwall.base.errors import ContractError, InputError
from podwall.base.spreadsheets import (
    JOINED,
    ROUNDED,
    csv_reader,
    find_header,
    may_be_several_rows,
)
from podwall.cli import output
from podwall.core.limits import PAYLOAD_BYTES
from podwall.define import decimals
from podwall.define.compatibility import Schema, options_of
from podwall.define.contracts import Contract

_TITLE_ROWS = 10  # how far down the header may be
_TOTAL = re.compile(r"((grand|sub)[ -]?)?(totals?|sum):?", re.IGNORECASE)
_EXACT_BELOW = 10**15  # a spreadsheet keeps 15 digits
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+([eE][+-]?\d+)?", re.ASCII)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
# A shorter number, such as 20240131 or a spreadsheet's count of days, is not seconds since 1970.
_PLAIN_DATE = re.compile(r"\d{4}-\d\d-\d\d|\d{9}", re.ASCII)
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class _Column:
    field: str
    options: list[Schema]
    required: bool = False

    @property
    def kinds(self) -> set[str | None]:
        return {option.get("type") for option in self.options}

    def value(self, cell: str, delimiter: str) -> object:
        """What cannot be converted stays text, for the contract to take or refuse."""
        text, kinds = cell.strip(), self.kinds
        if not text:
            if "null" not in kinds and not kinds & {"string", None}:
                raise ContractError(f"field '{self.field}' is empty")
            return None if "null" in kinds else text
        choices = [
            c for o in self.options for c in ([o["const"]] if "const" in o else o.get("enum", ()))
        ]
        alike = [choice for choice in choices if str(choice).casefold() == text.casefold()]
        if alike:
            return alike[0] if len(alike) == 1 else text
        if "boolean" in kinds and "integer" not in kinds and text.casefold() in _TRUTHS:
            return _TRUTHS[text.casefold()]
        if kinds & {"integer", "number"}:
            return self._number(text, delimiter)
        if kinds & {"array", "object"} and text[0] in "[{":
            with suppress(ValueError, RecursionError):
                return decimals.loads(text)
        formats = {option.get("format") for option in self.options if option.get("type") != "null"}
        if formats and formats <= {"date", "date-time"} and not _PLAIN_DATE.match(text):
            raise ContractError(f"field '{self.field}': write the date {text:.80} as YYYY-MM-DD")
        return text

    def _number(self, text: str, delimiter: str) -> object:
        whole = "number" not in self.kinds
        if _MAYBE_THOUSANDS.fullmatch(text) and (whole or delimiter == ";" or "," in text):
            small = text[:-4] if whole else f"{text.replace(',', '.')}0"
            raise ContractError(
                f"field '{self.field}': {text} may have decimals or a thousands separator. "
                f"Write {re.sub('[.,]', '', text)} or {small}"
            )
        if delimiter != "," and _DECIMAL_COMMA.fullmatch(text):
            text = text.replace(",", ".")
        if "string" in self.kinds or not _NUMBER.fullmatch(text) or len(text) > 400:
            return text  # a Decimal among them, which a float would round
        if text.lstrip("+-").isdigit():
            return int(text)
        if not whole:
            return float(text)
        if "e" not in text.lower():
            return text
        # 1.2E+01 has every digit of 12, but 1.2E+03 is also how a spreadsheet shows 1234.
        number = Decimal(text)
        if int(number.as_tuple().exponent) > 0 or abs(number) >= _EXACT_BELOW:
            raise ContractError(f"field '{self.field}': {text} {ROUNDED}")
        return int(number) if number == int(number) else float(number)


def rows(name: str, text: str, contract: Contract) -> Iterator[tuple[int, str | ContractError]]:
    """Each row's line, and its JSON text or what is wrong with it."""
    csv.field_size_limit(PAYLOAD_BYTES)
    root = contract.spec.schema
    shapes = [option for option in options_of(root, root) if option.get("type") == "object"]
    if not shapes:
        raise InputError(f"{name}: a row gives fields, but {contract.name} has none. Use .jsonl.")
    known = {
        field: _Column(
            field,
            list(options_of(schema, root)),
            all(field in other.get("required", ()) for other in shapes),
        )
        for shape in shapes
        for field, schema in shape.get("properties", {}).items()
    }
    delimiter, header_line, header = find_header(
        name,
        lambda mark: islice(_records(name, text, mark), _TITLE_ROWS if known else 1),
        known,
        _key,
    )
    columns = _columns(f"{name}, line {header_line}", header, known)
    ignored = [column.field for column in columns if column and column.field not in known]
    if ignored and not any("additionalProperties" in shape for shape in shapes):
        output.warn(f"{name}: {contract.name} has no field for the columns {_listed(ignored)}.")
    for line, cells in _records(name, text, delimiter):
        if line > header_line and cells != header:
            if _TOTAL.fullmatch(next(filter(None, map(str.strip, cells)))):
                output.warn(f"{name}, line {line}: this looks like a total, but counts as a row.")
            try:
                if may_be_several_rows(cells, delimiter):
                    # CSV defines its quotes, but many programs write tabs and quote nothing.
                    if delimiter == "\t":
                        raise ContractError(f"{JOINED}. Remove the quote, or use a .jsonl file")
                    output.warn(f"{name}, line {line}: {JOINED}.")
                yield line, decimals.dumps(_fields(cells, columns, delimiter)).decode()
            except ContractError as error:
                yield line, error


def _records(name: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    file, start = io.StringIO(text, newline=""), 1
    reader = csv_reader(file, delimiter)
    while (offset := file.tell()) < len(text):
        lines_before = reader.line_num
        try:
            cells = next(reader)
            lines = reader.line_num - lines_before
        except csv.Error as error:
            too_long = "limit" in str(error)
            if too_long or delimiter != "\t":
                hint = "a cell is past the limit of 16 MiB" if too_long else "check its quotes"
                raise InputError(
                    f"{name}, line {start}: this is not CSV ({error}): {hint}."
                ) from None
            # Between tabs, quotes that enclose no whole cell are part of the text.
            file.seek(offset)
            cells, lines = file.readline().rstrip("\r\n").split("\t"), 1
        if any(cell.strip() for cell in cells):
            yield start, cells
        start += lines


def _columns(place: str, header: list[str], known: dict[str, _Column]) -> list[_Column | None]:
    by_key = {_key(field): column for field, column in known.items()}
    columns = [
        known.get(title) or by_key.get(_key(title)) or _Column(title, [{}]) if title else None
        for title in map(str.strip, header)
    ]
    fields = [column.field for column in columns if column]
    if missing := [field for field in known if known[field].required and field not in fields]:
        raise InputError(
            f"{place}: the header lacks {_listed(missing)}. It has {_listed(fields):.500}."
        )
    if known and not known.keys() & fields:
        raise InputError(f"{place}: the header names none of {_listed(list(known))}.")
    if twice := [field for field in known or fields if fields.count(field) > 1]:
        raise InputError(f"{place}: the header has more than one column for '{twice[0]}'.")
    return columns


def _fields(cells: list[str], columns: list[_Column | None], delimiter: str) -> dict[str, object]:
    named = max(index + 1 for index, column in enumerate(columns) if column)
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise ContractError(
            f"the row has {output.count(len(cells), 'cell')}, but the header has {named}"
            + (f". Put quotes around a cell that holds {delimiter!r}" if len(cells) > named else "")
        )
    return {
        column.field: column.value(cell, delimiter)
        for column, cell in zip(columns, cells, strict=False)
        if column and (column.required or cell.strip())
    }


def _key(title: str) -> str:
    return re.sub(r"[\s_-]+", "", title.casefold())


def _listed(names: list[str]) -> str:
    return ", ".join(f"{name!r:.80}" for name in names)
