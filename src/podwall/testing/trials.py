"""One trial of the live drill, with the part that a person on call would play in it."""

from collections.abc import Sequence
from typing import Any

from podwall.core import events
from podwall.core.admission import refusal
from podwall.core.requests import has_landed
from podwall.core.state import RunState, Step
from podwall.core.values import ENDED, ErrorKind, Status
from podwall.define.pipeline import AnyPipeline
from podwall.ledger.analysis import stable_id
from podwall.testing.faults import Injection
from podwall.testing.points import FaultKind, PlannedFault
from podwall.testing.sandbox import Sandbox
from podwall.work.results import Run

_RUN = "drill"


def run_trial(
    sandbox: Sandbox, pipeline: AnyPipeline, value: object, faults: Sequence[PlannedFault]
) -> tuple[Run[Any], bool]:
    """Return the run, ended unless it stays stuck, and whether the last of `faults` happened."""
    return sandbox._blocking(_Operator(sandbox, faults).run_trial(pipeline, value))


class _Operator:
    """Resolves a stage in doubt truthfully, and retries a stuck run with its faults disabled."""

    def __init__(self, sandbox: Sandbox, faults: Sequence[PlannedFault]) -> None:
        self._sandbox, self._faults = sandbox, faults
        self._injections = {one: made for one in faults if (made := one.injection())}
        self._waited: set[str] = set()
        self._retried: set[frozenset[str]] = set()
        sandbox._programs.injections[:0] = self._injections.values()
        sandbox._unanswered |= {one.point.place for one in faults if one not in self._injections}

    async def run_trial(self, pipeline: AnyPipeline, value: object) -> tuple[Run[Any], bool]:
        sandbox = self._sandbox
        run = await sandbox.run(pipeline, value, id=_RUN)
        while run.status not in ENDED:
            state = await sandbox._state(_RUN)
            if state.status is Status.WAITING:
                await self._end_wait(state)
            elif state.status is Status.STUCK and not await self._unblock(state):
                break
            run = await sandbox.wait(_RUN)
        return run, all(self._has_happened(last) for last in self._faults[-1:])

    def _has_happened(self, fault: PlannedFault) -> bool:
        injection = self._injections.get(fault)
        return bool(injection.fired) if injection else fault.point.place in self._waited

    async def _end_wait(self, state: RunState) -> None:
        waits = set(map(stable_id, state.waits.values()))
        self._waited |= waits
        to_cancel = {one.point.place for one in self._faults if one.kind is FaultKind.IS_CANCELLED}
        timer = state.next_timer()
        if timer is None or to_cancel & waits:
            await self._sandbox.cancel(_RUN, by=_RUN)
        else:
            self._sandbox.skip(max(0.0, timer[0] - self._sandbox._clock.now()) + 0.001)

    async def _unblock(self, state: RunState) -> bool:
        """Resolve or retry a stuck run. Returns False if there is nothing left to try."""
        sandbox, blockers = self._sandbox, state.blockers.values()
        for blocker in blockers:
            if blocker.failure.kind is ErrorKind.IN_DOUBT and not has_landed(blocker):
                return await self._resolve(blocker.step)
        stuck_at = frozenset(state.blockers)
        if stuck_at in self._retried or refusal(state, events.RetryRequested()):
            return False
        if not sum(map(_disable, self._injections.values())):
            self._retried.add(stuck_at)
        await sandbox.retry(_RUN, by=_RUN)
        return True

    async def _resolve(self, step: Step) -> bool:
        place = stable_id(step)
        cause = next((i for i in self._injections.values() if i.place == place and i.results), None)
        if cause is None:
            return False
        result = cause.results.pop()
        finding = {"result": result} if cause.after else {"not_done": True}
        await self._sandbox.resolve(_RUN, step.id, by=_RUN, **finding)
        return True


def _disable(injection: Injection) -> bool:
    """Stop a fault that has fired and would fire again. Returns whether it was such a fault."""
    is_active = injection.fired > 0 and injection.times is None
    if is_active:
        injection.times = injection.fired
    return is_active
