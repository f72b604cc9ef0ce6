"""A result as events: each value beside the name of its contract.

A delivery seals `{"data": ..., "event": "Report"}`, a list of those, or null. So the ledger can
publish a result without the user's code, and two members of a union may have the same fields.
"""

import json
from collections.abc import Mapping
from typing import Any, get_args, get_origin

from podwall.base.errors import ContractError, DefinitionError, LimitError
from podwall.choreography.rules import ENVELOPES, envelope
from podwall.core.limits import EACH_ITEMS
from podwall.define import canonical
from podwall.define.annotations import NoneType, is_open, item_of, union_members
from podwall.define.contracts import Contract, Payload


def event_types(annotation: Any, who: str, *, lists: bool) -> list[Contract]:
    """The contracts of the events that an annotation stands for."""
    found: list[Contract] = []
    for member in union_members(annotation):
        if lists and get_origin(member) is list:
            found += event_types(get_args(member)[0], who, lists=False)
        elif is_open(member) or (item_of(member) is not None and get_origin(member)):
            raise DefinitionError(
                f"{who} {Contract.of(annotation).name}, which names no event. An event is one "
                "value of one type, such as a model; a result may also be a list of them, or None."
            )
        elif member is not NoneType:
            found.append(Contract.of(member))
    return found


class Envelopes(Contract):
    """A contract that seals and reads envelopes. `parse` still takes the plain value."""

    def __init__(self, annotation: Any, types: list[Contract]) -> None:
        super().__init__(annotation)
        self.label = f"{ENVELOPES}{self.label}]"  # keeps `or_cached` from using a plain result
        self._types = {contract.name: contract for contract in types}

    def _seal(self, value: object, *, coerce: bool, require: bool) -> Payload:
        value = self.check(value, coerce=coerce, require=require)
        if not isinstance(value, list):
            raw = self._wrap(value)
        elif len(value) > EACH_ITEMS:
            raise LimitError(f"its {len(value):,} events are past the limit of {EACH_ITEMS:,}")
        else:
            raw = b"[%b]" % b",".join(map(self._wrap, value))
        canonical.check_size(len(raw))
        return Payload.of(raw)

    def read(self, raw: bytes, versions: Mapping[str, int], *, require: bool = False) -> Any:
        data = json.loads(raw)
        if isinstance(data, list):
            return [self._unwrap(item, versions) for item in data]
        value = self._unwrap(data, versions)
        return self.check(value, require=True) if require and value is not None else value

    def _wrap(self, value: object) -> bytes:
        if value is None:
            return b"null"
        exact = [each for each in self._types.values() if each.annotation is type(value)]
        refusals = []
        for contract in exact or self._types.values():
            try:
                raw = contract.seal(value, require=False).raw
            except ContractError as error:
                refusals.append(error)
            else:
                return envelope(contract.name, raw)
        raise refusals[0]

    def _unwrap(self, wrapped: Any, versions: Mapping[str, int]) -> Any:
        match wrapped:
            case None:
                return None
            case {"data": data, "event": str(name)} if name in self._types:
                return self._types[name].read(canonical.dumps(data), versions)
        raise ContractError(f"it is no event of {self.name}")
