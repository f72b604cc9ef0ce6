"""Between services, through real brokers, with a plain client at both ends."""

import asyncio
import json
import signal
import sqlite3
import uuid
from contextlib import closing

import pytest
from pydantic import BaseModel

from podwall import Choreography, PodwallError, stage
from podwall.work.bus.brokers import broker_of
from tests.choreography.brokers import Nats, certify, cloudevent
from tests.choreography.shop import (
    Order,
    Reserved,
    audit,
    calls,
    chain,
    charge,
    dead,
    fates,
    reserve,
    ship,
    trace,
)
from tests.conformance.site import Site, until
from tests.conformance.world import world

pytestmark = [pytest.mark.servers, pytest.mark.timeout(600)]

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
CONTEXT = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "tracestate": "vendor=7"}


@pytest.fixture
def prefix():
    return f"t{uuid.uuid4().hex[:8]}"


@pytest.fixture
def service(tmp_path):
    """Makes sites that share the world, each with a ledger of its own."""
    return lambda name="ledger": Site(tmp_path, tmp_path / f"{name}.db", "local")


async def test_a_plain_client_is_at_both_ends_of_two_services(broker, service, prefix):
    first, second, url = service("first"), service("second"), f"{broker.url}/{prefix}"
    order = cloudevent("o", {"n": 1})
    await broker.send(f"{prefix}.Order", order, order, headers=CONTEXT)
    async with first.runtime(Choreography("a", stages=[reserve, ship]), broker=url) as a:
        async with second.runtime(Choreography("b", stages=[charge]), broker=url):
            await first.noted("ship")
        await a.idle()
    ((body, headers),) = await broker.read(f"{prefix}.Shipped")
    event = json.loads(body)
    assert headers["content-type"] == "application/cloudevents+json"
    assert (event["specversion"], event["type"], event["data"]) == ("1.0", "Shipped", {"n": 1})
    assert (event["correlationid"], event["source"], event["hops"]) == ("o", "/podwall/a.ship", 3)
    assert event["causationid"] == trace(second, "o")["events"][1]["id"]
    assert headers["traceparent"] == event["traceparent"] != CONTEXT["traceparent"]
    assert (event["traceparent"].split("-")[1], headers["tracestate"]) == (TRACE, "vendor=7")
    assert calls(first) == ["reserve 1", "charge 1", "ship 1"]
    assert trace(first, "o")["events"][0]["duplicates"] == 1


async def test_bad_messages_are_dead_with_their_reasons_and_block_nothing(broker, service, prefix):
    bad = {
        b"\xff\x00 not json": "it is not JSON",
        b"": "it is not JSON",
        b"[" * 100_000: "levels",
        cloudevent("a", {"n": 1}, specversion="9"): "unknown CloudEvents version",
        cloudevent("b", {"n": 1}, dataversion=2): "unknown version Order@v2",
        cloudevent("c", {"n": "many"}): "field 'n'",
        cloudevent("d\0", {"n": 1}): "field 'id'",
    }
    site, subject = service(), f"{prefix}.Order"
    await broker.send(subject, *bad, b'{"n": 2}')
    binary = {"ce-specversion": "1.0", "ce-id": "bin", "ce-source": "/x", "ce-type": "Order"}
    await broker.send(subject, b'{"n": 3}', headers=binary)
    shop = Choreography("c", owner="oncall", stages=[reserve])
    async with site.runtime(shop, broker=f"{broker.url}/{prefix}") as runtime:
        await runtime.idle()
        assert [page.owner for page in await runtime.inbox()] == ["oncall"]
    assert sorted(calls(site)) == ["reserve 2", "reserve 3"]
    assert fates(site, "bin")[0] == ("Order", "consumed")
    reasons = [letter["error"]["message"] for letter in dead(site)]
    assert len(reasons) == len(bad)
    for expected in bad.values():
        reasons.remove(next(reason for reason in reasons if expected in reason))


class Note(BaseModel):
    text: str
    numbers: list[float | int] = []


async def test_an_own_event_comes_back_harmlessly_and_a_huge_one_pages(broker, service, prefix):
    @stage
    async def read(note: Note) -> None:
        world().note(f"read {len(note.text)}")

    site, odd = service(), Note(text="é\0\U0001f600", numbers=[1e22, 1.0, -0.0, 1e-7, 2**70])
    notes = Choreography("c", stages=[read])
    async with site.runtime(notes, broker=f"{broker.url}/{prefix}") as runtime:
        await runtime.publish(Note(text="x" * 2**21), id="huge")
        await runtime.publish(odd, id="odd")
        await runtime.idle()
        (page,) = await runtime.inbox()
    assert "The broker refuses the Note 'huge'" in page.text
    assert (sorted(calls(site)), dead(site)) == (["read 2097152", "read 3"], [])
    ((body, _),) = await broker.read(f"{prefix}.Note")
    assert Note(**json.loads(body)["data"]) == odd
    assert trace(site, "odd")["events"][0]["duplicates"] == 0


def compressible(n):
    """A producer leaves a batch uncompressed unless that makes it smaller."""
    return cloudevent(f"o{n}", {"n": n}, padding="x" * 2000)


async def test_kafka_events_are_read_in_every_compression(kafka, service, prefix):
    site, codecs = service(), ["snappy", "lz4", "zstd", "gzip", None]
    for n, codec in enumerate(codecs):
        await kafka.send(f"{prefix}.Order", compressible(n), compression_type=codec)
    shop = Choreography("c", stages=[reserve])
    async with site.runtime(shop, broker=f"{kafka.url}/{prefix}") as runtime:
        await runtime.idle()
    assert sorted(calls(site)) == [f"reserve {n}" for n in range(len(codecs))]


async def test_a_blocked_subscription_pages_and_loses_nothing(
    kafka, service, prefix, monkeypatch, caplog
):
    site, url, topic = service(), f"{kafka.url}/{prefix}", f"{prefix}.Order"
    await kafka.create_topic(topic, {})
    for n, codec in enumerate([None, "snappy", None]):
        await kafka.send(topic, compressible(n), compression_type=codec)
    await kafka.send(f"{prefix}.Reserved", b'{"n": 7}')
    monkeypatch.setattr("podwall.work.bus.relay._AFTER_BLOCK", 5)
    shop = Choreography("c", owner="oncall", stages=[reserve, audit])
    async with site.runtime(shop, broker=url) as runtime:
        with monkeypatch.context() as broken:
            broken.setattr("aiokafka.codec.cramjam", None)
            with pytest.raises(PodwallError, match=f"cannot get past a message of {topic}"):
                await runtime.idle()
            await site.noted("audit 7")
            [page] = await runtime.inbox()
            assert page.owner == "oncall" and "snappy" in page.text
        await site.noted("reserve", 3)
    assert sorted(calls(site, "reserve")) == ["reserve 0", "reserve 1", "reserve 2"]
    assert "is back" not in caplog.text


async def test_kafka_transactions_leave_no_backlog_and_an_aborted_one_no_event(
    kafka, service, prefix
):
    site, topic = service(), f"{prefix}.Order"
    await kafka.create_topic(topic, {})
    async with kafka.producer(transactional_id=prefix) as producer:
        for n, end in enumerate([producer.commit_transaction, producer.abort_transaction]):
            await producer.begin_transaction()
            await producer.send_and_wait(topic, cloudevent(f"o{n}", {"n": n}))
            await end()
    shop = Choreography("c", stages=[reserve])
    async with site.runtime(shop, broker=f"{kafka.url}/{prefix}") as runtime:
        await site.noted("reserve")
        await asyncio.wait_for(runtime.idle(), 60)
    assert calls(site) == ["reserve 0"]


@stage
async def skim(note: Note) -> None: ...


async def test_kafka_gets_a_large_event_if_its_topic_allows_that(kafka, service, prefix):
    await kafka.create_topic(f"{prefix}.Note", {"max.message.bytes": "10000000"})
    notes = Choreography("c", stages=[skim])
    async with service().runtime(notes, broker=f"{kafka.url}/{prefix}") as runtime:
        await runtime.publish(Note(text="x" * 2**21))
        await runtime.idle()
        assert await runtime.inbox() == []
    ((body, _),) = await kafka.read(f"{prefix}.Note")
    assert len(json.loads(body)["data"]["text"]) == 2**21


async def test_a_full_stream_pages_and_is_no_outage(nats, service, prefix, caplog):
    await nats.create_stream(prefix, max_msgs=1, discard="new")
    notes = Choreography("c", stages=[skim])
    async with service().runtime(notes, broker=f"{nats.url}/{prefix}") as runtime:
        for name in ("fits", "excess"):
            await runtime.publish(Note(text=name), id=name)
            await runtime.idle()
        [page] = await runtime.inbox()
    assert "refuses the Note 'excess': maximum messages exceeded" in page.text
    assert "cannot be used" not in caplog.text


async def test_a_long_outage_pages_until_it_is_over(service, tmp_path, monkeypatch):
    async def is_cleared():
        return not await runtime.inbox()

    monkeypatch.setattr("podwall.work.bus.relay._PAGE_OUTAGE_AFTER", 0)
    server, notes = Nats(tmp_path), Choreography("c", owner="oncall", stages=[skim])
    async with service().runtime(notes, broker=server.url) as runtime:
        [page] = await until(runtime.inbox)
        assert page.owner == "oncall" and "'c' gets no events" in page.text
        with server:
            await until(is_cleared)


async def test_nothing_is_acknowledged_before_it_is_durable(broker, service, prefix, caplog):
    site, url = service(), f"{broker.url}/{prefix}"
    shop = Choreography("c", stages=[reserve])
    await broker.send(f"{prefix}.Order", cloudevent("first", {"n": 1}))
    async with site.runtime(shop, broker=url) as runtime:
        await runtime.idle()
        with closing(sqlite3.connect(site.ledger)) as rival:
            rival.execute("BEGIN IMMEDIATE")
            await broker.send(f"{prefix}.Order", cloudevent("second", {"n": 2}))
            await until(lambda: "locked" in caplog.text)
            group = broker_of(url).group("c", "Order")
            assert await runtime._worker.relay._connection.has_backlog(group)
        await runtime.idle()
    assert calls(site) == ["reserve 1", "reserve 2"]


async def test_on_each_engine_events_wait_in_the_ledger_while_the_broker_is_down(site, tmp_path):
    server = Nats(tmp_path)
    async with site.runtime(chain, broker=server.url) as runtime:
        await runtime.publish(Order(n=1), id="o")
        await until(lambda: fates(site, "o")[-1] == ("Shipped", "no_subscriber"))
        assert {event["broker"] for event in trace(site, "o")["events"]} == {"unsent"}
        with server:
            await until(lambda: {e["broker"] for e in trace(site, "o")["events"]} == {"sent"})
            await runtime.idle()
            server.restart(signal.SIGKILL)
            await server.send("podwall.Order", b"\0", cloudevent("p", {"n": 2}))
            await site.noted("ship 2")
            await runtime.idle()
            assert len(await server.read("podwall.Shipped")) == 2
    assert (calls(site, "ship"), len(dead(site))) == (["ship 1", "ship 2"], 1)


async def is_let_in(site, url, caplog):
    """Whether an event reaches the broker. If not, the worker has said why."""
    caplog.clear()
    async with site.runtime(Choreography("c", stages=[audit]), broker=url) as runtime:
        event = await runtime.publish(Reserved(n=1))

        def is_sent():
            return trace(site, event)["events"][0]["broker"] == "sent"

        await until(lambda: is_sent() or "cannot be used" in caplog.text)
        assert "wrong-word" not in caplog.text
        return is_sent()


async def test_nats_behind_tls_and_a_password(service, tmp_path, caplog, monkeypatch):
    site, (certificate, key) = service(), certify(tmp_path)
    tls = ["--tls", "--tlscert", certificate, "--tlskey", key]
    with Nats(tmp_path, "--user", "ada", "--pass", "p@ss", *tls) as server:
        url = server.url.replace("//", "//ada:{}@")
        assert not await is_let_in(site, url.format("p%40ss"), caplog)
        assert "certificate" in caplog.text
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert not await is_let_in(site, url.format("wrong-word"), caplog)
        assert "Authorization" in caplog.text
        assert await is_let_in(site, url.format("p%40ss"), caplog)


async def test_kafka_behind_tls_and_a_password(service, kafka, prefix, caplog, monkeypatch):
    site, url = service(), f"kafka+tls://ada:{{}}@{kafka.guarded}/{prefix}"
    assert not await is_let_in(site, url.format("p%40ss"), caplog)
    assert "certificate" in caplog.text
    monkeypatch.setenv("SSL_CERT_FILE", str(kafka.certificate))
    assert not await is_let_in(site, url.format("wrong-word"), caplog)
    for sasl in ("", "?sasl=scram-sha-256", "?sasl=scram-sha-512"):
        assert await is_let_in(site, url.format("p%40ss") + sasl, caplog)
