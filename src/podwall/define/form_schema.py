"""What a form must know of a contract that its JSON Schema leaves out.

The console has none of the user's code, so this is stored with the graph.
"""

from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, NoDefault
from pydantic_core import core_schema

from podwall.define import canonical
from podwall.define.compatibility import Schema

DECIMAL, NAIVE_TIME = "decimal", "naive-date-time"  # values of `format`


def form_schema_of(adapter: TypeAdapter[Any]) -> Schema:
    return adapter.json_schema(schema_generator=_ForForms)


class _ForForms(GenerateJsonSchema):
    def get_default_value(self, schema: core_schema.WithDefaultSchema) -> Any:
        """A factory of a list or a model mostly stands for a constant, and the form shows that.

        Any other, such as `uuid4` or `date.today`, is left to be called when the form is sent.
        """
        factory: Any = schema.get("default_factory")
        if factory is None or schema.get("default_factory_takes_data"):
            return super().get_default_value(schema)
        with suppress(Exception):  # it fails again, and is reported, if its value is ever needed
            value = factory()
            if canonical.parts_of(value) is not None and value == factory():
                data = self.encode_default(value)
                canonical.sort_sets(value, data)  # or the graph would differ in each process
                return data
        return NoDefault

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        return {"type": "string", "format": DECIMAL}

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchemaValue:
        is_naive = schema.get("tz_constraint") == "naive"
        return {"type": "string", "format": NAIVE_TIME if is_naive else "date-time"}

    def emit_warning(self, *_: Any, **__: Any) -> None:
        pass  # the contract's own schema has warned already
