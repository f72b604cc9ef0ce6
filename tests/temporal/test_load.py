"""Busy servers, a pooler, and what a run costs them."""

import asyncio
import time
from contextlib import closing
from itertools import islice

import pytest
from temporalio.api.enums.v1 import TimeoutType

from podwall import Ref, Runtime, each, pipeline, stage
from podwall.engines.temporal.transactions import RECHECK
from podwall.ledger.database import Database
from podwall.ledger.verify import verify
from tests.backends import Temporal
from tests.conformance.effects import effect, same, total
from tests.conformance.site import Site
from tests.temporal.workflows import activities, histories_of, workflow_of

pytestmark = pytest.mark.servers


@pipeline
def diamond(n: Ref[int]) -> Ref[int]:
    first = same(n)
    return total(same(first), same(first))


@pipeline
def wide(numbers: Ref[list[int]]) -> Ref[list[int]]:
    return each(numbers, same)


async def test_a_narrow_run_is_one_activity_and_a_wide_fan_out_is_spread(site):
    async with site.runtime(diamond, wide) as runtime:
        assert (await runtime.run(diamond, 1, id="narrow")).output == 2
        assert (await runtime.run(wide, [1] * 8, id="wide")).output == [1] * 8
        [narrow], [spread] = [await histories_of(site, run_id) for run_id in ("narrow", "wide")]
    assert (len(activities(narrow)), len(activities(spread))) == (1, 1 + 8)


async def test_a_starved_server_is_not_given_the_same_tasks_over_and_over(tmp_path, postgres_url):
    with (
        Temporal(tmp_path) as server,
        closing(Site(tmp_path, postgres_url, server.url)) as site,
    ):
        async with site.runtime(diamond, drain=0) as runtime:
            runs = [asyncio.create_task(runtime.run(diamond, 1)) for _ in range(100)]
            with server.starved(0.15):
                # The server itself loses a few tasks, and sends those again only after a minute.
                for run in islice(asyncio.as_completed(runs, timeout=150), 80):
                    assert (await run).output == 2
            for run in runs:
                run.cancel()
            histories = runtime._worker.engine._client.list_workflows().map_histories()
            events = [event async for history in histories for event in history.events]
    assert len(events) > 400 and sum(map(is_done_again, events)) < 20


def is_done_again(event):
    timeout = event.workflow_task_timed_out_event_attributes.timeout_type
    attempt = event.activity_task_started_event_attributes.attempt
    return timeout == TimeoutType.TIMEOUT_TYPE_START_TO_CLOSE or attempt > 1


async def test_stages_begin_while_runs_are_still_being_started_on_a_slow_ledger(
    postgres, site, monkeypatch
):
    commits, write = [], Database.write
    monkeypatch.setattr(Database, "write", lambda *given: commits.append(1) or write(*given))
    with postgres.delayed(site.ledger, 0.003) as url:
        async with Site(site.folder, url, site.engine).runtime(diamond) as runtime:
            ids = [f"r{n}" for n in range(300)]
            await asyncio.gather(*(runtime.start(diamond, 1, id=id) for id in ids))
            first = [event async for event in runtime.events(ids[0])]
            last = await anext(aiter(runtime.events(ids[-1])))
            assert {(await runtime.wait(id)).output for id in ids} == {2}
    assert next(e.at for e in first if e.kind == "attempt_started") < last.at
    assert len(commits) < 2 * len(ids), "each run has six writes"


held = effect("held")


@pipeline
def slow(n: Ref[int]) -> Ref[int]:
    return held(same(n))


async def test_a_stage_of_half_a_minute_costs_one_heartbeat(site):
    site.world.set("hold held")
    async with site.runtime(slow) as runtime:
        await runtime.start(slow, 0, id="r")
        await site.noted("held ")
        site.clock.skip(int(RECHECK))  # its holder looks, and must find nothing to add
        workflow, heartbeats, began = await workflow_of(site, "r"), set(), time.monotonic()
        while time.monotonic() < began + 30:
            [pending] = (await workflow.describe()).raw_description.pending_activities
            heartbeats.add(pending.last_heartbeat_time.seconds)
            await asyncio.sleep(0.5)
        site.world.set("free held")
        assert (await runtime.wait("r")).output == 1
    assert 1 <= len(heartbeats - {0}) <= 2


@stage(concurrency=2)
async def limited(n: int) -> int:
    return n + 1


@pipeline
def gated(n: Ref[int]) -> Ref[int]:
    return same(limited(same(n)))


async def test_workers_share_pgbouncers_connections(postgres, postgres_url, temporal):
    with postgres.pooled(postgres_url) as url:
        options = {"engine": temporal.url, "serve": [gated]}
        async with Runtime(url, **options) as one, Runtime(url, **options) as other:
            runs = await asyncio.gather(*((one, other)[n % 2].run(gated, n) for n in range(20)))
        assert [run.output for run in runs] == list(range(1, 21))
        with closing(Database(url)) as database:
            assert verify(database).problems == []
