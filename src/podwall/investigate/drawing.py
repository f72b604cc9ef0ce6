"""A graph as boxes and arrows, as text and as Mermaid. It needs none of the user's code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from podwall.core.constructs import CONSTRUCTS, construct_of
from podwall.core.graph import INPUT, Block, Graph, Node, NodeKind, Source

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


def draw(graph: Graph) -> Drawing:
    """Fallbacks are notes on their stage. Most constructs' values come from their blocks."""
    drawing = Drawing([Box(INPUT, "input", "input", _label(graph, graph.input))], [])
    producers: dict[str | None, list[str]] = {INPUT: [INPUT], None: []}

    def add(block: Block, parent: Node | None) -> None:
        for node in map(graph.nodes.__getitem__, block.nodes):
            inside = (parent.id, block.label) if parent else (None, None)
            contract, notes = _label(graph, node.contract), tuple(_notes(graph, node))
            drawing.boxes.append(Box(node.id, node.stage, node.kind, contract, notes, *inside))
            if parent and not set(node.needs()) & set(block.nodes):
                drawing.arrows.append(Arrow(parent.id, node.id, "opens", _arm(block)))
            needs = [(s.node, "data") for s in node.inputs] + [(n, "order") for n in node.after]
            for name, kind in needs:
                drawing.arrows.extend(
                    Arrow(producer, node.id, kind) for producer in producers[name]
                )
            results = []
            for inner in node.blocks:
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
    head = f"{graph.name}(input: {taken}) -> {given}  [owner {graph.owner}]"
    return "\n".join([head, *_block_lines(graph, graph.root, "  ")])


def as_mermaid(graph: Graph) -> str:
    drawing = draw(graph)
    ids = {box.id: f"n{index}" for index, box in enumerate(drawing.boxes)}
    lines = ["flowchart TD"]
    for box in drawing.boxes:
        left, right = _SHAPES.get(box.kind, ("[", "]"))
        ends = box.id in (INPUT, OUTPUT)
        parts = [f"{box.title}: {box.contract}"] if ends else [box.title, *box.notes]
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
        yield line + (f"  [{'; '.join(notes)}]" if notes else "")
        for inner in node.blocks:
            if inner.label:
                yield f"{indent}  {inner.label}:"
            yield from _block_lines(graph, inner, indent + ("    " if inner.label else "  "))
    yield f"{indent}gives {_named(graph, block.result)}"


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
