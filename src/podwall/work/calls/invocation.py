"""One call of a user's function, sync or async, which the caller can await or abandon."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any

from podwall.define.context import CURRENT, Context
from podwall.define.functions import is_async
from podwall.define.usercode import is_from_signal
from podwall.work.calls.subtasks import IN_USER_CODE, guard_subtasks
from podwall.work.calls.threads import THREADS


class Invocation:
    """Making one starts the function. Once `done`, it has a `result` or an `error`."""

    def __init__(
        self,
        fn: Callable[..., Any],
        arguments: Sequence[Any],
        context: Context | None = None,
        *,
        known_async: bool = False,
    ) -> None:
        self.done = self.cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None
        self._exited: Future[None] | None = None  # made on demand, since most calls never need it
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._variables = copy_context()
        self._variables.run(IN_USER_CODE.set, True)
        if context is not None:
            self._variables.run(CURRENT.set, context)
        self._end_guard = guard_subtasks(self._loop)
        call = partial(fn, *arguments)
        if known_async or is_async(fn):
            self._in_task(call)
        else:
            THREADS.run(partial(self._in_thread, call, self.exited))

    @property
    def exited(self) -> Future[None]:
        """Resolves when the function has returned or raised, even if the loop has closed."""
        if self._exited is None:
            self._exited = Future()
            if self.done:
                self._exited.set_result(None)
        return self._exited

    def cancel(self) -> None:
        """Cancel an async function. A sync one runs on."""
        if not self.cancelled:
            self.cancelled = True
            if self._task is not None:
                self._task.cancel()

    @property
    def task(self) -> asyncio.Task[None] | None:
        """That of an async function. Only such a function can be cancelled."""
        return self._task

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether the function is done within `seconds`. A timeout does not cancel it."""
        began = self._loop.time()
        if self._task is not None and not self.done:
            await asyncio.sleep(0)  # a function that never waits ends meanwhile, and needs no timer
        if not self.done:
            self._waiter = self._loop.create_future()
            timer = None if seconds is None else self._loop.call_at(began + seconds, self._wake)
            try:
                await self._waiter
            finally:
                if timer is not None:
                    timer.cancel()
        return self.done

    def _in_thread(self, call: Callable[[], Any], exited: Future[None]) -> None:
        try:
            self.result = self._variables.run(call)
        except BaseException as error:
            self.error = error
        then: Callable[[], None] = self._finish
        if inspect.isawaitable(self.result):  # a plain function in front of an async one
            then = partial(self._in_task, lambda: self.result)
        else:
            exited.set_result(None)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(then)

    def _in_task(self, call: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._loop.create_task(self._guarded(call), context=self._variables)
        self._task.add_done_callback(self._after_task)
        if self.cancelled:
            self._task.cancel()

    async def _guarded(self, call: Callable[[], Awaitable[Any]]) -> None:
        if self._task is not None:  # an eager task starts before `_task` is assigned
            self._task.remove_done_callback(self._after_task)
        try:
            self.result = await call()
        except BaseException as error:  # a stage's sys.exit() must not end the worker
            self.error = error
            if is_from_signal(error):
                raise
        finally:
            self._finish()

    def _after_task(self, _: object) -> None:
        if not self.done:  # it was cancelled before its first line
            self.error = asyncio.CancelledError()
            self._finish()

    def _finish(self) -> None:
        if self._exited is not None and not self._exited.done():
            self._exited.set_result(None)
        self.done = True
        self._end_guard()
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
