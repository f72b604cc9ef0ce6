"""The relay, against faults that real clients show only now and then."""

import asyncio
import json
from contextlib import suppress

import pytest

from podwall import Choreography, Runtime, stage
from podwall.work.bus.cloudevents import BrokerMessage
from tests.choreography.shop import Order, audit, reserve
from tests.conformance.site import until


@pytest.mark.parametrize("loss", [ConnectionError, asyncio.CancelledError])
async def test_it_reconnects_and_leaves_though_a_client_swallows_cancellations(monkeypatch, loss):
    opened, closed = [], []

    class Connection:
        def __init__(self, broker): ...

        async def open(self):
            opened.append(self)

        async def join(self, subject, group): ...

        async def listen(self, group, take):
            if len(opened) == 1 and group.endswith("Order"):
                raise loss
            with suppress(asyncio.CancelledError):
                await asyncio.Future()
            await asyncio.Future()

        async def close(self):
            closed.append(self)

    monkeypatch.setattr("podwall.work.bus.relay._connection_type", lambda _: Connection)
    shop = Choreography("c", stages=[audit, reserve])
    async with Runtime(":memory:", serve=[shop], broker="nats://127.0.0.1:1"):
        await until(lambda: len(opened) == 2)
    assert closed == opened


async def test_a_message_that_reuses_an_id_in_another_correlation_is_a_dead_letter():
    taken = []

    @stage
    async def take(order: Order) -> None:
        taken.append(order.n)

    shop = Choreography("c", stages=[take])
    async with Runtime(":memory:", serve=[shop]) as runtime:
        for correlation in "aab":
            head = {
                "specversion": "1.0",
                "id": "o",
                "source": "/till",
                "correlationid": correlation,
            }
            message = BrokerMessage(correlation, json.dumps(head | {"data": {"n": 1}}).encode(), {})
            await runtime._worker.publisher.receive(shop, "Order", message)
        await runtime.idle()
        [page] = await runtime.inbox()
    assert taken == [1]
    assert "had used the id 'o' before" in page.text


async def test_a_dead_letter_does_not_quote_a_huge_key_whole():
    parts = json.dumps({"x" * 100_000: "one"})
    body = {"specversion": "1.0", "id": "o", "source": "/till", "partversions": parts}
    shop = Choreography("c", stages=[reserve])
    async with Runtime(":memory:", serve=[shop]) as runtime:
        message = BrokerMessage("1", json.dumps(body).encode(), {})
        await runtime._worker.publisher.receive(shop, "Order", message)
        [page] = await runtime.inbox()
    assert "partversions" in page.text
    assert len(page.text) < 3000
