"""Opens each input, tells from its content what it is, and hands it to its reader."""

import io
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from podwall.base.errors import InputError
from podwall.ledger.location import is_connection_string
from podwall.paths.log import BadRecord, Log, LogBuilder
from podwall.paths.readers import autogen, rows, spans
from podwall.paths.readers.rows import Fields

STDIN = "-"
_SQLITE = b"SQLite format 3\0"
_HEAD_LINES = 30
_BATCH = 1 << 20
_OPENS_LIST = re.compile(r"\[\s*([\[\]{]|$)")
_NOT_SPACE = re.compile(r"\S")


def read_log(
    sources: Sequence[str],
    fields: Fields | None = None,
    *,
    skip_bad: bool = False,
    pipeline: str | None = None,
    advance: Callable[[int], None] = lambda size: None,
) -> Log:
    """Read files, ledgers and standard input as one log. `advance` gets each batch's size."""
    reader = _Reader(fields or Fields(), pipeline, LogBuilder(skip_bad=skip_bad), advance)
    # Overlapping wildcards name a file twice, which would double its messages.
    once = {source if source == STDIN else os.path.realpath(source): source for source in sources}
    origins = [reader.read(source) for source in once.values()]
    if pipeline is not None and not reader.has_met_a_ledger:
        raise InputError("--pipeline chooses among the runs of a ledger, and no input is one.")
    reader.traces.write(reader.log)
    everything = origins[0] if len(origins) == 1 else f"the {len(origins)} inputs"
    if reader.traces.are_all_unmarked:
        everything += ", as no span has the gen_ai or OpenInference attributes of an agent or tool"
    return reader.log.finish(everything)


class _Reader:
    def __init__(
        self, fields: Fields, pipeline: str | None, log: LogBuilder, advance: Callable[[int], None]
    ) -> None:
        self.log = log
        self.traces = spans.Traces()
        self.has_met_a_ledger = False
        self._fields, self._pipeline, self._advance = fields, pipeline, advance
        self._conversations = 0

    def read(self, source: str) -> str:
        """Gives the name that messages know the source by."""
        if is_connection_string(source):
            return self._read_ledger(source)
        is_piped = source == STDIN
        origin = "standard input" if is_piped else source
        try:
            with open(0 if is_piped else source, "rb", closefd=not is_piped) as file:
                start = file.peek(len(_SQLITE))[: len(_SQLITE)]
                if b"\0" not in start:
                    # A bad byte matters only in a field that we use, and then its line is named.
                    text = io.TextIOWrapper(file, "utf-8-sig", "surrogateescape")
                    self._read_text(chain.from_iterable(self._batches(text)), origin)
                    return origin
        except OSError as error:
            raise InputError(f"Cannot read {origin}: {error.strerror}.") from None
        # Only now that our handle is closed: closing it later would drop SQLite's locks.
        if start == _SQLITE and not is_piped:
            return self._read_ledger(source)
        raise InputError(
            f"{origin} is not UTF-8 text. Unpack it if it is compressed, save it as UTF-8 "
            "if it is UTF-16 or a workbook, and give a ledger by its path."
        )

    def _read_ledger(self, location: str) -> str:
        from podwall.paths.readers.ledger import read_ledger  # It loads the database library.

        self.has_met_a_ledger = True
        return read_ledger(location, self._pipeline, self.log)

    def _batches(self, text: io.TextIOWrapper) -> Iterator[list[str]]:
        while batch := text.readlines(_BATCH):
            self._advance(sum(map(len, batch)))
            yield batch

    def _read_text(self, rest: Iterator[str], origin: str) -> None:
        head, filled = [], []
        for line in rest:
            head.append(line)
            if line.strip():
                filled.append(line)
                if len(filled) == _HEAD_LINES:
                    break
        if not filled:
            return
        lines, first = chain(head, rest), filled[0].strip()
        objects = _whole_objects(filled)
        if _OPENS_LIST.match(first) or (first[0] == "{" and (first[-1] in "{[" or not objects)):
            self._read_values(_documents("".join(lines), origin), origin)
        elif not objects:
            rows.read_csv(head, lines, origin, self._fields, self.log)
        elif any(map(self._is_row, objects)) or not any(map(_is_foreign, objects)):
            rows.read_json_lines(lines, origin, self._fields, self.log)
        else:
            self._read_values(self._parsed_lines(lines, origin), origin)

    def _parsed_lines(self, lines: Iterator[str], origin: str) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    yield number, rows.parse_line(line)
            except BadRecord as error:
                self.log.refuse(f"{origin}, line {number}", error)

    def _read_values(self, values: Iterator[tuple[int, Any]], origin: str) -> None:
        conversation = self._conversation()
        for number, value in values:
            self._read_value(value, f"{origin}, line {number}", conversation)

    def _read_value(self, value: Any, where: str, conversation: autogen.Conversation) -> None:
        try:
            if isinstance(value, list):
                conversation = self._conversation()
                for index, item in enumerate(value, 1):
                    self._read_value(item, f"{where}, item {index}", conversation)
            elif not isinstance(value, dict) or self._is_row(value):
                rows.add_message(value, self._fields, self.log)
            elif spans.is_span(value):
                self.traces.add(value)
            elif (found := spans.spans_in(value)) is not None:
                for index, span in enumerate(found, 1):
                    self._read_span(span, f"{where}, span {index}")
            elif (found := autogen.conversation_in(value)) is not None:
                self._read_value(found, where, conversation)
            elif autogen.is_message(value):
                conversation.add(value)
            else:
                rows.add_message(value, self._fields, self.log)
        except BadRecord as error:
            self.log.refuse(where, error)

    def _read_span(self, span: object, where: str) -> None:
        try:
            self.traces.add(span)
        except BadRecord as error:
            self.log.refuse(where, error)

    def _conversation(self) -> autogen.Conversation:
        self._conversations += 1
        run = f"\0conversation {self._conversations}"  # No log has such an id of its own.
        return autogen.Conversation(run, self._fields.run_id, self.log)

    def _is_row(self, record: dict[str, Any]) -> bool:
        try:
            rows.look_up(record, self._fields.sender)
            rows.look_up(record, self._fields.recipient)
        except KeyError:
            return False
        return True


def _is_foreign(record: dict[str, Any]) -> bool:
    with suppress(BadRecord):
        if spans.spans_in(record) is None and autogen.conversation_in(record) is None:
            return spans.is_span(record) or autogen.is_message(record)
    return True


def _whole_objects(lines: list[str]) -> list[dict[str, Any]]:
    found = []
    for line in lines:
        if line.lstrip().startswith("{"):
            with suppress(BadRecord):
                found.append(rows.parse_line(line))
    return found


def _documents(text: str, origin: str) -> Iterator[tuple[int, Any]]:
    """Each JSON value in the text, with the line that it starts on."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while start := _NOT_SPACE.search(text, end):
        line += text.count("\n", counted, start.start())
        counted = start.start()
        try:
            value, end = decoder.raw_decode(text, counted)
        except json.JSONDecodeError as error:
            number = min(error.lineno, text.rstrip().count("\n") + 1)
            raise InputError(f"{origin}, line {number}: {rows.not_json(error)}.") from None
        except (ValueError, RecursionError):
            raise InputError(f"{origin}, line {line}: {rows.TOO_BIG}.") from None
        yield line, value
