"""Members of a union that JSON cannot tell apart.

A stage's own result is read back before it is sealed. A reader with a wider union than its
producer's has no such check, and would silently get one type for another.
"""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args, get_origin
from uuid import UUID

from podwall.base.errors import DefinitionError
from podwall.define.annotations import NoneType, fields_of, fits, item_of, union_members
from podwall.define.compatibility import breaks
from podwall.define.contracts import Contract

_NATIVE_TO_JSON = (str, int, float, bool, list, dict, Literal)  # an exact match always wins
_WRITTEN_AS_TEXT = (date, datetime, time, timedelta, Decimal, Path, bytes)  # these tie with str
_LEVELS = 5  # how deep to look into containers, since a recursive alias never ends


def ambiguous_pairs(given: Any, wanted: Any, levels: int = _LEVELS) -> Iterator[tuple[Any, Any]]:
    """Each type in `given`, with another in `wanted` that its values may be read as."""
    consumers = [consumer for consumer in union_members(wanted) if consumer is not NoneType]
    if str in union_members(given) and str in consumers:
        earlier = consumers[: consumers.index(str)]
        for consumer in consumers:
            wins = consumer is UUID or (consumer in _WRITTEN_AS_TEXT and consumer in earlier)
            if wins and consumer not in union_members(given):
                yield str, consumer
    for one, consumer in product(union_members(given), consumers):
        if not fits(one, consumer):
            if one is not NoneType and _can_be_read_as(one, consumer):
                yield one, consumer
        elif levels and get_origin(one) is get_origin(consumer):
            for inner in zip(get_args(one), get_args(consumer), strict=False):
                yield from ambiguous_pairs(*inner, levels - 1)


def _can_be_read_as(one: Any, other: Any) -> bool:
    """Of the members that take a value, pydantic picks the one that keeps most of its fields."""
    ours, theirs = fields_of(one), fields_of(other)
    if not ours.keys() <= theirs.keys():
        return False
    if get_origin(one) is get_origin(other) is list:
        return any(ambiguous_pairs(item_of(one), item_of(other), 0))
    if (get_origin(one) or one) in _NATIVE_TO_JSON:
        return False
    try:
        own, other_schema = (Contract.of(each).spec.schema for each in (one, other))
    except DefinitionError:  # a type that only the model around it can validate
        return False
    return bool(own and other_schema) and not breaks(own, other_schema)
