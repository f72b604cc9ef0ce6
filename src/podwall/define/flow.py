"""Control flow: the constructs that choose, fan out, loop and contain a failure."""

import json
from collections.abc import Awaitable, Callable, Mapping
from enum import Enum
from typing import Any, Literal, TypeVar, get_args, get_origin, overload

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import OTHERWISE, Node, NodeKind
from podwall.core.values import Failure
from podwall.define.annotations import NoneType, fits, item_of, union, union_members
from podwall.define.builder import Builder, check_fit
from podwall.define.contracts import Contract
from podwall.define.functions import Function, function_of, users_line
from podwall.define.naming import describe
from podwall.define.policies import count
from podwall.define.refs import Ref, as_ref, inherit_missing
from podwall.define.stage import Stage

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")
K = TypeVar("K")

Test = Callable[[T], bool] | Callable[[T], Awaitable[bool]]
Arm = Callable[[], Ref[T]]


@overload
def branch(test: Test[T], ref: Ref[T], *, then: Arm[U], otherwise: Arm[V]) -> Ref[U | V]: ...
@overload
def branch(test: Test[T], ref: Ref[T], *, then: Arm[U]) -> Ref[U | None]: ...
def branch(
    test: Test[T], ref: Ref[T], *, then: Arm[Any], otherwise: Arm[Any] | None = None
) -> Ref[Any]:
    """Run one of two arms, and give its result. The other is recorded as skipped.

    Args:
        test: A function that returns bool, sync or async. Workers find it by name, so it needs a
            `def` with annotations, and cannot be a lambda.
        ref: The value that `test` gets.
        then: The arm for True, such as `lambda: approve(order)`. Without the `lambda`, the stage
            would be outside the branch. Only the arm's result can be used outside it.
        otherwise: The arm for False. Default: one that gives None.
    """
    arms = {"true": then, "false": (lambda: Ref.of(None)) if otherwise is None else otherwise}
    return _choose("branch", _test(test, "The test of a branch"), ref, arms)


def switch(
    key: Callable[[T], K] | Callable[[T], Awaitable[K]],
    ref: Ref[T],
    cases: Mapping[K, Arm[U]],
    *,
    otherwise: Arm[U] | None = None,
) -> Ref[U]:
    """Run the arm for the value that `key` returns, and give its result.

    Args:
        key: A function, sync or async. Workers find it by name, so it needs a `def` with
            annotations, and cannot be a lambda.
        ref: The value that `key` gets.
        cases: An arm for each value, such as `{Tier.GOLD: lambda: upgrade(order)}`.
        otherwise: The arm for all other values. Default: none. Every value of an enum, a `Literal`
            or a bool then needs a case, and any other value without a case fails the step.
    """
    function = _selector(key, "The key of a switch")
    arms: dict[str, Arm[Any]] = {_label(function, case): arm for case, arm in cases.items()}
    missing = [case for case in _cases(function.output) if _label(function, case) not in arms]
    if otherwise is not None:
        arms[OTHERWISE] = otherwise
    elif missing or not arms:
        raise DefinitionError(
            f"{users_line()}: the switch on '{function.name}' has no case for "
            f"{', '.join(map(str, missing)) or 'anything'}. Add the cases, or otherwise=."
        )
    return _choose("switch", function, ref, arms)


@overload
def each(
    items: Ref[list[T]], body: Callable[[Ref[T]], Ref[U]], *, concurrency: int = 16
) -> Ref[list[U]]: ...
@overload
def each(
    items: Ref[tuple[T, ...]], body: Callable[[Ref[T]], Ref[U]], *, concurrency: int = 16
) -> Ref[list[U]]: ...
def each(
    items: Ref[Any], body: Callable[[Ref[Any]], Ref[Any]], *, concurrency: int = 16
) -> Ref[Any]:
    """Run `body` on every item, and give the list of its results in the items' order.

    One item's failure stops and undoes the others, unless `body` has a `recover` or a fallback.

    Args:
        items: The Ref of a list, a tuple or a set, of at most 10,000 items.
        body: A stage, a pipeline or a function, which takes an item's Ref and returns a Ref.
        concurrency: The most items in progress at once. Default: 16. An item that waits for a
            person keeps its place among them.
    """
    builder = Builder.current("each")
    source = builder.source(items, "each")
    kinds = [item_of(option) for option in union_members(items._annotation)]
    if None in kinds:
        raise DefinitionError(
            f"{users_line()}: each takes a list, but {items._producer} gives "
            f"{describe(items._annotation)}."
        )
    node_id = builder.new_id("each")
    argument = (f"{node_id}$item", union(kinds), f"an item from {items._producer}")
    block, result = builder.block(body, "the body of each", node_id, arguments=[argument])
    results = list[result._annotation]  # type: ignore[name-defined]
    node = Node(
        node_id,
        "each",
        NodeKind.EACH,
        inputs=(source,),
        contract=builder.contract_key(Contract.of(results)),
        blocks=(block,),
        bound=count(concurrency, "each(concurrency=)"),
    )
    return builder.add(node, results)


def repeat(
    ref: Ref[T],
    body: Callable[[Ref[T]], Ref[T]],
    *,
    until: Test[T],
    at_most: int,
    on_limit: Literal["fail", "last"] = "fail",
) -> Ref[T]:
    """Run `body` on its own last result until `until` holds, and give that result.

    Args:
        ref: The input of the first iteration.
        body: A stage, a pipeline or a function, from a Ref to a Ref of the same type.
        until: A function that returns bool. It is tested after each iteration, so `body` runs at
            least once. It needs a `def` with annotations, and cannot be a lambda.
        at_most: The most iterations.
        on_limit: What happens if `until` is still false then: "fail", the default, or "last" to go
            on with the last result.
    """
    builder = Builder.current("repeat")
    if on_limit not in ("fail", "last"):
        raise DefinitionError(f"repeat(on_limit=) takes 'fail' or 'last', not {on_limit!r}.")
    source = builder.source(ref, "repeat")
    test = _test(until, "The until of a repeat")
    node_id = builder.new_id("repeat")
    argument = (f"{node_id}$value", ref._annotation, ref._producer)
    block, result = builder.block(body, "the body of repeat", node_id, arguments=[argument])
    if ref._source.literal is None or not fits(ref._annotation, result._annotation):
        check_fit(result, Contract.of(ref._annotation), "the next iteration of repeat")
    check_fit(result, test.inputs[0].contract, f"'{test.name}'")
    node = Node(
        node_id,
        "repeat",
        NodeKind.REPEAT,
        function=builder.register(test),
        inputs=(source,),
        blocks=(block,),
        bound=count(at_most, "repeat(at_most=)"),
        keep_last=on_limit == "last",
    )
    return builder.add(node, result._annotation)


def recover(body: Arm[U], *, otherwise: Callable[[Ref[Failure]], Ref[V]]) -> Ref[U | V]:
    """Run `body` as a saga of its own, so that its failure does not fail the run.

    A body that is stuck, as at an irreversible stage in doubt, is not recovered: the run is stuck.
    If the run fails after the body has completed, the body's stages are undone with the rest.

    Args:
        body: A function without arguments that returns a Ref, such as `lambda: book(trip)`.
        otherwise: Gives the value if `body` fails, once its stages have been compensated. It takes
            the Ref of the `Failure`.
    """
    builder = Builder.current("recover")
    node_id = builder.new_id("recover")
    tried, result = builder.block(body, "the body of recover", node_id, "body")
    argument = (f"{node_id}$failure", Failure, "the failure in recover")
    handler, other = builder.block(otherwise, "recover's otherwise", node_id, OTHERWISE, [argument])
    contract = builder.contract_key(Contract.of(Failure))
    node = Node(node_id, "recover", NodeKind.RECOVER, contract=contract, blocks=(tried, handler))
    either = union([result._annotation, other._annotation])
    return inherit_missing(builder.add(node, either), result, other)


def _choose(
    construct: str, function: Function, ref: Ref[Any], arms: dict[str, Arm[Any]]
) -> Ref[Any]:
    builder = Builder.current(construct)
    inputs = builder.wire(function.inputs, [as_ref(ref, construct)], f"'{function.name}'")
    node_id = builder.new_id(function.name)
    blocks, results = [], []
    for label, arm in arms.items():
        block, result = builder.block(arm, f"an arm of {construct}", node_id, label)
        blocks.append(block)
        results.append(result)
    name = builder.register(function)
    node = Node(node_id, name, NodeKind.SWITCH, name, inputs, blocks=tuple(blocks))
    return inherit_missing(builder.add(node, union([one._annotation for one in results])), *results)


def _selector(fn: Callable[..., Any], role: str) -> Function:
    function = fn._function if isinstance(fn, Stage) else function_of(fn, role=role)
    if not function.inputs or any(extra.required for extra in function.inputs[1:]):
        raise DefinitionError(f"{role}, '{function.name}', must take one argument.")
    return function


def _test(fn: Callable[..., Any], role: str) -> Function:
    function = _selector(fn, role)
    if union_members(function.output.annotation) != (bool,):
        raise DefinitionError(
            f"{role}, '{function.name}', must return bool, not {function.output.name}."
        )
    return function


def _label(key: Function, case: object) -> str:
    """A case as canonical JSON, which is how a run matches the key's result to an arm."""
    try:
        return key.output.seal(case, coerce=True).raw.decode()
    except ContractError as error:
        shown = json.dumps(case, default=str)
        raise DefinitionError(
            f"{users_line()}: '{key.name}' can never give the case {shown}: {error}."
        ) from None


def _cases(contract: Contract) -> list[object]:
    """The values that a switch must cover: those of literals, enums, bool and None."""
    cases: list[object] = []
    for option in union_members(contract.annotation):
        if get_origin(option) is Literal:
            cases += get_args(option)
        elif isinstance(option, type) and issubclass(option, Enum):
            cases += option
        elif option in (bool, NoneType):
            cases += [True, False] if option is bool else [None]
    return cases
