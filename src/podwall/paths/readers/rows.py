"""Logs with one message to a line: JSON Lines and CSV."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic_core import from_json

from podwall.base.errors import InputError
from podwall.base.spreadsheets import JOINED, Header, csv_reader, find_header, may_be_several_rows
from podwall.paths.log import BadRecord, LogBuilder

TOO_BIG = "the JSON is nested too deeply, or has too long a number"
_FLAGS = ("--run-id", "--ts", "--from", "--to")
_LONGEST_CELL = 2**31 - 1


class Fields(NamedTuple):
    """What the log calls each part of a message."""

    run_id: str = "run_id"
    ts: str = "ts"
    sender: str = "from"
    recipient: str = "to"


def read_json_lines(lines: Iterable[str], origin: str, fields: Fields, log: LogBuilder) -> None:
    pick, add = itemgetter(*fields), log.add
    for number, line in enumerate(lines, 1):
        try:
            add(*pick(from_json(line)))
        except (ValueError, LookupError, TypeError):
            # Blank lines, nested fields and explanations are kept off the path of every line.
            try:
                if line.strip():
                    add_message(parse_line(line), fields, log)
            except BadRecord as error:
                log.refuse(f"{origin}, line {number}", error)


def parse_line(line: str) -> Any:
    try:
        # Files joined with `cat` keep their byte-order marks.
        return json.loads(line.removeprefix("\ufeff").rstrip())
    except json.JSONDecodeError as error:
        raise BadRecord(not_json(error)) from None
    except (ValueError, RecursionError):
        raise BadRecord(TOO_BIG) from None


def not_json(error: json.JSONDecodeError) -> str:
    return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"


def add_message(record: object, fields: Fields, log: LogBuilder) -> None:
    if not isinstance(record, dict):
        raise BadRecord(f"a message must be a JSON object, not {record!r:.60}")
    values = []
    for field, flag in zip(fields, _FLAGS, strict=True):
        try:
            values.append(look_up(record, field))
        except KeyError:
            raise BadRecord(
                f"no field {field!r} among {list(record)!r:.200} ({flag} names another)"
            ) from None
    log.add(*values)


def look_up(record: dict[str, Any], field: str) -> Any:
    """The value of a field, in which dots may lead into nested objects."""
    if field in record:
        return record[field]
    value: Any = record
    for key in field.split("."):
        if not isinstance(value, dict):
            raise KeyError(field)
        value = value[key]
    return value


def read_csv(
    head: list[str], lines: Iterator[str], origin: str, fields: Fields, log: LogBuilder
) -> None:
    """`head` is a copy of the first of `lines`, among which the header is looked for."""
    csv.field_size_limit(_LONGEST_CELL)  # A column that we ignore may hold a whole prompt.
    delimiter, above, header = _checked_header(head, origin, fields)
    columns = [header.index(label) for label in _labels(fields)]
    pick, needed = itemgetter(*columns), max(columns) + 1
    rows = csv_reader(islice(lines, above, None), delimiter)
    while True:
        number = above + rows.line_num + 1
        try:
            row = next(rows)
            spans_lines = above + rows.line_num > number
            if spans_lines and delimiter == "\t" and may_be_several_rows(row, delimiter):
                raise InputError(f"{origin}, line {number}: {JOINED}.")
            if len(row) < needed or (len(row) > len(header) and any(row[len(header) :])):
                raise BadRecord(f"{len(row)} cells, where the header has {len(header)}")
            run, time, sender, recipient = pick(row)
            log.add(run.strip(), time.strip(), sender.strip(), recipient.strip())
        except StopIteration:
            return
        except csv.Error as error:
            where, last = f"{origin}, line {number}", above + rows.line_num
            if last > number:
                # Skipping this as one line would hide all the lines that the quote swallowed.
                raise InputError(
                    f"{where}: a quote opens here and is not properly closed by line {last}."
                ) from None
            log.refuse(where, f"not valid CSV ({error})")
        except BadRecord as error:
            if any(cells := _labels(row)) and cells != header:
                log.refuse(f"{origin}, line {number}", error)


def _checked_header(head: list[str], origin: str, fields: Fields) -> Header:
    """The header, with its cells as labels. It must have each of the fields once."""
    filled = [(number, line) for number, line in enumerate(head, 1) if line.strip()]

    def first_rows(mark: str) -> Iterator[tuple[int, list[str]]]:
        # Each line is split alone, so that an open quote in a title cannot swallow the header.
        return ((number, next(csv_reader([line], mark, strict=False))) for number, line in filled)

    mark, number, cells = find_header(origin, first_rows, fields, _label, prefer_widest=True)
    header = _labels(cells)
    has_json = any(line.lstrip().startswith(("{", "[{")) for line in head)
    if has_json and set(_labels(fields)).isdisjoint(header):
        raise InputError(f"{origin}, line {filled[0][0]}: there is text above the JSON.")
    for field, label, flag in zip(fields, _labels(fields), _FLAGS, strict=True):
        if (count := header.count(label)) != 1:
            raise InputError(
                f"{origin}, line {number}: read as CSV, the header has {count or 'no'} columns "
                f"named {field!r}: {header!r:.200}. Name the right column with {flag}."
            )
    return Header(mark, number, header)


def _labels(row: Iterable[str]) -> list[str]:
    return [_label(cell) for cell in row]


def _label(cell: str) -> str:
    return "_".join(cell.removeprefix("\ufeff").casefold().split())
