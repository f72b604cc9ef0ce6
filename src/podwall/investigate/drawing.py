"""A graph as boxes and arrows, as text and as Mermaid. It needs none of the user's code."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

from podwall.core.constructs import CONSTRUCTS, construct_of
from podwall.core.graph import INPUT, Block, Graph, Node, NodeKind, Role, Source
from podwall.core.reports import is_plain
from podwall.investigate.loop_tools import OTHER_TOOLS, LoopTool, model_of, tools_of

OUTPUT = "$output"


@dataclass(frozen=True, slots=True)
class Box:
    id: str  # a node's id, INPUT or OUTPUT
    title: str
    kind: str  # a NodeKind, "input" or "output"
    contract: str | None = None
    notes: tuple[str, ...] = ()
    parent: str | None = None  # the construct that it is inside
    arm: str | None = None  # the label of its block in that construct


@dataclass(frozen=True, slots=True)
class Arrow:
    """`data` hands a value over, `order` only waits, and `opens` leads into a construct's block."""

    source: str
    target: str
    kind: str = "data"
    label: str = ""


@dataclass(frozen=True, slots=True)
class Drawing:
    """Its field names, and those of its parts, are the keys of `podwall graph --json`."""

    boxes: list[Box]  # every arrow points forward in this order, so there is no cycle
    arrows: list[Arrow]


def draw(graph: Graph, used: Container[str] = ()) -> Drawing:
    """Fallbacks are notes on their stage. Most constructs' values come from their blocks.

    An agent loop is its model and its tools. The approval that any agent might require has a box
    only if its node is among the `used`.
    """
    drawing = Drawing(
        [Box(INPUT, "input", "input", _label(graph, graph.input), (*_gates(graph),))], []
    )
    producers: dict[str | None, list[str]] = {INPUT: [INPUT], None: []}

    def add_loop(loop: Node) -> None:
        model = model_of(graph, loop)
        notes = tuple(_notes(graph, model))
        drawing.boxes.append(Box(model.id, model.stage, model.kind, None, notes, loop.id))
        drawing.arrows.append(Arrow(loop.id, model.id, "opens"))
        for tool in tools_of(graph, loop):
            caller, asks = model.id, tool.approval
            if asks and (tool.name != OTHER_TOOLS or asks.id in used):
                owner = f"asks {asks.owner or graph.owner}"
                drawing.boxes.append(Box(asks.id, "approval", asks.kind, None, (owner,), loop.id))
                drawing.arrows.append(Arrow(caller, asks.id, "opens"))
                caller = asks.id
            producers[tool.block.argument] = []
            add(tool.block, loop, (tool, caller))

    def add(block: Block, parent: Node | None, called: tuple[LoopTool, str] | None = None) -> None:
        """If the block is a loop's tool, `called` is that and the box that its calls come from."""
        for node in map(graph.nodes.__getitem__, block.nodes):
            inside = (parent.id, block.label) if parent else (None, None)
            contract, notes = _label(graph, node.contract), tuple(_notes(graph, node))
            title, is_first = node.stage, not set(node.needs()) & set(block.nodes)
            if called and is_first:
                tool, caller = called
                title = tool.name if node.role is Role.TOOL else title
                notes = (*tool.guards, *notes, *_never_undone(graph, tool))
                drawing.arrows.append(Arrow(caller, node.id, "opens"))
            elif parent and is_first:
                drawing.arrows.append(Arrow(parent.id, node.id, "opens", _arm(block)))
            drawing.boxes.append(Box(node.id, title, node.kind, contract, notes, *inside))
            needs = [(s.node, "data") for s in node.inputs] + [(n, "order") for n in node.after]
            for name, kind in needs:
                drawing.arrows.extend(
                    Arrow(producer, node.id, kind) for producer in producers[name]
                )
            results = []
            if node.role is Role.AGENT:
                add_loop(node)
            for inner in () if node.role is Role.AGENT else node.blocks:
                if inner.argument:
                    producers[inner.argument] = [node.id]
                add(inner, node)
                if inner.result.node not in inner.nodes:  # it passes a value on from outside
                    results.append(node.id)
                if inner.result.node not in (source.node for source in node.inputs):
                    results += producers[inner.result.node]
            if construct_of(node).has_own_result:
                results = []
            producers[node.id] = list(dict.fromkeys(results)) or [node.id]

    add(graph.root, None)
    drawing.boxes.append(Box(OUTPUT, "output", "output", _label(graph, graph.output)))
    drawing.arrows.extend(Arrow(producer, OUTPUT) for producer in producers[graph.root.result.node])
    first: dict[tuple[str, str], Arrow] = {}
    for arrow in drawing.arrows:
        first.setdefault((arrow.source, arrow.target), arrow)
    return Drawing(drawing.boxes, list(first.values()))


def as_text(graph: Graph) -> str:
    taken, given = _label(graph, graph.input), _label(graph, graph.output)
    notes = "; ".join([f"owner {graph.owner}", *_gates(graph)])
    head = f"{graph.name}(input: {taken}) -> {given}  [{notes}]"
    return "\n".join([head, *_block_lines(graph, graph.root, "  ")])


def as_mermaid(graph: Graph) -> str:
    drawing = draw(graph)
    ids = {box.id: f"n{index}" for index, box in enumerate(drawing.boxes)}
    lines = ["flowchart TD"]
    for box in drawing.boxes:
        left, right = _SHAPES.get(box.kind, ("[", "]"))
        ends = box.id in (INPUT, OUTPUT)
        parts = [f"{box.title}: {box.contract}" if ends else box.title, *box.notes]
        lines.append(f'  {ids[box.id]}{left}"{"<br>".join(map(_escaped, parts))}"{right}')
    for arrow in drawing.arrows:
        label = f'|"{_escaped(arrow.label)}"|' if arrow.label else ""
        shaft = "-->" if arrow.kind == "data" else "-.->"
        lines.append(f"  {ids[arrow.source]} {shaft}{label} {ids[arrow.target]}")
    return "\n".join(lines)


_SHAPES = dict.fromkeys(map(str, CONSTRUCTS), ("[[", "]]")) | {
    "input": ("([", "])"),
    "output": ("([", "])"),
    "switch": ("{", "}"),
    "ask": ("[/", "/]"),
    "wait": ("[/", "/]"),
}


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,?/-]", lambda found: f"#{ord(found[0])};", text).replace("#58; ", ": ")


def _label(graph: Graph, key: str | None) -> str | None:
    return graph.contracts[key].label if key in graph.contracts else None


def _arm(block: Block) -> str:
    return block.label.strip('"')


def _block_lines(graph: Graph, block: Block, indent: str) -> Iterator[str]:
    for node in map(graph.nodes.__getitem__, block.nodes):
        line = f"{indent}{node.id}({', '.join(_named(graph, one) for one in node.inputs)})"
        if node.contract and (not node.blocks or construct_of(node).has_own_result):
            line += f" -> {_label(graph, node.contract)}"
        notes = [f"after {_named(graph, Source(name))}" for name in node.after]
        notes += _notes(graph, node)
        yield line + _bracketed(notes)
        if node.role is Role.AGENT:
            yield from _loop_lines(graph, node, indent + "  ")
            continue
        for inner in node.blocks:
            if inner.label:
                yield f"{indent}  {inner.label}:"
            yield from _block_lines(graph, inner, indent + ("    " if inner.label else "  "))
    yield f"{indent}gives {_named(graph, block.result)}"


def _loop_lines(graph: Graph, loop: Node, indent: str) -> Iterator[str]:
    yield f"{indent}model{_bracketed([*_notes(graph, model_of(graph, loop))])}"
    for tool in tools_of(graph, loop):
        head = indent + (tool.name if tool.name == OTHER_TOOLS else f"tool {tool.name}")
        nodes = [graph.nodes[name] for name in tool.block.nodes]
        if len(nodes) == 1 and (nodes[0].role or not nodes[0].blocks):
            notes = [*tool.guards, *_notes(graph, nodes[0]), *_never_undone(graph, tool)]
            yield head + _bracketed(notes)
            if nodes[0].role is Role.AGENT:
                yield from _loop_lines(graph, nodes[0], indent + "  ")
        else:
            yield head + _bracketed([*tool.guards])
            yield from _block_lines(graph, tool.block, indent + "  ")


def _never_undone(graph: Graph, tool: LoopTool) -> tuple[str, ...]:
    if tool.name == OTHER_TOOLS:
        return ("acts as a plain stage: at least once, never undone",)
    nodes = list(graph.within(tool.block))
    is_plain_stage = len(nodes) == 1 and nodes[0].kind is NodeKind.STAGE and is_plain(nodes[0])
    return ("at least once, never undone",) if is_plain_stage else ()


def _bracketed(notes: list[str]) -> str:
    return f"  [{'; '.join(notes)}]" if notes else ""


def _named(graph: Graph, source: Source) -> str:
    if source.node is None:
        return f"{source.literal:.40}"
    path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in source.path)
    holder, is_argument, _ = source.node.rpartition("$")
    if is_argument and holder in graph.nodes and construct_of(graph.nodes[holder]).has_own_result:
        return f"arguments{path}"  # of a call. With the callee's name it would read as a step's id
    return source.node.removeprefix("$").replace("$", ".") + path


def _notes(graph: Graph, node: Node) -> Iterator[str]:
    match node.kind:
        case NodeKind.ASK:
            yield f"asks {node.owner}: {' '.join((node.text or '').split())}"
        case NodeKind.WAIT:
            yield "waits for a signal"
        case _ if node.blocks:
            yield from filter(None, [construct_of(node).describe(node)])
        case NodeKind.STAGE:
            pass
        case other:
            yield other.value
    if node.kind in (NodeKind.ASK, NodeKind.WAIT) and node.timeout is not None:
        yield f"at most {node.timeout:g} s"
    if node.retry.attempts > 1:
        yield f"{node.retry.attempts} attempts"
    if node.breaker:
        yield f"breaker {node.breaker}"
    if node.compensation:
        yield "compensable"
    if node.irreversible:
        yield "irreversible"
    for fallback in map(graph.nodes.__getitem__, node.fallbacks):
        ways = {NodeKind.STAGE: f"use {fallback.stage}", NodeKind.ASK: f"ask {fallback.owner}"}
        yield f"or {ways.get(fallback.kind, fallback.kind)}"


def _gates(graph: Graph) -> Iterator[str]:
    if graph.labels:
        yield f"labels {', '.join(graph.labels)}"
    if graph.sequence:
        yield f"one at a time by {' and '.join(graph.sequence)}"
    if queue := graph.queue:
        fair = f", fair by {queue.fair_by}" if queue.fair_by else ""
        yield f"queue {queue.name} of {queue.concurrency:,}{fair}"
