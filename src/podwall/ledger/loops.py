"""How an agent loop's steps are told apart in the record, for everything that reads one.

The key of each of its calls is a place and a kind, as in "3.0/check". The place "3" is the fourth
request and its reply, and "3.0" the first tool call in that reply. "3.0+1" is a second try at it.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from podwall.core import events
from podwall.core.graph import Block, Graph, Node, Role
from podwall.core.subcalls import NEEDS_APPROVAL, CallMade
from podwall.core.values import Failure
from podwall.ledger import history
from podwall.ledger.sql import Tx

# The steps that only keep a loop's record whole. People read of them when they fail.
BOOKKEEPING = frozenset({Role.PROMPT, Role.LISTING, Role.CHECK, Role.OPERATION})
ASKED_FOR_APPROVAL = "asked_for_approval"  # an attempt's outcome, in place of a failure
_KEY = re.compile(r"((\d+).*?)(\+\d+)?/(\w+)", re.DOTALL)


class Key(NamedTuple):
    reply: int  # from 0
    place: str
    again: str  # "+1" for a second try, and "" for the first
    kind: str

    @property
    def is_of_tool_call(self) -> bool:
        return self.kind in ("check", "approval", "tool")


def role_of(graph: Graph, callee: Block) -> Role:
    """The part that a callee of a loop has. Stages, pipelines and other loops are tools."""
    role = graph.nodes[callee.nodes[0]].role if callee.nodes else None
    return Role.TOOL if role in (None, Role.AGENT) else role


def key_of(graph: Graph, loop: Node, callee: str, key: str | None) -> Key | None:
    """None for a call that is no part of a conversation."""
    found = _KEY.fullmatch(key or "")
    if found is None or role_of(graph, loop.block(callee)) is Role.OPERATION:
        return None
    return Key(int(found[2]), found[1], found[3] or "", found[4])


def asks_for_approval(failure: Failure | None) -> bool:
    """Such a failure is a tool's way to ask. Nothing is broken."""
    return failure is not None and failure.message == NEEDS_APPROVAL


class StageNames:
    """The stage of each step, for a reader that takes some of a run's events and folds none.

    One node stands for many of an agent's own tools, and only the `call_made` says which.
    """

    def __init__(self, tx: Tx, run_id: str, graph: Graph) -> None:
        self._tx, self._run_id, self._graph = tx, run_id, graph
        self._tools: dict[str, str] = {}  # by step
        self._earlier: Iterator[events.Entry] | None = None

    def of(self, entry: events.Entry) -> str | None:
        """Give it the entries in their order, and leave none out."""
        if self._earlier is None:
            self._earlier = history.backwards(self._tx, self._run_id, entry.seq - 1)
        self._note(entry.event)
        step = getattr(entry.event, "step", None)
        if not step:
            return None
        node = self._graph.node_of(step)
        if node.role is not Role.TOOL:
            return node.stage
        while step not in self._tools and (earlier := next(self._earlier, None)):
            self._note(earlier.event)
        return self._tools.get(step, node.stage)

    def _note(self, event: events.Event) -> None:
        if isinstance(event, CallMade) and event.tool is not None:
            loop = self._graph.node_of(event.step)
            for node in loop.block(event.callee).nodes[:1]:
                step = f"{node}{event.step.removeprefix(loop.id)}[{event.index}]"
                self._tools[step] = event.tool
