"""The run that undoes a closed correlation.

It inherits every effect that the correlation's deliveries left standing, causes first, and is
cancelled in the commit that starts it. From there it is any saga: it compensates the latest first,
retries, and is stuck at a compensation that keeps failing or at an irreversible stage.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from podwall.core.graph import INPUT, Block, ContractSpec, Graph, Node, Source
from podwall.core.state import RunState
from podwall.core.values import Failure, Value

CLOSING = "Closing"  # the key of the contract of an undo run's input


@dataclass(frozen=True, slots=True)
class Closing:
    """The input of an undo run."""

    correlation: str
    delivery: str  # the dead letter that closed it
    failure: Failure


@dataclass(frozen=True, slots=True)
class InheritedValue:
    """What one step of an undo run holds: an effect's result, or one of its inputs."""

    node: Node
    run: str
    step: str
    value: Value
    contract: str


def undo_name(pipeline: str, function: str) -> str:
    return f"{pipeline}/{function}"


def plan(
    name: str, owner: str, deliveries: Sequence[RunState]
) -> tuple[Graph, list[InheritedValue]]:
    """The undo run's graph, and what its steps inherit.

    The `deliveries` have completed, and each comes after its cause.
    """
    inherited_values: list[InheritedValue] = []
    specs = {CLOSING: ContractSpec("Closing@v1", {"type": "object"})}

    def add(state: RunState, step: str, node: Node, value: Value, label: str) -> Source:
        after = (inherited_values[-1].node.id,) if inherited_values else ()
        node = replace(node, id=f"{node.stage}#{len(inherited_values) + 1}", after=after)
        if value.digest is None:  # a constant is as old as its graph
            known = state.graph.contracts.values()
            value = replace(
                value, contract_versions={n: v for s in known for n, v in s.versions.items()}
            )
        inherited_values.append(InheritedValue(node, state.run_id, step, value, label))
        return Source(node.id)

    for state in deliveries:
        for step in (*state.saga.effects, *state.saga.landed):
            assert step.result is not None
            own, pipeline = step.node, state.graph.name
            holder = Node("", f"{own.stage}.input")
            inputs = tuple(add(state, step.id, holder, value, "input") for value in step.inputs)
            key = undo_name(pipeline, own.contract or "")
            specs[key] = state.graph.contracts[own.contract or ""]
            function = undo_name(pipeline, own.function or "")
            node = replace(
                own, function=function, contract=key, inputs=inputs, fallbacks=(), caps=()
            )
            add(state, step.id, node, step.result, specs[key].label)
    nodes = {inherited.node.id: inherited.node for inherited in inherited_values}
    root = Block(tuple(nodes), Source(INPUT), argument=INPUT)
    return Graph(name, owner, root, nodes, specs, CLOSING, CLOSING), inherited_values
