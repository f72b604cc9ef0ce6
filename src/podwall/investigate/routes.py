"""The routes through a graph that a drill tries.

All combinations of arms would be exponentially many. So for each node, just enough routes are
chosen that every arm which can share a run with the node is taken at least once.
"""

from collections.abc import Iterator
from dataclasses import replace

from podwall.core.constructs import construct_of
from podwall.core.graph import Backoff, Block, Graph, Node, Role, Source
from podwall.core.state import Construct
from podwall.investigate.effects import has_effect
from podwall.ledger.loops import role_of

# The label of the block that each switch and recover ends in, and the node that serves for each
# stage that has a compensable or irreversible fallback.
ArmChoices = dict[str, str]
Arm = tuple[str, str]


def shortened(graph: Graph) -> Graph:
    """The graph with single attempts and short loops. Its failures leave the same effects."""

    def short(node: Node) -> Node:
        bound = min(node.bound, Construct.DRY_ITEMS)
        undo = node.compensation and Backoff()
        blocks = _dry_calls(graph, node) if node.role is Role.AGENT else node.blocks
        return replace(node, retry=Backoff(), compensation=undo, bound=bound, blocks=blocks)

    return replace(graph, nodes={name: short(node) for name, node in graph.nodes.items()})


def _dry_calls(graph: Graph, loop: Node) -> tuple[Block, ...]:
    """An agent's worst order: an approval can wait, and a request fail, after any tool's effect.

    The callees for tools that nothing describes are left out, since the agent may have none.
    """
    unused = (f"{loop.stage}.tool", f"{loop.stage}.approval")
    blocks = [block for block in loop.blocks if block.label not in unused]
    order = (Role.TOOL, Role.APPROVAL, Role.REQUEST)
    return tuple(block for role in order for block in blocks if role_of(graph, block) is role)


def _is_loop(node: Node) -> bool:
    return construct_of(node).is_loop


class Routes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._enclosing: dict[str, list[tuple[Node, Block]]] = {}
        self._first: dict[str, str] = {}  # for each node in a chain of fallbacks, the chain's first
        self._index(graph.root, [])

    def step_of(self, node: Node) -> str:
        """The id of the node's step in the last item or iteration of each loop around it."""
        return node.id + "".join(
            f"[{construct_of(outer).last_dry_index(outer, outer.blocks.index(block))}]"
            for outer, block in self._enclosing[node.id]
            if _is_loop(outer)
        )

    def through(self, node: Node | None) -> Iterator[ArmChoices]:
        """Routes that reach the node, and between them take every arm that goes with it."""
        enclosing = self._enclosing[node.id] if node else []
        fixed = {outer.id: block.label for outer, block in enclosing if not _is_loop(outer)}
        if node is not None and node.id in self._first:  # the fault decides which fallback serves
            fixed[self._first[node.id]] = self._first[node.id]
        taken: set[Arm] = set()
        while True:
            route: ArmChoices = {}
            self._choose(self._graph.root, fixed, taken, route)
            yield route
            taken.update(route.items())
            if not self._has_untaken(self._graph.root, fixed, taken):
                return

    def _index(self, block: Block, enclosing: list[tuple[Node, Block]]) -> None:
        for node in map(self._graph.nodes.__getitem__, block.nodes):
            self._enclosing |= dict.fromkeys((node.id, *node.fallbacks), enclosing)
            if node.fallbacks:
                self._first |= dict.fromkeys((node.id, *node.fallbacks), node.id)
            for inner in node.blocks:
                self._index(inner, [*enclosing, (node, inner)])

    def _options(self, block: Block, fixed: ArmChoices) -> Iterator[tuple[Node, list[Block]]]:
        for node in map(self._graph.nodes.__getitem__, block.nodes):
            if blocks := node.blocks or self._fallback_arms(node):
                yield node, [b for b in blocks if fixed.get(node.id, b.label) == b.label]

    def _fallback_arms(self, node: Node) -> tuple[Block, ...]:
        """A fallback with an effect changes what a later failure leaves, as an arm does."""
        names = [name for name in node.fallbacks if has_effect(self._graph.nodes[name])]
        return tuple(Block((), Source(), name) for name in (node.id, *names) if names)

    def _choose(self, block: Block, fixed: ArmChoices, taken: set[Arm], route: ArmChoices) -> None:
        for node, blocks in self._options(block, fixed):
            if not _is_loop(node):  # which opens every one of its blocks
                chosen = next((b for b in blocks if self._is_new(node, b, fixed, taken)), blocks[0])
                route[node.id], blocks = chosen.label, [chosen]
            for inner in blocks:
                self._choose(inner, fixed, taken, route)

    def _is_new(self, node: Node, block: Block, fixed: ArmChoices, taken: set[Arm]) -> bool:
        is_new = not _is_loop(node) and (node.id, block.label) not in taken
        return is_new or self._has_untaken(block, fixed, taken)

    def _has_untaken(self, block: Block, fixed: ArmChoices, taken: set[Arm]) -> bool:
        options = self._options(block, fixed)
        return any(self._is_new(node, b, fixed, taken) for node, some in options for b in some)
