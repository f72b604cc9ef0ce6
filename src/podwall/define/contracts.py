"""An annotation as a contract: how its values are checked, written and read back."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from pydantic import GetCoreSchemaHandler, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import CoreSchema, PydanticCustomError, core_schema, to_json

from podwall.core.errors import ContractError, DefinitionError, LimitError
from podwall.core.graph import ContractSpec
from podwall.core.values import digest_of
from podwall.define import canonical, digits
from podwall.define.naming import classes_in, describe, upgraded

_ENFORCING = {"podwall_require": True}
_SHOWN_ERRORS = 5


@dataclass(frozen=True)
class Require:
    """A condition on a value, for use in `Annotated`. A stage that refuses is never called."""

    test: Callable[[Any], object]
    message: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.with_info_after_validator_function(self._check, handler(source))

    def _check(self, value: Any, info: core_schema.ValidationInfo) -> Any:
        if info.context is not _ENFORCING:
            return value
        try:
            if self.test(value):
                return value
            message = self.message
        except Exception as error:
            message = f"the check for '{self.message}' raised {error!r}"
        raise PydanticCustomError("require", "{message}", {"message": message})


class Payload(NamedTuple):
    raw: bytes
    digest: str

    @classmethod
    def of(cls, raw: bytes) -> "Payload":
        return cls(raw, digest_of(raw))


class Contract:
    """Its errors are clauses, such as "field 'x': Field required", for the caller to introduce."""

    def __init__(self, annotation: Any) -> None:
        self.annotation = annotation
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.adapter.rebuild()
            self.name = describe(annotation)
            self.label = describe(annotation, versions=True)
            self.versions = {i.name: i.version for i, _ in classes_in(annotation) if i.version > 1}
        except (PydanticUserError, NameError) as error:
            cause = str(error).splitlines()[0]
            raise DefinitionError(f"{annotation!r} cannot be a contract: {cause}") from None

    @staticmethod
    def of(annotation: Any) -> "Contract":
        try:
            hash(annotation)
        except TypeError:
            return Contract(annotation)
        return _shared_contract(annotation, repr(annotation))

    @cached_property
    def spec(self) -> ContractSpec:
        try:
            schema = self.adapter.json_schema()
        except PydanticUserError:
            schema = {}  # a type with a validator of its own: only a worker can check it
        return ContractSpec(self.label, schema, self.versions)

    @cached_property
    def _has_sets(self) -> bool:
        return re.search(r"'type': '(frozen)?set'", repr(self.adapter.core_schema)) is not None

    @cached_property
    def has_decimals(self) -> bool:
        return "'type': 'decimal'" in repr(self.adapter.core_schema)

    def check(self, value: object, *, coerce: bool = False, require: bool = False) -> Any:
        try:
            return self.adapter.validate_python(
                value,
                strict=None if coerce else True,
                by_alias=True,
                by_name=True,
                context=_ENFORCING if require else None,
            )
        except Exception as error:
            raise _refusal(error) from None

    def seal(self, value: object, *, coerce: bool = False, require: bool = True) -> Payload:
        """Check a value and write it as canonical JSON, from which it comes back equal."""
        value = self.check(value, coerce=coerce)
        raw = self._write(value)
        try:
            back = self.read(raw, self.versions, require=require)
        except ContractError as error:
            raise ContractError(next(canonical.unwritable(value), str(error))) from None
        for difference in canonical.differences(value, back):
            raise ContractError(next(canonical.unwritable(value), difference))
        return Payload.of(raw)

    def parse(self, raw: bytes | str) -> Any:
        """Read JSON that came from outside, where fields may go by their aliases."""
        canonical.check_size(len(raw))
        try:
            value = self.adapter.validate_json(raw, by_alias=True, by_name=True)
        except Exception as error:
            raise _refusal(error) from None
        if not (self.has_decimals and any(digits.rounded(data := digits.loads(raw)))):
            return value
        try:  # again, for the digits. JSON's rules have judged what is strict in the type
            return self.adapter.validate_python(data, strict=False, by_alias=True, by_name=True)
        except Exception as error:
            raise _refusal(error) from None

    def read(self, raw: bytes, versions: Mapping[str, int], *, require: bool = False) -> Any:
        """A new copy of a sealed value, which was written under the given contract versions."""
        if versions != self.versions:
            raw = to_json(upgraded(self.annotation, json.loads(raw), versions))
        try:
            return self.adapter.validate_json(
                raw, by_alias=False, by_name=True, context=_ENFORCING if require else None
            )
        except Exception as error:
            raise _refusal(error) from None

    def _write(self, value: object) -> bytes:
        try:
            data = self.adapter.dump_python(
                value, mode="json", by_alias=False, round_trip=True, warnings=False
            )
            if self._has_sets:
                canonical.sort_sets(value, data)
            return canonical.dumps(data)
        except (ValueError, TypeError, RecursionError) as error:
            reason = next(canonical.unwritable(value), f"it cannot be written as JSON: {error}")
            raise ContractError(reason) from None


@lru_cache(maxsize=4096)
def _shared_contract(annotation: Any, _spelling: str) -> Contract:
    """`A | B` equals `B | A`, but their labels and schemas differ, and so do graphs' digests."""
    return Contract(annotation)


def _refusal(error: Exception) -> ContractError:
    if not isinstance(error, ValidationError):
        return ContractError(f"a validator raised {error!r}")
    problems = error.errors(include_url=False)
    if any(p["type"] == "recursion_loop" or "recursion limit" in p["msg"] for p in problems):
        return LimitError(canonical.TOO_DEEP)
    clauses = []
    for problem in problems[:_SHOWN_ERRORS]:
        where = f"{canonical.field_name(problem['loc'])}: " if problem["loc"] else ""
        plain = problem["type"] in ("require", "missing", "json_invalid")
        got = "" if plain else f", got {problem['input']!r:.60}"
        clauses.append(where + problem["msg"] + got)
    if len(problems) > _SHOWN_ERRORS:
        clauses.append(f"and {len(problems) - _SHOWN_ERRORS} more")
    return ContractError("; ".join(clauses))
