"""Between a ledger and a broker: its outbox goes out, and its choreographies' events come in.

No run waits for any of this. While the broker is down, events wait in the outbox.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from podwall.base.errors import PodwallError
from podwall.base.extras import needs_extra
from podwall.choreography.rules import Message
from podwall.define.choreography import Choreography
from podwall.ledger import inbox
from podwall.ledger.bus import outbox
from podwall.ledger.writer import OUTAGE_TIMEOUT
from podwall.work.bus import cloudevents
from podwall.work.bus.brokers import BlockedError, Broker, Connection, RefusedError
from podwall.work.bus.cloudevents import BrokerMessage
from podwall.work.bus.publisher import Publisher
from podwall.work.worker_context import WorkerContext

_POLL = 0.05
_LONGEST_PAUSE = 2.0
_CONNECT_TIMEOUT = 30.0
_CLOSE_TIMEOUT = 3.0
_AFTER_BLOCK = 60.0  # seconds after which a blocked group is tried again
_PAGE_OUTAGE_AFTER = 300.0
_LOST = "the connection was lost"

_log = logging.getLogger("podwall")


class Relay:
    def __init__(
        self,
        worker: WorkerContext,
        publisher: Publisher,
        broker: Broker,
        choreographies: Sequence[Choreography],
    ) -> None:
        self.broker, self._connect = broker, _connection_type(broker)
        self._ledger, self._publisher = worker.ledger, publisher
        self._groups = {
            broker.group(each.name, contract): (each, contract)
            for each in choreographies
            for subscription in each._subscriptions
            for contract in subscription.takes
        }
        self._connection: Connection | None = None
        self._outage: tuple[float, str] | None = None  # since when, and why
        self._outage_pages: set[str] = set()  # their causes
        self._blocked: dict[str, str] = {}  # by group: why, on this connection
        self._task: asyncio.Task[None] | None = None
        self._closings: set[asyncio.Task[None]] = set()

    def open(self) -> None:
        self._task = asyncio.create_task(self._stay_connected())

    @property
    def is_connected(self) -> bool:
        return self._connection is not None and self._outage is None

    async def is_quiet(self) -> bool:
        """Whether nothing waits to leave or to come in. It raises if that cannot come about."""
        if self._outage and time.monotonic() - self._outage[0] > OUTAGE_TIMEOUT:
            raise PodwallError(f"{self._outage[1]} Events for it wait in the ledger.")
        if (connection := self._connection) is None or await self._ledger.read(outbox.is_busy):
            return False
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                free = [group for group in self._groups if group not in self._blocked]
                if any(await asyncio.gather(*map(connection.has_backlog, free))):
                    return False
        except Exception as error:
            self._record_outage(error)
            return False
        if self._blocked:
            raise PodwallError(" ".join(self._blocked.values()))
        return True

    async def flush(self, timeout: float) -> None:
        """Wait for an empty outbox, unless the broker is away."""
        with suppress(TimeoutError, PodwallError):
            async with asyncio.timeout(timeout):
                while not self._outage and await self._ledger.read(outbox.is_busy):
                    await asyncio.sleep(_POLL)

    async def close(self, timeout: float) -> None:
        """A short-lived process still sends what it has published."""
        assert self._task is not None
        try:
            await self.flush(timeout)
        finally:
            await _stop([self._task], every=_CLOSE_TIMEOUT + 1)
            await _stop([*self._closings], every=_POLL)

    async def _stay_connected(self) -> None:
        pause = 0.0
        while not (self._task and self._task.cancelling()):
            await asyncio.sleep(pause)
            connection = self._connect(self.broker)
            try:
                await self._use(connection)
            except BlockedError:
                pause = 0.0
            except Exception as error:
                pause = min(pause * 2, _LONGEST_PAUSE) if self._outage and pause else 0.1
                self._record_outage(error)
            finally:
                self._connection = None
                await self._disconnect(connection)
            if self._outage and time.monotonic() - self._outage[0] > _PAGE_OUTAGE_AFTER:
                await self._page_outage(self._outage[1])

    async def _disconnect(self, connection: Connection) -> None:
        """Close a connection.

        After the timeout the closing goes on in the background, since a half-closed connection
        might keep messages from other workers.
        """
        closing = asyncio.create_task(connection.close())
        self._closings.add(closing)
        closing.add_done_callback(self._closings.remove)
        closing.add_done_callback(_error_of)
        await asyncio.wait([closing], timeout=_CLOSE_TIMEOUT)

    async def _use(self, connection: Connection) -> None:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            await connection.open()
            for group, (_, contract) in self._groups.items():
                await connection.join(self.broker.subject(contract), group)
        self._connection, self._blocked = connection, {}
        tasks = [asyncio.create_task(self._keep_sending(connection))]
        tasks += [asyncio.create_task(self._listen(connection, group)) for group in self._groups]
        try:
            (first, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            await _stop(tasks, every=_POLL)
        raise _error_of(first)

    async def _listen(self, connection: Connection, group: str) -> None:
        """A blocked group lets the others go on for a while, and then asks for a new connection."""
        choreography, contract = self._groups[group]

        async def handle(message: BrokerMessage) -> None:
            try:
                await self._publisher.receive(choreography, contract, message)
            except Exception as error:
                raise BlockedError(f"{type(error).__name__}: {error}") from None

        try:
            await connection.listen(group, handle)
        except Exception as raised:
            if not isinstance(error := _first_of(raised), BlockedError):
                raise
            text = (
                f"'{choreography.name}' cannot get past a message of "
                f"{self.broker.subject(contract)} on {self.broker}: {str(error).rstrip('.'):.300}. "
                f"Remove the cause, or move the group {group} past it."
            )
            _log.error("%s", text)
            await self._page(choreography, f"blocked:{group}", text)
            self._blocked[group] = text
            await asyncio.sleep(_AFTER_BLOCK)
            raise error from None

    async def _page_outage(self, text: str) -> None:
        for choreography in {each.name: each for each, _ in self._groups.values()}.values():
            cause = f"broker:{choreography.name}"
            if cause not in self._outage_pages:
                self._outage_pages.add(cause)
                await self._page(
                    choreography, cause, f"{text} '{choreography.name}' gets no events."
                )

    async def _page(self, choreography: Choreography, cause: str, text: str) -> None:
        owner = choreography.owner
        page = partial(
            inbox.page, run_id=None, owner=owner, cause=cause, text=f"{text}\nOwner: {owner}."
        )
        with suppress(PodwallError):  # the ledger may be what has failed
            await self._ledger.write(page)

    def _record_outage(self, error: BaseException) -> None:
        error = _first_of(error)
        cause = str(error).rstrip(".") or type(error).__name__
        text = f"The broker {self.broker} cannot be used: {cause}."
        if self._outage is None:
            _log.warning("%s Trying again.", text)
        self._outage = (self._outage[0] if self._outage else time.monotonic()), text

    async def _keep_sending(self, connection: Connection) -> None:
        while True:
            if await self._ledger.read(outbox.has_due, retry_forever=True):
                await self._send_some(connection)
            else:
                await asyncio.sleep(_POLL)
            if self._outage:
                _log.warning("The broker %s is back.", self.broker)
                self._outage = None
                while self._outage_pages:
                    clear = partial(inbox.clear, run_id=None, cause=self._outage_pages.pop())
                    await self._ledger.write(clear, retry_forever=True)

    async def _send_some(self, connection: Connection) -> None:
        async def send(message: Message, raw: bytes) -> None:
            encoded = cloudevents.encode(message, raw)
            subject = self.broker.subject(message.contract)
            try:
                await connection.send(subject, message.correlation, encoded)
                refusals[message.id] = None
            except RefusedError as error:
                refusals[message.id] = str(error)

        leased = await self._ledger.write(outbox.lease, retry_forever=True)
        refusals: dict[str, str | None] = {}
        try:
            errors = await asyncio.gather(*(send(*each) for each in leased), return_exceptions=True)
        finally:
            events = [message for message, _ in leased]
            settling = self._ledger.write(
                lambda tx: outbox.settle(tx, events, refusals), retry_forever=True
            )
        await settling
        for error in errors:
            if error is not None:
                raise error if isinstance(error, Exception) else ConnectionError(_LOST)


def _connection_type(broker: Broker) -> Callable[[Broker], Connection]:
    with needs_extra(broker.kind, f"The broker {broker}"):
        if broker.kind == "nats":
            from podwall.work.bus.nats import NatsConnection

            return NatsConnection
        from podwall.work.bus.kafka import KafkaConnection

        return KafkaConnection


async def _stop(tasks: list[asyncio.Task[None]], every: float) -> None:
    """Cancel tasks until they end. The client libraries may swallow a single cancellation."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=every)
    for task in tasks:
        _error_of(task)  # or asyncio would log it


def _first_of(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _error_of(task: asyncio.Task[None]) -> BaseException:
    """A client that loses its connection may cancel the calls that wait on it."""
    return (not task.cancelled() and task.exception()) or ConnectionError(_LOST)
