"""Real brokers, each with a plain client that knows nothing of podwall."""

import asyncio
import base64
import json
import subprocess
import uuid
from contextlib import asynccontextmanager

from tests.servers import INSTALLED, Server, free_port, program, unavailable


def certify(folder):
    """A certificate for 127.0.0.1 that vouches for itself, and its key."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


class Nats(Server):
    def __init__(self, folder, *flags):
        port = free_port()
        self.url = f"nats://127.0.0.1:{port}"
        command = [program("nats-server"), "-js", "-a", "127.0.0.1", "-p", port, "-sd", folder]
        super().__init__([*command, *flags], port=port, log=folder / "nats.log")

    @asynccontextmanager
    async def _streams(self):
        import nats

        client = await nats.connect(self.url, allow_reconnect=False)
        try:
            yield client.jetstream(timeout=60)
        finally:
            await client.close()

    async def create_stream(self, prefix, **settings):
        async with self._streams() as streams:
            await streams.add_stream(name=prefix, subjects=[f"{prefix}.>"], **settings)

    async def send(self, subject, *bodies, headers=None):
        async with self._streams() as streams:
            prefix = subject.partition(".")[0]
            if prefix not in [each.config.name for each in await streams.streams_info()]:
                await streams.add_stream(name=prefix, subjects=[f"{prefix}.>"])
            for body in bodies:
                await streams.publish(subject, body, headers=headers)

    async def read(self, subject):
        """The body and headers of all that it holds."""
        async with self._streams() as streams:
            reader = await streams.pull_subscribe(subject, uuid.uuid4().hex)
            count, found = (await reader.consumer_info()).num_pending, []
            while len(found) < count:
                batch = await reader.fetch(min(count - len(found), 200), timeout=60)
                found += [(message.data, message.headers) for message in batch]
                await asyncio.gather(*(message.ack() for message in batch))
            return found


class Kafka(Server):
    """One KRaft node. At `guarded` it wants TLS, and the user ada with the password p@ss."""

    def __init__(self, folder):
        if not any((jars := INSTALLED / "kafka").glob("kafka_*.jar")):
            unavailable("Kafka")
        port, controller = free_port(), f"127.0.0.1:{free_port()}"
        self.address = f"127.0.0.1:{port}"
        self.url = f"kafka://{self.address}"
        self.guarded = f"127.0.0.1:{free_port()}"
        self.certificate, key = certify(folder)
        (folder / "keys.pem").write_text(key.read_text() + self.certificate.read_text())
        listeners = {"PLAINTEXT": self.address, "SASL_SSL": self.guarded, "CONTROLLER": controller}
        protocols = ("PLAINTEXT:PLAINTEXT", "SASL_SSL:SASL_SSL", "CONTROLLER:PLAINTEXT")
        logins = "org.apache.kafka.common.security"
        plain = f'{logins}.plain.PlainLoginModule required user_ada="p@ss";'
        scram = f"{logins}.scram.ScramLoginModule required;"
        settings = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@{controller}",
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://{address}" for name, address in listeners.items()),
            "listener.security.protocol.map": ",".join(protocols),
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "keys.pem",
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": plain,
            "listener.name.sasl_ssl.scram-sha-256.sasl.jaas.config": scram,
            "listener.name.sasl_ssl.scram-sha-512.sasl.jaas.config": scram,
            "log.dirs": folder / "data",
            "num.partitions": 2,
            "offsets.topic.num.partitions": 1,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 4000,
            "log.cleaner.enable": "false",
        }
        file = folder / "server.properties"
        file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        java = [program("java"), "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        java += ["-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", f"{jars}/*"]
        cluster = base64.urlsafe_b64encode(b"podwall-cluster!").decode().rstrip("=")
        formatting = ["kafka.tools.StorageTool", "format", "-t", cluster, "-c", file]
        formatting += [f"--add-scram=SCRAM-SHA-{n}=[name=ada,password=p@ss]" for n in (256, 512)]
        subprocess.run([*java, *formatting], check=True)
        command = [*java, "kafka.Kafka", file]
        super().__init__(command, port=port, log=folder / "kafka.log", patience=300)

    def producer(self, **options):
        from aiokafka import AIOKafkaProducer

        return AIOKafkaProducer(bootstrap_servers=self.address, acks="all", **options)

    async def create_topic(self, name, settings):
        from aiokafka.admin import AIOKafkaAdminClient, NewTopic

        admin = AIOKafkaAdminClient(bootstrap_servers=self.address)
        await admin.start()
        try:
            await admin.create_topics([NewTopic(name, 1, 1, topic_configs=settings)])
        finally:
            await admin.close()

    async def send(self, subject, *bodies, headers=None, **options):
        pairs = [(name, value.encode()) for name, value in (headers or {}).items()]
        async with self.producer(**options) as producer:
            sent = [await producer.send(subject, body, headers=pairs) for body in bodies]
            await asyncio.gather(*sent)

    async def read(self, subject):
        from aiokafka import AIOKafkaConsumer

        options = {"bootstrap_servers": self.address, "auto_offset_reset": "earliest"}
        async with AIOKafkaConsumer(subject, **options) as consumer:
            count = sum((await consumer.end_offsets(list(consumer.assignment()))).values())
            records = [await consumer.getone() for _ in range(count)]
        return [(r.value, {name: value.decode() for name, value in r.headers}) for r in records]


def cloudevent(id, data, **attributes):
    usual = {"specversion": "1.0", "id": id, "source": "/outside", "type": "Order", "data": data}
    return json.dumps(usual | attributes).encode()
