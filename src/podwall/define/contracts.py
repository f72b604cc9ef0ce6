"""An annotation as a contract: how its values are checked, written and read back."""

import json
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from pydantic import GetCoreSchemaHandler, PydanticUserError, TypeAdapter
from pydantic_core import CoreSchema, PydanticCustomError, core_schema

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import ContractSpec
from podwall.core.values import digest_of
from podwall.define import canonical, decimals, numpy_scalars
from podwall.define.form_schema import form_schema_of
from podwall.define.naming import classes_in, describe, upgraded_json
from podwall.define.usercode import shown
from podwall.define.validation import Codec, contract_error

_CHECK_REQUIREMENTS = {"podwall_require": True}
_MAX_WARNINGS = 20  # for one contract

_log = logging.getLogger("podwall")


@dataclass(frozen=True)
class Require:
    """A condition on a value, as in `Annotated[int, Require(lambda n: n > 0, "not positive")]`.

    A stage whose input fails it is not called or retried, and goes to its fallbacks. A result that
    fails it is a failed attempt. It is not tested for a compensation's arguments, nor when you
    construct a model yourself.

    Args:
        test: Takes the value, and returns whether it is acceptable. An exception counts as False.
        message: What is wrong if it is not, for the error.
    """

    test: Callable[[Any], object]
    message: str

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.with_info_after_validator_function(self._check, handler(source))

    def _check(self, value: Any, info: core_schema.ValidationInfo) -> Any:
        if info.context is not _CHECK_REQUIREMENTS:
            return value
        try:
            if self.test(value):
                return value
            message = self.message
        except Exception as error:
            message = f"the check for '{self.message}' raised {shown(error)}"
        raise PydanticCustomError("require", "{message}", {"message": message})


class Payload(NamedTuple):
    """A sealed value: its canonical JSON, and the hash under which that is stored."""

    raw: bytes
    digest: str

    @classmethod
    def of(cls, raw: bytes) -> "Payload":
        return cls(raw, digest_of(raw))


class Contract:
    """Checks, writes and reads the values of one annotation. Get one from `Contract.of`.

    Its methods raise `ContractError` with part of a sentence, such as "field 'x': Field required".
    The caller adds whose value it was. `coerce` allows pydantic's lax conversions, such as a dict
    to a model, and `require` also tests the `Require` conditions.
    """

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
        self._codec = Codec(self.adapter)
        self._warned_of: set[str] = set()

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
    def spec_with_form(self) -> ContractSpec:
        form = form_schema_of(self.adapter) if self.spec.schema else {}
        return self.spec if form == self.spec.schema else replace(self.spec, form=form)

    @cached_property
    def _has_sets(self) -> bool:
        return re.search(r"'type': '(frozen)?set'", repr(self.adapter.core_schema)) is not None

    @cached_property
    def _has_classes(self) -> bool:
        return re.search(r"'type': '(model|dataclass)'", repr(self.adapter.core_schema)) is not None

    @cached_property
    def _has_union_and_float(self) -> bool:
        schema = repr(self.adapter.core_schema)
        return "'type': 'union'" in schema and "'type': 'float'" in schema

    @cached_property
    def has_decimals(self) -> bool:
        return "'type': 'decimal'" in repr(self.adapter.core_schema)

    def check(self, value: object, *, coerce: bool = False, require: bool = False) -> Any:
        try:
            return self._codec.validator.validate_python(
                value,
                strict=None if coerce else True,
                by_alias=True,
                by_name=True,
                context=_CHECK_REQUIREMENTS if require else None,
            )
        except BaseException as error:
            raise contract_error(error) from None

    def seal(self, value: object, *, coerce: bool = False, require: bool = True) -> Payload:
        """Check a value and write it as canonical JSON, from which it comes back equal."""
        try:
            # Pydantic takes any numpy scalar for a float, so `int | float` would make 3.0 of 3.
            if self._has_union_and_float:
                with suppress(ContractError):  # the value may still be valid as it is
                    if numpy_scalars.has_numpy(value):
                        plain = numpy_scalars.without_numpy(value)
                        return self._seal(plain, coerce=coerce, require=require)
            try:
                return self._seal(value, coerce=coerce, require=require)
            except ContractError:
                # Other types look for numpy only now, since that costs as much as sealing.
                if not numpy_scalars.has_numpy(value):
                    raise
            return self._seal(numpy_scalars.without_numpy(value), coerce=coerce, require=require)
        except ContractError:
            raise
        except BaseException as error:
            raise contract_error(error, "a method of the value") from None

    def parse(self, raw: bytes | str) -> Any:
        """Read JSON that came from outside, where fields may go by their aliases."""
        canonical.check_size(len(raw))
        validator = self._codec.validator_for(raw)
        try:
            value = validator.validate_json(raw, by_alias=True, by_name=True)
        except BaseException as error:
            raise contract_error(error) from None
        if not (self.has_decimals and any(decimals.rounded(data := decimals.loads(raw)))):
            return value
        try:  # again, with all the digits. Lax mode is safe, as the types are checked by now
            return validator.validate_python(data, strict=False, by_alias=True, by_name=True)
        except BaseException as error:
            raise contract_error(error) from None

    def read(self, raw: bytes, versions: Mapping[str, int], *, require: bool = False) -> Any:
        """A new copy of a sealed value, which was written under the given contract versions."""
        if versions != self.versions:
            raw = upgraded_json(self.annotation, json.loads(raw), versions)
        try:
            return self._codec.validator_for(raw).validate_json(
                raw, by_alias=False, by_name=True, context=_CHECK_REQUIREMENTS if require else None
            )
        except BaseException as error:
            raise contract_error(error) from None

    def _seal(self, value: object, *, coerce: bool, require: bool) -> Payload:
        if type(value) is str and self.annotation in (str, Any):  # text comes back as it was
            return Payload.of(self._write(value))
        value = self.check(value, coerce=coerce)
        raw = self._write(value)
        try:
            back = self.read(raw, self.versions, require=require)
            for difference in canonical.differences(value, back):
                raise ContractError(difference)
        except ContractError as error:
            cause = next(canonical.unwritable(value, binary=True), str(error))
            raise ContractError(cause) from None
        if self._has_classes:
            self._warn_of_hidden_changes(value, back)
        return Payload.of(raw)

    def _warn_of_hidden_changes(self, value: object, back: object) -> None:
        """Only a warning, since a field that `==` ignores is often just a cache."""
        for path in canonical.hidden_changes(value, back):
            name = str(path[-1]) if path and isinstance(path[-1], str) else ""
            if name not in self._warned_of and len(self._warned_of) < _MAX_WARNINGS:
                self._warned_of.add(name)
                _log.warning(
                    "In %s, %s does not come back from JSON as it was, so readers get another "
                    "value. To keep it, make it an ordinary field, which the constructor takes.",
                    self.name,
                    canonical.field_name(path),
                )

    def _write(self, value: object) -> bytes:
        try:
            data = self._codec.dump(value)
            if self._has_sets:
                canonical.sort_sets(value, data)
            return canonical.dumps(data)
        except (ValueError, TypeError, RecursionError) as error:
            # Bytes are suspected last: they are at fault only where no annotation says `bytes`.
            reasons = chain(canonical.unwritable(value, binary=True), canonical.unwritable(value))
            reason = next(reasons, f"it cannot be written as JSON: {error}")
            raise ContractError(reason) from None


@lru_cache(maxsize=4096)
def _shared_contract(annotation: Any, _spelling: str) -> Contract:
    """Cached by `repr` too, since `A | B` equals `B | A` but has another label and schema."""
    return Contract(annotation)
