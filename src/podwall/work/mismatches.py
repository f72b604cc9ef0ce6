"""Whether today's functions still take what an older graph hands them.

A value that exists is read as its reader would read it. One that is still to come is judged by
the type that today's code gives it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.constructs import construct_of
from podwall.core.graph import INPUT, Block, Node, NodeKind, Source
from podwall.core.state import RunState
from podwall.core.values import Value
from podwall.define.annotations import NoneType, fits, item_of, union, union_members
from podwall.define.contracts import Contract
from podwall.define.functions import Function
from podwall.define.naming import describe
from podwall.define.refs import type_at

Mismatches = Iterator[tuple[Node, str]]  # each with a clause that follows "Today's code"


@dataclass
class GraphCheck:
    state: RunState
    functions: Mapping[str, Function]
    contract: Callable[[Node], Contract]
    read: Callable[[Contract, Value], object]
    _types: dict[str, Any] = field(default_factory=dict)  # of the nodes and arguments so far

    def mismatches(self, block: Block, *, ended: bool = False) -> Mismatches:
        """The nodes that today's code cannot serve.

        A node that has ended matters only if it may yet be compensated.
        """
        nodes = self.state.graph.nodes
        for node in map(nodes.__getitem__, block.nodes):
            is_over = ended or self._value(Source(node.id)) is not None
            for inner in node.blocks:
                if inner.argument and node.inputs and not construct_of(node).has_own_result:
                    self._types[inner.argument] = self._argument(node)
                yield from self.mismatches(inner, ended=is_over)
            options = [node, *map(nodes.__getitem__, node.fallbacks)]
            sources = construct_of(node).function_inputs(node)
            for option in options:
                if option.function and (option.compensation or not is_over):
                    causes = self._refusals(self.functions[option.function], sources)
                    yield from ((option, cause) for cause in causes)
            if not is_over:
                self._types[node.id] = union([self._result(option) for option in options])

    def _refusals(self, function: Function, sources: Sequence[Source]) -> Iterator[str]:
        inputs = function.inputs
        if not sum(wanted.required for wanted in inputs) <= len(sources) <= len(inputs):
            yield f"cannot call '{function.name}' with the run's {len(sources)} input(s)"
        for wanted, source in zip(inputs, sources, strict=False):
            takes = f"takes {wanted.contract.name} for '{wanted.name}' of '{function.name}'"
            try:
                if (value := self._value(source)) is not None:
                    self.read(wanted.contract, value)
                    continue
                given = type_at(self._types.get(source.node or "", Any), source.path)
            except ContractError as error:
                yield f"{takes}, which cannot hold the run's value: {error}"
            except DefinitionError:
                yield f"has lost the field of '{source.node}' that '{function.name}' is given"
            else:
                if not fits(given, wanted.contract.annotation):
                    yield f"{takes}, but the run's graph gives it {describe(given)}"

    def _value(self, source: Source) -> Value | None:
        """The source's value, if it has exactly one so far. Inside a loop it has many."""
        if source.node is None:
            return Value(path=source.path, literal=source.literal)
        step = self.state.steps.get(source.node)
        value = self.state.input if source.node == INPUT else step and step.promise.value
        return value.at(source.path) if value else None

    def _type(self, source: Source) -> Any:
        try:
            return type_at(self._types.get(source.node or "", Any), source.path)
        except DefinitionError:
            return Any

    def _argument(self, node: Node) -> Any:
        given = self._type(node.inputs[0])
        if construct_of(node).maps_list:
            return union([item_of(option) or Any for option in union_members(given)])
        return given

    def _result(self, node: Node) -> Any:
        if node.blocks and not construct_of(node).has_own_result:
            result = union([self._type(block.result) for block in node.blocks])
            return list[result] if construct_of(node).maps_list else result  # type: ignore[valid-type]
        if node.contract is None:
            return Any
        may_time_out = node.kind is NodeKind.WAIT and node.timeout is not None
        return union([self.contract(node).annotation, *[NoneType] * may_time_out])
