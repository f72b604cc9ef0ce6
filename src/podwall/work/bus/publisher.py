"""A worker's side of the bus: subscribing its choreographies, publishing, and receiving."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from podwall.base.errors import ContractError, InputError
from podwall.choreography import rules as rules
from podwall.choreography.rules import ChoreographySpec, Message
from podwall.define.choreography import Choreography
from podwall.define.contracts import Contract
from podwall.define.envelopes import event_types
from podwall.define.naming import identity_of
from podwall.ledger import graphs
from podwall.ledger.bus.routing import Bus, Reading
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.sql import Tx
from podwall.work.bus import cloudevents
from podwall.work.bus.cloudevents import BrokerMessage, Decoded
from podwall.work.runs.starts import check_id, new_id
from podwall.work.tracing import current_trace
from podwall.work.worker_context import WorkerContext

T = TypeVar("T")


class Publisher:
    def __init__(self, worker: WorkerContext, *, has_broker: bool | None) -> None:
        """`has_broker` is None if this worker has no broker setting, not even "local"."""
        self._worker, self._has_broker = worker, has_broker
        self.received = 0

    async def subscribe(self, *choreographies: Choreography, whole: bool = True) -> list[str]:
        """Store the subscriptions, and return the names of the choreographies with a broker.

        They share one commit, so that an event which was waiting for a subscriber reaches them all.
        A process that only publishes may know just some subscribers. It passes `whole=False`, which
        adds subscribers and never removes any.
        """
        known: list[StoredGraph] = []
        specs: list[ChoreographySpec] = []
        for choreography in choreographies:
            own = [StoredGraph(each.program.graph) for each in choreography._subscriptions]
            pairs = zip(choreography._spec.subscribers, own, strict=True)
            subscribers = tuple(replace(each, graph=stored.digest) for each, stored in pairs)
            specs.append(replace(choreography._spec, subscribers=subscribers))
            known += own

        def put_graphs(tx: Tx) -> None:
            for stored in known:
                graphs.put(tx, stored)

        def write(bus: Bus, _: Tx) -> list[str]:
            with_broker = []
            for spec in specs:
                if bus.subscribe(spec, whole=whole, has_broker=self._has_broker):
                    with_broker.append(spec.name)
            bus.deliver_early(spec.name for spec in specs)
            return with_broker

        await self._worker.ledger.write(put_graphs)
        return await self._write(write)

    async def publish(
        self, value: object, event_id: str | None, correlation: str | None, annotation: Any
    ) -> tuple[str, bool]:
        """The event's id, and whether it is new."""
        contract = _contract_of(value, annotation)
        try:
            raw, digest = contract.seal(value, coerce=True)
        except ContractError as error:
            raise type(error)(f"The event is no valid {contract.name}: {error}.") from None
        own = new_id() if event_id is None else check_id(event_id, "An event's id")
        group = own if correlation is None else check_id(correlation, "A correlation's id")
        carrier = current_trace()
        traceparent = carrier.get("traceparent") or rules.new_traceparent(group, own)
        message = Message(
            id=own,
            correlation=group,
            contract=contract.name,
            digest=digest,
            source=rules.source_of(None),
            at=0.0,  # set in the commit
            traceparent=traceparent,
            tracestate=carrier.get("tracestate"),
            versions=contract.versions,
            outbound=bool(self._has_broker),
        )
        return own, await self._write(lambda bus, tx: bus.publish(replace(message, at=tx.now), raw))

    async def receive(
        self, choreography: Choreography, contract: str, received: BrokerMessage
    ) -> None:
        decoded = cloudevents.decode(received, contract)
        # Leave a version that this code does not know to the ledger, which may have a newer
        # subscriber.
        readings = {
            each.subscriber.pipeline: decoded.error or _reading(decoded, each.takes[contract])
            for each in choreography._subscriptions
            if contract in each.takes
            and not rules.unknown_version(decoded.message, each.subscriber)
        }

        def write(bus: Bus, tx: Tx) -> None:
            message = replace(decoded.message, at=tx.now)
            bus.receive(message, decoded.raw, choreography.name, readings)

        await self._write(write, retry_forever=True)
        self.received += 1

    async def _write(self, write: Callable[[Bus, Tx], T], *, retry_forever: bool = False) -> T:
        ledger, by = self._worker.ledger, self._worker.author()
        return await ledger.write(
            lambda tx: write(Bus(tx, ledger.journal, by), tx), retry_forever=retry_forever
        )


def _reading(decoded: Decoded, contract: Contract) -> Reading | str:
    raw, versions = decoded.raw, decoded.message.versions
    try:
        is_current = versions == contract.versions
        value = contract.parse(raw) if is_current else contract.read(raw, versions)
        return Reading(contract.seal(value, require=False).raw, contract.versions)
    except ContractError as error:
        return f"It is no valid {contract.label}: {error}."


def _contract_of(value: object, annotation: Any) -> Contract:
    if annotation is None and identity_of(type(value)) is None:
        raise InputError(
            f"{value!r:.60} does not say which event it is. Publish an instance of the "
            "event's class, or name its type with contract=."
        )
    found = event_types(annotation or type(value), "publish was given", lists=False)
    if len(found) != 1:
        raise InputError(f"An event has one type, not {annotation!r:.80}.")
    return found[0]
