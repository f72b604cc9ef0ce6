"""NATS JetStream: one stream for a prefix, and a durable pull consumer for each group."""

import asyncio
from typing import Any

from faststream import AckPolicy
from faststream.nats import ConsumerConfig, JStream, NatsBroker
from faststream.security import SASLPlaintext
from nats.errors import ConnectionClosedError, MaxPayloadError
from nats.js.errors import BadRequestError, NotFoundError, ServiceUnavailableError

from podwall.work.bus.brokers import Broker, Handler, RefusedError
from podwall.work.bus.cloudevents import BrokerMessage

_RETENTION = 7 * 86_400  # seconds, in a stream that podwall makes
_ACK_WAIT = 10  # seconds after which a lost worker's messages go to another
_BATCH_SIZE = 64
_NOT_STORED = 10077  # JetStream's code for a stream that is full and discards new messages
_HEADER_ROOM = 1024  # the client counts only the body, and the server disconnects on any excess


class NatsConnection:
    def __init__(self, broker: Broker) -> None:
        self._prefix = broker.prefix
        user, password = broker.user, broker.password
        self._broker = NatsBroker(
            [f"nats://{host}" for host in broker.hosts],
            security=SASLPlaintext(user, password) if user and password else None,
            token=None if password else user,
            name="podwall",
            # A server that comes back may have lost its consumers, so all is set up anew.
            allow_reconnect=False,
            max_reconnect_attempts=1,
            reconnect_time_wait=0,
            ping_interval=5,
            error_cb=self._ignore,
            logger=None,
        )
        self._subscribers: dict[str, Any] = {}
        self._client: Any = None

    async def open(self) -> None:
        self._client = await self._broker.connect()
        streams = self._client.jetstream()
        try:  # FastStream would overwrite the settings of an operator's own stream
            await streams.stream_info(self._prefix)
        except NotFoundError:
            subjects = [f"{self._prefix}.>"]
            await streams.add_stream(name=self._prefix, subjects=subjects, max_age=_RETENTION)

    async def send(self, subject: str, key: str, message: BrokerMessage) -> None:
        if len(message.body) + _HEADER_ROOM > (most := self._client.max_payload):
            raise RefusedError(f"its {len(message.body):,} bytes are too many for {most:,}")
        headers = {**message.headers, "Nats-Msg-Id": message.id}
        try:
            await self._broker.publish(
                message.body, subject, headers=headers, stream=self._prefix, timeout=5
            )
        except (BadRequestError, MaxPayloadError) as error:
            raise RefusedError(str(error)) from None
        except ServiceUnavailableError as error:
            if error.err_code != _NOT_STORED:
                raise
            raise RefusedError(f"{error.description} (stream {self._prefix})") from None

    async def join(self, subject: str, group: str) -> None:
        subscriber = self._subscribers[group] = self._broker.subscriber(
            subject,
            stream=JStream(self._prefix, declare=False),
            durable=group,
            pull_sub=True,
            config=ConsumerConfig(ack_wait=_ACK_WAIT),
            ack_policy=AckPolicy.MANUAL,
        )
        await subscriber.start()
        streams, config = self._client.jetstream(), subscriber.config
        made = await streams.pull_subscribe(subject, group, self._prefix, config)
        await made.unsubscribe()  # the consumer stays

    async def listen(self, group: str, handle: Handler) -> None:
        room = asyncio.Semaphore(_BATCH_SIZE)

        async def handle_one(message: Any) -> None:
            raw, headers = message.raw_message, message.headers
            position = (
                f"{raw.metadata.stream} {raw.metadata.sequence.stream} {raw.metadata.timestamp}"
            )
            await handle(BrokerMessage(position, message.body, headers))
            await message.ack()
            room.release()

        # FastStream's own loop would spin on a closed connection without ever yielding.
        async with asyncio.TaskGroup() as tasks:
            while not self._client.is_closed:
                await room.acquire()
                if (message := await self._subscribers[group].get_one(timeout=2)) is None:
                    room.release()
                else:
                    tasks.create_task(handle_one(message))
            raise ConnectionClosedError

    async def has_backlog(self, group: str) -> bool:
        info = await self._client.jetstream().consumer_info(self._prefix, group)
        return bool(info.num_pending or info.num_ack_pending)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    async def _ignore(self, error: Exception) -> None:
        """Without this, the client logs a traceback for each try."""
