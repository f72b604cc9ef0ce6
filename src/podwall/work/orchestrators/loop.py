"""An event loop that is driven by hand, and on which nothing can happen by itself.

On the worker's own loop, the order in which an orchestrator's tasks run would depend on timing.
Here it is given one outcome at a time, and runs until every task waits again. So the calls that it
makes depend only on the order of the outcomes, which the ledger keeps.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any, NoReturn

from podwall.base.errors import DefinitionError
from podwall.define.functions import users_line
from podwall.define.usercode import is_from_signal

_MOST_CAUSES = 64

_log = logging.getLogger("podwall")


class Causes:
    """The subcalls that one task has waited for, since the last time that it made one."""

    def __init__(self, inherited: "Causes | None" = None) -> None:
        self._indexes: dict[int, None] = dict(inherited._indexes) if inherited else {}
        self._is_spent = inherited is not None

    def add(self, index: int) -> None:
        if self._is_spent:
            self._indexes, self._is_spent = {}, False
        self._indexes[index] = None
        if len(self._indexes) > _MOST_CAUSES:  # or two large gathers in a row would be quadratic
            del self._indexes[next(iter(self._indexes))]

    def spend(self) -> tuple[int, ...]:
        """They hold for every call that the task makes until it next waits."""
        self._is_spent = True
        return tuple(sorted(self._indexes))


CAUSES: ContextVar[Causes] = ContextVar("podwall_causes")


class _Task(asyncio.Task[Any]):
    """`asyncio.wait` and its kin keep tasks in sets, whose order must not depend on addresses."""

    def __init__(self, coro: Coroutine[Any, Any, Any], loop: "Loop", **options: Any) -> None:
        self._hash = loop.next_hash()
        super().__init__(coro, loop=loop, **options)

    def __hash__(self) -> int:
        return self._hash


class Loop(asyncio.BaseEventLoop):
    """It has no selector, and nobody calls `run_forever`."""

    def __init__(self, salt: int, most_callbacks: int) -> None:
        """`salt` is the same in every replay. It keeps many loops' hashes from colliding."""
        super().__init__()
        self.tasks: dict[asyncio.Task[Any], None] = {}  # those that have not ended
        self._callbacks: deque[tuple[asyncio.Handle, Context, Callable[..., object], Any]] = deque()
        self._most_callbacks = most_callbacks  # for one outcome; a function that needs more spins
        self._last_hash = salt << 29

    def next_hash(self) -> int:
        self._last_hash += 1
        return self._last_hash

    def run_until_blocked(self, cause: int | None = None) -> bool:
        """False if it had to give up. `cause` is the subcall whose outcome has just been set."""
        with self._in_place_of_the_running_loop():
            for _ in range(self._most_callbacks):
                if not self._callbacks:
                    return True
                handle, context, callback, arguments = self._callbacks.popleft()
                if not handle.cancelled():
                    # A callback runs in the context of the task that it works for, such as the one
                    # that called `gather`. So that task learns of all that it waited for.
                    if cause is not None and (causes := context.get(CAUSES)):
                        causes.add(cause)
                    self._run(context, callback, arguments)
            return False

    @contextmanager
    def _in_place_of_the_running_loop(self) -> Iterator[None]:
        """asyncio allows a thread one running loop and one running task. These are its hooks."""
        outer = asyncio._get_running_loop()
        task = asyncio.current_task(outer) if outer else None
        if outer and task:
            asyncio._leave_task(outer, task)
        asyncio._set_running_loop(self)
        try:
            yield
        finally:
            asyncio._set_running_loop(outer)
            if outer and task:
                asyncio._enter_task(outer, task)

    def _run(self, context: Context, callback: Callable[..., object], arguments: Any) -> None:
        try:
            context.run(callback, *arguments)
        except (SystemExit, KeyboardInterrupt) as error:  # its task has kept it as its exception
            if is_from_signal(error):
                raise
        except BaseException:
            _log.exception("A callback in an orchestrator raised.")

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        context = copy_context() if context is None else context
        handle = asyncio.Handle(callback, args, self, context)
        self._callbacks.append((handle, context, callback, args))
        return handle

    def create_task(self, coro: Any, *, name: Any = None, context: Any = None, **_: Any) -> Any:
        if context is None:
            context = copy_context()
            context.run(CAUSES.set, Causes(context.get(CAUSES)))
        task = _Task(coro, self, name=name, context=context)
        self.tasks[task] = None
        task.add_done_callback(self.tasks.__delitem__, context=context)
        return task

    def time(self) -> float:
        return 0.0

    def get_debug(self) -> bool:
        return False

    def __del__(self) -> None:
        pass  # it has nothing to close

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """asyncio reports tasks that nobody awaited. Here that is routine, and in the ledger."""


def _refuse_timer(*_: Any, **__: Any) -> NoReturn:
    raise DefinitionError(
        f"{users_line()}: an orchestrator cannot use a timer, such as asyncio.sleep, timeout "
        "or wait_for, since a replay would not see the same times. Give the stage timeout=, "
        "or race against a call that waits, such as a pipeline with wait_for(timeout=)."
    )


def _refuse_io(*_: Any, **__: Any) -> NoReturn:
    raise DefinitionError(
        f"{users_line()}: an orchestrator cannot use threads, processes or the network, since "
        "it runs again at every replay. Move this into a stage, and call that."
    )


_IO = """
    run_in_executor call_soon_threadsafe add_reader add_writer getaddrinfo getnameinfo sock_connect
    create_connection create_unix_connection create_datagram_endpoint create_server
    subprocess_exec subprocess_shell add_signal_handler
"""
for _name in ("call_later", "call_at"):
    setattr(Loop, _name, _refuse_timer)
for _name in _IO.split():
    setattr(Loop, _name, _refuse_io)
