"""Constructs: the nodes that hold blocks, and decide when to open them.

Each is a subclass of `state.Construct`, in a module of its own, and is listed in `CONSTRUCTS`. Code
outside this folder asks the class how a construct runs, and names a kind only to word or draw it.
docs/architecture.md lists what else a new construct needs.
"""

from podwall.core.constructs.each import Each
from podwall.core.constructs.orchestrator import Orchestrator
from podwall.core.constructs.recover import Recover
from podwall.core.constructs.repeat import Repeat
from podwall.core.constructs.switch import Switch
from podwall.core.graph import Graph, Node, NodeKind
from podwall.core.state import Construct

CONSTRUCTS: dict[NodeKind, type[Construct]] = {
    NodeKind.SWITCH: Switch,
    NodeKind.EACH: Each,
    NodeKind.REPEAT: Repeat,
    NodeKind.RECOVER: Recover,
    NodeKind.ORCHESTRATOR: Orchestrator,
}


def construct_of(node: Node) -> type[Construct]:
    """For a node that is no construct, the base class, whose every fact is "no"."""
    return CONSTRUCTS.get(node.kind, Construct)


def looped_nodes(graph: Graph) -> list[Node]:
    """The nodes whose steps have an index, each as often as it has one."""
    loops = (node for node in graph.nodes.values() if construct_of(node).is_loop)
    return [inner for loop in loops for inner in graph.inside(loop)]


def rules_needed(graph: Graph) -> int:
    """The oldest version of the rules under which this graph can run."""
    own = 2 if graph.labels or graph.queue or graph.has_dollar_cap() else 1
    return max([own, *(construct_of(node).rules for node in graph.nodes.values())])
