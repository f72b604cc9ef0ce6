"""The OpenAPI document: the API's routes, spelt out for each pipeline, signal and event."""

import re
from collections import defaultdict
from copy import deepcopy
from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from fastapi import FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from podwall.console.permissions import sees
from podwall.console.site import Site, root_of, site_of, user_of
from podwall.core.graph import NodeKind
from podwall.define.contracts import Contract
from podwall.define.pipeline import program_of
from podwall.ledger.users import User

Json = dict[str, Any]

_PLACE = "#/components/schemas/"
_OURS = "podwall."  # the prefix of our schemas, so that users' classes cannot clash with them


def add_to(app: FastAPI) -> None:
    document = lru_cache(partial(_document, app))

    def openapi(request: Request) -> Response:
        # The role makes no difference to the document, so users of the same owners share one.
        user = User("", "viewer", user_of(request).owners)
        own = document(user, site_of(request).access.needs_token)
        return JSONResponse(own | {"servers": [{"url": root_of(request) or "/"}]})

    app.add_api_route("/openapi.json", openapi, include_in_schema=False)


def _document(app: FastAPI, user: User, needs_token: bool) -> Json:
    site: Site = app.state.site
    document = _renamed(get_openapi(title="podwall", version=version("podwall"), routes=app.routes))
    programs = {name: program_of(pipeline) for name, pipeline in site.pipelines.items()}
    programs = {name: one for name, one in programs.items() if sees(user, one.graph.owner)}
    signals: defaultdict[str, list[Contract]] = defaultdict(list)
    answers: list[Contract] = []
    for program in site.programs:
        for node in program.outline.nodes.values():
            owner = (node.kind is NodeKind.ASK and node.owner) or program.graph.owner
            if node.kind in (NodeKind.ASK, NodeKind.WAIT) and sees(user, owner):
                contracts = answers if node.kind is NodeKind.ASK else signals[node.text or ""]
                contracts.append(program.contracts[node.contract or ""])
    inputs = {name: [program.inputs[0].contract] for name, program in programs.items()}
    events = {name: [contract] for name, contract in site.events.items() if sees(user, None)}
    bodies = {
        "/api/pipelines/{name}/runs": inputs,
        "/api/runs/{run}/signals/{name}": signals,
        "/api/events/{name}": events,
    }
    taken = [c for named in bodies.values() for each in named.values() for c in each] + answers
    schemas = _Schemas(taken, [program.output for program in programs.values()])
    paths = document["paths"]
    for path, named in bodies.items():
        general = paths.pop(path)["post"]
        for name, contracts in named.items():
            operation = _for_name(general, name) | _body(schemas.taking(contracts))
            paths[path.replace("{name}", quote(name, safe=""))] = {"post": operation}
            if named is inputs:
                output = {"anyOf": [schemas.giving(programs[name].output), {"type": "null"}]}
                reply = operation["responses"]["202"]["content"]["application/json"]
                reply["schema"] = {"allOf": [reply["schema"], {"properties": {"output": output}}]}
    paths["/api/inbox/{item}/answer"]["post"] |= _body(schemas.taking(answers))
    document["components"]["schemas"] |= schemas.definitions
    if needs_token:
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"], paths["/health"]["get"]["security"] = [{"token": []}], []
    return document


def _renamed(document: Json) -> Json:
    def rename(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: rename(value) for key, value in part.items()}
        if isinstance(part, list):
            return list(map(rename, part))
        return part.replace(_PLACE, _PLACE + _OURS) if isinstance(part, str) else part

    renamed: Json = rename(document)
    schemas = renamed["components"]["schemas"]
    renamed["components"]["schemas"] = {_OURS + name: schema for name, schema in schemas.items()}
    return renamed


def _for_name(general: Json, name: str) -> Json:
    operation = deepcopy(general)
    operation["parameters"] = [one for one in operation["parameters"] if one["name"] != "name"]
    operation["operationId"] += "_" + re.sub(r"\W", lambda found: f"_{ord(found[0]):x}", name)
    operation["summary"] += f": {name}"
    return operation


def _body(schema: Json) -> Json:
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


class _Schemas:
    """All schemas are generated together, so that two classes of the same name stay apart."""

    def __init__(self, taken: list[Contract], given: list[Contract]) -> None:
        wanted: list[tuple[Contract, JsonSchemaMode, TypeAdapter[Any]]]
        wanted = [(c, "validation", c.adapter) for c in taken if c.spec.schema]
        wanted += [(c, "serialization", c.adapter) for c in given if c.spec.schema]
        self._schemas, rest = TypeAdapter.json_schemas(
            wanted, ref_template=_PLACE + "{model}", schema_generator=_AsSealed
        )
        self.definitions: Json = rest.get("$defs", {})

    def taking(self, contracts: list[Contract]) -> Json:
        found = [self._schemas.get((c, "validation"), {}) for c in dict.fromkeys(contracts)]
        return {"anyOf": found} if found[1:] else next(iter(found), {})

    def giving(self, contract: Contract) -> Json:
        return self._schemas.get((contract, "serialization"), {})


class _AsSealed(GenerateJsonSchema):
    """A body may go by aliases, but the ledger keeps fields by their names."""

    @property
    def by_alias(self) -> bool:
        return self.mode == "validation"

    @by_alias.setter
    def by_alias(self, _: bool) -> None:
        pass
