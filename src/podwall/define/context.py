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
        """How many tokens were granted. It is 0 until the block is entered."""

    def used(self, tokens: int, *, output: int | None = None, cached: int = 0) -> None:
        """Add to what the call really cost. Without this, all that was held is charged.

        Args:
            tokens: Input and output together.
            output: How many of them were output, reasoning included. Default: unknown, so that
                each token has the model's highest price.
            cached: With `output`, how many of the input came from the provider's cache. Default: 0.
        """

    def __enter__(self) -> Self: ...
    def __exit__(self, *_: object) -> None: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *_: object) -> None: ...


class Allowance(Protocol):
    """The budgets and the token rate around a step. They count only the calls that reserve."""

    def reserve(
        self, tokens: int, *, at_least: int | None = None, model: str | None = None
    ) -> Reservation:
        """Hold tokens for one model call. Use the result in `with` or `async with`, around it.

        Entering the block raises `BudgetError` if what is left does not cover the call.
        In an async function use `async with`, which can wait while other calls hold the tokens.

        Args:
            tokens: The most that the call can cost.
            at_least: Accept fewer than `tokens`, down to this many. The reservation's own `tokens`
                then says how many. Default: all or nothing.
            model: "provider:model" or its bare name, which gives the call a price. Default: none,
                so that the run's dollars are unknown, and a cap in dollars refuses the call.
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
    """What `context()` returns.

    Attributes:
        run_id: The run's id.
        stage: The stage's name.
        attempt: The attempt's number, from 1. It stays the same when a stage runs again after a
            crash.
        iteration: That of the innermost `repeat`, from 0.
    """

    run_id: str
    stage: str
    attempt: int
    iteration: int
    _step: str = field(repr=False)
    _host: Host = field(repr=False)

    @property
    def key(self) -> str:
        """The idempotency key: the same in every attempt of this step, and in its compensation.

        It differs by run id, item, iteration and fallback. Two ledgers that use one run id get the
        same keys.
        """
        return self._derive("do")

    @property
    def undo_key(self) -> str:
        """An idempotency key for the compensation's own effect, such as a refund."""
        return self._derive("undo")

    @property
    def budget(self) -> Allowance:
        """The budgets of the pod and the pipelines around this step. See its `reserve`."""
        return self._host.budget

    def key_for(self, label: str) -> str:
        """An idempotency key for a further effect of this step, which differs by `label`."""
        return self._derive(f"for:{label}")

    def progress(self, data: object) -> None:
        """Add `data`, which must fit JSON, to the run's events. `Runtime.events` yields it.

        This does not wait for the write. Each call is stored for good, so do not call it per token.
        """
        self._host.progress(data)

    def _derive(self, purpose: str) -> str:
        return hashlib.sha256(f"{self.run_id}\n{self._step}\n{purpose}".encode()).hexdigest()[:32]


CURRENT: ContextVar[Context] = ContextVar("podwall_context")


def context() -> Context:
    """The `Context` of the stage, compensation or member that is running.

    Anywhere else it raises `PodwallError`. That includes a direct call of `stage.fn` in a test, for
    which there is `Sandbox.call`, and a thread that has not copied its context variables.
    """
    current = CURRENT.get(None)
    if current is None:
        raise PodwallError(
            "context() works only inside a stage that a Runtime runs. "
            "In a thread of your own, use contextvars.copy_context().run."
        )
    return current


class Resource(Generic[T]):
    """A pool, a client or a secret that the Runtime provides: `DB = Resource[Pool]("db")`.

    Give its value as `Runtime(resources={DB: pool})`. That is never stored, and a test can swap it.
    `name` is only for messages: two Resources with one name are still two.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Resource({self.name!r})"

    def get(self) -> T:
        """The value, inside a stage, a compensation or a member.

        If the Runtime was not given one, the stage fails without a retry.
        """
        resources = context()._host.resources
        if self not in resources:
            raise CutShort(
                f"The resource '{self.name}' was not provided. Give it to the Runtime: "
                "Runtime(resources={RESOURCE: value}), in a function `runtime` for the CLI."
            )
        return resources[self]  # type: ignore[return-value]
