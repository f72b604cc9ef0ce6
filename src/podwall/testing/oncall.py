"""One trial of the live drill, with the part that a person on call would play in it."""

from collections.abc import Sequence
from typing import Any

from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.requests import has_landed
from podwall.core.state import RunState
from podwall.core.values import ENDED, ErrorKind, Status
from podwall.define.pipeline import AnyPipeline
from podwall.testing.faults import Injection
from podwall.testing.points import Blow, Mishap
from podwall.testing.sandbox import Sandbox
from podwall.work.results import Run

_RUN = "drill"


def see_through(
    sandbox: Sandbox, pipeline: AnyPipeline, value: object, mishaps: Sequence[Mishap]
) -> tuple[Run[Any], bool]:
    """The run, ended unless nothing frees it, and whether its last mishap came about."""
    return sandbox._blocking(_Operator(sandbox, mishaps).see_through(pipeline, value))


class _Operator:
    """It says truly what became of a stage in doubt, and retries once the faults are lifted."""

    def __init__(self, sandbox: Sandbox, mishaps: Sequence[Mishap]) -> None:
        self._sandbox, self._mishaps = sandbox, mishaps
        self._injections = {one: made for one in mishaps if (made := one.injection())}
        self._waited: set[str] = set()
        self._retried: set[frozenset[str]] = set()
        sandbox._programs.injections[:0] = self._injections.values()
        sandbox._unanswered |= {one.point.step for one in mishaps if one not in self._injections}

    async def see_through(self, pipeline: AnyPipeline, value: object) -> tuple[Run[Any], bool]:
        sandbox = self._sandbox
        run = await sandbox.run(pipeline, value, id=_RUN)
        while run.status not in ENDED:
            state = await sandbox._state(_RUN)
            if state.status is Status.WAITING:
                await self._end_wait(state)
            elif state.status is Status.STUCK and not await self._free(state):
                break
            run = await sandbox.wait(_RUN)
        return run, all(self._came_about(last) for last in self._mishaps[-1:])

    def _came_about(self, mishap: Mishap) -> bool:
        injection = self._injections.get(mishap)
        return bool(injection.struck) if injection else mishap.point.step in self._waited

    async def _end_wait(self, state: RunState) -> None:
        self._waited |= state.waits.keys()
        doomed = {one.point.step for one in self._mishaps if one.blow is Blow.IS_CANCELLED}
        timer = state.next_timer()
        if timer is None or doomed & state.waits.keys():
            await self._sandbox.cancel(_RUN, by=_RUN)
        else:
            self._sandbox.skip(max(0.0, timer[0] - self._sandbox._clock.now()) + 0.001)

    async def _free(self, state: RunState) -> bool:
        sandbox, blockers = self._sandbox, state.blockers.values()
        for blocker in blockers:
            if blocker.failure.kind is ErrorKind.IN_DOUBT and not has_landed(blocker):
                return await self._resolve(blocker.step.id)
        stuck_at = frozenset(state.blockers)
        if stuck_at in self._retried or refusal(state, events.RetryRequested()):
            return False
        if not sum(map(_lift, self._injections.values())):
            self._retried.add(stuck_at)
        await sandbox.retry(_RUN, by=_RUN)
        return True

    async def _resolve(self, step: str) -> bool:
        cause = next((i for i in self._injections.values() if i.step == step and i.results), None)
        if cause is None:
            return False
        result = cause.results.pop()
        finding = {"result": result} if cause.after else {"not_done": True}
        await self._sandbox.resolve(_RUN, step, by=_RUN, **finding)
        return True


def _lift(injection: Injection) -> bool:
    """End a fault that has struck and would strike again."""
    goes_on = injection.struck > 0 and injection.times is None
    if goes_on:
        injection.times = injection.struck
    return goes_on
