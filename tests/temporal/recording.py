"""Record the histories that `test_replay` replays: `python -m tests.temporal.recording NAME`.

Add a recording for each release that changes the workflow, and keep the earlier ones.
"""

import asyncio
import json
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from podwall import Ref, Retry, context, each, pipeline, stage, wait_for
from tests.backends import Temporal
from tests.conformance.effects import effect, refuse, same, total
from tests.conformance.site import Site, until
from tests.temporal.workflows import histories_of, workflow_of

FOLDER = Path(__file__).parent / "histories"
SHORT_HISTORIES = ["limit.historyCount.suggestContinueAsNew=60"]

a = effect("a")


@stage(retry=Retry(2, delay=1))
async def shaky(n: int) -> int:
    if context().attempt == 1:
        raise ConnectionError
    return n


@pipeline
def undone(n: Ref[int]) -> Ref[int]:
    return refuse(total(a(n), shaky(n)))


@pipeline
def signalled(n: Ref[int]) -> Ref[int]:
    return same.after(wait_for("go", int, timeout=3600))(n)


@pipeline
def long(numbers: Ref[list[int]]) -> Ref[list[int]]:
    return each(numbers, same, concurrency=3)


async def record(site):
    found = {}
    async with site.runtime(undone, signalled, long) as runtime:
        await runtime.run(undone, 0, id="undone")
        await runtime.run(long, list(range(14)), id="long")
        await runtime.run(signalled, 0, id="signalled")
        await until(lambda: has_timer(site, "signalled"))
        await runtime.signal("signalled", "go", 1)
        for run_id in ("undone", "long", "signalled"):
            found[run_id] = await histories_of(site, run_id)
    async with site.runtime() as runtime:
        await runtime.run(signalled, 0, id="dismissed")
        await until(lambda: has_timer(site, "dismissed"))
    return found | {"dismissed": await histories_of(site, "dismissed")}


async def has_timer(site, run_id):
    await asyncio.sleep(1)
    history = await (await workflow_of(site, run_id)).fetch_history()
    return history.events[-1].HasField("timer_started_event_attributes")


def main(name):
    with (
        patch("socket.gethostname", lambda: "host"),
        patch("podwall.engines.poller._POLL", 3600),  # or the sweep may come before a timer
        patch("podwall.engines.temporal.transactions._MOST_FOLLOWING", 0),  # for long histories
        tempfile.TemporaryDirectory() as folder,
        Temporal(folder, settings=SHORT_HISTORIES) as server,
        closing(Site(Path(folder), f"{folder}/ledger.db", server.url)) as site,
    ):
        found = asyncio.run(record(site))
    lines = [
        json.dumps({"run": run_id, "history": history.to_json_dict()}) + "\n"
        for run_id, histories in found.items()
        for history in histories
    ]
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    main(*sys.argv[1:])
