"""One living run of an orchestrator's function. It knows nothing of the ledger."""

import asyncio
import ctypes
import zlib
from collections.abc import Coroutine, Generator, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from inspect import isawaitable
from types import CoroutineType
from typing import Any, NoReturn

from podwall.base.errors import ContractError, CutShort, DefinitionError, LimitError
from podwall.core.values import ErrorKind
from podwall.define.context import CURRENT, Context, Resource
from podwall.define.contracts import Payload
from podwall.define.functions import Callee, Function, users_line
from podwall.define.wiring import CALLER
from podwall.work.calls.faults import Fault
from podwall.work.orchestrators.loop import CAUSES, Causes, Loop

_ROUNDS_TO_CLOSE = 20  # each lets one more `finally` block that awaits come to its end


@dataclass(slots=True)
class Made:
    """A subcall as the function made it."""

    callee: Callee
    digest: str
    arguments: bytes | None  # dropped once the ledger has them
    given: int  # how many of them the function gave; the rest are defaults
    after: tuple[int, ...]
    future: asyncio.Future[Any] | None  # None once it has an outcome or is cancelled


class Execution:
    def __init__(self, function: Function, at_most: int, run_id: str, step: str) -> None:
        self.function, self._at_most = function, at_most
        self.made: list[Made] = []
        self.cancelled: list[int] = []
        self.open: dict[int, None] = {}  # the subcalls that it waits for
        self.fault: Fault | None = None  # why it was stopped from outside, which it cannot catch
        self._callees = {id(callee.wireable): callee for callee in function.callees}
        self._loop = Loop(zlib.crc32(f"{run_id} {step}".encode()), 100_000 + 100 * at_most)
        self._main: asyncio.Task[Any] | None = None
        self._causes = Causes()
        self._is_closed = False
        self._refused: ContractError | None = None  # the arguments of its latest bad call

    @property
    def is_over(self) -> bool:
        return self.fault is not None or (self._main is not None and self._main.done())

    def start(self, arguments: Sequence[Any], context: Context) -> None:
        async def main() -> Any:
            result = self.function.fn(*arguments)
            return await result if isawaitable(result) else result  # a test's fake may be sync

        variables = copy_context()
        for variable, value in ((CALLER, self), (CURRENT, context), (CAUSES, self._causes)):
            variables.run(variable.set, value)  # type: ignore[arg-type]
        self._main = self._loop.create_task(main(), context=variables)
        self._run(None)

    def deliver(self, index: int, result: Any, error: BaseException | None) -> None:
        """Give the function an outcome, and run it until it waits again."""
        future, self.made[index].future = self.made[index].future, None
        assert future is not None
        del self.open[index]
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)
        self._run(index)

    def outcome(self) -> tuple[Any, BaseException | None]:
        """What it returned or raised, once it is over."""
        assert self._main is not None
        if self.fault is not None:
            return None, self.fault
        try:
            return self._main.result(), None
        except asyncio.CancelledError:
            message = (
                "It awaited a task that was cancelled. Catch CancelledError around that await."
            )
            return None, Fault(ErrorKind.EXCEPTION, message)
        except BaseException as error:
            if error is self._refused:
                kind = ErrorKind.LIMIT if isinstance(error, LimitError) else ErrorKind.CONTRACT
                return None, Fault(kind, str(error))
            return None, error

    def waited_for(self) -> tuple[int, ...]:
        return self._causes.spend()

    def close(self) -> None:
        """Unwind its tasks. Their `finally` blocks run, but no call that they make counts."""
        self._is_closed = True
        for _ in range(_ROUNDS_TO_CLOSE):
            if not [task.cancel() for task in list(self._loop.tasks)]:
                return
            if not self._loop.run_until_blocked():
                break
        if self._loop.tasks:
            # It catches every cancellation. Freeing it would resume it outside this execution,
            # where a call raises at once, so its loop would spin. Not even the exit may free it.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def prepare(self, wireable: Any, values: tuple[Any, ...]) -> Coroutine[Any, Any, Any]:
        """`x.call(...)`. It checks at once, while the user's line is still on the stack."""
        name = self.function.name
        if (callee := self._callees.get(id(wireable))) is None:
            raise DefinitionError(f"{users_line()}: {self._not_in_uses(wireable)}")
        try:
            arguments = callee.seal(values)
        except ContractError as error:
            message = f"{users_line()}: '{name}' cannot call '{callee.label}': {error}."
            self._refused = type(error)(message)
            raise self._refused from None
        coroutine: Any = self._call(callee, arguments, len(values))
        coroutine.__qualname__ = f"{callee.label}.call"  # for Python's "was never awaited"
        return _Awaitable(coroutine, self._loop.next_hash())

    def _not_in_uses(self, wireable: Any) -> str:
        name = self.function.name
        if any(callee.wireable.name == wireable.name for callee in self.function.callees):
            return (
                f"'{name}' uses another '{wireable.name}' than this one. A stage with a fallback "
                "is an object of its own: give it a name, and put that in uses=."
            )
        return f"'{name}' calls '{wireable.name}', which is not in its uses=. Add it there."

    async def _call(self, callee: Callee, arguments: Payload, given: int) -> Any:
        future, index = self._loop.create_future(), len(self.made)
        if self._is_closed or self.fault is not None:
            return await future  # for ever, so that no `except` in a loop can spin
        if index >= self._at_most:
            message = f"It made more than at_most={self._at_most:,} calls."
            self.fault = Fault(ErrorKind.LIMIT, message, fatal=True)
            return await future
        after = CAUSES.get(self._causes).spend()
        self.made.append(Made(callee, arguments.digest, arguments.raw, given, after, future))
        self.open[index] = None
        try:
            return await future
        finally:
            if future.cancelled() and not self._is_closed:
                self.made[index].future = None
                del self.open[index]
                self.cancelled.append(index)

    def _run(self, cause: int | None) -> None:
        if not self._loop.run_until_blocked(cause):
            message = "It spins without waiting for a call. Await the call, and do not poll it."
            self.fault = Fault(ErrorKind.LIMIT, message, fatal=True)
        elif not self.is_over and not self.open:
            message = "It waits, but for none of its calls, so nothing could ever wake it."
            self.fault = Fault(ErrorKind.EXCEPTION, message, fatal=True)


class _Awaitable(Coroutine[Any, Any, Any]):
    """A coroutine whose place in a set is the same in every replay, for `asyncio.as_completed`."""

    def __init__(self, coroutine: "CoroutineType[Any, Any, Any]", hash: int) -> None:
        self._coroutine, self._hash = coroutine, hash

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"{self._coroutine.__qualname__}(...), not awaited"

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()


class OrchestratorHost:
    """Behind an orchestrator's `context()`. All of it would happen again at every replay."""

    @property
    def resources(self) -> Mapping[Resource[Any], object]:
        _refuse("a resource")

    @property
    def budget(self) -> NoReturn:
        _refuse("the token budget")

    def progress(self, data: object) -> None:
        _refuse("progress()")


def refuse_inside_orchestrator() -> None:
    if CALLER.get(None) is not None:
        raise DefinitionError(
            f"{users_line()}: an orchestrator cannot use a Runtime, since it runs again at every "
            "replay. List the pipeline in uses=, and await its .call(...)."
        )


def _refuse(what: str) -> NoReturn:
    raise CutShort(f"{users_line()}: an orchestrator cannot use {what}. Do that in a stage.")
