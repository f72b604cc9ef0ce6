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
from podwall.define.annotations import NoneType, fields_of, fits, item_of, members
from podwall.define.compatibility import breaks
from podwall.define.contracts import Contract

_JSONS_OWN = (str, int, float, bool, list, dict, Literal)  # an exact match always wins
_WRITTEN_AS_TEXT = (date, datetime, time, timedelta, Decimal, Path, bytes)  # these tie with str
_LEVELS = 5  # of lists and the like, which a recursive alias has without end


def lookalikes(given: Any, wanted: Any, levels: int = _LEVELS) -> Iterator[tuple[Any, Any]]:
    """Each type in `given`, with another in `wanted` that its values may be read as."""
    takers = [taker for taker in members(wanted) if taker is not NoneType]
    if str in members(given) and str in takers:
        earlier = takers[: takers.index(str)]
        for taker in takers:
            wins = taker is UUID or (taker in _WRITTEN_AS_TEXT and taker in earlier)
            if wins and taker not in members(given):
                yield str, taker
    for one, taker in product(members(given), takers):
        if not fits(one, taker):
            if one is not NoneType and _passes_for(one, taker):
                yield one, taker
        elif levels and get_origin(one) is get_origin(taker):
            for inner in zip(get_args(one), get_args(taker), strict=False):
                yield from lookalikes(*inner, levels - 1)


def _passes_for(one: Any, other: Any) -> bool:
    """Of the members that take a value, pydantic picks the one that keeps most of its fields."""
    ours, theirs = fields_of(one), fields_of(other)
    if not ours.keys() <= theirs.keys():
        return False
    if get_origin(one) is get_origin(other) is list:
        return any(lookalikes(item_of(one), item_of(other), 0))
    if (get_origin(one) or one) in _JSONS_OWN:
        return False
    try:
        own, rival = (Contract.of(each).spec.schema for each in (one, other))
    except DefinitionError:  # a type that only its holder can validate
        return False
    return bool(own and rival) and not breaks(own, rival)
