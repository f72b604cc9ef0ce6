"""A stage in two halves: the user's function makes a request, and we send it."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, Protocol, TypeVar, TypeVarTuple

from podwall.base.errors import ContractError, CutShort, DefinitionError, Fatal
from podwall.define.contracts import Contract
from podwall.define.functions import function_of, is_async
from podwall.define.stage import Stage, StageOptions, stage_of
from podwall.integrations.metering import breaker_named
from podwall.work.calls.faults import Fault, breach

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class Decorator(Protocol[R]):
    def __call__(self, make_request: Callable[[*Ts], object], /) -> Stage[R, *Ts]: ...


@dataclass(frozen=True)
class Contracts:
    request: Contract
    result: Contract


class Callee(Protocol):
    """The remote side. `who` names it in errors, and `breaker` is its default breaker's name."""

    @property
    def who(self) -> str: ...

    @property
    def breaker(self) -> str: ...

    def __call__(self, request: Any, contracts: Contracts, /) -> Awaitable[str]:
        """From the request as JSON data to the result as JSON text."""


def remote_stage(callee: Callee, returns: object, options: StageOptions) -> Decorator[Any]:
    """A decorator that makes a stage which sends its function's result to `callee`."""
    if unknown := options.keys() - StageOptions.__annotations__.keys():
        raise DefinitionError(f"{callee.who}: a stage has no option {min(unknown)!r}.")
    with_breaker = options.copy()
    with_breaker.setdefault("breaker", breaker_named(callee.breaker))

    def decorate(make_request: Callable[..., Any], /) -> Stage[Any, *tuple[Any, ...]]:
        function = function_of(make_request, options.get("name"))
        contracts = Contracts(function.output, Contract.of(returns))

        @wraps(make_request)
        async def call(*inputs: Any) -> Any:
            if is_async(make_request):
                request = await make_request(*inputs)
            else:
                request = await asyncio.to_thread(make_request, *inputs)
            with _classifying_errors(irreversible=bool(options.get("irreversible"))):
                answer = await callee(_as_data(request, contracts.request), contracts)
            try:
                return contracts.result.parse(answer)
            except ContractError as error:
                raise breach(f"{callee.who} gave no valid {contracts.result.name}", error) from None

        call.remote = (callee, contracts)  # type: ignore[attr-defined]
        return stage_of(replace(function, fn=call, output=contracts.result), with_breaker)

    return decorate


@contextmanager
def _classifying_errors(*, irreversible: bool) -> Iterator[None]:
    """Report an unsent or refused request as "not done" only if this stage is irreversible.

    Otherwise an irreversible stage may have called this one's `fn` after an effect of its own.
    """
    try:
        yield
    except Fatal as error:
        if irreversible or isinstance(error, CutShort):
            raise
        raise CutShort(str(error)) from None
    except Fault as fault:
        if irreversible and fault.fatal:
            raise Fatal(fault.message) from None
        raise


def callee_of(fn: object) -> tuple[Callee, Contracts] | None:
    """What a stage's function calls, if `remote_stage` made it."""
    return getattr(fn, "remote", None)


def _as_data(request: object, contract: Contract) -> Any:
    """The checked request as JSON data, with aliases, since the service may use other names."""
    try:
        checked = contract.read(contract.seal(request).raw, contract.versions)
    except ContractError as error:
        raise breach(f"Its request is no valid {contract.name}", error, fatal=True) from None
    return contract.adapter.dump_python(checked, mode="json", by_alias=True, warnings=False)
