"""Kafka: a topic for each contract, keyed by correlation, and a consumer group for each group."""

import asyncio
import logging
import ssl
import time
from contextlib import suppress
from typing import Any

from aiokafka import AIOKafkaClient, TopicPartition  # type: ignore[import-untyped]
from aiokafka.errors import (  # type: ignore[import-untyped]
    CommitFailedError,
    ConsumerStoppedError,
    IllegalStateError,
    InvalidTopicError,
    KafkaConnectionError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
)
from faststream import AckPolicy
from faststream.kafka import KafkaBroker
from faststream.kafka.security import parse_security
from faststream.security import BaseSecurity, SASLPlaintext, SASLScram256, SASLScram512

from podwall.core.limits import PAYLOAD_BYTES
from podwall.work.bus.brokers import BlockedError, Broker, Handler, RefusedError
from podwall.work.bus.cloudevents import BrokerMessage

_BATCH_SIZE = 100
_PROBE_INTERVAL = 5.0
_PROBE_TIMEOUT = 10.0
_LOGINS = {"plain": SASLPlaintext, "scram-sha-256": SASLScram256, "scram-sha-512": SASLScram512}
_REFUSALS = (
    InvalidTopicError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
)

# In an outage it logs dozens of lines a second, which Python would print for lack of a handler.
logging.getLogger("aiokafka").addHandler(logging.NullHandler())


class KafkaConnection:
    def __init__(self, broker: Broker) -> None:
        self._hosts, self._security = list(broker.hosts), _security_of(broker)
        self._broker = KafkaBroker(
            self._hosts,
            security=self._security,
            client_id="podwall",
            acks="all",
            max_request_size=2 * PAYLOAD_BYTES,  # so that only the broker's own limit refuses
            request_timeout_ms=15_000,
            metadata_max_age_ms=5_000,
            # FastStream would make topics with one replica. The cluster's own defaults are safer.
            allow_auto_create_topics=False,
            logger=None,
        )
        self._members: dict[str, tuple[str, Any]] = {}

    async def open(self) -> None:
        # FastStream would leave a producer unclosed at each try that fails.
        probe = AIOKafkaClient(bootstrap_servers=self._hosts, **parse_security(self._security))
        try:
            await probe.bootstrap()
        except KafkaConnectionError as error:
            advice = "Check its address, its certificate and whether it wants TLS or a login"
            raise ConnectionError(f"{error}. {advice}") from None
        finally:
            await probe.close()
        await self._broker.connect()

    async def send(self, subject: str, key: str, message: BrokerMessage) -> None:
        headers = dict(message.headers)
        try:
            await self._broker.publish(message.body, subject, key=key.encode(), headers=headers)
        except _REFUSALS as error:
            raise RefusedError(f"{error} (topic {subject})") from None

    async def join(self, subject: str, group: str) -> None:
        subscriber = self._broker.subscriber(
            subject,
            group_id=group,
            auto_offset_reset="earliest",
            isolation_level="read_committed",
            ack_policy=AckPolicy.MANUAL,
            session_timeout_ms=10_000,
            heartbeat_interval_ms=1_000,
        )
        self._members[group] = subject, subscriber
        await subscriber.start()

    async def listen(self, group: str, handle: Handler) -> None:
        # FastStream's own loop would skip a whole batch for one header that is not text.
        consumer = self._members[group][1].consumer
        probed = time.monotonic()
        committed: dict[Any, int] = {}
        while True:
            # The consumer raises nothing during an outage, so probe the broker now and then.
            if time.monotonic() > probed + _PROBE_INTERVAL:
                await asyncio.wait_for(
                    consumer.end_offsets([*consumer.assignment()]), _PROBE_TIMEOUT
                )
                probed = time.monotonic()
            try:
                batches = await consumer.getmany(timeout_ms=1000, max_records=_BATCH_SIZE)
            except (ConsumerStoppedError, KafkaConnectionError):
                raise
            except Exception as error:  # a batch that is corrupt, or a topic that is forbidden
                raise BlockedError(str(error) or type(error).__name__) from None
            await asyncio.gather(
                *(handle(_message_of(r)) for each in batches.values() for r in each)
            )
            # After a rebalance, the partition's new reader takes the same messages, harmlessly.
            with suppress(CommitFailedError, IllegalStateError):
                # A position is also past the markers of transactions, and their aborted records.
                async with asyncio.timeout(_PROBE_TIMEOUT):
                    positions = {p: await consumer.position(p) for p in consumer.assignment()}
                if positions and positions != committed:
                    await consumer.commit(positions)
                    committed = positions

    async def has_backlog(self, group: str) -> bool:
        topic, subscriber = self._members[group]
        consumer = subscriber.consumer
        parts = [TopicPartition(topic, n) for n in consumer.partitions_for_topic(topic) or ()]
        if not parts:
            return False
        starts, ends = await consumer.beginning_offsets(parts), await consumer.end_offsets(parts)
        done = {part: await consumer.committed(part) or 0 for part in parts}
        return any(max(done[part], starts[part]) < ends[part] for part in parts)

    async def close(self) -> None:
        await self._broker.stop()


def _security_of(broker: Broker) -> BaseSecurity:
    context = ssl.create_default_context() if broker.tls else None
    if broker.user and broker.password:
        login: BaseSecurity = _LOGINS[broker.sasl](broker.user, broker.password, context)
        return login
    return BaseSecurity(context)


def _message_of(record: Any) -> BrokerMessage:
    position = f"{record.topic} {record.partition} {record.offset} {record.timestamp}"
    headers = {name: (value or b"").decode(errors="replace") for name, value in record.headers}
    return BrokerMessage(position, record.value or b"", headers)
