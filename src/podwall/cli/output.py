"""Everything that a command prints. Text is never read as markup, and cannot steer the terminal."""

import io
import json
import logging
import os
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TextIO

from podwall.base import shell
from podwall.base.errors import PodwallError
from podwall.base.text import count as count
from podwall.base.text import safe as safe
from podwall.ledger.location import without_password

_reserved: TextIO | None = None
_ledger: str | None = None
_formatter: logging.Formatter | None = None


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logging.lastResort = _StderrHandler(logging.WARNING)  # for an app that has not set up logging


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warn(on_ledger(self.format(record)))


def reserve_stdout() -> None:
    """From now on, whatever else writes to standard output, a child process too, goes to stderr."""
    global _reserved
    if _reserved is None and sys.stdout and sys.stderr:
        sys.stdout.flush()
        _reserved = os.fdopen(os.dup(1), "w", 1, sys.stdout.encoding, "backslashreplace")
        os.dup2(2, 1)


def line(text: object, width: int | None = None) -> str:
    """Text as one line, so that it cannot pass for another row. It is cut short at `width`."""
    flat = safe(str(text)[: width and width + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return flat if width is None or len(flat) <= width else flat[: width - 3] + "..."


def brief(data: object, width: int | None = 100) -> str:
    """JSON data on one line, for people."""
    return line(json.dumps(data, ensure_ascii=False), width)


def moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S}"


def name_ledger(ledger: str | None) -> str | None:
    """From now on, the commands that are shown name this ledger."""
    global _ledger
    _ledger = without_password(os.fspath(ledger)) if ledger else None
    return ledger


def command(*words: str, options: Sequence[str] = ()) -> str:
    """A command to copy into a shell."""
    return on_ledger(shell.command(*words, options=options))


def on_ledger(message: str) -> str:
    """Add `--ledger` to the commands that a message quotes. Never use it on a run's data."""
    return shell.on_ledger(message, _ledger)


def is_terminal() -> bool:
    """Whether results go to a terminal."""
    stream = _reserved or sys.stdout
    return stream is not None and stream.isatty()


def say(text: object = "") -> None:
    """A result, on standard output."""
    _write(_reserved or sys.stdout, safe(text))


def emit(data: object) -> None:
    """JSON data as one line of ASCII on standard output."""
    _write(_reserved or sys.stdout, json.dumps(data))


def log_notes_with(formatter: logging.Formatter) -> None:
    global _formatter
    _formatter = formatter


def warn(text: object, level: str = "WARNING", *, timed: bool = False, **fields: object) -> None:
    """A note or warning, on standard error, where it does not disturb --json.

    Its `level` and `fields` show only in JSON logs, where every note is timed.
    """
    if _formatter is not None:
        record = {"name": "podwall", "levelname": level, "msg": str(text), **fields}
        _write(sys.stderr, _formatter.format(logging.makeLogRecord(record)))
    else:
        _write(sys.stderr, safe(f"{moment(time.time())}  {text}" if timed else text))


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Aligned columns, one line a row. Nothing is cut or wrapped, so ids can be copied."""
    from rich.cells import cell_len

    cells = [[line("" if cell is None else cell) for cell in row] for row in rows]
    if headings:
        cells.insert(0, [heading.upper() for heading in headings])
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (w - cell_len(cell)) for cell, w in zip(row, widths, strict=True))
        say(indent + "  ".join(padded).rstrip())


def _write(stream: TextIO | None, text: str) -> None:
    if stream is None:
        return
    try:
        stream.write(text + "\n")
        stream.flush()
    except OSError as error:
        # Discard further output. A reader that closes the pipe, such as head, must not end a batch.
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is not sys.stderr and not isinstance(error, BrokenPipeError):
            raise PodwallError(f"The output cannot be written: {error.strerror}.") from None
