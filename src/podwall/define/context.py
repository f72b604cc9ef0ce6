"""What a running stage can ask: who it is, its keys, and the Runtime's resources."""

import hashlib
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from podwall.base.errors import CutShort, PodwallError

T = TypeVar("T")


class Reservation(Protocol):
    """Use it in `with` or `async with`, around one call. It waits until the tokens are free."""

    @property
    def tokens(self) -> int:
        """How many were granted."""

    def used(self, tokens: int) -> None:
        """Add to what the call really cost. Without it, the whole reservation is charged."""

    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_: object) -> None: ...


class Allowance(Protocol):
    def reserve(self, tokens: int, *, at_least: int | None = None) -> Reservation:
        """Hold the most that a call can cost, or with `at_least` what is left of that.

        Entering the block raises `BudgetError` if what is left does not cover it.
        """


class Host(Protocol):
    """The worker's side of an attempt."""

    @property
    def resources(self) -> Mapping["Resource[Any]", object]: ...

    @property
    def budget(self) -> Allowance: ...

    def progress(self, data: object) -> None: ...


@dataclass(slots=True)
class Context:
    run_id: str
    stage: str
    attempt: int  # from 1
    iteration: int  # of the innermost repeat, from 0
    _step: str = field(repr=False)
    _host: Host = field(repr=False)

    @property
    def key(self) -> str:
        """The idempotency key: the same in every attempt of this step, and in its compensation."""
        return self._derive("do")

    @property
    def undo_key(self) -> str:
        """A key for the compensation's own effect, such as a refund."""
        return self._derive("undo")

    @property
    def budget(self) -> Allowance:
        """The tokens of the pod and of the pipelines around this step."""
        return self._host.budget

    def key_for(self, label: str) -> str:
        """A key for a further effect of this step."""
        return self._derive(f"for:{label}")

    def progress(self, data: object) -> None:
        """Add JSON data to the run's events, for whoever follows them. It does not wait."""
        self._host.progress(data)

    def _derive(self, purpose: str) -> str:
        return hashlib.sha256(f"{self.run_id}\n{self._step}\n{purpose}".encode()).hexdigest()[:32]


CURRENT: ContextVar[Context] = ContextVar("podwall_context")


def context() -> Context:
    """The context of the stage or compensation that is running."""
    current = CURRENT.get(None)
    if current is None:
        raise PodwallError(
            "context() works only inside a stage that a Runtime runs. "
            "In a thread of your own, use contextvars.copy_context().run."
        )
    return current


class Resource(Generic[T]):
    """A pool or a client that the Runtime provides, so that tests can swap it."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Resource({self.name!r})"

    def get(self) -> T:
        resources = context()._host.resources
        if self not in resources:
            raise CutShort(
                f"The resource '{self.name}' was not provided. Give it to the Runtime: "
                "Runtime(resources={RESOURCE: value}), in a function `runtime` for the CLI."
            )
        return resources[self]  # type: ignore[return-value]
