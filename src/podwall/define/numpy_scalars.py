"""numpy's integers and booleans, such as `array.sum()` gives, as Python's own."""

import dataclasses
import sys
from collections import deque
from copy import copy
from typing import Any

from pydantic import BaseModel

from podwall.define.canonical import leaves, parts_of


def has_numpy(value: object) -> bool:
    return "numpy" in sys.modules and any(_is_numpy(leaf) for _, leaf in leaves(value, keys=True))


def without_numpy(value: Any) -> Any:
    """A converted copy. Call `has_numpy` first, which refuses a value that is too deep."""
    if _is_numpy(value):
        return value.item()
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        plain: Any = copy(value)
        for name, part in (parts_of(value) or {}).items():
            if has_numpy(part):
                _set(plain, name, without_numpy(part))
        return plain
    if isinstance(value, dict):
        plain = copy(value)
        plain.clear()
        for key, part in value.items():
            plain[without_numpy(key)] = without_numpy(part)
        return plain
    if isinstance(value, list | tuple | set | frozenset | deque):
        return getattr(value, "_make", type(value))(map(without_numpy, value))
    return value


def _set(parent: Any, name: str, part: object) -> None:
    extra = getattr(parent, "__pydantic_extra__", None) or {}
    if name in extra:
        extra[name] = part
    else:
        object.__setattr__(parent, name, part)  # it may be frozen


def _is_numpy(value: Any) -> bool:
    return isinstance(value, sys.modules["numpy"].generic) and value.dtype.kind in "biuf"
