"""Contracts in the catalog.

A function cannot be updated, so each schema is a function of its own that returns it:
`contract_credit_score_v2_r1` is the first revision of CreditScore@v2. A compatible change adds a
revision. A push that finds the next name taken is judged again. The server does not promise that
only one of two racing pushes gets a name, so a push also reads back what it wrote.

The catalog lists only the functions that the caller may execute. A gap in the revisions shows that
some are hidden, but nothing shows that the last ones are.
"""

import ast
import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, Field

from podwall.base.errors import ConflictError, InputError, PodwallError
from podwall.define.compatibility import Schema, breaks
from podwall.define.contracts import Contract
from podwall.define.naming import Identity
from podwall.define.program import Program
from podwall.integrations.unity.catalog import Catalog, JsonObject, parts_of
from podwall.investigate.deploys import is_checked_separately, schemas_in

_FUNCTION = re.compile(r"contract_(\w+)_v(\d+)_r(\d+)", re.ASCII)
_MAX_PUSH_TRIES = 10


class Revision(BaseModel):
    contract: str
    version: int
    revision: int
    versions: dict[str, int]  # of the contracts in it, where past 1
    json_schema: Schema = Field(alias="schema")

    @property
    def stem(self) -> str:
        """A name that suits a catalog and a file system, either of which may ignore case."""
        if re.fullmatch(r"([A-Z][a-z0-9]*)+", self.contract):
            return re.sub(r"(?<=.)(?=[A-Z])", "_", self.contract).lower()
        plain = "_".join(re.findall(r"[a-z0-9]+", self.contract.lower()))[:100]
        return f"{plain}__{hashlib.sha256(self.contract.encode()).hexdigest()[:8]}"

    @property
    def function(self) -> str:
        return f"contract_{self.stem}_v{self.version}_r{self.revision}"


@dataclass(frozen=True)
class ContractCheck:
    contract: str
    version: int
    status: Literal["new", "unchanged", "compatible", "incompatible"]
    changes: list[str] = field(default_factory=list)


class Registry:
    def __init__(self, schema: str) -> None:
        self._place = parts_of(schema, "CATALOG.SCHEMA")
        self._catalog = Catalog()
        self.written: dict[str, ContractCheck] = {}  # by label; a push may end halfway

    async def pull(self) -> list[Revision]:
        """The latest revision of each version."""
        return [revisions[-1] for revisions in (await self._read()).values()]

    async def check(self, programs: Sequence[Program]) -> list[ContractCheck]:
        return [result for result, _ in await self._compare(programs)]

    async def push(self, programs: Sequence[Program]) -> list[ContractCheck]:
        """Nothing is written while any contract is incompatible."""
        for _ in range(_MAX_PUSH_TRIES):
            compared = await self._compare(programs)
            results = [result for result, _ in compared]
            if any(result.status == "incompatible" for result in results):
                return results
            if not (due := [pair for pair in compared if pair[0].status != "unchanged"]):
                return [self.written.get(_label(result), result) for result in results]
            await self._write(due)
        raise ConflictError(
            "The names that this push needs are taken, by other pushes or by functions that you "
            "may not execute. Check your grants on the schema, and push again."
        )

    async def _write(self, due: list[tuple[ContractCheck, Revision]]) -> None:
        for result, revision in due:
            if not await self._catalog.create("functions", self._function_of(revision)):
                return
            self.written[_label(result)] = result

    async def _compare(self, programs: Sequence[Program]) -> list[tuple[ContractCheck, Revision]]:
        classes = _classes_in(programs)
        titles = {cls.__name__: identity for identity, cls in classes.items()}
        stored, compared = await self._read(), []
        for identity, cls in classes.items():
            name, version, contract = identity.name, identity.version, Contract.of(cls)
            earlier = stored.get((name, version), [])
            ours = Revision(
                contract=name,
                version=version,
                revision=earlier[-1].revision + 1 if earlier else 1,
                versions=contract.versions,
                schema=json.loads(json.dumps(contract.spec.schema)),  # as it will come back
            )
            compared.append((_check_revision(ours, earlier, titles), ours))
        return compared

    async def _read(self) -> dict[tuple[str, int], list[Revision]]:
        found = []
        async for function in self._catalog.functions(*self._place):
            if _FUNCTION.fullmatch(function.get("name") or ""):
                found.append(_revision_in(function))
        stored: dict[tuple[str, int], list[Revision]] = {}
        for one in sorted(found, key=lambda one: (one.contract, one.version, one.revision)):
            stored.setdefault((one.contract, one.version), []).append(one)
        for revisions in stored.values():
            last = revisions[-1]
            if missing := set(range(1, min(last.revision, len(revisions) + 2))) - {
                one.revision for one in revisions
            }:
                hidden = last.model_copy(update={"revision": min(missing)}).function
                raise PodwallError(
                    f"The catalog shows {last.function} but not {hidden}, so {_label(last)} cannot "
                    "be judged. It hides the functions that you may not execute: check your grants."
                )
        return stored

    def _function_of(self, revision: Revision) -> JsonObject:
        catalog, schema = self._place
        text = json.dumps(revision.model_dump(by_alias=True))
        function: dict[str, Any] = {
            "name": revision.function,
            "specific_name": revision.function,
            "catalog_name": catalog,
            "schema_name": schema,
            "comment": f"The JSON Schema of the podwall contract {_label(revision)}.",
            "input_params": {"parameters": []},
            "data_type": "STRING",
            "full_data_type": "STRING",
            "routine_body": "EXTERNAL",
            "external_language": "PYTHON",
            "routine_definition": f"return {text!r}",
            "parameter_style": "S",
            "is_deterministic": True,
            "is_null_call": False,
            "sql_data_access": "NO_SQL",
            "security_type": "DEFINER",
        }
        return {"function_info": function}


def _label(of: ContractCheck | Revision) -> str:
    return str(Identity(of.contract, of.version))


def _classes_in(programs: Sequence[Program]) -> dict[Identity, type]:
    """The user's own types. podwall's, such as `Outcome`, are judged inside what holds them."""
    found: dict[Identity, tuple[type, Schema]] = {}
    for program in programs:
        for identity, schemas in schemas_in(program).items():
            for cls, schema in schemas.items():
                if re.match(r"podwall\.(?!examples)", cls.__module__):
                    continue
                key = Identity(identity.name, identity.version)
                first, known = found.setdefault(key, (cls, schema))
                if known != schema:
                    raise InputError(
                        f"{first!r} and {cls!r} are both the contract {key}, and they differ. "
                        "Rename one, or give it @contract(name)."
                    )
    return {key: found[key][0] for key in sorted(found, key=lambda key: (key.name, key.version))}


def _check_revision(
    ours: Revision, earlier: list[Revision], titles: dict[str, Identity]
) -> ContractCheck:
    """Compare with every earlier revision, since values of each may still be stored."""
    changes = [
        change
        for old in earlier
        for change in breaks(
            old.json_schema, ours.json_schema, partial(is_checked_separately, titles, old.versions)
        )
    ]
    if changes:
        return ContractCheck(
            ours.contract, ours.version, "incompatible", list(dict.fromkeys(changes))
        )
    if any((old.json_schema, old.versions) == (ours.json_schema, ours.versions) for old in earlier):
        return ContractCheck(ours.contract, ours.version, "unchanged")
    return ContractCheck(ours.contract, ours.version, "compatible" if earlier else "new")


def _revision_in(function: JsonObject) -> Revision:
    """The body is read as a literal, and never run."""
    body = (function.get("routine_definition") or "").strip()
    try:
        revision = Revision.model_validate_json(ast.literal_eval(body.removeprefix("return ")))
        if revision.function == function["name"]:
            return revision
    except (ValueError, SyntaxError, TypeError, RecursionError):
        pass
    raise PodwallError(
        f"The function '{function['name']}' is named like a contract but shows none. "
        "Check that you may read its body, or remove it from the schema."
    )
