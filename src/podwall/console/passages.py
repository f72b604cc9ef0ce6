"""The parts of a long text that someone is looking for: the words that changed, or a quote."""

import re
from difflib import SequenceMatcher
from typing import NamedTuple

from podwall.base.text import literal

_CONTEXT = 60  # characters on each side of a change
_LONGEST = 600  # characters of one change
_CHANGES = 20
_MAX_ALIGNED = 4000  # words; aligning takes quadratic time at worst
_QUOTE_LINES, _QUOTE_CONTEXT = 3, 400


class Piece(NamedTuple):
    text: str
    is_changed: bool


def changed_words(before: object, after: object) -> tuple[list[Piece], list[Piece]]:
    """Both sides as JSON. Of two texts, long stretches that are equal are left out."""
    sides = [literal(before), literal(after)]
    if not (isinstance(before, str) and isinstance(after, str)):
        return [Piece(_short(sides[0]), True)], [Piece(_short(sides[1]), True)]
    # A long word is split, so that a change is found in text without spaces too.
    old, new = (re.findall(r"\\u\w{4}|\\.|\w{1,30}\s*|.\s*", side, re.DOTALL) for side in sides)
    start = _equal_words(old, new)
    end = _equal_words(old[start:][::-1], new[start:][::-1])
    middle = old[start : len(old) - end], new[start : len(new) - end]
    pairs = [(old[:start], new[:start])]
    if max(map(len, middle)) > _MAX_ALIGNED:
        pairs.append(middle)
    else:
        found = SequenceMatcher(None, *middle).get_opcodes()
        pairs += [(middle[0][a:b], middle[1][c:d]) for _, a, b, c, d in found]
    pairs.append((old[len(old) - end :], new[len(new) - end :]))
    pieces: tuple[list[Piece], list[Piece]] = ([], [])
    for pair in pairs[: 2 * _CHANGES]:
        is_changed = pair[0] != pair[1]
        for side, words in zip(pieces, pair, strict=True):
            most = _LONGEST if is_changed else 2 * _CONTEXT
            side.append(Piece(_short("".join(words), most), is_changed))
    if pairs[2 * _CHANGES :]:
        for side in pieces:
            side.append(Piece(" … and more", False))
    return pieces


def _equal_words(old: list[str], new: list[str]) -> int:
    differing = (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _short(text: str, most: int = _LONGEST) -> str:
    return text if len(text) <= most else f"{text[: most // 2]} … {text[-most // 2 :]}"


class Passage(NamedTuple):
    line: int  # of the quote, from 1
    before: str
    quote: str
    after: str


def passage_of(text: str, quote: str) -> Passage:
    """The first place where the text has the quote, with a few lines around it."""
    start = text.index(quote)
    end = start + len(quote)
    before = text[max(start - _QUOTE_CONTEXT, 0) : start].split("\n")[-_QUOTE_LINES - 1 :]
    after = text[end : end + _QUOTE_CONTEXT].split("\n")[: _QUOTE_LINES + 1]
    line = text.count("\n", 0, start) + 1
    return Passage(line, "\n".join(before), _short(quote, 5000), "\n".join(after))
