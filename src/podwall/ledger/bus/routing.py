"""The ledger as a bus. An event and the runs that deliver it enter in one commit.

That is also the commit in which the delivery before it ends, whichever process writes that. So
nothing here needs the user's code, and an engine sees only runs that are due.

All that happens in a correlation happens under its lock.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from podwall.base.errors import ConflictError, InputError
from podwall.base.shell import command
from podwall.choreography import rules as rules
from podwall.choreography.rules import ChoreographySpec, DeliveryState, Message, Subscriber
from podwall.choreography.undo import Closing
from podwall.core import events
from podwall.core.events import Entry
from podwall.core.labels import labels_of
from podwall.core.values import ENDED, ErrorKind, Failure, Status, digest_of
from podwall.ledger import history, inbox, liveness, payloads, runs
from podwall.ledger.bus import closing, messages
from podwall.ledger.bus.messages import Closure, Delivery
from podwall.ledger.journal import Author, Journal, OpenRun
from podwall.ledger.queues.gate import Gate
from podwall.ledger.sql import Tx


class Reading(NamedTuple):
    """A broker's message as a subscriber's code would have written it."""

    raw: bytes
    versions: dict[str, int]


Readings = Mapping[str, Reading | str]  # by subscriber; a text is the reason that it is unreadable


def new_journal() -> Journal:
    """A journal in which the end of a delivery publishes its result, and queues move."""
    journal = Journal()

    def follow(tx: Tx, run: OpenRun, entry: Entry) -> None:
        if "delivery" in run.state.links and isinstance(entry.event, events.StatusChanged):
            Bus(tx, journal, Author(entry.actor)).follow(run, entry.event.status)

    journal.followers.append(follow)
    journal.on_gated_change.append(Gate(journal).follow)
    return journal


class Bus:
    """The bus, within one transaction."""

    def __init__(self, tx: Tx, journal: Journal, by: Author) -> None:
        self._tx, self._journal, self._by = tx, journal, by
        self._specs = messages.specs(tx)

    def subscribe(self, spec: ChoreographySpec, *, whole: bool, has_broker: bool | None) -> bool:
        """Store a choreography, and return whether it has a broker.

        With `has_broker=None`, that stays as it was. A process that only publishes passes
        `whole=False`, since its copy of the code may be old. Then no subscriber is removed, and
        none is changed while a worker serves the choreography.
        """
        tx = self._lock_specs()
        known = self._specs.get(spec.name)
        if known and not whole:
            kept = {each.pipeline: each for each in known.subscribers}
            if not liveness.served(tx).isdisjoint(kept):
                return known.has_broker
            kept |= {each.pipeline: each for each in spec.subscribers}
            spec = replace(spec, subscribers=(*kept.values(),))
        if has_broker is None:  # one worker that lacks the URL must not cut the others off
            has_broker = bool(known and known.has_broker)
        spec = replace(spec, has_broker=has_broker and bool(spec.subscribers))
        messages.put_spec(tx, spec)
        self._specs[spec.name] = spec
        return spec.has_broker

    def deliver_early(self, names: Iterable[str]) -> None:
        """Give choreographies, as they subscribe, the events that have awaited a subscriber."""
        tx, wirings = self._tx, [self._specs[name] for name in names]
        takes = {name for spec in wirings for each in spec.subscribers for name in each.takes}
        for contract in sorted(takes):
            for message in messages.awaiting(tx, contract):
                tx.lock(f"correlation:{message.correlation}")
                messages.set_awaiting(tx, message, False)
                self._fan_out(message, payloads.raw(tx, message.digest), wirings, {})

    def publish(self, message: Message, raw: bytes) -> bool:
        """An event from outside any delivery. False if it had been published already."""
        tx = self._tx
        if earlier := self._lock_and_find(message):
            if other := _difference(earlier, message):
                raise ConflictError(f"Event '{message.id}' exists {other}. Use another id.")
            messages.count_repeat(tx, message.id)
            return False
        if not any(spec.subscribers_of(message.contract) for spec in self._specs.values()):
            self._lock_specs()  # or a first subscriber could join now, and miss the event
        message = self._add(message, raw)
        if not self._fan_out(message, raw, self._specs.values()) and not message.outbound:
            messages.set_awaiting(tx, message, True)
        return True

    def receive(self, message: Message, raw: bytes, name: str, readings: Readings) -> None:
        """A broker's copy of an event, for the choreography of that name."""
        earlier = self._lock_and_find(message)
        if earlier and earlier.source != message.source:  # an id is unique only within a source
            message = _renamed(message, digest_of(message.source.encode()))
            earlier = self._lock_and_find(message)
        if earlier and _difference(earlier, message):
            error = f"Its source had used the id '{message.id}' before, for another event."
            readings = dict.fromkeys(readings, error)
            message = _renamed(message, digest_of(message.contract.encode() + raw))
            message = replace(message, correlation=message.id)
            earlier = self._lock_and_find(message)
        if earlier is None:
            self._add(message, raw)
        fresh = self._fan_out(earlier or message, raw, [self._specs[name]], readings)
        if earlier and earlier.received and not fresh:  # not this ledger's own, coming back
            messages.count_repeat(self._tx, message.id)

    def follow(self, run: OpenRun, status: Status) -> None:
        """Record what a change in the status of a delivery's run means for the delivery."""
        tx = self._tx
        if status not in ENDED and status is not Status.WAITING:
            return
        tx.lock(f"correlation:{run.state.links['correlation']}")
        delivery = messages.find_delivery(tx, run.state.links["delivery"])
        if (
            delivery is None
            or delivery.run != run.id
            or delivery.state is not DeliveryState.PENDING
        ):
            return
        closure = self._closure(delivery)
        if status is Status.COMPLETED:
            messages.put_delivery(tx, replace(delivery, state=DeliveryState.CONSUMED, at=tx.now))
            self._publish_result(delivery, run)
        elif status is Status.CANCELLED and closure:
            messages.put_delivery(tx, replace(delivery, state=DeliveryState.REFUSED, at=tx.now))
        elif status in ENDED:
            cause = f"Its run was cancelled. See: {command('why', run.id)}"
            cancelled = Failure(delivery.subscriber, ErrorKind.EXCEPTION, cause)
            self._mark_dead(delivery, run.state.error or cancelled)
        elif closure:
            closing.cancel_if_idle(tx, self._journal, self._by, run.id)
        if closure:
            spec = self._specs[delivery.choreography]
            closing.undo_if_drained(tx, self._journal, self._by, spec, delivery.correlation)

    def redeliver(self, delivery_id: str, tries: int | None = None) -> Delivery:
        """With `tries`, only if it has been tried just that often."""
        tx, delivery = self._tx, self._get_dead_letter(delivery_id, tries)
        spec = self._specs[delivery.choreography]
        message = messages.get(tx, delivery.event)
        takers = [
            s for s in spec.subscribers_of(message.contract) if s.pipeline == delivery.subscriber
        ]
        if not takers:
            raise ConflictError(f"'{delivery.subscriber}' no longer takes {message.contract}.")
        closure = self._closure(delivery)
        if closure and not closing.may_reopen(tx, closure):
            raise ConflictError(
                f"Correlation '{delivery.correlation}' is closed: what was done in it is undone "
                "or being undone. Publish its first event again, with a new id."
            )
        run = delivery.run and runs.find(tx, delivery.run)
        if run and (kept := next(iter(history.load(tx, run.id).state.saga.kept), None)):
            raise ConflictError(
                f"'{delivery.id}' would repeat the effect of '{kept.id}', which a person kept. "
                "Discard it. If that effect should be made again, publish the event with a new id."
            )
        raw = payloads.raw(tx, message.digest)
        if failure := rules.rejection(message, takers[0], spec.max_hops):
            raise ConflictError(f"'{delivery.id}' would be dead again. {failure.message}")
        if not message.is_json:
            raise ConflictError(
                f"'{delivery.id}' cannot be read. Publish it anew, and discard this."
            )
        if closure:
            messages.reopen(tx, closure)
        reading = self._last_reading(delivery) if message.received else None
        self._deliver(message, raw, spec, takers[0], reading, delivery.tries + 1)
        return self._clear_pages(delivery)

    def discard(self, delivery_id: str, tries: int | None = None) -> Delivery:
        delivery = self._get_dead_letter(delivery_id, tries)
        discarded = replace(delivery, state=DeliveryState.DISCARDED, discarded_by=self._by.actor)
        messages.put_delivery(self._tx, discarded)
        return self._clear_pages(delivery)

    def _last_reading(self, delivery: Delivery) -> Reading | None:
        tx = self._tx
        if delivery.run is None or (run := runs.find(tx, delivery.run)) is None:
            return None
        value, graph = history.input_of(tx, run.id), self._journal.graph(tx, run.graph).graph
        if graph.contracts[graph.input or ""].label.startswith(rules.ENVELOPES):
            value = replace(value, path=("data",))
        return Reading(payloads.raw(tx, value), value.contract_versions)

    def _lock_specs(self) -> Tx:
        self._tx.lock("wirings")
        self._specs = messages.specs(self._tx)
        return self._tx

    def _lock_and_find(self, message: Message) -> Message | None:
        self._tx.lock(f"event:{message.id}")
        found = messages.find(self._tx, message.id)
        self._tx.lock(f"correlation:{(found.message if found else message).correlation}")
        return found.message if found else None

    def _add(self, message: Message, raw: bytes) -> Message:
        if not message.received and any(spec.has_broker for spec in self._specs.values()):
            message = replace(message, outbound=True)
        payloads.put(self._tx, message.digest, raw)
        messages.add(self._tx, message)
        return message

    def _publish_result(self, delivery: Delivery, run: OpenRun) -> None:
        tx, output = self._tx, run.state.output
        assert output is not None
        result = payloads.data(tx, output)
        envelopes = [each for each in (result if isinstance(result, list) else [result]) if each]
        if not envelopes:
            return
        cause, source = messages.get(tx, delivery.event), rules.source_of(delivery.subscriber)
        for index, envelope in enumerate(envelopes):
            raw = payloads.compact(envelope["data"])
            message = rules.effect_of(
                cause,
                run.id,
                index,
                source=source,
                at=tx.now,
                contract=envelope["event"],
                digest=digest_of(raw),
                versions=output.contract_versions,
            )
            self._add(message, raw)
            self._fan_out(message, raw, self._specs.values())

    def _fan_out(
        self,
        message: Message,
        raw: bytes,
        wirings: Iterable[ChoreographySpec],
        readings: Readings | None = None,
    ) -> int:
        """Deliver to each subscriber, and return the number of new deliveries.

        If `readings` is not None, the event may have come before, so existing deliveries are
        skipped.
        """
        made = 0
        for spec in wirings:
            for subscriber in spec.subscribers_of(message.contract):
                first = rules.run_id_of(message.id, subscriber.pipeline, 1)
                if readings is None or not messages.find_delivery(self._tx, first):
                    made += 1
                    reading = readings.get(subscriber.pipeline) if readings else None
                    self._deliver(message, raw, spec, subscriber, reading, 1)
        return made

    def _deliver(
        self,
        message: Message,
        raw: bytes,
        spec: ChoreographySpec,
        subscriber: Subscriber,
        reading: Reading | str | None,
        tries: int,
    ) -> None:
        tx, pipeline = self._tx, subscriber.pipeline
        delivery = Delivery(
            event=message.id,
            subscriber=pipeline,
            choreography=spec.name,
            correlation=message.correlation,
            tries=tries,
            run=None,
            at=tx.now,
            state=DeliveryState.PENDING,
        )
        failure = rules.rejection(message, subscriber, spec.max_hops)
        if isinstance(reading, Reading):
            raw, versions = reading
            message = replace(message, digest=digest_of(raw), versions=versions)
        elif not message.is_json or (reading and not failure):
            failure = Failure(pipeline, ErrorKind.CONTRACT, reading or "It cannot be read.")
        if len(subscriber.takes) > 1 and not failure:
            raw = rules.envelope(message.contract, raw)
            message = replace(message, digest=digest_of(raw))
        try:
            graph = self._journal.graph(tx, subscriber.graph).graph
            labels = {} if failure else labels_of(graph, raw)
        except InputError as error:
            failure = Failure(pipeline, ErrorKind.CONTRACT, str(error))
        run_id = rules.run_id_of(message.id, pipeline, tries)
        if self._closure(delivery):
            messages.put_delivery(tx, replace(delivery, state=DeliveryState.REFUSED))
        elif failure:
            self._mark_dead(delivery, failure)
        elif self._start(run_id, delivery, message, raw, subscriber, labels):
            messages.put_delivery(tx, replace(delivery, run=run_id))
        elif runs.was_pruned(tx, run_id):  # it was delivered long ago
            messages.put_delivery(tx, replace(delivery, run=run_id, state=DeliveryState.CONSUMED))
            messages.count_repeat(tx, message.id)
        else:
            cause = f"Another run has the id '{run_id}'."
            self._mark_dead(delivery, Failure(pipeline, ErrorKind.EXCEPTION, cause))

    def _start(
        self,
        run_id: str,
        delivery: Delivery,
        message: Message,
        raw: bytes,
        to: Subscriber,
        labels: dict[str, str],
    ) -> bool:
        tx, digest = self._tx, message.digest
        links = {"delivery": delivery.id, "event": message.id, "correlation": message.correlation}
        links["traceparent"] = message.traceparent
        versions = {name: n for name, n in message.versions.items() if name in to.reads}
        stored = self._journal.graph(tx, to.graph)
        try:
            run = self._journal.begin(
                tx,
                run_id,
                stored,
                raw,
                digest,
                self._by,
                links=links,
                versions=versions,
                labels=labels,
                queued=stored.graph.is_gated,
            )
        except ConflictError:
            return False
        if run is not None:
            tx.changed_runs[run_id] = replace(run.summary, due=tx.now)
        return run is not None

    def _mark_dead(self, delivery: Delivery, failure: Failure) -> None:
        tx, spec = self._tx, self._specs[delivery.choreography]
        messages.put_delivery(
            tx, replace(delivery, state=DeliveryState.DEAD, failure=failure, at=tx.now)
        )
        own = [each for each in spec.subscribers if each.pipeline == delivery.subscriber]
        # A failed run pages its owner itself. Other dead letters share one page per subscriber.
        if delivery.run is None:
            text = (
                f"'{delivery.subscriber}' has dead letters. The latest is '{delivery.id}' "
                f"({failure.kind}): {failure.message}\n"
                f"Owner: {own[0].owner}. See: podwall dead-letters"
            )
            inbox.page(tx, None, own[0].owner, f"dead:{delivery.subscriber}", text)
        if own and own[0].in_saga and not self._closure(delivery):
            cause = Closing(delivery.correlation, delivery.id, failure)
            closing.close(tx, self._journal, self._by, spec, cause)

    def _closure(self, delivery: Delivery) -> Closure | None:
        return messages.closures_of(self._tx, delivery.correlation).get(delivery.choreography)

    def _get_dead_letter(self, delivery_id: str, tries: int | None) -> Delivery:
        self._tx.lock(f"correlation:{messages.get_delivery(self._tx, delivery_id).correlation}")
        found = messages.get_delivery(self._tx, delivery_id)
        if found.state is not DeliveryState.DEAD:
            raise ConflictError(f"'{delivery_id}' is no dead letter: it is {found.state}.")
        if tries not in (None, found.tries):
            raise ConflictError(f"'{delivery_id}' has been delivered again since.")
        return found

    def _clear_pages(self, dead: Delivery) -> Delivery:
        """Close the pages about a former dead letter, and return the delivery as it is now."""
        if dead.run is not None:
            inbox.clear(self._tx, dead.run, "failed")
        if not messages.dead(self._tx, subscriber=dead.subscriber, limit=1):
            inbox.clear(self._tx, None, f"dead:{dead.subscriber}")
        return messages.find_delivery(self._tx, dead.id) or dead


def _difference(earlier: Message, message: Message) -> str | None:
    """Why a message is no mere repeat of the one that has its id."""
    if (earlier.contract, earlier.digest) != (message.contract, message.digest):
        return "with other data"
    if earlier.correlation != message.correlation:
        return f"in the correlation '{earlier.correlation}'"
    return None


def _renamed(message: Message, digest: str) -> Message:
    own = f"{message.id[:180]}@{digest[:8]}"
    is_first = message.correlation == message.id
    return replace(message, id=own, correlation=own if is_first else message.correlation)
