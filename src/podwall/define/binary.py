"""Bytes in JSON: UTF-8 as its text, and anything else as `{"$podwall.base64": "..."}`.

A JSON string is always read as its own UTF-8 bytes, so base64 has to be wrapped in an object.
The two `with_base64` functions each rewrite one node of a pydantic core schema.
"""

import base64
from typing import Any

from pydantic_core import core_schema

_KEY = "$podwall.base64"
MARK = f'"{_KEY}"'.encode()


def encoded(value: bytes) -> dict[str, str]:
    return {_KEY: base64.b64encode(value).decode()}


def is_encoded(data: object) -> bool:
    """Whether JSON data is the base64 form of some bytes."""
    try:
        return _decode(data) is not data
    except ValueError:
        return False


def with_base64_reader(node: dict[str, Any]) -> Any:
    if node["type"] != "bytes":
        return node
    plain: Any = {key: part for key, part in node.items() if key != "ref"}
    decoded = core_schema.no_info_before_validator_function(_decode, plain)
    return core_schema.union_schema([plain, decoded], mode="left_to_right", ref=node.get("ref"))


def with_base64_writer(node: dict[str, Any]) -> Any:
    if node["type"] != "bytes" or "serialization" in node:
        return node
    return node | {"serialization": core_schema.wrap_serializer_function_ser_schema(_encode)}


def _decode(data: object) -> object:
    if isinstance(data, dict) and data.keys() == {_KEY} and isinstance(data[_KEY], str):
        return base64.b64decode(data[_KEY], validate=True)
    return data


def _encode(value: object, write: core_schema.SerializerFunctionWrapHandler) -> object:
    try:
        return write(value)  # as text, or as its model's `ser_json_bytes` says
    except ValueError:
        if not isinstance(value, bytes):
            raise
        return encoded(value)
