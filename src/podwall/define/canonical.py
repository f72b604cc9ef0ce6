"""Canonical JSON, its limits, and finding the field at which a value would not survive it."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any

from pydantic import BaseModel, RootModel, SecretBytes, SecretStr
from pydantic_core import to_json

from podwall.base.errors import LimitError
from podwall.core.graph import Path
from podwall.core.limits import PAYLOAD_BYTES, PAYLOAD_LEVELS
from podwall.define.usercode import shown

_ENCODER = json.JSONEncoder(
    sort_keys=True, separators=(",", ":"), ensure_ascii=False, allow_nan=False
)
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_PLAIN = {str, int, float, bool, type(None)}
TOO_DEEP = f"it is past the limit of {PAYLOAD_LEVELS} levels in a payload"


def dumps(data: Any) -> bytes:
    """JSON with sorted keys and no spaces. Raises `LimitError` if it is too large or too deep."""
    raw = _ENCODER.encode(data).encode()
    check_size(len(raw))
    if raw.count(b"[") + raw.count(b"{") > PAYLOAD_LEVELS and _is_too_deep(data):
        raise LimitError(TOO_DEEP)
    return raw


def check_size(size: int) -> None:
    if size > PAYLOAD_BYTES:
        raise LimitError(f"its {size:,} bytes are past the payload limit of 16 MiB")


def _is_too_deep(data: Any) -> bool:
    level = [data] if isinstance(data, dict | list) else []
    for _ in range(PAYLOAD_LEVELS):
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, dict | list)
        ]
    return bool(level)


def field_name(path: Path) -> str:
    text = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return f"field '{text.removeprefix('.'):.300}'" if path else "the value"


def sort_sets(value: Any, data: Any) -> None:
    """Sort, in `data`, each list that stands for a set in `value`."""
    if isinstance(value, RootModel):
        value = value.root
    if isinstance(data, list) and isinstance(value, _SEQUENCES + _SETS):
        for item, item_data in zip(value, data, strict=False):
            sort_sets(item, item_data)
        if isinstance(value, _SETS):
            plain = {type(item) for item in data} in ({str}, {int}, {float}, {int, float})
            data.sort(key=None if plain else _ENCODER.encode)
    elif isinstance(data, dict) and isinstance(value, Mapping):
        for item, item_data in zip(value.values(), data.values(), strict=False):
            sort_sets(item, item_data)
    elif isinstance(data, dict):
        for name, item_data in data.items():
            sort_sets(getattr(value, name, None), item_data)


def parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's fields or items by name or index, or None for any other value."""
    if isinstance(value, BaseModel):
        fields = {name: getattr(value, name, None) for name in type(value).model_fields}
        return fields | (value.model_extra or {}) | (value.__pydantic_private__ or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, _SEQUENCES + _SETS) else None


def leaves(value: Any, path: Path = (), *, keys: bool = False) -> Iterator[tuple[Path, Any]]:
    """Each non-container inside a value, with its path. `keys` includes the keys of mappings."""
    parts: Iterable[tuple[Any, Any]] | None
    if type(value) in _PLAIN:
        parts = None
    elif isinstance(value, _SEQUENCES + _SETS):
        parts = enumerate(value)  # `parts_of` would build a dict many times the list's size
    else:
        parts = None if (named := parts_of(value)) is None else named.items()
    if parts is None:
        yield path, value
        return
    if len(path) >= PAYLOAD_LEVELS:
        raise LimitError(TOO_DEEP)
    for key, part in parts:
        if keys and isinstance(value, Mapping):
            yield from leaves(key, path)
        yield from leaves(part, (*path, key), keys=keys)


def unwritable(value: Any, *, binary: bool = False) -> Iterator[str]:
    """A message for each part of a value that JSON cannot hold. `binary` skips all bytes."""
    for path, leaf in leaves(value):
        if isinstance(leaf, float) and not math.isfinite(leaf):
            yield f"{field_name(path)} is {leaf}, which JSON cannot hold"
        elif not (binary and isinstance(leaf, bytes)):
            try:
                to_json(leaf)
            except ValueError as error:
                yield f"{field_name(path)} cannot be written as JSON: {error}"


def differences(value: Any, back: Any, path: Path = ()) -> Iterator[str]:
    """Where a value and its copy, read back from JSON, are not equal."""
    if _are_equal(value, back):
        return
    ours, theirs = parts_of(value), parts_of(back)
    alike = type(value) is type(back) and not isinstance(value, _SETS)
    if alike and ours is not None and theirs is not None and ours.keys() == theirs.keys():
        for key, part in ours.items():
            yield from differences(part, theirs[key], (*path, key))
    elif isinstance(value, SecretStr | SecretBytes):
        yield f"{field_name(path)} is a secret, which is never stored: keep it in a Resource"
    else:
        was, now = shown(value), shown(back)
        yield f"{field_name(path)} is {was:.60}, but would come back from JSON as {now:.60}"


def hidden_changes(
    value: Any, back: Any, path: Path = (), _ancestors: tuple[int, ...] = ()
) -> Iterator[Path]:
    """Where a copy differs though `==` calls it equal, as in a field with `compare=False`."""
    if id(value) in _ancestors:  # a field that is not stored may refer back to its parent
        return
    ancestors = (*_ancestors, id(value))
    is_flat = isinstance(value, _SEQUENCES + _SETS) and set(map(type, value)) <= _PLAIN
    if is_flat and _are_equal(value, back):
        return
    if isinstance(value, _SETS) and isinstance(back, _SETS):
        counterparts = {item: item for item in back}
        value, back = list(value), [counterparts.get(item) for item in value]
    ours, theirs = parts_of(value), parts_of(back)
    if ours is None or theirs is None:
        if not _are_equal(value, back):
            yield path
        return
    for key, part in ours.items():
        if key not in theirs:
            yield (*path, key)
        elif part is not (counterpart := theirs[key]) and not (
            type(part) in _PLAIN and _are_equal(part, counterpart)
        ):
            yield from hidden_changes(part, counterpart, (*path, key), ancestors)
    yield from ((*path, key) for key in theirs if key not in ours)


def _are_equal(one: Any, other: Any) -> bool:
    try:
        if isinstance(one, datetime) and isinstance(other, datetime) and one != other:
            # In the hour that a clock change repeats, `==` holds only within one time zone.
            return one.isoformat() == other.isoformat()
        return bool(one == other)
    except Exception:  # the `==` of arrays gives an array, which is neither true nor false
        return parts_of(one) is None and shown(one) == shown(other)
