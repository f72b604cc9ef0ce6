"""`stage`: a function with a name, contracts, a policy and fallbacks."""

from collections.abc import Callable, Coroutine
from copy import copy
from dataclasses import replace
from typing import Any, Protocol, Self, TypedDict, TypeVar, TypeVarTuple, Unpack, cast, overload

from podwall.base.errors import DefinitionError
from podwall.core.graph import DEFAULT_TIMEOUT, Backoff, Node, NodeKind
from podwall.define.annotations import NoneType, fits, union
from podwall.define.builder import Builder
from podwall.define.contracts import Contract
from podwall.define.functions import (
    Function,
    Input,
    function_of,
    is_generator,
    positional_count,
    positional_hints,
)
from podwall.define.naming import describe
from podwall.define.policies import (
    Breaker,
    Duration,
    Rate,
    Retry,
    backoff_of,
    check_name,
    count,
    seconds,
)
from podwall.define.refs import Ref
from podwall.define.wiring import Wireable

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_COMPENSATION_RETRY = Retry(attempts=5, delay=0.2)
_POLICIES = {"retry": Retry, "compensate_retry": Retry, "breaker": Breaker, "rate": Rate}


class Stage(Wireable[R, *Ts]):
    """What `stage` makes. Call it with Refs inside a pipeline, to get the Ref of its result.

    It starts as soon as its inputs exist, even if nothing uses its result. The `or_` methods return
    a copy with one more fallback. Fallbacks are tried in the order written, once the stage is out
    of attempts, its breaker is open or it has refused an input. A stage with a compensation is
    undone before its fallback runs.

    Attributes:
        name: What errors, the ledger and workers know it by.
        fn: The plain function. Calling it skips contracts, retries and the ledger.
    """

    def __init__(self, function: Function, node: Node) -> None:
        self.name = function.name
        self.fn = cast("Callable[[*Ts], Any]", function.fn)
        self.__doc__ = function.fn.__doc__
        self._function = function
        # The stage itself and then its fallbacks, as nodes that still lack an id and inputs.
        self._alternatives: tuple[tuple[Node, Function | Contract], ...] = ((node, function),)

    def __repr__(self) -> str:
        return f"<stage '{self.name}'>"

    def or_skip(self) -> "Stage[R | None, *Ts]":
        """If the stage fails, go on with None, which its readers must accept.

        This never fails, so it must be the last fallback.
        """
        node = Node("", self.name, NodeKind.SKIP, default="null")
        skipping: Any = self._or((node, Contract.of(NoneType)))
        return skipping  # type: ignore[no-any-return]

    def or_cached(self, *, max_age: Duration) -> Self:
        """If the stage fails, use what it gave for the same inputs at most `max_age` ago.

        `max_age` is seconds or a `timedelta`. The result may come from any pipeline of the ledger
        with a stage of this name. This is no cache for speed: the stage is always tried first. A
        stage that is compensable or irreversible cannot have it.
        """
        own, _ = self._alternatives[0]
        if own.compensation or own.irreversible:
            raise DefinitionError(
                f"Stage '{self.name}' is compensable or irreversible, so it cannot use or_cached: "
                "an earlier result would stand for an effect that this run never had."
            )
        age = seconds(max_age, "or_cached(max_age=)")
        return self._or((Node("", self.name, NodeKind.CACHED, max_age=age), self._function))

    def or_use(self, other: "Stage[R, *Ts]") -> Self:
        """If the stage fails, call the stage `other` on the same inputs.

        The result of `other` must fit this stage's. It keeps its own options and fallbacks, and has
        an idempotency key of its own.
        """
        if not isinstance(other, Stage):
            raise DefinitionError(f"or_use on '{self.name}' takes a stage, not {other!r:.60}.")
        ours, theirs = self._function.output, other._function.output
        if not fits(theirs.annotation, self._result()):
            raise DefinitionError(
                f"Stage '{other.name}' gives {theirs.name}, so it cannot stand in for stage "
                f"'{self.name}', which gives {ours.name}."
            )
        return self._or(*other._alternatives).after(*other._after)

    def or_ask(self, owner: str, *, timeout: Duration | None = None) -> Self:
        """If the stage fails, ask for its result in the inbox of `owner`.

        The question shows the inputs and the failure. At `timeout`, in seconds or a `timedelta`,
        this fallback fails too. By default it waits for ever.
        """
        node = Node(
            "",
            self.name,
            NodeKind.ASK,
            owner=check_name(owner, "An owner"),
            text=f"Stage '{self.name}' failed. What should its result be?",
            timeout=None if timeout is None else seconds(timeout, "or_ask(timeout=)"),
        )
        return self._or((node, self._function.output))

    def _or(self, *options: tuple[Node, Function | Contract]) -> Self:
        if self._alternatives[-1][0].kind is NodeKind.SKIP:
            raise DefinitionError(
                f"Stage '{self.name}' has a fallback after or_skip, which never fails. "
                "Fallbacks are tried in the order written: put or_skip last."
            )
        extended = copy(self)
        extended._alternatives = self._alternatives + options
        return extended

    def _result(self) -> Any:
        skips = self._alternatives[-1][0].kind is NodeKind.SKIP
        return union([self._function.output.annotation, *[NoneType] * skips])

    def _parameters(self) -> tuple[Input, ...]:
        return self._function.inputs

    def _wire(self, refs: tuple[Ref[Any], ...]) -> Ref[Any]:
        who = f"stage '{self.name}'"
        builder = Builder.current(who)
        own_id = builder.new_id(self.name)
        nodes: list[Node] = []
        for node, code in self._alternatives:
            if isinstance(code, Function):
                sources = builder.wire(code.inputs, refs, f"stage '{code.name}'")
                node = replace(node, function=builder.register(code))
            contract = builder.contract_key(code.output if isinstance(code, Function) else code)
            way = node.stage if node.kind is NodeKind.STAGE else node.kind
            node_id = builder.new_id(f"{own_id}|{way}") if nodes else own_id
            nodes.append(replace(node, id=node_id, contract=contract))
        own, *fallbacks = nodes
        for fallback in fallbacks:
            builder.store(fallback)
        after = builder.order(self._after, who)
        own = replace(own, inputs=sources, after=after, fallbacks=tuple(f.id for f in fallbacks))
        return builder.add(own, self._result())


class StageOptions(TypedDict, total=False):
    name: str
    timeout: Duration
    retry: Retry
    breaker: Breaker
    rate: Rate
    concurrency: int
    compensate: Callable[..., Any]
    compensate_retry: Retry
    irreversible: bool


# mypy cannot match `*Ts` to a function that has keyword-only parameters. The inputs of such a
# stage are checked at definition alone.
_OfAnyInputs = Stage[R, *tuple[Any, ...]]


class _StageDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[[*Ts], Coroutine[Any, Any, R]], /) -> Stage[R, *Ts]: ...
    @overload
    def __call__(self, fn: Callable[[*Ts], R], /) -> Stage[R, *Ts]: ...
    @overload
    def __call__(self, fn: Callable[..., Coroutine[Any, Any, R]], /) -> _OfAnyInputs[R]: ...
    @overload
    def __call__(self, fn: Callable[..., R], /) -> _OfAnyInputs[R]: ...


@overload
def stage(
    fn: Callable[[*Ts], Coroutine[Any, Any, R]], /, **options: Unpack[StageOptions]
) -> Stage[R, *Ts]: ...
@overload
def stage(fn: Callable[[*Ts], R], /, **options: Unpack[StageOptions]) -> Stage[R, *Ts]: ...
@overload
def stage(
    fn: Callable[..., Coroutine[Any, Any, R]], /, **options: Unpack[StageOptions]
) -> _OfAnyInputs[R]: ...
@overload
def stage(fn: Callable[..., R], /, **options: Unpack[StageOptions]) -> _OfAnyInputs[R]: ...
@overload
def stage(**options: Unpack[StageOptions]) -> _StageDecorator: ...
def stage(fn: Callable[..., Any] | None = None, /, **options: Unpack[StageOptions]) -> Any:
    """Make a stage of any callable, sync or async: `@stage`, `@stage(...)` or `stage(fn, ...)`.

    A stage runs at least once: after a crash it may run again, so give its effects `context().key`
    as their idempotency key. Durations are seconds or a `timedelta`.

    Args:
        fn: The function. Its positional parameters are the inputs. They and the result need
            annotations, which are the contracts that every value is checked against.
        name: What errors, the ledger and workers know it by. Default: the function's name. Renaming
            a stage strands the open runs that use it.
        timeout: For each attempt. Default: 300 seconds. A sync function cannot be stopped, so it
            runs on, and its result is dropped.
        retry: A `Retry`. Default: one attempt. Raise `Fatal` to fail without a retry.
        breaker: A `Breaker`, which fails calls at once while a service is down. Default: none.
        rate: A `Rate`, which limits calls or their tokens over all workers. Default: none.
        concurrency: The most calls at once, in each worker and not in all. Default: no limit.
        compensate: A plain function that undoes the effect if the run fails or is cancelled. It
            gets the result, and then as many of the inputs as it takes. It also runs for a stage
            that started and gave no result: it then gets None, and may find nothing to undo.
        compensate_retry: The compensation's `Retry`. Default: five attempts, and then the run is
            stuck.
        irreversible: Never start it twice, and never cancel it. Default: False. `Fatal` from it
            means "not done". Any other exception, a timeout or a crash leaves the run stuck until a
            person resolves it. It cannot have retries or a compensation.
    """
    _check_known(options)
    if fn is None:
        return lambda fn: stage(fn, **options)
    return stage_of(function_of(fn, options.get("name")), options)


def stage_of(function: Function, options: StageOptions) -> Stage[Any, *tuple[Any, ...]]:
    _check_known(options)
    who = f"Stage '{function.name}'"
    retry, compensate = options.get("retry"), options.get("compensate")
    breaker, concurrency = options.get("breaker"), options.get("concurrency")
    for option, cls in _POLICIES.items():
        if not isinstance(given := options.get(option), cls | None):
            raise DefinitionError(f"{who}: {option}= takes a {cls.__name__}, not {given!r:.60}.")
    if options.get("irreversible") and (compensate or (retry and retry.attempts > 1)):
        raise DefinitionError(
            f"{who} is irreversible, so it is never started twice or undone: "
            "it takes neither retry= nor compensate=."
        )
    if compensate is not None:
        _check_compensation(who, compensate, function)
    elif options.get("compensate_retry"):
        raise DefinitionError(f"{who} has compensate_retry=, but no compensate= to retry.")
    undo_retry = options.get("compensate_retry") or _COMPENSATION_RETRY
    node = Node(
        "",
        function.name,
        timeout=seconds(options.get("timeout", DEFAULT_TIMEOUT), f"{who}: timeout="),
        retry=backoff_of(retry) if retry else Backoff(),
        compensation=backoff_of(undo_retry) if compensate else None,
        irreversible=bool(options.get("irreversible")),
        breaker=breaker.name if breaker else None,
        role=function.role,
    )
    function = replace(
        function,
        compensate=compensate,
        breaker=breaker,
        rate=options.get("rate"),
        concurrency=None if concurrency is None else count(concurrency, f"{who}: concurrency="),
    )
    return Stage(function, node)


def _check_known(options: StageOptions) -> None:
    if unknown := options.keys() - StageOptions.__annotations__.keys():
        known = ", ".join(StageOptions.__annotations__)
        raise DefinitionError(f"stage has no option {min(unknown)!r}. It has {known}.")


def _check_compensation(who: str, compensate: Callable[..., Any], function: Function) -> None:
    if isinstance(compensate, Wireable) or not callable(compensate):
        raise DefinitionError(f"{who}: compensate= takes a plain function, not {compensate!r:.60}.")
    if is_generator(compensate):
        raise DefinitionError(f"{who} has a generator as its compensation, which would never run.")
    least, _ = positional_count(compensate)
    inputs = len(function.inputs)
    if least > inputs + 1:
        raise DefinitionError(
            f"{who} has a compensation that needs {least} arguments, but it gets {inputs + 1}: "
            "the result, or None if that is unknown, and then the stage's inputs."
        )
    gets = [function.output, *(one.contract for one in function.inputs)]
    for given, (name, hint) in zip(gets, positional_hints(compensate).items(), strict=False):
        if not fits(given.annotation, union([hint, NoneType])):
            raise DefinitionError(
                f"{who} has a compensation that takes {describe(hint)} for '{name}', but gets "
                f"{given.name} there: it gets the result, or None, and then the stage's inputs."
            )
