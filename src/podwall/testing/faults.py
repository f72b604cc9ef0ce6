"""A catalog that stands between the runtime and each user's function, to note calls and to fail."""

import inspect
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any

from podwall.base.errors import InputError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs import looped_nodes
from podwall.core.values import ErrorKind
from podwall.define.context import CURRENT
from podwall.define.functions import Function, is_async
from podwall.define.panel import PodCode
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Fault
from podwall.work.pods.member import MemberHost
from podwall.work.programs import Overrides, ProgramRegistry


@dataclass(frozen=True)
class Call:
    """One attempt at a stage, a test or a member's turn, or at a stage's compensation."""

    run: str
    stage: str  # a member's name is "pod.member"
    step: str
    attempt: int
    undoing: bool
    _has_result: bool = field(default=False, repr=False, compare=False)  # to undo
    _is_stage: bool = field(default=True, repr=False, compare=False)


@dataclass
class Injection:
    name: str
    error: BaseException | None  # None loses the worker
    times: int | None
    after: bool = False  # the function runs first, so its effect lands
    undoing: bool = False
    step: str | None = None
    struck: int = 0
    results: list[Any] = field(default_factory=list)  # those that were lost


class FaultyRegistry(ProgramRegistry):
    def __init__(self, overrides: Overrides | None = None) -> None:
        super().__init__(overrides)
        self.injections: list[Injection] = []
        self.calls: list[Call] = []
        self.raised: dict[str, BaseException | None] = {}  # the latest, of runs that are put here
        self._lock = threading.Lock()

    def override(self, name: str, fake: Callable[..., Any]) -> None:
        self.overrides[name] = fake
        programs, self._own = list(self._own), {}
        for program in programs:
            self.add(program)

    def check_names(self) -> None:
        """A fault or a fake that nothing can meet would let a test pass that has tested nothing."""
        functions: set[str] = set()
        steps: set[str] = set()
        looped: set[str] = set()
        compensable: set[str | None] = set()
        for program in self._own:
            for name, function in program.functions.items():
                pod = function.fn
                functions |= (
                    {*pod.members, pod.checkpoint_name} if isinstance(pod, PodCode) else {name}
                )
            graph = program.outline
            for node in graph.nodes.values():
                if node.function and not node.pod:
                    steps.add(node.id)
                if node.compensation:
                    compensable |= {node.id, node.function}
            looped |= {node.id for node in looped_nodes(graph)}
        for name in self.overrides if functions else ():
            if name not in functions:
                raise _unknown("a function to override named", name, functions)
        for fault in self.injections if functions else ():
            name, is_item, _ = fault.name.partition("[")
            if name not in (looped if is_item else functions | steps):
                raise _unknown("a stage or a member", fault.name, functions | steps)
            if fault.undoing and name not in compensable:
                raise InputError(f"undoing=True strikes a compensation, and '{name}' has none.")

    def _overridden(self, function: Function, alias: str = "") -> Function:
        function = super()._overridden(function, alias)
        if isinstance(function.fn, PodCode):
            return function
        names = (function.name, alias)
        undo = function.compensate and self._watched(function.compensate, names)
        return replace(function, fn=self._watched(function.fn, names), compensate=undo, rate=None)

    def _watched(self, fn: Callable[..., Any], names: tuple[str, str]) -> Callable[..., Any]:
        def meet(*arguments: Any) -> Any:
            injection = self._meet(names)
            if injection is None:
                return fn(*arguments)
            result = fn(*arguments) if injection.after else None
            if inspect.isawaitable(result):
                return _strike_later(injection, result)
            raise _strike(injection, result)

        @wraps(fn)
        def call(*arguments: Any) -> Any:
            with self._keeping_errors():
                return meet(*arguments)

        @wraps(fn)
        async def call_async(*arguments: Any) -> Any:
            with self._keeping_errors():
                return await meet(*arguments)

        return call_async if is_async(fn) else call

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            made = _call_of("")
            if made and made.run in self.raised and not made.undoing:
                self.raised[made.run] = error
            raise

    def _meet(self, names: tuple[str, str]) -> Injection | None:
        """Note a call, and find the fault that is due at it."""
        made, known = _call_of(names[0]), set(names)
        if made is not None:
            known |= {made.step, made.step.partition("[")[0]}
        with self._lock:
            self.calls += filter(None, [made])
            for one in self.injections:
                is_meant = one.name in known and one.undoing == bool(made and made.undoing)
                is_here = one.step is None or (made is not None and made.step == one.step)
                if is_meant and is_here and (one.times is None or one.struck < one.times):
                    one.struck += 1
                    return one
        return None


def _unknown(what: str, name: str, known: set[str]) -> InputError:
    return InputError(
        f"No pipeline of this Sandbox has {what} {name!r:.80}. "
        f"They have {', '.join(sorted(known)):.2000}."
    )


def _call_of(name: str) -> Call | None:
    """A checkpoint has no context."""
    context = CURRENT.get(None)
    if context is None:
        return None
    host = context._host
    attempt = host._attempt if isinstance(host, MemberHost) else host
    assert isinstance(attempt, Attempt)
    call = attempt.call
    undoing, is_stage = call.task is Task.COMPENSATE, host is attempt and not call.node.blocks
    about = (context.attempt, undoing, call.subject is not None, is_stage)
    return Call(attempt.run_id, name, call.step, *about)


async def _strike_later(injection: Injection, result: Awaitable[Any]) -> None:
    raise _strike(injection, await result)


def _strike(injection: Injection, result: object) -> BaseException:
    injection.results.append(result)
    if injection.error is not None:
        return injection.error.with_traceback(None)
    context = CURRENT.get(None)
    if context is not None and isinstance(context._host, Attempt):
        context._host.with_ending.insert(0, _end_as_lost)
    return Fault(ErrorKind.CRASH, "Its worker was lost.")


def _end_as_lost(tx: Tx, run: OpenRun, ending: Ending) -> None:
    """The ledger gets what the next worker would write on finding the attempt's worker gone."""
    ending.event = events.Crashed(ending.event.step, ending.event.token)
