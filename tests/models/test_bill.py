"""Fifty agents in three workers, held against the provider's own bill and its own count."""

import asyncio
import os
import random
import re
import signal
from collections import Counter
from decimal import Decimal
from functools import partial

import pytest

from podwall import Rate, Ref, Retry, pipeline
from podwall.core.values import ENDED
from podwall.define.contracts import Payload
from podwall.define.pipeline import program_of
from podwall.ledger import history, runs
from podwall.ledger.database import Database
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Author
from podwall.ledger.store import Ledger
from podwall.work.worker_context import worker_of
from tests.cli.shell import Shell
from tests.conformance.site import until
from tests.models.cloud import Answer, Error
from tests.models.doors import Door

pytestmark = [
    pytest.mark.servers,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore:Model .* is deprecated"),
]

AGENTS, DOLLARS, PER_MINUTE = 50, Decimal("0.03"), 40_000
DOORS = [
    Door("loop", "chat"),
    Door("loop", "anthropic"),
    Door("stage", "responses"),
    Door("stage", "google"),
    Door("loop", "google"),
    Door("chat", "chat"),
    Door("graph", "chat"),
]


def look() -> str:
    return "An owl. " * 20


def pipeline_at(number, url):
    door = DOORS[number]
    options = {"rate": Rate("cloud", tokens_per_minute=PER_MINUTE), "retry": Retry(8, delay=0)}
    if door.kind in ("loop", "stage"):
        options["tools"] = [look]
    else:
        options["settings"] = {"max_tokens": 1500}
    step = door.step(url, **options)

    @pipeline(name=f"door-{number}", dollars=DOLLARS, labels=lambda topic: {"agent": topic})
    def ask(topic: Ref[str]) -> Ref[str]:
        return step(topic)

    return ask


def __getattr__(name):
    """The workers' pipelines, which find the provider in their environment."""
    if not name.startswith("DOOR_"):
        raise AttributeError(name)
    return pipeline_at(int(name.removeprefix("DOOR_")), os.environ["CLOUD_URL"])


def agent_of(request):
    return re.search(r"agent-\d+", request.text)[0]


def answering(chance):
    """Every other agent with a tool would go on until it is stopped."""

    def answer(request):
        if chance.random() < 0.1:
            return Error("throttled")
        turns, is_endless = request.text.count("An owl. " * 20), agent_of(request)[-1] in "13579"
        goes_on = "look" in request.text and (is_endless or turns < 2)
        return Answer(
            tool="look" if goes_on else None,
            text="" if goes_on else "Owls hunt.",
            reasoning=chance.randrange(1200),
            cached=chance.choice([0, 40]),
            seconds=chance.uniform(0.05, 0.4),
        )

    return answer


def busiest_minute(requests, moment):
    times = [(moment(request), request.tokens) for request in requests]
    return max(sum(tokens for at, tokens in times if 0 <= at - start <= 60) for start, _ in times)


@pytest.mark.parametrize("kills", [0, 3])
async def test_the_bill_keeps_to_each_cap_and_the_count_to_the_rate(
    site, serve, monkeypatch, kills
):
    cloud = serve(answering(random.Random(1)))
    monkeypatch.setenv("CLOUD_URL", cloud.url)
    served = [__getattr__(f"DOOR_{number}") for number in range(len(DOORS))]
    for number, one in enumerate(served):
        monkeypatch.setitem(globals(), f"DOOR_{number}", one)
    workers = [site.spawn(*served) for _ in range(3)]
    await site.noted("worker ready", 3)
    await leave_to_workers(site, served)

    def are_over():
        return all(run.status in ENDED for run in site.read(runs.search))

    killed = seen = 0
    while not are_over():
        await asyncio.sleep(0.05)
        in_flight = any(not request.ended for request in cloud.requests)
        is_due = killed < kills and in_flight and len(cloud.requests) > 30 * (killed + 1)
        if is_due and kill_in_a_request(site, workers):
            workers.append(site.spawn(*served))
            killed += 1
            await site.noted("worker ready", 3 + killed)
        elif not in_flight and seen == len(cloud.requests):
            site.clock.skip(3)  # the minutes pass quickly, but never under a request
        seen = len(cloud.requests)
    await until(lambda: all(request.ended for request in cloud.requests))

    bills = Counter()
    for request in cloud.requests:
        bills[agent_of(request)] += request.dollars
    lines = Shell(site.folder)("costs", "--by=agent", "--json", "--ledger", site.ledger).json
    charged = {line["key"]: Decimal(line["dollars"]) for line in lines}
    endings = Counter(run.error.kind if run.error else "ok" for run in site.read(runs.search))
    minutes = [busiest_minute(cloud.requests, at) for at in (lambda r: r.began, lambda r: r.ended)]
    print(
        len(cloud.requests),
        cloud.bill,
        sum(charged.values()),
        max(bills.values()),
        minutes,
        endings,
    )
    assert killed == kills and len(charged) == AGENTS and endings.keys() == {"ok", "limit"}
    assert all(bills[agent] <= charged[agent] <= DOLLARS for agent in bills)
    assert max(bills.values()) > DOLLARS * Decimal("0.8")  # so the caps were what stopped them
    assert PER_MINUTE / 2 < max(minutes) <= PER_MINUTE < cloud.bill[0] / 2
    if kills:
        assert sum(charged.values()) > cloud.bill[1]  # some request was cut off
    else:
        assert charged == bills
        assert sum(line["tokens"] for line in lines) == cloud.bill[0]


def kill_in_a_request(site, workers):
    """Kill the oldest worker that holds a reservation. It is stopped, so that it cannot settle."""

    def holders(tx):
        states = (history.load(tx, run.id).state for run in runs.search(tx))
        steps = (holds for state in states for holds in state.spending.holds.values())
        tokens = (hold.reserved.token for holds in steps for hold in holds.values())
        return {int(worker_of(token).split("-")[-2]) for token in tokens}

    for worker in workers:
        worker.popen.send_signal(signal.SIGSTOP)
        if worker.popen.pid in site.read(holders):
            worker.kill()
            workers.remove(worker)
            return True
        worker.popen.send_signal(signal.SIGCONT)
    return False


async def leave_to_workers(site, served):
    """Start the runs without holding them, as a delivery from the bus is started."""
    graphs = [StoredGraph(program_of(one).graph) for one in served]
    ledger = Ledger(Database(site.ledger, now=site.clock.now))

    def begin(name, graph, tx):
        given = Payload.of(f'"{name}"'.encode())
        ledger.journal.begin(tx, name, graph, *given, Author("test"), labels={"agent": name})

    for number in range(AGENTS):
        start = partial(begin, f"agent-{number}", graphs[number % len(graphs)])
        await ledger.write(start, retry_forever=True)
        await asyncio.sleep(0.03)  # or one worker would take them all
    await ledger.close()
