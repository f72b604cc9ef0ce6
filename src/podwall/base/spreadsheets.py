"""A spreadsheet saves a long number as it shows it: 1740819599123 as 1.74082E+12."""

import re

ROUNDED = "may be rounded, as spreadsheets do to long numbers. Write out all its digits"

# With neither a point nor a plus, as in 1e23, it may be a hexadecimal id.
_SCIENTIFIC = re.compile(r"[+-]?\d(?:[.,](\d+)[eE]\+?|[eE]\+)(\d{1,3})", re.ASCII)
_LONG = 10  # digits, as of seconds since 1970. R writes even an exact 100000 as 1e+05.
_KEPT_BY_A_FLOAT = 15  # digits


def may_be_rounded(text: str) -> bool:
    """Whether this is a long number in scientific notation that leaves out some of its digits."""
    if not (found := _SCIENTIFIC.fullmatch(text)):
        return False
    written, length = 1 + len(found[1] or ""), 1 + int(found[2])
    return length >= _LONG and written < min(length, _KEPT_BY_A_FLOAT)
