"""What Temporal's history holds, and what it must not."""

import logging
import time
from contextlib import closing, suppress

import pytest
from temporalio.service import RPCError

from podwall import Fatal, Ref, Runtime, ask, each, pipeline, stage
from podwall.engines.temporal.workflow import Plan, RunWorkflow
from tests.backends import Temporal
from tests.conformance.effects import effect
from tests.conformance.site import Site, until
from tests.temporal.recording import SHORT_HISTORIES, undone
from tests.temporal.workflows import activities, histories_of, workflow_of

pytestmark = pytest.mark.servers

SECRET = "account 4711"
a = effect("a")


@stage(compensate=lambda result: None)
async def enlarge(text: str) -> str:
    return text * 300_000  # past Temporal's limit of 2 MB


@stage(concurrency=1)  # a limit, so the activity before it does not go on with it
async def complain(text: str) -> str:
    raise Fatal(text[:100])


@pipeline
def private(text: Ref[str]) -> Ref[str]:
    return complain(enlarge(text))


async def test_an_activity_has_its_first_stages_name_and_no_payload(site):
    async with site.runtime(private) as runtime:
        assert SECRET in (await runtime.run(private, SECRET, id="r")).error.message
        [history] = await histories_of(site, "r")
    assert activities(history) == [("enlarge", "enlarge:1"), ("complain", "complain:1")]
    assert site.events("r", "compensated"), "the second activity went on with that"
    stored = b"".join(event.SerializeToString() for event in history.events)
    assert b"complain:1" in stored and SECRET.encode() not in stored


@pipeline
def many(numbers: Ref[list[int]]) -> Ref[list[int]]:
    return each(numbers, a, concurrency=4)


async def test_a_long_run_continues_as_new_and_repeats_no_call(tmp_path, postgres_url, monkeypatch):
    monkeypatch.setattr("podwall.engines.temporal.transactions._MOST_FOLLOWING", 0)
    with (
        Temporal(tmp_path, settings=SHORT_HISTORIES) as server,
        closing(Site(tmp_path, postgres_url, server.url)) as site,
    ):
        async with site.runtime(many) as runtime:
            assert (await runtime.run(many, list(range(40)), id="r")).output == list(range(1, 41))
            histories = await histories_of(site, "r")
        assert sorted(site.world.notes("a ")) == sorted(f"a {n}" for n in range(40))
    assert len(histories) > 2
    assert max(len(history.events) for history in histories) < 120


@pipeline
def asking(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How much?", a(n), answer=int)


async def test_a_run_that_waits_for_a_person_keeps_no_workflow_open(site):
    async with site.runtime(asking) as runtime:
        assert (await runtime.run(asking, 0, id="r")).status == "waiting"
        [history] = await histories_of(site, "r")
    assert history.events[-1].HasField("workflow_execution_completed_event_attributes")


async def test_temporals_timer_ends_a_backoff_without_the_sweep(site, monkeypatch):
    monkeypatch.setattr("podwall.engines.poller._POLL", 3600)
    async with site.runtime() as runtime:
        assert (await runtime.run(undone, 0, id="r")).error.stage == "refuse"
    assert [event.step for event in site.events("r", "timer_fired")] == ["shaky"]


async def test_two_ledgers_share_a_namespace_and_a_runs_id(site, tmp_path):
    site.world.set("hold a")
    other = Site(tmp_path, tmp_path / "other.db", site.engine)
    async with site.runtime(many) as first, other.runtime(many) as second:
        await first.start(many, [1], id="r")
        await second.start(many, [10], id="r")
        await site.noted("a ", 2)
        site.world.set("free a")
        assert [(await runtime.wait("r")).output for runtime in (first, second)] == [[2], [11]]


@pipeline
def timed(n: Ref[int]) -> Ref[int]:
    return ask("desk", "How much?", n, answer=int, timeout=3600, default=0)


async def test_a_host_whose_clock_is_a_day_ahead_fires_no_timer_early(site, monkeypatch):
    async with Runtime(site.ledger, engine=site.engine) as runtime:
        await runtime.run(timed, 0, id="r")
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 86_400)
    async with Runtime(site.ledger, engine=site.engine, serve=[timed]) as runtime:
        await runtime.answer((await runtime.inbox())[0].id, 7)
        assert (await runtime.wait("r", ended=True)).output == 7


async def test_a_workflow_that_outlives_an_erased_run_ends_quietly(site, caplog):
    async def has_begun():
        with suppress(RPCError):
            return await workflow.describe()

    async with site.runtime(timed) as runtime:
        await runtime.run(timed, 0, id="r")
        workflow = await workflow_of(site, "r")
        await until(has_begun)
        await runtime.cancel("r")
        await runtime.erase(run="r")
        await workflow.signal(RunWorkflow.follow, Plan("r", 100, wake_in=0))  # its hour is over
        await workflow.result()
    assert [r.message for r in caplog.records if r.levelno >= logging.WARNING] == []
