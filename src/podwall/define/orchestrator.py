"""`orchestrator`: plain async code that picks a run's steps as it goes."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, ParamSpec, Protocol, TypeVar, TypeVarTuple

from podwall.base.errors import DefinitionError, PodwallError
from podwall.core.graph import Block, Node, NodeKind, Source
from podwall.core.values import Failure
from podwall.define.builder import Builder
from podwall.define.contracts import Contract
from podwall.define.functions import Callee, Function, Input, function_of, is_async, users_line
from podwall.define.policies import count
from podwall.define.refs import Ref
from podwall.define.wiring import Wireable

P = ParamSpec("P")
R = TypeVar("R")
Ts = TypeVarTuple("Ts")


class CallError(PodwallError):
    """What `await x.call(...)` raises when the call has failed for good, and has been compensated.

    Uncaught, it fails the orchestrator with that same failure. Catching it undoes no other call.

    Attributes:
        failure: What went wrong, and at which stage.
        may_have_happened: Whether a stage that has no compensation was entered, and did not raise
            `Fatal`. Then its effect, if it has one, may stand.
    """

    def __init__(self, failure: Failure, may_have_happened: bool = False) -> None:
        super().__init__(failure, may_have_happened)
        self.failure, self.may_have_happened = failure, may_have_happened

    def __str__(self) -> str:
        return f"Stage '{self.failure.stage}' failed ({self.failure.kind}): {self.failure.message}"


class Orchestrator(Wireable[R, *Ts]):
    """What `@orchestrator` and `agent_loop` make. Call it with Refs, as you would a stage."""

    def __init__(self, function: Function, at_most: int, remember: int = 0) -> None:
        self.name = function.name
        self.__doc__ = function.fn.__doc__
        self._function, self._at_most, self._remember = function, at_most, remember

    def __repr__(self) -> str:
        return f"<{self._kind} '{self.name}'>"

    @property
    def _kind(self) -> str:
        return "agent loop" if self._function.role else "orchestrator"

    def _parameters(self) -> tuple[Input, ...]:
        return self._function.inputs

    def _wire(self, refs: tuple[Ref[Any], ...]) -> Ref[Any]:
        who, function = f"{self._kind} '{self.name}'", self._function
        builder = Builder.current(who)
        node_id = builder.new_id(self.name)
        node = Node(
            node_id,
            self.name,
            NodeKind.ORCHESTRATOR,
            function=builder.register(function),
            inputs=builder.wire(function.inputs, refs, who),
            after=builder.order(self._after, who),
            contract=builder.contract_key(function.output),
            blocks=tuple(
                _block(builder, node_id, callee.label, callee.wireable)[0]
                for callee in function.callees
            ),
            timeout=None,
            bound=self._at_most,
            role=function.role,
            remember=self._remember,
        )
        return builder.add(node, function.output.annotation)


class _OrchestratorMaker(Protocol):
    def __call__(self, fn: Callable[[*Ts], Coroutine[Any, Any, R]], /) -> Orchestrator[R, *Ts]: ...


def _never_bare(decorator: Callable[P, R]) -> Callable[P, R]:
    """`@stage` and `@pipeline` work bare, so people try it. Python's own error would not help."""

    @wraps(decorator)
    def checked(*by_position: P.args, **options: P.kwargs) -> R:
        if by_position or not options.keys() >= {"uses", "at_most"}:
            raise DefinitionError(
                f"{users_line()}: an orchestrator must say what it may call, and how many calls "
                "it may make. Write @orchestrator(uses=[...], at_most=N)."
            )
        return decorator(*by_position, **options)

    return checked


@_never_bare
def orchestrator(
    *, uses: Sequence[object], at_most: int, name: str | None = None
) -> _OrchestratorMaker:
    """Make an async function choose a run's steps as it goes, with `await x.call(...)`.

    Its annotations are its contracts, and it is wired into a pipeline like a stage. After a crash
    or a long wait it runs again from its start, and gets the recorded results in their first order.
    So it must be deterministic: clocks, chance and I/O belong in stages, and timers raise.

    Args:
        uses: Every stage, pipeline, pod, agent loop and orchestrator that it may call. A stage with
            a fallback, such as `fetch.or_skip()`, is an object of its own: list the one you call.
        at_most: How many calls it may make. One more fails it with `limit`, which it cannot catch.
        name: What workers find it by. By default the function's name.
    """
    bound = count(at_most, "orchestrator(at_most=)")
    if not isinstance(uses, list | tuple) or not uses:
        raise DefinitionError(
            f"{users_line()}: orchestrator(uses=) takes a list of what it may call, "
            f"not {uses!r:.60}."
        )

    def make(fn: Callable[..., Any]) -> Any:
        function = function_of(fn, name, "Orchestrator")
        if not is_async(fn):
            raise DefinitionError(
                f"{users_line()}: orchestrator '{function.name}' must await its calls. "
                "Write it with async def."
            )
        return Orchestrator(replace(function, callees=_callees(function.name, uses)), bound)

    return make


def _callees(caller: str, uses: Sequence[object]) -> tuple[Callee, ...]:
    callees: dict[int, Callee] = {}
    for used in uses:
        if not isinstance(used, Wireable):
            raise DefinitionError(
                f"{users_line()}: orchestrator '{caller}' uses {used!r:.60}, which is no stage, "
                "pipeline, pod or orchestrator. Make it a stage with @stage."
            )
        if id(used) not in callees:
            namesakes = sum(callee.wireable.name == used.name for callee in callees.values())
            label = f"{used.name}#{namesakes + 1}" if namesakes else used.name
            callees[id(used)] = callee_of(label, used)
    return tuple(callees.values())


def callee_of(label: str, wireable: Wireable[Any, *tuple[Any, ...]]) -> Callee:
    """It is wired into a graph that is thrown away, to learn what it gives."""
    builder = Builder()
    with builder.building():
        _, result = _block(builder, "caller", label, wireable)
    return Callee(label, wireable, wireable._parameters(), Contract.of(result._annotation))


def _block(builder: Builder, node_id: str, label: str, callee: Any) -> tuple[Block, Ref[Any]]:
    """A callee's block. Its argument is a call's arguments as one list, of which it takes items."""
    argument, maker = f"{node_id}${label}", f"a call of '{label}'"

    def body(_: Ref[Any]) -> Any:
        annotations = enumerate(one.contract.annotation for one in callee._parameters())
        return callee(
            *(builder.ref(Source(argument, (n,)), each, maker) for n, each in annotations)
        )

    block, result = builder.block(body, maker, node_id, label, [(argument, Any, maker)])
    return replace(block, arity=len(callee._parameters())), result
