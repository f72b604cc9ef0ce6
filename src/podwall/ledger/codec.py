"""Events, graphs and the core's other plain values as JSON, and the hash that chains events."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from podwall.base.errors import LedgerError
from podwall.core.decide import EVENTS
from podwall.core.events import Entry, Event

T = TypeVar("T")


_KINDS = {event.kind: event for event in EVENTS}
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def encode(value: object, kind: Any = None) -> str:
    """Fields at their default are left out, so a default can never change within a format."""
    serializer = _adapter(kind or type(value)).serializer
    return serializer.to_json(value, exclude_defaults=True).decode()


def decode(kind: type[T], text: str | bytes) -> T:
    try:
        value: T = _adapter(kind).validate_json(text)
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise LedgerError(f"The ledger holds a damaged {kind.__name__}: {cause}.") from None
    return value


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Report a row that cannot be converted as damage. A damaged file may hold anything."""
    try:
        yield
    except (TypeError, ValueError):
        raise LedgerError(f"The ledger holds a damaged {what}. See: podwall verify") from None


def plain(value: object) -> Any:
    """JSON data with every field, for people and their programs."""
    return _adapter(type(value)).dump_python(value, mode="json")


def event_of(kind: str, body: str) -> Event:
    if kind not in _KINDS:
        raise LedgerError(f"The event '{kind}' is from a newer podwall. Upgrade podwall.")
    return decode(_KINDS[kind], body)


def link(previous: bytes, run_id: str, entry: Entry, body: str) -> bytes:
    """An event's hash, which covers the hash of the event before it."""
    seq, at, event, actor, revision = entry
    text = f"{run_id}\n{seq}\n{float(at)!r}\n{event.kind}\n{actor}\n{revision or ''}\n{body}"
    return hashlib.sha256(previous + text.encode()).digest()
