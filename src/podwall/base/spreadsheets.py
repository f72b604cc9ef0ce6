"""CSV files as spreadsheets save them: titles above the header, any delimiter, rounded numbers."""

import csv
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from podwall.base.errors import InputError

if TYPE_CHECKING:
    from _csv import Reader

ROUNDED = "may be rounded, as spreadsheets do to long numbers. Write out all its digits"
JOINED = "a quote joins the next lines to this one, though each looks like a row of its own"

_DELIMITERS = ",;\t|"
# With neither a point nor a plus, as in 1e23, it may be a hexadecimal id.
_SCIENTIFIC = re.compile(r"[+-]?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d{1,3})", re.ASCII)
_LONG = 10  # digits, as of seconds since 1970. R writes even an exact 100000 as 1e+05.
_KEPT_BY_A_FLOAT = 15  # digits


class Header(NamedTuple):
    delimiter: str
    line: int
    cells: list[str]


def csv_reader(lines: Iterable[str], delimiter: str, *, strict: bool = True) -> "Reader":
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def find_header(
    origin: str,
    first_rows: Callable[[str], Iterable[tuple[int, list[str]]]],
    names: Iterable[str],
    normalise: Callable[[str], str],
    *,
    prefer_widest: bool = False,
) -> Header:
    """The row and the delimiter that give the most of `names`, compared after `normalise`.

    `first_rows` splits the top of the file at a delimiter, and yields each row with its line. It
    may raise `InputError`, which is passed on only if no delimiter gives a row. Of rows that match
    equally well, the first wins, or with `prefer_widest`, the one with the most cells.
    """
    wanted = set(map(normalise, names))
    candidates, unreadable = [], None
    for delimiter in _DELIMITERS:
        try:
            for line, cells in first_rows(delimiter):
                candidates.append(Header(delimiter, line, cells))
        except InputError as error:
            unreadable = unreadable or error
    if not candidates:
        raise unreadable or InputError(f"{origin} is empty.")

    def rank(row: Header) -> tuple[int, int, int]:
        matches, width = len(wanted.intersection(map(normalise, row.cells))), len(row.cells)
        return (matches, width, -row.line) if prefer_widest else (matches, -row.line, width)

    return max(candidates, key=rank)


def may_be_rounded(text: str) -> bool:
    """Whether this is a long number in scientific notation that leaves out some of its digits.

    A spreadsheet saves a long number as it shows it: 1740819599123 as 1.74082E+12.
    """
    if not (found := _SCIENTIFIC.fullmatch(text)):
        return False
    written, length = 1 + len(found[1] or ""), 1 + int(found[2])
    return length >= _LONG and written < min(length, _KEPT_BY_A_FLOAT)


def may_be_several_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a row spans lines, each of which would be a whole row without the quotes.

    Two stray quotes in one column join the rows between them into one that is still valid.
    """
    lines = [line for line in re.split(r"[\r\n]", delimiter.join(cells)) if line.strip()]
    return len(lines) > 1 and all(line.count(delimiter) == len(cells) - 1 for line in lines)
