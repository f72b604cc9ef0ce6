"""A registry that wraps each user's function, to record its calls and to inject faults."""

import asyncio
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial, wraps
from typing import Any

from podwall.base.errors import InputError
from podwall.core import events
from podwall.core.commands import Task
from podwall.core.constructs import looped_nodes
from podwall.core.graph import NodeKind, Role
from podwall.core.state import Step
from podwall.core.values import ErrorKind
from podwall.define.context import CURRENT
from podwall.define.functions import Function, is_async
from podwall.define.pipeline import Pipeline
from podwall.define.pod import Pod
from podwall.define.pod_code import PodCode
from podwall.define.program import Program
from podwall.define.stage import Stage
from podwall.ledger.analysis import stable_id
from podwall.ledger.journal import OpenRun
from podwall.ledger.loops import BOOKKEEPING
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt, Ending
from podwall.work.calls.faults import Fault
from podwall.work.pods.member import MemberHost
from podwall.work.programs import Code, Overrides, ProgramRegistry


@dataclass(frozen=True)
class Call:
    """One attempt at a stage, a test, a member's turn or a compensation, from `Sandbox.calls`.

    In an agent loop, each model request and each tool call is one.

    Attributes:
        run: The run's id.
        stage: The function's name. A member's is "pod.member", and a request's "loop.model".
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
    _place: str = field(default="", repr=False, compare=False)  # the step's `stable_id`


@dataclass
class Injection:
    """A fault that fires at the calls of the function or step `name`."""

    name: str
    error: BaseException | None  # None simulates a crash of the worker
    times: int | None  # None means every time
    after: bool = False  # the function runs first, so its effect lands
    undoing: bool = False
    place: str | None = None  # a step's `stable_id`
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
        self._scripts: dict[str, Sequence[object]] = {}  # by the name of a member or a loop
        # By run and step: its `stable_id`, and the tools that it is a part of.
        self._places: dict[tuple[str, str], tuple[str, list[str]]] = {}
        self._listed: dict[str, set[str]] = {}  # by agent loop: the tools that it has offered
        self._unoffered: dict[str, set[str]] = {}  # by agent loop: others that its script called
        self._lock = threading.Lock()

    def add(self, program: Program) -> Code:
        if any(function.agent for function in program.functions.values()):
            self._names = []  # a name may be that of an agent's own tool, which `check_names` knows
        return super().add(program)

    def note_place(self, tx: Tx, run: OpenRun, entry: events.Entry) -> None:
        """Called on each event."""
        if isinstance(entry.event, events.AttemptStarted):
            step = run.state.steps[entry.event.step]
            self._places[run.id, step.id] = stable_id(step), [*_tools_around(step)]

    def override(self, name: str, fake: Callable[..., Any], script: Sequence[object] = ()) -> None:
        """If `name` turns out to be an agent loop, its model follows `script`, if there is one."""
        self.overrides[name], self._scripts[name] = fake, script
        programs, self._own = list(self._own), {}
        for program in programs:
            self.add(program)

    def check_names(self) -> None:
        """Refuse a fault or a fake with an unknown name, since its test would check nothing."""
        functions: set[str] = set()
        agents: list[Function] = []
        steps: set[str] = set()
        looped: set[str] = set()
        orchestrators: set[str | None] = set()
        compensable: set[str | None] = set()
        for program in self._own:
            for name, function in program.functions.items():
                pod = function.fn
                agents += [function] if function.agent else []
                if function.role in BOOKKEEPING:
                    continue
                functions |= (
                    {*pod.members, pod.checkpoint_name} if isinstance(pod, PodCode) else {name}
                )
            graph = program.outline
            for node in graph.nodes.values():
                if node.kind is NodeKind.ORCHESTRATOR:
                    orchestrators |= {node.id, node.function}
                elif node.function and not node.pod and node.role not in BOOKKEEPING:
                    steps.add(node.id)
                if node.compensation:
                    compensable |= {node.id, node.function}
            looped |= {node.id for node in looped_nodes(graph) if node.role not in BOOKKEEPING}
        for loop in agents:
            tools, prefix = self._own_tools(loop), f"{loop.name}.tool."
            functions |= tools
            for name in sorted(self._unoffered.get(loop.name, set()) - tools):
                raise _unknown("a tool named", name, tools)
            patterns = {name for name in compensable if name and name.startswith(prefix)}
            compensable |= {t for t in tools for one in patterns if fnmatchcase(prefix + t, one)}
        requests = {f"{loop.name}.model" for loop in agents}
        replaceable = functions | {f"{node_id}[N]" for node_id in (looped & steps) - requests}
        callees = (callee for loop in agents for callee in loop.callees)
        steps |= {one.label for one in callees if isinstance(one.wireable, Pipeline | Pod)}
        for name in self.overrides if functions else ():
            node_id, is_item, _ = name.partition("[")
            if (f"{node_id}[N]" if is_item else name) not in replaceable:
                raise _unknown("a function to override named", name, replaceable)
        for fault in self.injections if functions else ():
            name, is_item, _ = fault.name.partition("[")
            if name in orchestrators:
                raise orchestrator_fault_error(name, is_loop=f"{name}.model" in steps)
            if name not in (looped if is_item else functions | steps):
                raise _unknown("a stage or a member", fault.name, functions | steps)
            if fault.undoing and name not in compensable:
                raise InputError(f"undoing=True strikes a compensation, and '{name}' has none.")

    def _own_tools(self, loop: Function) -> set[str]:
        """If only a run can tell, as with an MCP server, and none has, then any name may be one."""
        from podwall.testing.loops import tool_names

        known, listed = tool_names(loop.agent), self._listed.get(loop.name)
        if known is None and listed is None:
            return {*self.overrides, *(fault.name for fault in self.injections)}
        return (known or set()) | (listed or set())

    def _overridden(self, function: Function, alias: str = "") -> Function:
        if function.role is Role.LISTING:
            return replace(function, fn=partial(self._list_tools, function))
        if function.role in BOOKKEEPING:
            return function
        if function.agent and (model := self._fake_model(function.name)):
            # Only a script's names are checked. Any other fake may play a model that makes them up.
            is_script = bool(self._scripts.get(function.name))
            unoffered = self._unoffered.setdefault(function.name, set()) if is_script else set()
            return replace(function, fn=partial(_with_model, function, model, unoffered))
        if function.role is not Role.REQUEST:  # whose fake is behind the agent's model
            function = super()._overridden(function, alias)
        if isinstance(function.fn, PodCode) or function.callees:
            return function
        names = (function.name, alias)
        undo = function.compensate and self._wrapped(function.compensate, names)
        return replace(function, fn=self._wrapped(function.fn, names), compensate=undo, rate=None)

    async def _list_tools(self, listing: Function) -> Any:
        tools = await listing.fn()
        self._listed.setdefault(listing.name.removesuffix(".tools"), set()).update(tools)
        return tools

    def _fake_model(self, loop: str) -> Callable[[list[Any]], Any] | None:
        if script := self._scripts.get(loop):
            return partial(_scripted_reply, script)
        return None if loop in self.overrides else self.overrides.get(f"{loop}.model")

    def _wrapped(self, fn: Callable[..., Any], names: tuple[str, str]) -> Callable[..., Any]:
        fakes = dict(self.overrides)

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
            place, tools = self._places[current.run, current.step]
            current = replace(current, _place=place)
            known |= {current.stage, current.step, before_retries(current.step), *tools}
            known.add(current.step.partition("[")[0])
        with self._lock:
            self.calls += filter(None, [current])
            for one in self.injections:
                is_named = one.name in known and one.undoing == bool(current and current.undoing)
                is_at_step = one.place is None or (current is not None and _is_at(current, one))
                if is_named and is_at_step and (one.times is None or one.fired < one.times):
                    one.fired += 1
                    return one
        return None


def before_retries(step: str) -> str:
    """An operator's retry of the compensated call "fetch[3]" makes the step "fetch[3.1]"."""
    return re.sub(r"\.\d+]", "]", step)


def _tools_around(step: Step) -> Iterator[str]:
    """A fault at a pipeline or a pod that is a tool strikes the functions inside it."""
    while (opener := step.frame.opener) is not None:
        if opener.node.role is Role.AGENT:
            yield step.frame.block.label
        step = opener


def _is_at(call: Call, injection: Injection) -> bool:
    return call._place == injection.place and call.step == before_retries(call.step)


async def _with_model(
    loop: Function, fake: Callable[[list[Any]], Any], unoffered: set[str], *inputs: Any
) -> Any:
    from podwall.testing.loops import FakeModel

    with loop.agent.override(model=FakeModel(fake, unoffered)):
        return await loop.fn(*inputs)


def _scripted_reply(script: Sequence[object], told: list[Any]) -> object:
    """The request's key says which reply is due, so a retry or another run loses no place."""
    attempt = _attempt()
    assert attempt is not None and attempt.call.inside is not None
    number = int(attempt.call.inside[1].partition("/")[0])
    return script[min(number, len(script) - 1)]


def orchestrator_fault_error(name: str, *, is_loop: bool) -> InputError:
    if is_loop:
        return InputError(
            f"A fault cannot strike agent loop '{name}' as a whole. Aim it at one of its tools, "
            f"or at its requests, which are '{name}.model'."
        )
    return InputError(
        f"A fault cannot strike orchestrator '{name}', whose function is replayed and not retried. "
        "Aim it at a stage that it calls, or override it with a function that raises."
    )


def _for_this_step(fn: Callable[..., Any], fakes: Overrides) -> Callable[..., Any]:
    """What to call in the place of `fn`, if an override names this step or an agent's own tool."""
    if (attempt := _attempt()) is None:
        return fn
    call, step = attempt.call, before_retries(attempt.call.step)
    is_own_tool = call.node.role is Role.TOOL
    fake = fakes.get(step) if "[" in step and call.node.role is not Role.REQUEST else None
    fake = fake or (fakes.get(call.node.stage) if is_own_tool else None)
    if fake is None:
        return fn
    if call.task is Task.COMPENSATE:
        undo = fake._function.compensate if isinstance(fake, Stage) and not is_own_tool else None
        return _awaited_like(fn, undo or fn)
    chosen = _awaited_like(fn, fake.fn if isinstance(fake, Stage) else fake)
    return (lambda name, arguments: chosen(**arguments)) if is_own_tool else chosen


def _awaited_like(fn: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    return partial(asyncio.to_thread, fake) if is_async(fn) and not is_async(fake) else fake


def _unknown(what: str, name: str, known: set[str]) -> InputError:
    return InputError(
        f"No pipeline of this Sandbox has {what} {name!r:.80}. "
        f"They have {', '.join(sorted(known)):.2000}."
    )


def _attempt() -> Attempt | None:
    """The one that is running, or None in a checkpoint, which has no context."""
    context = CURRENT.get(None)
    if context is None:
        return None
    attempt = context._host._attempt if isinstance(context._host, MemberHost) else context._host
    assert isinstance(attempt, Attempt)
    return attempt


def _call_of(name: str) -> Call | None:
    if (attempt := _attempt()) is None:
        return None
    context, call = CURRENT.get(), attempt.call
    name = call.node.stage if call.node.role is Role.TOOL else name
    undoing = call.task is Task.COMPENSATE
    is_stage = context._host is attempt and not call.node.blocks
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
