"""`Queue`, and the options of a pipeline that say in which order its runs go."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, replace
from typing import Any

from podwall.base.errors import DefinitionError, InputError
from podwall.core import labels as rules
from podwall.core.graph import Graph, Path, QueueSpec
from podwall.core.limits import LABELS
from podwall.define.compatibility import options_of
from podwall.define.contracts import Contract
from podwall.define.functions import Input
from podwall.define.naming import describe
from podwall.define.policies import check_name, count
from podwall.define.refs import Recorder

Labels = Callable[[Any], Mapping[str, object]]


@dataclass(frozen=True)
class Queue:
    """A bound on how many runs are active at once, over all workers. The others are `queued`.

    A run that waits or is stuck gives up its place, and gets the next free one when it wakes.

    Args:
        name: All pipelines and workers on a ledger that use this name share one queue. The settings
            of the worker that came last hold.
        concurrency: How many runs may be active.
        fair_by: The name of a label. Among runs of equal priority, its values take turns. Default:
            runs go in the order of their starts.
        max_depth: With this many runs queued, a start raises `ConflictError`. Default: 100,000.
    """

    name: str
    _: KW_ONLY
    concurrency: int
    fair_by: str | None = None
    max_depth: int = 100_000

    def __post_init__(self) -> None:
        check_name(self.name, "A queue")
        for option in ("concurrency", "max_depth"):
            if count(getattr(self, option), f"Queue({option}=)") >= 2**63:
                raise DefinitionError(f"Queue({option}=) is too large.")


@dataclass(frozen=True)
class Ordering:
    """These options of `pipeline`, as they were given."""

    labels: Labels | None = None
    queue: Queue | None = None
    one_at_a_time: str | Sequence[str] = ()

    def applied_to(self, graph: Graph, inputs: tuple[Input, ...]) -> Graph:
        who, queue, given = f"Pipeline '{graph.name}'", self.queue, self.one_at_a_time
        if not isinstance(queue, Queue | None):
            raise DefinitionError(f"{who}: queue= takes a Queue, not {queue!r:.60}.")
        paths = {} if self.labels is None else _paths(who, self.labels, inputs)
        sequence = tuple(given) if isinstance(given, list | tuple) else (given,)
        fair_by = [queue.fair_by] if queue and queue.fair_by is not None else []
        for option, names in (("one_at_a_time=", sequence), ("fair_by=", fair_by)):
            for name in names:
                if not isinstance(name, str) or name not in paths:
                    raise DefinitionError(
                        f"{who}: {option} names {name!r:.80}, which is not in its labels=. "
                        f"Its labels: {', '.join(paths) or 'none'}."
                    )
        spec = QueueSpec(**asdict(queue)) if queue else None
        return replace(
            graph, labels=paths, queue=spec, sequence=tuple(sorted(map(str, {*sequence})))
        )


def _paths(who: str, labels: Labels, inputs: tuple[Input, ...]) -> dict[str, Path]:
    example = 'such as lambda order: {"customer": order.customer}'
    if len(inputs) != 1:
        raise DefinitionError(f"{who} has {len(inputs)} inputs, but labels= needs exactly one.")
    recorder = Recorder(inputs[0].contract.annotation, "labels=")
    fields = labels(recorder) if callable(labels) else None
    if not isinstance(fields, Mapping):
        raise DefinitionError(f"{who}: labels= takes a function that gives a dict, {example}.")
    if len(fields) > LABELS:
        raise DefinitionError(f"{who} has {len(fields)} labels, past the limit of {LABELS}.")
    paths = {}
    for name, field in fields.items():
        try:
            rules.check_name(name)
        except InputError as error:
            raise DefinitionError(f"{who}: {error}") from None
        if not isinstance(field, Recorder):
            raise DefinitionError(
                f"{who}: the label '{name}' must be a field of the input, {example}."
            )
        if field._is_excluded:
            raise DefinitionError(
                f"{who}: the label '{name}' is a field with exclude=True. That is not stored, so "
                "no run would get the label."
            )
        schema = Contract.of(field._annotation).spec.schema
        if any(one.get("type") in ("object", "array") for one in options_of(schema, schema)):
            raise DefinitionError(
                f"{who}: the label '{name}' is a {describe(field._annotation)}, but a label is a "
                "scalar field, such as text or a number."
            )
        paths[name] = field._path
    return paths


def check_memory(graph: Graph) -> None:
    """Not at definition, since the pipeline may be meant as part of one that has the sequence."""
    for node in () if graph.sequence else graph.nodes.values():
        if node.remember:
            raise DefinitionError(
                f"Agent loop '{node.function}' remembers, but pipeline '{graph.name}' does not say "
                "which runs are one conversation. Give it labels= and one_at_a_time=."
            )
