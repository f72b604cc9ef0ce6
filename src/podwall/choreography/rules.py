"""A choreography as plain data, the events that pass through it, and who may take which.

An *event* here is what a stage or an outside caller publishes. It is a `Message` in the code, to
keep it apart from the events of one run. A *delivery* is one event for one subscriber.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from urllib.parse import quote

from podwall.core.values import ErrorKind, Failure

MAX_HOPS = 25
ENVELOPES = "Events["  # how the label of a contract of envelopes begins


@dataclass(frozen=True, slots=True)
class Subscriber:
    pipeline: str  # of its deliveries: the choreography's name and its own
    owner: str
    takes: tuple[str, ...]  # names of contracts
    gives: tuple[str, ...]
    # The oldest and the newest version that it can read, for each contract inside those it takes.
    reads: dict[str, tuple[int, int]] = field(default_factory=dict)
    in_saga: bool = False
    graph: str = ""  # its digest, once it is in a ledger


@dataclass(frozen=True, slots=True)
class ChoreographySpec:
    """What a ledger knows of a choreography, so that any process can deliver to it."""

    name: str
    owner: str
    subscribers: tuple[Subscriber, ...]
    max_hops: int
    has_broker: bool = False

    @property
    def undo_pipeline(self) -> str:
        return f"{self.name}:undo"

    def subscribers_of(self, contract: str) -> list[Subscriber]:
        return [each for each in self.subscribers if contract in each.takes]


@dataclass(frozen=True, slots=True)
class Message:
    id: str
    correlation: str
    contract: str
    digest: str
    source: str
    at: float
    traceparent: str
    tracestate: str | None = None
    cause: str | None = None  # the event whose delivery published it
    run: str | None = None  # that delivery's run
    hops: int = 0
    versions: dict[str, int] = field(default_factory=dict)  # as in ContractSpec
    received: bool = False  # from a broker
    outbound: bool = False  # for a broker
    is_json: bool = True  # False where a broker's message is kept only as the bytes that came


class DeliveryState(StrEnum):
    PENDING = "pending"
    CONSUMED = "consumed"
    DEAD = "dead"
    DISCARDED = "discarded"  # a dead letter that an operator has given up
    REFUSED = "refused"  # its correlation was closed


def run_id_of(event: str, pipeline: str, tries: int) -> str:
    return f"{event}:{pipeline}" + (f":{tries}" if tries > 1 else "")


def effect_of(
    cause: Message,
    run_id: str,
    index: int,
    source: str,
    at: float,
    contract: str,
    digest: str,
    versions: dict[str, int],
) -> Message:
    """An event that a delivery publishes.

    Its id begins with the correlation's, so that a correlation's rows are neighbours in the
    database's index.
    """
    _, trace, _, flags = cause.traceparent.split("-")
    return Message(
        id=f"{cause.correlation[:100]}.{_hex(f'{run_id} {index}', 16)}",
        correlation=cause.correlation,
        source=source,
        at=at,
        traceparent=f"00-{trace}-{span_of(run_id)}-{flags}",
        tracestate=cause.tracestate,
        cause=cause.id,
        run=run_id,
        hops=cause.hops + 1,
        contract=contract,
        digest=digest,
        versions=versions,
    )


def source_of(pipeline: str | None) -> str:
    """A CloudEvents source, which is a URI reference."""
    return "/podwall" + (f"/{quote(pipeline)}" if pipeline else "")


def envelope(contract: str, raw: bytes) -> bytes:
    """An event's canonical JSON, together with its contract's name."""
    return b'{"data":%b,"event":%b}' % (raw, json.dumps(contract, ensure_ascii=False).encode())


def new_traceparent(correlation: str, event: str) -> str:
    """W3C trace context for an event that came with none."""
    return f"00-{_hex(correlation, 32)}-{_hex(f'event {event}', 16)}-01"


def span_of(run_id: str) -> str:
    return _hex(run_id, 16)


def rejection(message: Message, subscriber: Subscriber, max_hops: int) -> Failure | None:
    """Why an event is a dead letter before any code has seen it."""
    if message.hops >= max_hops:
        cause = f"It comes after {message.hops} hops, and max_hops is {max_hops}. Is there a cycle?"
        return Failure(subscriber.pipeline, ErrorKind.LIMIT, cause)
    return unknown_version(message, subscriber)


def unknown_version(message: Message, subscriber: Subscriber) -> Failure | None:
    for name, (oldest, newest) in subscriber.reads.items():
        version = message.versions.get(name, 1)
        if not oldest <= version <= newest:
            reason = "is older" if version > newest else "has no upgrade="
            cause = (
                f"It has the unknown version {name}@v{version}: "
                f"the subscriber's {name}@v{newest} {reason}."
            )
            return Failure(subscriber.pipeline, ErrorKind.INCOMPATIBLE, cause)
    return None


def warnings(
    checked: Sequence[ChoreographySpec], specs: Sequence[ChoreographySpec]
) -> Iterator[str]:
    """Warn of cycles, and of events that nobody takes, in the `checked` choreographies.

    `specs` are all that are known, including those.
    """
    own = [each for spec in checked for each in spec.subscribers]
    everyone = [each for spec in specs for each in spec.subscribers]
    taken = {contract for each in everyone for contract in each.takes}
    for each in own:
        for contract in each.gives:
            if contract not in taken:
                yield f"'{each.pipeline}' publishes {contract}, to which nobody here subscribes."
    in_cycles: set[str] = set()
    for each in own:
        if each.pipeline not in in_cycles and (cycle := _cycle_through(each, everyone)):
            in_cycles.update(cycle)
            yield (
                f"There is a cycle: {' -> '.join(cycle)}. "
                "Unless one of them stops publishing, it ends in a dead letter at max_hops."
            )


def _cycle_through(first: Subscriber, everyone: Sequence[Subscriber]) -> list[str] | None:
    paths, seen = [[first]], set()
    for path in paths:
        for following in everyone:
            if set(path[-1].gives).isdisjoint(following.takes) or following.pipeline in seen:
                continue
            if following is first:
                return [each.pipeline for each in (*path, first)]
            seen.add(following.pipeline)
            paths.append([*path, following])
    return None


def _hex(text: str, length: int) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]
