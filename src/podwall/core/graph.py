"""A pipeline as plain data: nodes, grouped in blocks, that name where their inputs come from."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar

Path = tuple[str | int, ...]

DEFAULT_OWNER = "operator"
DEFAULT_TIMEOUT = 300.0
INPUT = "$input"
OTHERWISE = "otherwise"


class NodeKind(StrEnum):
    STAGE = "stage"
    SWITCH = "switch"
    EACH = "each"
    REPEAT = "repeat"
    RECOVER = "recover"
    ASK = "ask"
    WAIT = "wait"
    CACHED = "cached"
    SKIP = "skip"
    POD = "pod"
    ORCHESTRATOR = "orchestrator"


class Role(StrEnum):
    """The part that a node has in an agent loop. A stage that is given as a tool has none."""

    AGENT = "agent"  # the loop itself, which is an orchestrator
    PROMPT = "prompt"
    LISTING = "listing"  # the tools that the model is offered
    REQUEST = "request"  # to the model
    CHECK = "check"  # whether a tool call, or the model's output, is refused or needs approval
    APPROVAL = "approval"
    TOOL = "tool"  # one of the agent's own tools
    OPERATION = "operation"  # whatever else pydantic-ai wants recorded


@dataclass(frozen=True, slots=True)
class Source:
    """Part of a node's result or of a block's argument, or else a constant as JSON text."""

    node: str | None = None
    path: Path = ()
    literal: str | None = None


@dataclass(frozen=True, slots=True)
class Backoff:
    attempts: int = 1
    delay: float = 0.0
    factor: float = 2.0
    max_delay: float = 60.0


@dataclass(frozen=True, slots=True)
class Block:
    """Nodes that are opened together: the whole pipeline, an arm, an item or a callee."""

    nodes: tuple[str, ...]
    result: Source
    label: str = ""
    argument: str | None = None
    arity: int = 0  # of an orchestrator's callee: how many items its argument has


@dataclass(frozen=True, slots=True)
class Terms:
    """A pod's exit contract, as far as it is data."""

    members: tuple[str, ...]
    checkpoint: str
    tokens: int | None
    seconds: float
    rounds: int
    majority: bool = False
    rules: dict[str, str] = field(default_factory=dict, hash=False)  # free text, from YAML
    dollars: str | None = None


@dataclass(frozen=True, slots=True)
class Cap:
    """The `tokens` and `dollars` of a pipeline that was inlined. They hold for each use of it."""

    pipeline: str
    use: str  # the prefix of its nodes' ids
    tokens: int | None
    depth: int  # how many loops are around the node within the inlined pipeline
    dollars: str | None = None


@dataclass(frozen=True, slots=True)
class Node:
    """One place in a graph, as the ledger stores it. Every kind of node has this one shape.

    All kinds use the fields up to `contract`, and `role`. Of the rest, each uses only these:

        stage         timeout, retry, compensation, irreversible, breaker, fallbacks, caps
        pod           pod, owner, timeout, caps
        ask, wait     owner, text, timeout, default
        loop's check  text: as JSON, what guards each tool
        cached, skip  max_age, default
        constructs    blocks, bound, keep_last: see `constructs`
    """

    # A field from a newer podwall changes what the node means, so it must not be passed over.
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid"}

    id: str  # unique in its graph
    stage: str  # the name that people see; two uses of one stage share it
    kind: NodeKind = NodeKind.STAGE
    function: str | None = None  # the name by which a worker finds the code
    inputs: tuple[Source, ...] = ()
    after: tuple[str, ...] = ()
    contract: str | None = None  # a key of Graph.contracts
    blocks: tuple[Block, ...] = ()
    timeout: float | None = DEFAULT_TIMEOUT
    retry: Backoff = Backoff()
    compensation: Backoff | None = None  # set exactly when the stage is compensable
    irreversible: bool = False
    breaker: str | None = None
    fallbacks: tuple[str, ...] = ()  # nodes of no block, which run on this node's inputs
    bound: int = 0  # an each's concurrency, a repeat's or an orchestrator's at_most
    keep_last: bool = False  # repeat(on_limit="last")
    owner: str | None = None  # who is asked, or paged by a pod
    text: str | None = None  # the question, or the signal's name
    default: str | None = None  # JSON text, the value of a wait that times out or of a skip
    max_age: float | None = None
    pod: Terms | None = None
    caps: tuple[Cap, ...] = ()
    role: Role | None = None
    remember: int = 0  # of an agent loop: how many earlier runs of its sequence it begins with

    def block(self, label: str) -> Block:
        return next(block for block in self.blocks if block.label == label)

    def needs(self) -> Iterator[str]:
        """The nodes and arguments that must have ended before this node begins."""
        yield from (source.node for source in self.inputs if source.node is not None)
        yield from self.after


@dataclass(frozen=True, slots=True)
class ContractSpec:
    """A contract as far as it can be known without the user's code."""

    label: str  # such as "list[Score@v2]"
    schema: dict[str, Any]
    versions: dict[str, int] = field(default_factory=dict)  # of its types that are past version 1
    # The schema as a form needs it, if a person may type such a value and that differs.
    form: dict[str, Any] | None = field(default=None, compare=False)


@dataclass(frozen=True, slots=True)
class QueueSpec:
    name: str
    concurrency: int
    max_depth: int
    fair_by: str | None = None  # a label's name


@dataclass(frozen=True, slots=True)
class Graph:
    name: str
    owner: str
    root: Block
    nodes: dict[str, Node]
    contracts: dict[str, ContractSpec] = field(default_factory=dict)
    input: str | None = None  # keys of `contracts`
    output: str | None = None
    dollars: str | None = None
    tokens: int | None = None
    rules: int = 1  # the oldest version of the rules that knows all its nodes
    labels: dict[str, Path] = field(default_factory=dict)  # each one's place in the input
    queue: QueueSpec | None = None
    sequence: tuple[str, ...] = ()  # runs that agree on these labels go one at a time

    @property
    def is_gated(self) -> bool:
        """Whether its runs must be admitted before they start."""
        return bool(self.queue or self.sequence)

    def node_of(self, step: str) -> Node:
        """The node behind a step's id, which adds an index for each loop around it."""
        return self.nodes[step.partition("[")[0]]

    def has_dollar_cap(self) -> bool:
        inner = (cap for node in self.nodes.values() for cap in (node.pod, *node.caps) if cap)
        return self.dollars is not None or any(cap.dollars for cap in inner)

    def inside(self, construct: Node) -> Iterator[Node]:
        """Every node in any of its blocks, at any depth."""
        for block in construct.blocks:
            yield from self.within(block)

    def within(self, block: Block) -> Iterator[Node]:
        """Every node of a block at any depth, with fallbacks, in the order written."""
        for node in map(self.nodes.__getitem__, block.nodes):
            yield node
            yield from map(self.nodes.__getitem__, node.fallbacks)
            yield from self.inside(node)
