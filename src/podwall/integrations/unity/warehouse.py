"""Running a governed function on a Databricks SQL warehouse, by the Statement Execution API."""

import asyncio
import json
from contextlib import suppress
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json, to_jsonable_python

from podwall.base.errors import CutShort, Fatal, PodwallError
from podwall.integrations.remote.credentials import credential_for, workspace
from podwall.integrations.remote.http import Reply, send
from podwall.integrations.unity.signatures import FunctionDefinition, quoted
from podwall.work.calls.faults import ProviderError

_POLL, _CANCEL_TIMEOUT = 1.0, 2.0
_AS_JSON = (  # by default, to_json drops NULLs and microseconds
    "map('ignoreNullFields', 'false', "
    "'timestampFormat', \"yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX\", "
    "'timestampNTZFormat', \"yyyy-MM-dd'T'HH:mm:ss.SSSSSS\")"
)
_PERMANENT_STATES = ("22", "42")  # SQLSTATE classes: bad data; bad syntax or no access


def statement_of(definition: FunctionDefinition, arguments: dict[str, Any]) -> dict[str, Any]:
    """Values travel only as parameters, which cannot be of a complex type."""
    words = []
    parameters: list[dict[str, str | None]] = []
    by_position = True
    for number, (name, sql) in enumerate(definition.parameters.items()):
        if name not in arguments:
            by_position = False
            continue
        value, marker = arguments[name], f"p{number}"
        if sql.kind in (list, dict):
            word = f"from_json(:{marker}, :t{number}, map('mode', 'FAILFAST'))"
            parameters.append({"name": f"t{number}", "value": sql.text})
        else:
            word = f"CAST(:{marker} AS {sql.text})"
        data = to_jsonable_python(value)
        text = data if data is None or isinstance(data, str) else to_json(data).decode()
        parameters.append({"name": marker, "value": text})
        words.append(word if by_position else f"{quoted(name)} => {word}")
    call = f"{'.'.join(map(quoted, definition.name))}({', '.join(words)})"
    value, rows = (
        ("collect_list(struct(*))", f" FROM {call}") if definition.is_table else (call, "")
    )
    statement = f"SELECT to_json(named_struct('value', {value}), {_AS_JSON}){rows}"
    return {"statement": statement, "parameters": parameters}


async def run(
    who: str, warehouse: str, definition: FunctionDefinition, arguments: dict[str, Any]
) -> Any:
    statements = workspace(who).join("/api/2.0/sql/statements")

    async def ask(method: str, path: str = "", **options: Any) -> Reply:
        url = statements.join(statements.path + path)
        return await send(who, method, url, await credential_for(url), **options)

    # The shortest wait there is, since a statement can be cancelled only once its id is known.
    body = statement_of(definition, arguments) | {"warehouse_id": warehouse, "wait_timeout": "5s"}
    reply = await ask("POST", json=body)
    while path := _unfinished(reply):
        try:
            await asyncio.sleep(_POLL)
            reply = await ask("GET", path)
            reply.json()
        except BaseException as error:  # a statement that nobody polls goes on running, at a cost
            with suppress(PodwallError):
                await ask("POST", f"{path}/cancel", json={}, read_timeout=_CANCEL_TIMEOUT)
            if isinstance(error, Fatal):  # the poll was refused, and not the statement
                raise CutShort(str(error)) from None
            raise
    match reply.json():
        case {"status": {"state": "SUCCEEDED"}, "result": {"data_array": [[str(text)]]}}:
            return json.loads(text, parse_float=Decimal)["value"]
        case {"status": {"state": "FAILED" | "CANCELED" | "CLOSED" as state} as status}:
            cause = reply.credential.hide((status.get("error") or {}).get("message") or "")
            message = f"{who} ended as {state} on the warehouse: {cause or 'no cause given':.600}"
            is_permanent = (status.get("sql_state") or "").startswith(_PERMANENT_STATES)
            raise CutShort(message) if is_permanent else ProviderError(message)
    raise reply.unexpected("no result")


def _unfinished(reply: Reply) -> str | None:
    match reply.json():
        case {"status": {"state": "PENDING" | "RUNNING"}, "statement_id": str(statement)}:
            return f"/{quote(statement, safe='')}"
    return None
