"""A Decimal in outside JSON loses no digits, though pydantic reads every number as a float.

`loads` marks the numbers that a float would round, and `dumps` writes them as they came. With a
type, `Contract.parse` keeps their digits. With only a schema, `check` refuses them: a Decimal has
the schema of `float | str`, so the number cannot be put in quotes for its sender.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from decimal import Context, Decimal
from typing import Any, Self

from podwall.base.errors import ContractError, LimitError
from podwall.core.graph import Path
from podwall.core.limits import PAYLOAD_LEVELS
from podwall.define.canonical import TOO_DEEP, field_name
from podwall.define.compatibility import Schema, options_of, options_of_part

_LENIENT = Context(traps=[])  # so that a huge exponent compares as unequal, and does not raise


class _Rounded(float):
    """A float that keeps its original text, since pydantic makes a Decimal from `str(number)`."""

    _text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number._text = text
        return number

    def __str__(self) -> str:
        return self._text


def fits_float(text: str) -> bool:
    kept = repr(float(text))
    return text == kept or Decimal(text, _LENIENT) == Decimal(kept)


def may_be_decimal(options: Iterable[Schema]) -> bool:
    return {option.get("type") for option in options} - {"null"} == {"number", "string"}


def loads(text: str | bytes) -> Any:
    return json.loads(text, parse_float=lambda n: float(n) if fits_float(n) else _Rounded(n))


def _plain(data: Any) -> bytes:
    return json.dumps(data, ensure_ascii=False).encode(errors="backslashreplace")


def dumps(data: Any, write: Callable[[Any], bytes] = _plain) -> bytes:
    """JSON with each rounded number as its original text. `write` encodes all other parts."""
    if not any(rounded(data)):
        return write(data)
    if isinstance(data, dict):
        return b"{%b}" % b",".join(write(k) + b":" + dumps(data[k], write) for k in sorted(data))
    if isinstance(data, list):
        return b"[%b]" % b",".join(dumps(item, write) for item in data)
    return str(data).encode()


def rounded(data: Any, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """The place and the text of each number that `loads` marked."""
    if isinstance(data, _Rounded):
        yield path, str(data)
    elif isinstance(data, dict | list):
        if len(path) >= PAYLOAD_LEVELS:
            raise LimitError(TOO_DEEP)
        for key, part in data.items() if isinstance(data, dict) else enumerate(data):
            yield from rounded(part, (*path, key))


def check(data: Any, root: Schema) -> None:
    """Raise `ContractError` for a rounded number in a field that may be a Decimal."""
    for path, text in rounded(data):
        options = list(options_of(root, root))
        for key in path:
            options = options_of_part(options, key, root)
        if may_be_decimal(options):
            raise ContractError(
                f"{field_name(path)} would lose digits as a JSON number. "
                f'Put it in quotes: "{text:.80}"'
            )
