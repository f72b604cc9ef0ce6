"""The graph that is under construction while a pipeline function runs."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from podwall.base.errors import ContractError, DefinitionError
from podwall.core.graph import Block, Node, Source
from podwall.core.limits import GRAPH_NODES
from podwall.define.ambiguity import ambiguous_pairs
from podwall.define.annotations import fits
from podwall.define.contracts import Contract
from podwall.define.envelopes import Envelopes
from podwall.define.functions import Function, Input, positional_count, users_line
from podwall.define.naming import describe
from podwall.define.refs import Ref, as_ref
from podwall.define.wiring import CALLER

_current: ContextVar["Builder"] = ContextVar("podwall_builder")


@dataclass(eq=False)
class _OpenBlock:
    parent: "_OpenBlock | None"
    construct: str | None  # the id of the node that holds it
    nodes: list[str] = field(default_factory=list)


class Builder:
    """Collects the nodes, functions and contracts of one pipeline."""

    def __init__(self) -> None:
        self.nodes: dict[str, Node] = {}
        self.functions: dict[str, Function] = {}
        self.contracts: dict[str, Contract] = {}
        self._keys: dict[Contract, str] = {}
        self._ids: set[str] = set()
        self._reuses: Counter[str] = Counter()
        self._open: list[_OpenBlock] = []

    @staticmethod
    def current(who: str) -> "Builder":
        builder = _current.get(None)
        if builder is None:
            fix = "To call a stage as a plain function, use its .fn."
            if CALLER.get(None) is not None:  # where .fn would run again at every replay
                fix = (
                    "In an orchestrator, list it in uses= and await its .call(...). "
                    "Put an ask, a wait_for or a loop in a pipeline, and call that."
                )
            raise DefinitionError(
                f"{users_line()}: {who} is used outside a @pipeline function. {fix}"
            )
        return builder

    @contextmanager
    def building(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def new_id(self, name: str) -> str:
        """Reserve a node id: `name` at first, then `name#2`, `name#3` and so on."""
        unique = name
        while unique in self._ids:  # an inlined pipeline's names may have a number already
            self._reuses[name] += 1
            unique = f"{name}#{self._reuses[name] + 1}"
        self._ids.add(unique)
        return unique

    def store(self, node: Node) -> None:
        """Put a node into the graph but into no block, as a fallback needs."""
        if len(self.nodes) >= GRAPH_NODES:
            raise DefinitionError(
                f"'{node.stage}' is past the limit of {GRAPH_NODES:,} nodes in a graph. "
                "Use each or repeat in place of a Python loop."
            )
        self.nodes[node.id] = node

    def add(self, node: Node, annotation: Any) -> Ref[Any]:
        """Put a node into the block that is open."""
        self.store(node)
        self._open[-1].nodes.append(node.id)
        return self.ref(Source(node.id), annotation, f"{node.kind} '{node.stage}'")

    def ref(self, source: Source, annotation: Any, producer: str) -> Ref[Any]:
        return Ref(source, annotation, producer, self._open[-1])

    def register(self, function: Function) -> str:
        if self.functions.setdefault(function.name, function) != function:
            raise DefinitionError(
                f"{users_line()}: two different functions in this graph are named "
                f"'{function.name}'. Workers find code by its name: rename one, or give it name=."
            )
        return function.name

    def contract_key(self, contract: Contract) -> str:
        """The key has no versions in it, so that newer code finds the contracts of older runs."""
        if contract not in self._keys:
            key, number = contract.name, 1
            while key in self.contracts:
                number += 1
                key = f"{contract.name}#{number}"
            self._keys[contract], self.contracts[key] = key, contract
        return self._keys[contract]

    def block(
        self,
        body: Callable[..., object],
        who: str,
        construct: str | None = None,
        label: str = "",
        arguments: Sequence[tuple[str, Any, str]] = (),
    ) -> tuple[Block, Ref[Any]]:
        """Run `body` to fill a new block, and return the block and the Ref of its result.

        `body` gets one Ref for each of `arguments`: its id, its annotation, and a phrase that says
        where it comes from. `construct` is the id of the node that will hold the block.
        """
        _check_body(body, who, len(arguments))
        opened = _OpenBlock(self._open[-1] if self._open else None, construct)
        self._open.append(opened)
        try:
            refs = [self.ref(Source(name), hint, producer) for name, hint, producer in arguments]
            returned = body(*refs)
            result = Ref.of(None) if returned is None else as_ref(returned, f"the result of {who}")
            source = self.source(result, who)
        finally:
            self._open.pop()
        argument = arguments[0][0] if arguments else None
        return Block(tuple(opened.nodes), source, label, argument), result

    def source(self, given: object, consumer: str) -> Source:
        """Where a Ref's value comes from. A Ref from a block that has closed is refused."""
        ref = as_ref(given, consumer)
        if ref._block is not None and ref._block not in self._open:
            raise DefinitionError(
                f"{users_line()}: {consumer} is given {ref!r}, which was made inside an arm, a "
                "body or another pipeline, and may never exist. "
                "A Ref leaves those only as their result."
            )
        if ref._source.literal is not None:  # the graph must say which versions wrote it
            self.contract_key(Contract.of(ref._annotation))
        return ref._source

    def order(self, refs: Sequence[object], consumer: str) -> tuple[str, ...]:
        """The nodes that `.after(*refs)` waits for. For a Ref from an arm, its construct."""
        names = []
        for ref in (as_ref(given, f"{consumer}.after") for given in refs):
            name, block = ref._source.node, ref._block
            while isinstance(block, _OpenBlock) and block not in self._open:
                name, block = block.construct, block.parent
            if block is not ref._block and (block is None or name not in self.nodes):
                self.source(ref, consumer)
            if name is not None:
                names.append(name)
        return tuple(names)

    def wire(
        self, inputs: Sequence[Input], given: Sequence[object], consumer: str
    ) -> tuple[Source, ...]:
        """Check the number and the types of a call's Refs, and return their sources."""
        if not sum(wanted.required for wanted in inputs) <= len(given) <= len(inputs):
            wanted = ", ".join(f"{each.name}: {each.contract.name}" for each in inputs)
            got = "; ".join(f"{ref!r:.100}" for ref in given) or "nothing"
            raise DefinitionError(
                f"{users_line()}: {consumer} takes ({wanted}), but is given {got}."
            )
        for one, ref in zip(inputs, given, strict=False):
            check_fit(as_ref(ref, consumer), one.contract, f"'{one.name}' of {consumer}")
        return tuple(self.source(ref, consumer) for ref in given)


def _check_body(body: Callable[..., object], who: str, arguments: int) -> None:
    if isinstance(body, Ref):
        raise DefinitionError(
            f"{users_line()}: {who} is {body!r}, which is in the graph already and would run "
            f"whatever happens. Put `lambda{' ref' * arguments}:` before it."
        )
    if not callable(body):
        raise DefinitionError(f"{users_line()}: {who} is {body!r:.60}, but must be a function.")
    least, most = positional_count(body)
    if not least <= arguments <= most:
        raise DefinitionError(f"{users_line()}: {who} must take {arguments} argument(s).")


def check_fit(ref: Ref[Any], wanted: Contract, place: str) -> None:
    """Refuse a Ref that `wanted` cannot take. A constant is checked by value, others by type."""
    literal = ref._source.literal
    reason = ""
    if literal is not None and not ref._source.path:
        try:
            value = Contract.of(ref._annotation).parse(literal)
            wanted.seal(value, require=False)
        except ContractError as error:
            reason = f" ({error})"
        else:
            return
    elif fits(ref._annotation, wanted.annotation):
        check_distinct(ref, wanted, place)
        return
    raise DefinitionError(
        f"{users_line()}: {place} takes {wanted.name}, but {ref._producer} gives "
        f"{describe(ref._annotation)}{reason}."
    )


def check_distinct(ref: Ref[Any], wanted: Contract, place: str) -> None:
    """Refuse a Ref whose JSON could be read as the wrong member of `wanted`'s union."""
    if isinstance(wanted, Envelopes):  # an event carries its contract's name
        return
    for one, other in ambiguous_pairs(ref._annotation, wanted.annotation):
        fix = "Give each a field that tells them apart, such as kind: Literal['a'] = 'a'."
        if one is str:
            fix = f"Take str without {describe(other)}."
        raise DefinitionError(
            f"{users_line()}: {place} takes {wanted.name}, but in JSON the {describe(one)} from "
            f"{ref._producer} would pass for {describe(other)}. {fix}"
        )
