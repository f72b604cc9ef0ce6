"""INPUT: JSON text, standard input or a file, read and checked whole before any run starts."""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NoReturn

from podwall.base.errors import ContractError, InputError
from podwall.cli import output, spreadsheet
from podwall.define import canonical, decimals
from podwall.define.compatibility import options_of
from podwall.define.contracts import Contract, Payload

_SHOWN_PROBLEMS = 10
_MAX_BYTES = 2**30
_ADVICE_TO_SPLIT = "It is checked whole before any run starts, so split it into smaller files."
_TABLES = (".csv", ".tsv")
_LINES = (".jsonl", ".ndjson")
_FILE_NAME = re.compile(r"(?!\s*[{\[\"]).*\.[A-Za-z]{2,6}")
_NOT_BLANK = re.compile(r"[^ \t\n]")

# A line's number, and the JSON text that starts there or else what is wrong with it.
Item = tuple[int, str | ContractError]


@dataclass(frozen=True)
class BatchRow:
    place: str
    value: Any
    payload: Payload


@dataclass(frozen=True)
class Batch:
    rows: list[BatchRow]
    numbered: bool  # whether its runs are, ... and not just X


def read_batch(given: str, contract: Contract) -> Batch:
    with _source(given) as (name, text):
        suffix = Path(name).suffix.lower()
        if suffix in _TABLES:
            return Batch(_checked(name, spreadsheet.rows(name, text, contract), contract), True)
        return _json_batch(name, _with_line_feeds(text), contract, by_line=suffix in _LINES)


def _json_batch(name: str, text: str, contract: Contract, *, by_line: bool) -> Batch:
    """Items are cut from the text one by one, so that a file of bad ones is refused early."""
    by_line = by_line and not _is_list_of_inputs(text.lstrip(), contract)
    items = _lines(name, text) if by_line else _documents(name, text)
    first = list(islice(items, 2))
    numbered = by_line or len(first) > 1
    if not numbered and first and _is_list_of_inputs(first[0][1], contract):
        first, items, numbered = [], _documents(name, text, in_list=True), True
    items, seen = tee(chain(first, items))
    rows = _checked(name, items, contract)
    if ignored := _ignored([text for _, text in seen], rows, contract):
        output.warn(f"{name}: {contract.name} has no field for {', '.join(ignored):.500}.")
    return Batch(rows, numbered)


def read_json(given: str) -> Any:
    """One value, from JSON text, `-` or a file: an answer, a signal, an event."""
    with _source(given) as (name, text):
        items = _documents(name, _with_line_feeds(text))
        first = list(islice(items, 1))
        if (count := len(first) + sum(1 for _ in items)) != 1:
            raise InputError(f"{name} must hold one JSON value, but holds {count}.")
        return decimals.loads(first[0][1])


def refuse(headline: str, problems: list[str]) -> NoReturn:
    more = ["There are more."] if problems[_SHOWN_PROBLEMS:] else []
    raise InputError("\n  ".join([headline, *problems[:_SHOWN_PROBLEMS], *more]))


@contextmanager
def _source(given: str) -> Iterator[tuple[str, str]]:
    """A name for messages, and the text. A MemoryError in the block becomes an InputError."""
    is_file = _FILE_NAME.fullmatch(given) or os.path.exists(given)
    is_text = given != "-" and (_is_json(given) or not is_file)
    name = "The JSON argument" if is_text else "Standard input" if given == "-" else given
    try:
        yield name, given if is_text else _text_of(name, given)
    except MemoryError:
        raise InputError(
            f"{name} is too large for this process's memory. {_ADVICE_TO_SPLIT}"
        ) from None


def _text_of(name: str, given: str) -> str:
    too_large = InputError(f"{name} is past the limit of 1 GiB. {_ADVICE_TO_SPLIT}")
    try:
        if given != "-" and os.path.getsize(given) > _MAX_BYTES:
            raise too_large
        raw = bytearray()
        with nullcontext(sys.stdin.buffer) if given == "-" else open(given, "rb") as file:
            while chunk := file.read(2**20):
                raw += chunk
                if len(raw) > _MAX_BYTES:  # a pipe's size is not known in advance
                    raise too_large
        return raw.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: this is not UTF-8 text. Save it as UTF-8; "
            'a spreadsheet calls that "CSV UTF-8".'
        ) from None


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _lines(name: str, text: str) -> Iterator[tuple[int, str]]:
    # Not splitlines, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(re.finditer("^.*", text, re.MULTILINE), 1):
        yield from _documents(name, line[0], first_line=number)


def _documents(
    name: str, text: str, *, first_line: int = 1, in_list: bool = False
) -> Iterator[tuple[int, str]]:
    """Each JSON value of a text, or each item of the one list that it is known to hold."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, counted, end = first_line, 0, text.index("[") + 1 if in_list else 0
    while found := _NOT_BLANK.search(text, end):
        start = found.start()
        if in_list and found[0] in ",]":
            end = start + 1
            continue
        line, counted = line + text.count("\n", counted, start), start
        try:
            _, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            hint = "" if found[0] in '{["' else _NOT_JSON
            raise InputError(
                f"{name}, line {first_line + error.lineno - 1}, column {error.colno}: "
                f"this is not JSON: {error.msg.removesuffix(' at')}.{hint}"
            ) from None
        except RecursionError:
            raise InputError(f"{name}, line {line}: {canonical.TOO_DEEP}.") from None
        except ValueError as error:
            raise InputError(f"{name}, line {line}: {error}.") from None
        yield line, text[start:end]


_NOT_JSON = " Text goes in double quotes, and a table in a file whose name ends in .csv."


def _without_repeats(pairs: list[tuple[str, object]]) -> None:
    seen = set()
    for key, _ in pairs:
        if key in seen:
            raise ValueError(f"field {key!r:.80} is given twice")
        seen.add(key)


def _is_list_of_inputs(text: str, contract: Contract) -> bool:
    schema = contract.spec.schema
    kinds = {option.get("type") for option in options_of(schema, schema)}
    return text.startswith("[") and not kinds & {"array", None}


def _ignored(texts: list[str], rows: list[BatchRow], contract: Contract) -> list[str]:
    """The keys that went into no field, such as a misspelt one that has a default."""
    schema, lost = contract.spec.schema, set()
    for text, row in zip(texts, rows, strict=True):
        if text.startswith("{") and row.payload.raw.startswith(b"{"):
            lost |= json.loads(text).keys() - json.loads(row.payload.raw).keys()
    shapes = [
        option["properties"] for option in options_of(schema, schema) if "properties" in option
    ]
    return [repr(key) for key in sorted(lost.difference(*shapes))] if shapes else []


def _checked(name: str, items: Iterable[Item], contract: Contract) -> list[BatchRow]:
    rows, problems = [], []
    for line, text in items:
        place = f"{name}, line {line}"
        try:
            if isinstance(text, ContractError):
                raise text
            value = contract.parse(text)
            rows.append(BatchRow(place, value, contract.seal(value)))
        except ContractError as error:
            problems.append(f"{place}: {error}.")
            if len(problems) > _SHOWN_PROBLEMS:
                break
    if problems:
        refuse(f"No run was started. Each needs a valid {contract.name}.", problems)
    if not rows:
        raise InputError(f"{name} holds no input to run.")
    return rows
