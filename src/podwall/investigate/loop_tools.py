"""An agent loop's node as people think of it: a model, and tools with what guards each of them."""

import json
from dataclasses import dataclass

from podwall.core.graph import Block, Graph, Node, Role
from podwall.ledger.loops import role_of

OTHER_TOOLS = "any other tool"
CHECKED = "checked"


@dataclass(frozen=True, slots=True)
class LoopTool:
    name: str  # or a pattern, or OTHER_TOOLS
    block: Block
    guards: tuple[str, ...]  # in words, in the order in which a call meets them
    approval: Node | None


def model_of(graph: Graph, loop: Node) -> Node:
    [model] = _first_nodes(graph, loop, Role.REQUEST).values()
    return model


def tools_of(graph: Graph, loop: Node) -> list[LoopTool]:
    """The last stands for the agent's own tools that nothing describes."""
    approvals = _first_nodes(graph, loop, Role.APPROVAL)
    [(label, check)] = _first_nodes(graph, loop, Role.CHECK).items()
    prefix, described = label.removesuffix("check"), json.loads(check.text or "{}")
    tools = []
    for block in loop.blocks:
        if role_of(graph, block) is not Role.TOOL:
            continue
        if block.label == f"{prefix}tool":
            asks = f"asks {graph.owner} if the agent requires approval"
            tools.append(LoopTool(OTHER_TOOLS, block, (asks,), approvals[f"{prefix}approval"]))
            continue
        name, own = block.label.removeprefix(f"{prefix}tool."), described.get(block.label, {})
        guards = [f"given {', '.join(own['given'])}"] if own.get("given") else []
        guards += [CHECKED] if own.get("check") else []
        if approval := approvals.get(f"{prefix}approval.{name}"):
            when = " about some calls" if own.get("ask_when") else ""
            guards.append(f"asks {approval.owner}{when}")
            if approval.timeout is not None:
                guards.append(f"refused after {approval.timeout:g} s of silence")
        tools.append(LoopTool(name, block, tuple(guards), approval))
    return tools


def _first_nodes(graph: Graph, loop: Node, role: Role) -> dict[str, Node]:
    blocks = (block for block in loop.blocks if role_of(graph, block) is role)
    return {block.label: graph.nodes[block.nodes[0]] for block in blocks}
