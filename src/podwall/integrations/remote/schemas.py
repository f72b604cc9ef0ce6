"""A contract's JSON Schema, in the subset that chat endpoints take as `response_format`.

OpenAI wants an object at the root. Databricks takes no `$ref`, `anyOf`, `oneOf`, `allOf`,
`prefixItems` or `pattern`, and no list of types but one with "null". What cannot be said without
those is moved into a description. The contract itself still checks the reply.
"""

import json
from contextlib import suppress
from typing import Any

from podwall.define import decimals

Schema = dict[str, Any]

_FIELD = "result"
_IN_WORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "pattern", "patternProperties")
_NULL = {"type": "null"}


class ReplyFormat:
    def __init__(self, schema: Schema) -> None:
        self._definitions = schema.get("$defs", {})
        plain = self._plain(schema, ())
        self._is_wrapped = plain.get("type") != "object"
        if self._is_wrapped:
            plain = {"type": "object", "properties": {_FIELD: plain}, "required": [_FIELD]}
        self.schema = {"properties": {}} | plain

    def value_in(self, text: str) -> str:
        """The contract's JSON in a reply. A server that ignores the schema may send it bare."""
        if self._is_wrapped:
            with suppress(ValueError, RecursionError):
                data = decimals.loads(text.encode())
                if isinstance(data, dict) and data.keys() == {_FIELD}:
                    return decimals.dumps(data[_FIELD]).decode()
        return text

    def _plain(self, given: Any, inside: tuple[str, ...]) -> Any:
        if not isinstance(given, dict):
            return given
        schema = {key: part for key, part in given.items() if key not in ("$defs", "discriminator")}
        if reference := schema.pop("$ref", None):
            name = reference.rpartition("/")[2]
            if name in inside:
                return {"type": "object", "description": f"Another {name}, as the one around it."}
            return self._plain(self._definitions[name] | schema, (*inside, name))
        if len(options := schema.get("anyOf", ())) == 2 and _NULL in options:
            del schema["anyOf"]
            other = next(option for option in options if option != _NULL)
            return _or_null(self._plain(other | schema, inside))
        for key in ("items", "additionalProperties", "propertyNames"):
            if key in schema:
                schema[key] = self._plain(schema[key], inside)
        if fields := schema.get("properties"):
            schema["properties"] = {name: self._plain(one, inside) for name, one in fields.items()}
        rest = {key: schema.pop(key) for key in _IN_WORDS if key in schema}
        if rest:
            for key, parts in rest.items():
                if isinstance(parts, list):
                    rest[key] = [self._plain(part, inside) for part in parts]
            said = f"It must fit the JSON Schema {json.dumps(rest, ensure_ascii=False)}"
            schema["description"] = f"{schema.get('description', '')} {said}".lstrip()
        if schema.get("type") == "array":
            schema.setdefault("items", {})  # OpenAI refuses an array without
        return schema


def _or_null(schema: Schema) -> Schema:
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if "enum" in schema:
        schema["enum"] = [*schema["enum"], None]
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"], "null"]
    return schema
