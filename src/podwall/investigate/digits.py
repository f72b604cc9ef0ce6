"""JSON numbers are read as floats, so one that would lose digits for a Decimal is refused.

A Decimal has the schema of `float | str`. So the number cannot be put in quotes for its sender.
"""

import json
from collections.abc import Iterable
from decimal import Context, Decimal

from podwall.core.errors import ContractError
from podwall.core.graph import Graph, Path
from podwall.define.canonical import field_name
from podwall.define.compatibility import Schema, options_of
from podwall.ledger import inbox, payloads, runs
from podwall.ledger.sql import Tx

_LENIENT = Context(traps=[])  # an absurd exponent fits no float, and raises nothing
_ALWAYS_KEPT = 15  # digits


class _Rounded(str):
    """The text of a number that a float does not keep."""


def fits_float(number: str) -> bool:
    return Decimal(number, _LENIENT) == Decimal(repr(float(number)))


def may_be_decimal(options: Iterable[Schema]) -> bool:
    return {option.get("type") for option in options} - {"null"} == {"number", "string"}


def check_digits(text: str | bytes, schema: Schema, path: Path = ()) -> None:
    """`text` is known to be JSON."""
    has_rounded = False

    def read(number: str) -> object:
        nonlocal has_rounded
        if len(number) <= _ALWAYS_KEPT or fits_float(number):
            return None
        has_rounded = True
        return _Rounded(number)

    pending = [(json.loads(text, parse_float=read), [schema], path)]
    while has_rounded and pending:
        value, schemas, path = pending.pop()
        options = [o for one in schemas if isinstance(one, dict) for o in options_of(one, schema)]
        if isinstance(value, _Rounded) and may_be_decimal(options):
            raise ContractError(
                f"{field_name(path)} would lose digits as a JSON number. "
                f'Put it in quotes: "{value:.80}"'
            )
        if options and isinstance(value, dict | list):
            for key, part in value.items() if isinstance(value, dict) else enumerate(value):
                pending.append((part, [_of_part(one, key) for one in options], (*path, key)))


def _of_part(schema: Schema, key: str | int) -> Schema:
    if isinstance(key, str):
        parts, others = schema.get("properties", {}), "additionalProperties"
    else:
        parts, others = dict(enumerate(schema.get("prefixItems", ()))), "items"
    found: Schema = parts.get(key, schema.get(others, {}))
    return found


def schema_at(graph: Graph, name: str) -> Schema:
    """Of what a step, a stage or a signal of this name gives. An unknown name takes anything."""
    names = (name, name.partition("[")[0])
    nodes = (
        n for n in graph.nodes.values() if any(one in names for one in (n.id, n.stage, n.text))
    )
    return next((graph.contracts[node.contract].schema for node in nodes if node.contract), {})


def schema_in_run(tx: Tx, run_id: str, name: str) -> Schema:
    return schema_at(payloads.get_graph(tx, runs.get(tx, run_id).graph).graph, name)


def schema_of_answer(tx: Tx, item_id: str) -> Schema:
    item = inbox.get(tx, item_id)
    return schema_in_run(tx, item.run, item.subject) if item.run else {}
