"""`Choreography`: stages that subscribe to events, and know nothing of each other.

Each subscriber becomes a pipeline of its own, so that a delivery is an ordinary run.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

from podwall.base.errors import DefinitionError
from podwall.choreography.rules import MAX_HOPS, ChoreographySpec, Subscriber
from podwall.choreography.undo import CLOSING, undo_name
from podwall.core.graph import DEFAULT_OWNER, INPUT, Block, Graph, NodeKind, Source
from podwall.define.builder import Builder
from podwall.define.contracts import Contract
from podwall.define.envelopes import Envelopes, event_types
from podwall.define.functions import Function, Input
from podwall.define.naming import classes_in
from podwall.define.pipeline import Pipeline, program_of
from podwall.define.policies import check_name, count
from podwall.define.program import Program
from podwall.define.queues import check_memory
from podwall.define.refs import Ref
from podwall.define.schedule import Schedule
from podwall.define.stage import Stage, stage_of

Handler = Stage[Any, Any] | Pipeline[Any, Any]


@dataclass(frozen=True)
class Subscription:
    """A subscriber, the pipeline that a delivery runs, and its events' contracts by name."""

    subscriber: Subscriber
    program: Program
    takes: dict[str, Contract]


class Choreography:
    """Stages that subscribe to events. Give it to `Runtime(serve=[...])`, and `publish` an event.

    Each subscriber takes the events of its parameter's contract, and publishes its result: one
    event, a list of them, or None. Each delivery is a run of its own. Deliveries run concurrently,
    in no order but that an effect follows its cause.

    Args:
        name: The ledger keeps one choreography for each name. The worker that started last decides
            who subscribes.
        stages: The subscribers: stages or pipelines with one input. If one fails, its event is a
            dead letter, and nothing that came before is undone.
        saga: Subscribers whose dead letter closes its correlation, and has every completed delivery
            in that compensated. They need not be in `stages` too. Default: none.
        owner: Who is paged for a dead letter. Default: "operator".
        max_hops: An event that has passed through this many subscribers is a dead letter for the
            next, which ends a cycle. Default: 25.
    """

    def __init__(
        self,
        name: str,
        *,
        stages: Iterable[Handler] = (),
        saga: Iterable[Handler] = (),
        owner: str = DEFAULT_OWNER,
        max_hops: int = MAX_HOPS,
    ) -> None:
        self.name, self.owner = check_name(name, "A choreography"), check_name(owner, "An owner")
        self._contracts: dict[str, Contract] = {}  # of every event that it takes or gives
        saga, handlers = list(saga), dict[str, Handler]()
        for handler in (*stages, *saga):
            if not isinstance(handler, Stage | Pipeline):
                raise DefinitionError(
                    f"Choreography '{name}' takes stages and pipelines, not {handler!r:.60}."
                )
            # `saga` may name a stage without the fallbacks that it has in `stages`.
            if _code_of(handlers.setdefault(handler.name, handler)) != _code_of(handler):
                raise DefinitionError(
                    f"Choreography '{name}' has two subscribers named '{handler.name}'. "
                    "Rename one, or give it name=."
                )
        in_saga = {handler.name for handler in saga}
        self._subscriptions = [self._subscribe(m, m.name in in_saga) for m in handlers.values()]
        subscribers = tuple(each.subscriber for each in self._subscriptions)
        self._spec = ChoreographySpec(name, owner, subscribers, count(max_hops, "max_hops="))
        self._programs = [each.program for each in self._subscriptions]
        if saga:
            self._programs.append(self._undo_program())

    def __repr__(self) -> str:
        return f"<choreography '{self.name}'>"

    def _subscribe(self, handler: Handler, in_saga: bool) -> Subscription:
        who = f"In choreography '{self.name}', '{handler.name}'"
        code = _code_of(handler)
        if not code.inputs or any(wanted.required for wanted in code.inputs[1:]):
            raise DefinitionError(
                f"{who} has {len(code.inputs)} inputs, but a subscriber has exactly one: its event."
            )
        wanted, result = code.inputs[0].contract, code.output.annotation
        takes = self._named(event_types(wanted.annotation, f"{who} takes", lists=False))
        gives = self._named(event_types(result, f"{who} gives", lists=True))
        if not takes:
            raise DefinitionError(f"{who} takes None, which is never published.")
        given = Envelopes(wanted.annotation, [*takes.values()]) if len(takes) > 1 else wanted
        output = Envelopes(result, [*gives.values()])
        name = check_name(f"{self.name}.{handler.name}", "A subscriber")
        has_owner = isinstance(handler, Pipeline) and handler.owner != DEFAULT_OWNER
        owner = handler.owner if has_owner else self.owner  # type: ignore[union-attr]
        reads = {
            identity.name: (1 if identity.upgrade else identity.version, identity.version)
            for contract in takes.values()
            for identity, _ in classes_in(contract.annotation)
        }
        subscriber = Subscriber(name, owner, (*takes,), (*gives,), reads, in_saga)
        return Subscription(subscriber, _program(subscriber, handler, given, output), takes)

    def _named(self, contracts: list[Contract]) -> dict[str, Contract]:
        for contract in contracts:
            first = self._contracts.setdefault(contract.name, contract)
            if first.annotation != contract.annotation:
                raise DefinitionError(
                    f"Choreography '{self.name}' has two types with the contract name "
                    f"'{contract.name}': {first.annotation!r} and {contract.annotation!r}. "
                    "Events go by that name: rename one, or give it @contract(name)."
                )
        return {contract.name: contract for contract in contracts}

    def _undo_program(self) -> Program:
        """A program that only carries the compensations. Each undo run builds its own graph."""
        functions = {
            undo_name(program.outline.name, name): function
            for program in self._programs
            for name, function in program.functions.items()
        }
        # Its input is podwall's own, and must not be checked or registered as a user's contract.
        closing = Contract.of(dict[str, Any])
        root = Block((), Source(INPUT), argument=INPUT)
        name, key = self._spec.undo_pipeline, CLOSING
        graph = Graph(name, self.owner, root, {}, input=key, output=key)
        return Program(graph, functions, {key: closing}, (Input("closing", closing),), closing)


def programs_of(served: object) -> list[Program]:
    """What a worker runs, to serve a pipeline, a choreography or a schedule."""
    if isinstance(served, Schedule):
        return [served._program]
    return served._programs if isinstance(served, Choreography) else [program_of(served)]


def choreographies_in(served: Iterable[object]) -> list[Choreography]:
    """Refuses two with one name, since in the ledger the second would replace the first."""
    found: dict[str, Choreography] = {}
    for each in served:
        if isinstance(each, Choreography) and found.setdefault(each.name, each) is not each:
            raise DefinitionError(
                f"Two choreographies are named '{each.name}'. Rename one, or serve only one."
            )
    return [*found.values()]


def _code_of(handler: Handler) -> Function | Program:
    return handler._function if isinstance(handler, Stage) else handler._program


def _program(
    subscriber: Subscriber, handler: Handler, given: Contract, output: Contract
) -> Program:
    steps: list[Callable[[Ref[Any]], Ref[Any]]]
    if isinstance(handler, Stage):
        steps = [_with_contracts(handler, given, output)]
    else:
        own = handler._program
        receive = _passthrough("podwall.receive", given, own.inputs[0].contract)
        steps = [receive, handler, _passthrough("podwall.publish", own.output, output)]

    def body(ref: Ref[Any]) -> Ref[Any]:
        for step in steps:
            ref = step(ref)
        return ref

    builder, name = Builder(), subscriber.pipeline
    with builder.building():
        root, _ = builder.block(body, name, arguments=[(INPUT, given.annotation, "the event")])
    keys = {"input": builder.contract_key(given), "output": builder.contract_key(output)}
    graph = Graph(name, subscriber.owner, root, builder.nodes, {}, keys["input"], keys["output"])
    if isinstance(handler, Pipeline):
        wired, event = handler._program.outline, ("data",) if isinstance(given, Envelopes) else ()
        labels = {label: event + path for label, path in wired.labels.items()}
        graph = replace(graph, labels=labels, queue=wired.queue, sequence=wired.sequence)
        check_memory(graph)
    return Program(graph, builder.functions, builder.contracts, (Input("event", given),), output)


def _with_contracts(stage: Stage[Any, Any], given: Contract, output: Contract) -> Stage[Any, Any]:
    """The stage and its fallbacks, reading and writing envelopes."""

    def changed(code: Function | Contract) -> Function | Contract:
        if isinstance(code, Contract):
            return output
        first, *others = code.inputs
        if isinstance(given, Envelopes):
            first = replace(first, contract=given)
        return replace(code, inputs=(first, *others), output=output)

    adapted = copy(stage)
    adapted._alternatives = tuple(
        (node, code if node.kind is NodeKind.SKIP else changed(code))
        for node, code in stage._alternatives
    )
    return adapted


async def _identity(value: object) -> object:
    return value


def _passthrough(name: str, given: Contract, output: Contract) -> Stage[Any, Any]:
    return stage_of(Function(name, _identity, (Input("value", given),), output), {})
