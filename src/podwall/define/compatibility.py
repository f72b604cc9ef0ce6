"""Whether a contract may go from one JSON Schema to another without a new version.

It may if every value of the old schema is still valid, and no field that was required is gone.
Where that cannot be shown, as with a changed pattern, the change counts as a break.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Schema = dict[str, Any]

# Takes the old and the new title of a nested type. True skips it, as a contract of its own.
VersionedSeparately = Callable[[str | None, str | None], bool]

_BOUNDS = {
    "minLength": 1, "minItems": 1, "minProperties": 1,
    "maxLength": -1, "maxItems": -1, "maxProperties": -1,
}  # fmt: skip
_MUST_STAY = (
    "pattern", "format", "multipleOf", "uniqueItems", "patternProperties", "contains",
    "allOf", "not", "if", "then", "else", "dependentRequired", "contentMediaType",
)  # fmt: skip
_SHOWN = 80


def breaks(
    old: Schema, new: Schema, versioned_separately: VersionedSeparately = lambda old, new: False
) -> list[str]:
    """Each incompatible change as a clause, such as "field 'tier' is new and required"."""
    return list(dict.fromkeys(_Comparison(old, new, versioned_separately).of(old, new, "")))


def options_of(schema: Schema, root: Schema, depth: int = 20) -> Iterator[Schema]:
    """The members of a union, with references followed."""
    if "$ref" in schema and depth:
        target = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
        yield from options_of(target, root, depth - 1)
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        for member in members:
            yield from options_of(member, root, depth)
    elif isinstance(schema.get("type"), list):
        yield from (schema | {"type": kind} for kind in schema["type"])
    else:
        yield schema


def options_of_part(options: Iterable[Schema], key: str | int, root: Schema) -> list[Schema]:
    """What a field or an item may be, in a value that is one of the options."""
    found: list[Schema] = []
    for schema in options:
        if isinstance(key, str):
            parts, others = schema.get("properties", {}), "additionalProperties"
        else:
            parts, others = dict(enumerate(schema.get("prefixItems", ()))), "items"
        if isinstance(part := parts.get(key, schema.get(others)), dict):
            found += options_of(part, root)
    return found


class _Comparison:
    def __init__(self, old: Schema, new: Schema, versioned_separately: VersionedSeparately) -> None:
        from jsonschema import Draft202012Validator  # slow to import

        self._old, self._new, self._versioned_separately = old, new, versioned_separately
        self._validator = Draft202012Validator(new)
        self._in_progress: set[tuple[int, int]] = set()  # to stop at a recursive type
        # By the schemas' ids. The value keeps both alive, so that those ids are not reused.
        self._compatible: dict[tuple[int, int], object] = {}

    def of(self, old: Schema | bool, new: Schema | bool, path: str) -> Iterator[str]:
        if old is False or new is True:
            return
        if new is False:
            yield f"{_place(path)} is no longer allowed"
            return
        new_options = list(options_of(new, self._new))
        for option in options_of({} if old is True else old, self._old):
            if (values := _values_of(option)) is not None:
                takes = self._validator.evolve(schema=new).is_valid
                lost = (value for value in values if not takes(value))
                yield from (f"{_place(path)} no longer takes {_shown(value)}" for value in lost)
                continue
            # If no member of the new union takes it, report the problems of the closest one.
            candidates = [accepted for accepted in new_options if _takes_type(accepted, option)]
            candidates.sort(key=lambda accepted: accepted.get("title") != option.get("title"))
            problems = [self._of_one(option, accepted, path) for accepted in candidates]
            if not candidates:
                now = " or ".join(
                    dict.fromkeys(accepted.get("type", "any") for accepted in new_options)
                )
                yield f"{_place(path)} was {option.get('type', 'anything')} and is now {now}"
            elif all(problems):
                yield from problems[0]

    def _of_one(self, old: Schema, new: Schema, path: str) -> list[str]:
        pair = (id(old), id(new))
        if pair in self._in_progress or pair in self._compatible:
            return []
        if (
            path
            and "properties" in new
            and self._versioned_separately(old.get("title"), new.get("title"))
        ):
            return []
        self._in_progress.add(pair)
        found = [f"{_place(path)} {clause}" for clause in _narrowings(old, new)]
        if old.get("type") == "object":
            found += self._of_fields(old, new, path)
        if old.get("type") == "array":
            found += self._of_items(old, new, path)
        self._in_progress.remove(pair)
        if not found:
            self._compatible[pair] = (old, new)
        return found

    def _of_fields(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        had, has = old.get("properties", {}), new.get("properties", {})
        # A model that is silent about other fields drops them, so it never stored any.
        others_before = old.get("additionalProperties", "properties" not in old)
        others_now = new.get("additionalProperties", True)
        for name in had | has:
            inner, was_required = f"{path}.{name}", name in old.get("required", ())
            if name in new.get("required", ()) and not was_required:
                yield f"{_place(inner)} is {'now' if name in had else 'new and'} required"
            elif was_required and name not in has and "properties" in new:
                yield f"{_place(inner)} was required and is gone"
            else:
                yield from self.of(had.get(name, others_before), has.get(name, others_now), inner)
        yield from self.of(others_before, others_now, f"{path}.*")
        if "propertyNames" in new:
            keys = {"type": "string"} | old.get("propertyNames", {})
            yield from self.of(keys, new["propertyNames"], f"{path}.<key>")

    def _of_items(self, old: Schema, new: Schema, path: str) -> Iterator[str]:
        had, has = old.get("prefixItems", []), new.get("prefixItems", [])
        fixed = max(len(had), len(has))
        for index in range(min(fixed + 1, old.get("maxItems", fixed + 1))):
            before = had[index] if index < len(had) else old.get("items", True)
            now = has[index] if index < len(has) else new.get("items", True)
            yield from self.of(before, now, f"{path}[{index if index < fixed else ''}]")


def _narrowings(old: Schema, new: Schema) -> Iterator[str]:
    if (values := _values_of(new)) is not None:
        yield f"now takes only {_shown(values)}"
    for sign, side, word in ((1, "minimum", "lower"), (-1, "maximum", "upper")):
        if _bound(new, old, sign, side) > _bound(old, old, sign, side):
            yield f"has a tighter {word} bound"
    for keyword, sign in _BOUNDS.items():
        loosest = 0 if sign > 0 else math.inf
        if sign * new.get(keyword, loosest) > sign * old.get(keyword, loosest):
            yield f"now has {keyword} {new[keyword]}"
    for keyword in _MUST_STAY:
        if new.get(keyword) and new[keyword] != old.get(keyword):
            yield f"now has {keyword} {_shown(new[keyword])}"


def _bound(schema: Schema, values: Schema, sign: int, side: str) -> tuple[float, bool]:
    """A bound on `values` that sorts higher the tighter it is."""
    keywords = {side: False, f"exclusive{side.title()}": True}
    found = [(sign * schema[k], is_open) for k, is_open in keywords.items() if k in schema]
    if values.get("type") == "integer":  # there, "over 0" is "at least 1"
        found = [(math.floor(n) + 1 if is_open else math.ceil(n), False) for n, is_open in found]
    return max(found, default=(-math.inf, False))


def _values_of(schema: Schema) -> list[object] | None:
    """All the values of a constant, an enum, a boolean or null. None for other schemas."""
    if "const" in schema:
        return [schema["const"]]
    few: dict[object, list[object]] = {"null": [None], "boolean": [True, False]}
    return schema.get("enum") or few.get(schema.get("type"))


def _takes_type(new: Schema, old: Schema) -> bool:
    kind = old.get("type")
    return new.get("type") in (None, kind, "number" if kind == "integer" else kind)


def _place(path: str) -> str:
    return f"field '{path.removeprefix('.')}'" if path else "the value"


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)[:_SHOWN]
