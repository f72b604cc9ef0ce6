"""What stages and pipelines share: being called with Refs, in a way that mypy can check."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine
from contextvars import ContextVar
from copy import copy
from typing import Any, Generic, NoReturn, Protocol, Self, TypeVar, TypeVarTuple, overload

from podwall.base.errors import DefinitionError
from podwall.define.functions import Input, users_line
from podwall.define.refs import Ref

R = TypeVar("R")
Ts = TypeVarTuple("Ts")
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")
D = TypeVar("D")
E = TypeVar("E")
F = TypeVar("F")
G = TypeVar("G")
H = TypeVar("H")


class Caller(Protocol):
    """The worker's side of the orchestrator that is running."""

    def prepare(self, wireable: Any, values: tuple[Any, ...]) -> Coroutine[Any, Any, Any]: ...


CALLER: ContextVar[Caller] = ContextVar("podwall_caller")


class _NoFunctionError(DefinitionError, AttributeError):
    """It is an `AttributeError` too, so that `hasattr` and `getattr` with a default still work."""


class Wireable(ABC, Generic[R, *Ts]):
    name: str
    _after: tuple[Ref[Any], ...] = ()

    @property
    def __name__(self) -> NoReturn:
        """A library that takes a function, as `Agent(tools=)` does, first asks for this."""
        raise _NoFunctionError(
            f"{self!r} is no plain function, and has no __name__. To offer it to a model as a "
            "tool, give it to agent_loop(agent, tools=[...]), and not to the Agent."
        )

    def after(self, *refs: Ref[Any]) -> Self:
        """A copy that starts only when the steps behind `refs` have ended, without their values.

        Write `send.after(paid)(order)`. A step in an arm that was not taken counts as ended.
        """
        ordered = copy(self)
        ordered._after = self._after + refs
        return ordered

    def call(self, *values: *Ts) -> Coroutine[Any, Any, R]:
        """Inside an `@orchestrator` that lists this in `uses`: run it on `values`, as a step.

        It starts when it is awaited or made a task, and raises `CallError` if it fails for good.
        Cancelling it, or returning without its result, stops it and compensates it.
        """
        caller = CALLER.get(None)
        if caller is None:
            raise DefinitionError(
                f"{users_line()}: {self.name}.call works only inside an @orchestrator. In a "
                f"@pipeline, write {self.name}(ref). To call a stage as a plain function, use its .fn."
            )
        return caller.prepare(self, values)

    # Python's types cannot map Ref over a TypeVarTuple, so each number of inputs is spelt out.
    @overload
    def __call__(self: "Wireable[R]", /) -> Ref[R]: ...
    @overload
    def __call__(self: "Wireable[R, A]", a: Ref[A], /) -> Ref[R]: ...
    @overload
    def __call__(self: "Wireable[R, A, B]", a: Ref[A], b: Ref[B], /) -> Ref[R]: ...
    @overload
    def __call__(self: "Wireable[R, A, B, C]", a: Ref[A], b: Ref[B], c: Ref[C], /) -> Ref[R]: ...
    @overload
    def __call__(
        self: "Wireable[R, A, B, C, D]", a: Ref[A], b: Ref[B], c: Ref[C], d: Ref[D], /
    ) -> Ref[R]: ...
    @overload
    def __call__(
        self: "Wireable[R, A, B, C, D, E]", a: Ref[A], b: Ref[B], c: Ref[C], d: Ref[D], e: Ref[E], /
    ) -> Ref[R]: ...
    @overload
    def __call__(
        self: "Wireable[R, A, B, C, D, E, F]",
        a: Ref[A],
        b: Ref[B],
        c: Ref[C],
        d: Ref[D],
        e: Ref[E],
        f: Ref[F],
        /,
    ) -> Ref[R]: ...
    @overload
    def __call__(
        self: "Wireable[R, A, B, C, D, E, F, G]",
        a: Ref[A],
        b: Ref[B],
        c: Ref[C],
        d: Ref[D],
        e: Ref[E],
        f: Ref[F],
        g: Ref[G],
        /,
    ) -> Ref[R]: ...
    @overload
    def __call__(
        self: "Wireable[R, A, B, C, D, E, F, G, H]",
        a: Ref[A],
        b: Ref[B],
        c: Ref[C],
        d: Ref[D],
        e: Ref[E],
        f: Ref[F],
        g: Ref[G],
        h: Ref[H],
        /,
    ) -> Ref[R]: ...
    def __call__(self, /, *refs: Ref[Any]) -> Ref[Any]:
        """Add it to the pipeline that is being defined, and return the Ref of its result.

        It takes one Ref for each input. For a constant, use `Ref.of(value)`.
        """
        return self._wire(refs)

    @abstractmethod
    def _parameters(self) -> tuple[Input, ...]:
        """What it takes."""

    @abstractmethod
    def _wire(self, refs: tuple[Ref[Any], ...]) -> Ref[Any]:
        """Add to the graph under construction."""
