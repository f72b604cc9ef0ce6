"""`pipeline`: a function that runs once, and leaves a graph."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, TypeVarTuple, get_args, get_origin, overload

from podwall.base.errors import DefinitionError
from podwall.core.constructs import construct_of, looped_nodes
from podwall.core.graph import DEFAULT_OWNER, INPUT, Block, Cap, Graph, Node, NodeKind, Source
from podwall.define.annotations import NoneType
from podwall.define.builder import Builder, check_distinct, check_fit
from podwall.define.contracts import Contract
from podwall.define.functions import Function, Input, name_of, signature_of
from podwall.define.policies import Dollars, check_name, count, dollars
from podwall.define.program import Program
from podwall.define.queues import Labels, Ordering, Queue
from podwall.define.refs import Ref, inherit_missing
from podwall.define.wiring import A, B, C, D, E, F, G, H, Wireable

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_MUST_BE_AWAITED = {NodeKind.ASK, NodeKind.POD}


class Pipeline(Wireable[R, *Ts]):
    """What `pipeline` makes. Give it to a Runtime, or call it with Refs in another pipeline.

    One that is run directly has exactly one input. One that is called is copied into its caller's
    graph, under its name as a prefix, and is undone together with its caller. It has no run of
    its own then, so its labels, queue and sequence do not apply.

    Attributes:
        name: What the ledger and workers know it by.
        owner: Who is paged when a run of it fails or is stuck.
    """

    def __init__(self, program: Program) -> None:
        self.name = program.outline.name
        self.owner = program.outline.owner
        self._program = program

    def __repr__(self) -> str:
        return f"<pipeline '{self.name}'>"

    def _parameters(self) -> tuple[Input, ...]:
        return self._program.inputs

    def _wire(self, refs: tuple[Ref[Any], ...]) -> Ref[Any]:
        who = f"pipeline '{self.name}'"
        builder = Builder.current(who)
        sources = builder.wire(self._program.inputs, refs, who)
        result = _Inliner(builder, self._program, sources).inline(builder.order(self._after, who))
        return inherit_missing(builder.ref(result, self._program.output.annotation, who), *refs)


AnyPipeline = Pipeline[Any, *tuple[Any, ...]]


def program_of(given: object) -> Program:
    """The program of a pipeline that can be run directly."""
    if not isinstance(given, Pipeline):
        fix = " Wire it into one, and run that." if isinstance(given, Wireable) else ""
        raise DefinitionError(f"{given!r:.80} is not a pipeline, which @pipeline makes.{fix}")
    if len(given._program.inputs) != 1:
        raise DefinitionError(
            f"Pipeline '{given.name}' has {len(given._program.inputs)} inputs, but one that is run "
            "directly has exactly one. Put them in one model, and pick its fields."
        )
    return given._program


class _Inliner:
    """Copies one pipeline's nodes into another's graph, under a prefix."""

    def __init__(self, builder: Builder, program: Program, sources: tuple[Source, ...]) -> None:
        self._builder, self._program = builder, program
        self._inputs = {_input_id(index): source for index, source in enumerate(sources)}
        self._prefix = builder.new_id(program.outline.name)
        self._ids: dict[str, str] = {}
        self._depths = Counter(node.id for node in looped_nodes(program.outline))

    def inline(self, after: tuple[str, ...]) -> Source:
        graph = self._program.outline
        for function in self._program.functions.values():
            self._builder.register(function)
        for contract in self._program.contracts.values():
            self._builder.contract_key(contract)
        outermost = set(graph.root.nodes)
        for node in graph.nodes.values():
            if node.id not in outermost:
                self._builder.store(self._node(node, ()))
        for name in graph.root.nodes:
            self._builder.add(self._node(graph.nodes[name], after), Any)
        return self._source(graph.root.result)

    def _id(self, name: str) -> str:
        if name not in self._ids:
            self._ids[name] = self._builder.new_id(f"{self._prefix}.{name}")
        return self._ids[name]

    def _source(self, source: Source) -> Source:
        if source.node in self._inputs:
            outer = self._inputs[source.node]
            return replace(outer, path=outer.path + source.path)
        return source if source.node is None else replace(source, node=self._id(source.node))

    def _node(self, node: Node, after: tuple[str, ...]) -> Node:
        earlier = (self._source(Source(name)).node for name in node.after)
        contract = self._program.contracts[node.contract] if node.contract else None
        return replace(
            node,
            id=self._id(node.id),
            stage=f"{self._program.outline.name}.{node.stage}",
            inputs=tuple(map(self._source, node.inputs)),
            after=(*filter(None, earlier), *after),
            contract=self._builder.contract_key(contract) if contract else None,
            blocks=tuple(map(self._block, node.blocks)),
            fallbacks=tuple(map(self._id, node.fallbacks)),
            caps=self._caps(node),
        )

    def _caps(self, node: Node) -> tuple[Cap, ...]:
        """The node's caps, plus those of the inlined pipeline if it has one."""
        graph = self._program.outline
        inner = tuple(replace(cap, use=self._id(cap.use)) for cap in node.caps)
        if graph.tokens is None and graph.dollars is None:
            return inner
        depth = self._depths[node.id]
        return (*inner, Cap(graph.name, self._prefix, graph.tokens, depth, graph.dollars))

    def _block(self, block: Block) -> Block:
        nodes, argument = tuple(map(self._id, block.nodes)), block.argument
        result = self._source(block.result)
        return replace(block, nodes=nodes, result=result, argument=argument and self._id(argument))


# `pipeline` is an instance of this class, so that one set of overloads serves both its forms. Some
# editors show the class's docstring for it and others that of `__call__`, so both have it.
class _PipelineDecorator:
    """Make a pipeline of a function of Refs: `@pipeline` or `@pipeline(...)`.

    The function runs once, now, to build a graph. Its Refs have no values, so in place of `if`,
    `for` and attributes, use `branch`, `each` and `pick`. Steps are ordered by their inputs, and
    not by their lines.

    Args:
        fn: A sync function whose parameters are annotated as `Ref[T]`. It returns the output's Ref.
        owner: Who is paged when a run fails or is stuck. Default: "operator".
        name: What the ledger and workers know it by. Default: the function's name.
        tokens: The most tokens that a run's model calls may use. Default: no limit. Only calls that
            reserve their tokens are counted, as those of `agent_stage` do.
        dollars: The same in money. A model with no price is then not called. Default: no limit.
        labels: A function that gives fields of the input by name, as in `lambda o: {"customer":
            o.customer}`. Like that of `pick`, it runs once, now. Runs are found and erased by them.
        queue: A `Queue`, which bounds how many runs are active. Default: none.
        one_at_a_time: The name of a label, or several. Runs that agree on them go one after
            another, in the order of their starts. Default: all go at once.
    """

    def __init__(
        self,
        *,
        owner: str = DEFAULT_OWNER,
        name: str | None = None,
        tokens: int | None = None,
        dollars: Dollars | None = None,
        labels: Labels | None = None,
        queue: Queue | None = None,
        one_at_a_time: str | Sequence[str] = (),
    ) -> None:
        self._ordering = Ordering(labels, queue, one_at_a_time)
        self._owner, self._name, self._tokens, self._dollars = owner, name, tokens, dollars

    @overload
    def __call__(self, fn: Callable[[], Ref[R]], /) -> Pipeline[R]: ...
    @overload
    def __call__(self, fn: Callable[[Ref[A]], Ref[R]], /) -> Pipeline[R, A]: ...
    @overload
    def __call__(self, fn: Callable[[Ref[A], Ref[B]], Ref[R]], /) -> Pipeline[R, A, B]: ...
    @overload
    def __call__(
        self, fn: Callable[[Ref[A], Ref[B], Ref[C]], Ref[R]], /
    ) -> Pipeline[R, A, B, C]: ...
    @overload
    def __call__(
        self, fn: Callable[[Ref[A], Ref[B], Ref[C], Ref[D]], Ref[R]], /
    ) -> Pipeline[R, A, B, C, D]: ...
    @overload
    def __call__(
        self, fn: Callable[[Ref[A], Ref[B], Ref[C], Ref[D], Ref[E]], Ref[R]], /
    ) -> Pipeline[R, A, B, C, D, E]: ...
    @overload
    def __call__(
        self, fn: Callable[[Ref[A], Ref[B], Ref[C], Ref[D], Ref[E], Ref[F]], Ref[R]], /
    ) -> Pipeline[R, A, B, C, D, E, F]: ...
    @overload
    def __call__(
        self, fn: Callable[[Ref[A], Ref[B], Ref[C], Ref[D], Ref[E], Ref[F], Ref[G]], Ref[R]], /
    ) -> Pipeline[R, A, B, C, D, E, F, G]: ...
    @overload
    def __call__(
        self,
        fn: Callable[[Ref[A], Ref[B], Ref[C], Ref[D], Ref[E], Ref[F], Ref[G], Ref[H]], Ref[R]],
        /,
    ) -> Pipeline[R, A, B, C, D, E, F, G, H]: ...
    @overload
    def __call__(
        self,
        /,
        *,
        owner: str = ...,
        name: str = ...,
        tokens: int = ...,
        dollars: Dollars = ...,
        labels: Labels = ...,
        queue: Queue = ...,
        one_at_a_time: str | Sequence[str] = ...,
    ) -> "_PipelineDecorator": ...
    def __call__(self, fn: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Make a pipeline of a function of Refs: `@pipeline` or `@pipeline(...)`.

        The function runs once, now, to build a graph. Its Refs have no values, so in place of `if`,
        `for` and attributes, use `branch`, `each` and `pick`. Steps are ordered by their inputs,
        and not by their lines.

        Args:
            fn: A sync function whose parameters are annotated as `Ref[T]`. It returns the output's
                Ref.
            owner: Who is paged when a run fails or is stuck. Default: "operator".
            name: What the ledger and workers know it by. Default: the function's name.
            tokens: The most tokens that a run's model calls may use. Default: no limit. Only calls
                that reserve their tokens are counted, as those of `agent_stage` do.
            dollars: The same in money. A model with no price is then not called. Default: no limit.
            labels: A function that gives fields of the input by name, as in `lambda o: {"customer":
                o.customer}`. Like that of `pick`, it runs once, now. Runs are found and erased by
                them.
            queue: A `Queue`, which bounds how many runs are active. Default: none.
            one_at_a_time: The name of a label, or several. Runs that agree on them go one after
                another, in the order of their starts. Default: all go at once.
        """
        if fn is None or options:
            decorator = _PipelineDecorator(**options)
            return decorator if fn is None else decorator(fn)
        program = _build(fn, self._owner, self._name, self._tokens, self._dollars)
        outline = self._ordering.applied_to(program.outline, program.inputs)
        made: AnyPipeline = Pipeline(replace(program, outline=outline))
        made.__doc__ = fn.__doc__  # which a model sees, if the pipeline is its tool
        return made


pipeline = _PipelineDecorator()


def _input_id(index: int) -> str:
    return f"{INPUT}{index or ''}"


def _build(
    fn: Callable[..., Any], owner: str, name: str | None, tokens: int | None, money: Dollars | None
) -> Program:
    name = name_of(fn, name, "A pipeline")
    who = f"pipeline '{name}'"
    if inspect.iscoroutinefunction(fn):
        raise DefinitionError(f"The function of {who} only draws a graph: use def, not async def.")
    parameters, hints = signature_of(fn, f"Pipeline '{name}'")
    inputs = tuple(
        Input(p.name, _contract_of_ref(hints[p.name], f"'{p.name}' of {who}")) for p in parameters
    )
    arguments = [
        (_input_id(index), one.contract.annotation, f"the input '{one.name}' of {who}")
        for index, one in enumerate(inputs)
    ]
    builder = Builder()
    with builder.building():
        root, result = builder.block(fn, who, arguments=arguments)
    if "return" in hints:
        output = _contract_of_ref(hints["return"], f"the result of {who}")
        check_fit(result, output, f"the result of {who}")
    else:
        output = Contract.of(result._annotation)
        check_distinct(result, output, f"the result of {who}")
    if result._may_be_missing:
        root = _with_output_stage(builder, root, name, output)
    graph = Graph(
        name,
        check_name(owner, "An owner"),
        root,
        builder.nodes,
        input=builder.contract_key(inputs[0].contract) if inputs else None,
        output=builder.contract_key(output),
        tokens=None if tokens is None else count(tokens, "pipeline(tokens=)"),
        dollars=None if money is None else dollars(money, "pipeline(dollars=)"),
    )
    _check_awaited(graph)
    return Program(graph, builder.functions, builder.contracts, inputs, output)


def _with_output_stage(builder: Builder, root: Block, name: str, contract: Contract) -> Block:
    """Add a last stage that reads the result, so that a missing picked item fails the run.

    A pick's path is followed only when a stage reads it. Without one, the run would complete.
    """

    async def output(value: object) -> object:
        return value

    function = Function(f"{name}.output", output, (Input("value", contract),), contract)
    node = Node(
        builder.new_id("output"),
        "output",
        function=builder.register(function),
        inputs=(root.result,),
        contract=builder.contract_key(contract),
    )
    builder.store(node)
    return replace(root, nodes=(*root.nodes, node.id), result=Source(node.id))


def _contract_of_ref(annotation: Any, place: str) -> Contract:
    """The contract of the `T` in `Ref[T]`."""
    if annotation is NoneType:
        return Contract.of(NoneType)
    if get_origin(annotation) is not Ref:
        shown = getattr(annotation, "__name__", annotation)
        raise DefinitionError(f"Annotate {place} as Ref[T], with its type for T, not as {shown}.")
    return Contract.of(get_args(annotation)[0])


def _check_awaited(graph: Graph) -> None:
    """Refuse a question or a pod that nothing depends on, since it would hold nothing back."""
    used = {graph.root.result.node, *(name for n in graph.nodes.values() for name in n.needs())}
    for node in graph.within(graph.root):
        used.update(node.fallbacks)
        construct = construct_of(node)
        if node.id in used or construct.tests_each_frame or construct.has_own_result:
            used.update(block.result.node for block in node.blocks)
        elif node.kind in _MUST_BE_AWAITED:
            raise DefinitionError(
                f"In pipeline '{graph.name}', nothing depends on the {node.kind} '{node.stage}', "
                "so the lines after it would not wait for it. Pass its result to a stage, "
                "return it, or order a stage with .after(ref)."
            )
