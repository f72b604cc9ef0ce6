"""A governed function as a stage."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, Unpack, overload

from podwall.base.errors import ContractError, DefinitionError, Fatal, InputError
from podwall.define.context import context
from podwall.define.program import Program
from podwall.define.stage import StageOptions
from podwall.integrations.remote.stages import Contracts, Decorator, callee_of, remote_stage
from podwall.integrations.unity import source, warehouse
from podwall.integrations.unity.catalog import Catalog, parts_of
from podwall.integrations.unity.signatures import FunctionDefinition
from podwall.work.calls.faults import breach

R = TypeVar("R")


@overload
def function_stage(
    function: str,
    *,
    returns: type[R],
    warehouse: str | None = ...,
    run_source: bool = ...,
    **options: Unpack[StageOptions],
) -> Decorator[R]: ...
@overload
def function_stage(
    function: str,
    *,
    returns: object,
    warehouse: str | None = ...,
    run_source: bool = ...,
    **options: Unpack[StageOptions],
) -> Decorator[Any]: ...
def function_stage(
    function: str,
    *,
    returns: object,
    warehouse: str | None = None,
    run_source: bool = False,
    **options: Unpack[StageOptions],
) -> Decorator[Any]:
    """A decorator for a stage that calls a function in Unity Catalog.

    The decorated function returns the arguments by name, in a model or a dict. The catalog is at
    `UNITY_CATALOG_URL` or `DATABRICKS_HOST`. Give exactly one of `warehouse` and `run_source`.

    Args:
        function: Its full name, as CATALOG.SCHEMA.FUNCTION. Each attempt fetches it anew.
        returns: The stage's contract. If the result can be NULL, it must allow None.
        warehouse: The id of the Databricks SQL warehouse that runs it.
        run_source: Run its source in a subprocess on the worker. That is no sandbox: whoever can
            replace the function can then run code as the worker's user.
        options: Those of `stage`. Without `retry` there is one attempt. By default the stages of
            one function share a breaker.
    """
    try:
        name = parts_of(function, "CATALOG.SCHEMA.FUNCTION")
    except InputError as error:
        raise DefinitionError(str(error)) from None
    if (run_source is True) == (warehouse is not None):
        raise DefinitionError(
            f"Say where '{function}' runs, with one of warehouse=ID and run_source=True. "
            "The second runs, on this host, whatever code the catalog holds."
        )
    if warehouse is not None and not re.fullmatch(r"\w+", str(warehouse)):
        raise DefinitionError(f"warehouse= takes a warehouse's id, not {warehouse!r:.60}.")
    return remote_stage(_FunctionCallee(name, warehouse), returns, options)


class _FunctionCallee:
    def __init__(self, name: list[str], warehouse: str | None) -> None:
        self._name, self._warehouse, self.function = name, warehouse, ".".join(name)
        self.who, self.breaker = f"The function '{self.function}'", f"unity:{self.function}"

    async def fetch(self, catalog: Catalog, contracts: Contracts) -> FunctionDefinition:
        """Today's definition. A ContractError says why the stage cannot call it."""
        definition = FunctionDefinition.of(
            self._name, await catalog.get("functions", self.function)
        )
        problems: list[str] = []
        if not self._warehouse:
            definition = replace(
                definition, optional=frozenset()
            )  # defaults are the warehouse's SQL
            problems += source.obstacles(definition)
        if problems := [*problems, *definition.mismatches(contracts)]:
            raise ContractError("; ".join(dict.fromkeys(problems)))
        return definition

    async def __call__(self, request: Any, contracts: Contracts) -> str:
        try:
            # Anew for each attempt, so that a change or a revoked grant counts at once.
            definition = await self.fetch(Catalog(retrying=False), contracts)
            arguments = definition.arguments(request)
        except ContractError as error:
            raise breach(f"{self.who} does not fit the stage", error, fatal=True) from None
        digest = hashlib.sha256(definition.body.encode()).hexdigest() if definition.body else None
        context().progress({"function": self.function, "sha256": digest})
        if self._warehouse:
            data = await warehouse.run(self.who, self._warehouse, definition, arguments)
        else:
            data = await source.run(self.who, definition, arguments)
        try:
            return definition.result_of(data)
        except ContractError as error:
            raise breach(f"{self.who} gave no valid {definition.result.text}", error) from None


@dataclass(frozen=True)
class FunctionCheck:
    stage: str
    function: str
    misfit: str | None


async def check_functions(programs: Sequence[Program]) -> list[FunctionCheck]:
    """Whether each governed function can be called by its stage. None of them is run."""
    checks = []
    for name, fn in dict.fromkeys((f.name, f.fn) for p in programs for f in p.functions.values()):
        match callee_of(fn):
            case (_FunctionCallee() as call, contracts):
                try:
                    await call.fetch(Catalog(), contracts)
                    checks.append(FunctionCheck(name, call.function, None))
                except (ContractError, Fatal) as error:
                    checks.append(FunctionCheck(name, call.function, str(error).removesuffix(".")))
    return checks
