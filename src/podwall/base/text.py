"""Text for people, in a terminal or on a page."""

import json
import re

# Control characters but the line feed and the tab, and those that reorder or break a line.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNUSUAL = re.compile("[^\n -~]")
# Letters and marks that count as printable, and yet show nothing.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)
_NAME_LENGTH = 64
_WORD = re.compile(rf"[\w.-]{{1,{_NAME_LENGTH}}}", re.ASCII)


def safe(text: object) -> str:
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.0f} ms"


def literal(data: object, indent: int | None = None) -> str:
    """JSON in which every character can be seen, and which still parses as the same data."""
    written = json.dumps(data, ensure_ascii=False, indent=indent)
    return _UNUSUAL.sub(lambda found: _seen(found[0]), written)


def name(text: str) -> str:
    """A name that a model chose. Unless it is one plain word, it is quoted and cut short."""
    if _WORD.fullmatch(text):
        return text
    return literal(text[:_NAME_LENGTH]) + "..." * (len(text) > _NAME_LENGTH)


def _seen(character: str) -> str:
    is_seen = character.isprintable() and not _BLANK.match(character)
    return character if is_seen else json.dumps(character)[1:-1]
