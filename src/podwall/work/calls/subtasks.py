"""Keeping `sys.exit()` in a stage's subtask from ending the event loop.

When a task raises `SystemExit` or `KeyboardInterrupt`, asyncio stops the whole loop, whoever awaits
that task. The loop may be the user's, so we cannot start it again. Instead a task factory wraps the
tasks that stages create, and turns those two into `SubtaskExit`. All other tasks pass through to
the loop's earlier factory, which is put back whenever no stage or subtask is running.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from podwall.define.usercode import is_from_signal

IN_USER_CODE: ContextVar[bool] = ContextVar("podwall_in_user_code", default=False)


class SubtaskExit(BaseException):
    """Stands for its `error` on the way to the stage. It too passes `except Exception`."""

    def __init__(self, error: BaseException) -> None:
        super().__init__(error)
        self.error = error


def guard_subtasks(loop: asyncio.AbstractEventLoop) -> Callable[[], None]:
    """Guard the loop until the function that this returns is called, once."""
    factory = loop.get_task_factory()
    if not isinstance(factory, _Factory):
        factory = _Factory(loop)
        loop.set_task_factory(factory)
    factory.users += 1
    return factory.release


class _Factory:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._earlier: Any = loop.get_task_factory()
        self._loop, self.users = loop, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        is_guarded = IN_USER_CODE.get() and isinstance(coroutine, Coroutine)
        if is_guarded:
            coroutine = _Guarded(coroutine)
        if self._earlier is None:
            task = asyncio.Task(coroutine, loop=loop, **options)
        else:
            task = self._earlier(loop, coroutine, **options)
        if is_guarded:  # it may outlive its stage, and create tasks of its own
            self.users += 1
            task.add_done_callback(self.release)
        return task

    def __getattr__(self, name: str) -> Any:
        return getattr(self._earlier, name)  # anyio looks for an eager factory by its `__code__`

    def release(self, _: object = None) -> None:
        self.users -= 1
        if not self.users and self._loop.get_task_factory() is self:
            self._loop.set_task_factory(self._earlier)


class _Guarded(Coroutine[Any, Any, Any]):
    """A proxy, since an `async def` that is cancelled early would never await what it wraps."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        self._coroutine = coroutine

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `inspect.iscoroutine(task.get_coro())` stays true."""
        return self._coroutine.__class__

    def send(self, value: Any = None) -> Any:
        return self._step(self._coroutine.send, value)

    __next__ = send

    def throw(self, *error: Any) -> Any:
        try:
            return self._step(self._coroutine.throw, *error)
        finally:
            del error  # its traceback has this frame, so the two would wait for the collector

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Any:
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # its name and frame, for debuggers

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return resume(*arguments)
        except (SystemExit, KeyboardInterrupt) as error:
            if is_from_signal(error):
                raise
            raise SubtaskExit(error) from error
        finally:
            del arguments  # as in `throw`
