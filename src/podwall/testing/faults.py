"""A registry that wraps each user's function, to record its calls and to inject faults."""

import asyncio
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

from podwall.base.errors import InputError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs import looped_nodes
from podwall.core.graph import NodeKind
from podwall.core.values import ErrorKind
from podwall.define.context import CURRENT
from podwall.define.functions import Function, is_async
from podwall.define.pod_code import PodCode
from podwall.define.stage import Stage
from podwall.ledger.journal import OpenRun
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Fault
from podwall.work.pods.member import MemberHost
from podwall.work.programs import Overrides, ProgramRegistry


@dataclass(frozen=True)
class Call:
    """One attempt at a stage, a test, a member's turn or a compensation, from `Sandbox.calls`.

    Attributes:
        run: The run's id.
        stage: The function's name. A member's is "pod.member".
        step: This use of the stage, such as "check[2]" for an item of an `each`.
        attempt: Its number, from 1. It stays the same when a stage runs again after a crash.
        undoing: Whether the stage's compensation was called, and not the stage.
    """

    run: str
    stage: str
    step: str
    attempt: int
    undoing: bool
    _has_result: bool = field(default=False, repr=False, compare=False)  # for a compensation
    _is_stage: bool = field(default=True, repr=False, compare=False)


@dataclass
class Injection:
    """A fault that fires at the calls of the function or step `name`."""

    name: str
    error: BaseException | None  # None simulates a crash of the worker
    times: int | None  # None means every time
    after: bool = False  # the function runs first, so its effect lands
    undoing: bool = False
    step: str | None = None
    fired: int = 0
    results: list[Any] = field(default_factory=list)  # what the function gave before each firing


class FaultyRegistry(ProgramRegistry):
    def __init__(self, overrides: Overrides | None = None) -> None:
        super().__init__(overrides)
        self._names = [name for name in self._names if "[" not in name]  # `check_names` has steps
        self.injections: list[Injection] = []
        self.calls: list[Call] = []
        # The latest exception of each run whose id `Sandbox.acall` has entered here.
        self.raised: dict[str, BaseException | None] = {}
        self._lock = threading.Lock()

    def override(self, name: str, fake: Callable[..., Any]) -> None:
        self.overrides[name] = fake
        programs, self._own = list(self._own), {}
        for program in programs:
            self.add(program)

    def check_names(self) -> None:
        """Refuse a fault or a fake with an unknown name, since its test would check nothing."""
        functions: set[str] = set()
        steps: set[str] = set()
        looped: set[str] = set()
        orchestrators: set[str | None] = set()
        compensable: set[str | None] = set()
        for program in self._own:
            for name, function in program.functions.items():
                pod = function.fn
                functions |= (
                    {*pod.members, pod.checkpoint_name} if isinstance(pod, PodCode) else {name}
                )
            graph = program.outline
            for node in graph.nodes.values():
                if node.kind is NodeKind.ORCHESTRATOR:
                    orchestrators |= {node.id, node.function}
                elif node.function and not node.pod:
                    steps.add(node.id)
                if node.compensation:
                    compensable |= {node.id, node.function}
            looped |= {node.id for node in looped_nodes(graph)}
        replaceable = functions | {f"{node_id}[N]" for node_id in looped & steps}
        for name in self.overrides if functions else ():
            node_id, is_item, _ = name.partition("[")
            if (f"{node_id}[N]" if is_item else name) not in replaceable:
                raise _unknown("a function to override named", name, replaceable)
        for fault in self.injections if functions else ():
            name, is_item, _ = fault.name.partition("[")
            if name in orchestrators:
                raise orchestrator_fault_error(name)
            if name not in (looped if is_item else functions | steps):
                raise _unknown("a stage or a member", fault.name, functions | steps)
            if fault.undoing and name not in compensable:
                raise InputError(f"undoing=True strikes a compensation, and '{name}' has none.")

    def _overridden(self, function: Function, alias: str = "") -> Function:
        function = super()._overridden(function, alias)
        if isinstance(function.fn, PodCode) or function.callees:
            return function
        names = (function.name, alias)
        undo = function.compensate and self._wrapped(function.compensate, names)
        return replace(function, fn=self._wrapped(function.fn, names), compensate=undo, rate=None)

    def _wrapped(self, fn: Callable[..., Any], names: tuple[str, str]) -> Callable[..., Any]:
        fakes = {step: fake for step, fake in self.overrides.items() if "[" in step}

        def intercept(*arguments: Any) -> Any:
            injection, chosen = self._record_call(names), _for_this_step(fn, fakes)
            if injection is None:
                return chosen(*arguments)
            result = chosen(*arguments) if injection.after else None
            if inspect.isawaitable(result):
                return _fire_after(injection, result)
            raise _fire(injection, result)

        @wraps(fn)
        def call(*arguments: Any) -> Any:
            with self._recording_errors():
                return intercept(*arguments)

        @wraps(fn)
        async def call_async(*arguments: Any) -> Any:
            with self._recording_errors():
                return await intercept(*arguments)

        return call_async if is_async(fn) else call

    @contextmanager
    def _recording_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            current = _call_of("")
            if current and current.run in self.raised and not current.undoing:
                self.raised[current.run] = error
            raise

    def _record_call(self, names: tuple[str, str]) -> Injection | None:
        """Record the current call, and return the fault that it should fire, if any."""
        current, known = _call_of(names[0]), set(names)
        if current is not None:
            known |= {current.step, before_retries(current.step), current.step.partition("[")[0]}
        with self._lock:
            self.calls += filter(None, [current])
            for one in self.injections:
                is_named = one.name in known and one.undoing == bool(current and current.undoing)
                is_at_step = one.step is None or (current is not None and current.step == one.step)
                if is_named and is_at_step and (one.times is None or one.fired < one.times):
                    one.fired += 1
                    return one
        return None


def before_retries(step: str) -> str:
    """An operator's retry of the compensated call "fetch[3]" makes the step "fetch[3.1]"."""
    return re.sub(r"\.\d+]", "]", step)


def orchestrator_fault_error(name: str) -> InputError:
    return InputError(
        f"A fault cannot strike orchestrator '{name}', whose function is replayed and not retried. "
        "Aim it at a stage that it calls, or override it with a function that raises."
    )


def _for_this_step(fn: Callable[..., Any], fakes: Overrides) -> Callable[..., Any]:
    """What to call in the place of `fn`, given the overrides that name one step each."""
    current = _call_of("")
    fake = fakes.get(before_retries(current.step)) if current else None
    if current is None or fake is None:
        return fn
    if current.undoing:
        chosen = (fake._function.compensate if isinstance(fake, Stage) else None) or fn
    else:
        chosen = fake.fn if isinstance(fake, Stage) else fake
    return partial(asyncio.to_thread, chosen) if is_async(fn) and not is_async(chosen) else chosen


def _unknown(what: str, name: str, known: set[str]) -> InputError:
    return InputError(
        f"No pipeline of this Sandbox has {what} {name!r:.80}. "
        f"They have {', '.join(sorted(known)):.2000}."
    )


def _call_of(name: str) -> Call | None:
    """The call that is running, or None in a checkpoint, which has no context."""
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


async def _fire_after(injection: Injection, result: Awaitable[Any]) -> None:
    raise _fire(injection, await result)


def _fire(injection: Injection, result: object) -> BaseException:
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
