"""The events that a broker does not have yet. Any worker that is connected sends them."""

from collections.abc import Mapping, Sequence

from podwall.base.shell import command
from podwall.choreography.rules import Message, source_of
from podwall.core.graph import DEFAULT_OWNER
from podwall.ledger import inbox, payloads
from podwall.ledger.bus import messages
from podwall.ledger.sql import Tx

_BATCH_SIZE = 100
_BATCH_BYTES = 2**24
_LEASE = 10.0  # seconds for which an event is one worker's to send
_AFTER_REFUSAL = 300.0


def has_due(tx: Tx) -> bool:
    return bool(messages.unsent(tx, tx.now, 1))


def is_busy(tx: Tx) -> bool:
    """Whether any is due or being sent. Those that the broker has refused do not count."""
    return bool(messages.unsent(tx, tx.now + _LEASE, 1))


def lease(tx: Tx) -> list[tuple[Message, bytes]]:
    tx.lock("broker")
    leased: list[tuple[Message, bytes]] = []
    size = 0
    for message in messages.unsent(tx, tx.now, _BATCH_SIZE):
        if size < _BATCH_BYTES:
            leased.append((message, raw := payloads.raw(tx, message.digest)))
            size += len(raw)
            messages.send_at(tx, message, tx.now + _LEASE)
    return leased


def settle(tx: Tx, leased: Sequence[Message], refusals: Mapping[str, str | None]) -> None:
    """Record how sending went.

    `refusals` has the broker's reason for each refused event, None for each stored one, and no
    entry where the broker did not answer.
    """
    for message in leased:
        if message.id not in refusals:
            messages.send_at(tx, message, tx.now)
        elif (refusal := refusals[message.id]) is None:
            messages.send_at(tx, message, None)
        else:
            messages.send_at(tx, message, tx.now + _AFTER_REFUSAL)
            _page(tx, message, refusal)


def _page(tx: Tx, message: Message, refusal: str) -> None:
    everyone = (each for spec in messages.specs(tx).values() for each in spec.subscribers)
    owners = (each.owner for each in everyone if source_of(each.pipeline) == message.source)
    owner = next(owners, DEFAULT_OWNER)
    text = (
        f"The broker refuses the {message.contract} '{message.id}': {refusal}. It stays in the "
        f"ledger, and is offered again every {_AFTER_REFUSAL / 60:g} minutes.\n"
        f"Owner: {owner}. See: {command('trace', message.id)}"
    )
    inbox.page(tx, None, owner, f"refused:{message.source}:{message.contract}", text)
