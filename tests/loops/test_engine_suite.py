"""pydantic-ai's own suite for durable engines. A run recovers from a copy of its first events."""

import asyncio
import os
from itertools import count

import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from podwall import Runtime
from podwall.core import events
from podwall.integrations.loops.capability import Durability
from podwall.ledger import history, payloads
from podwall.ledger.database import Database
from podwall.ledger.journal import Author, Journal
from tests.loops.scripted import around


class Engine:
    name = "podwall"

    def __init__(self, folder):
        self._ledgers = (folder / f"{number}.db" for number in count())
        self._runs = {}

    def durability(self):
        return Durability()

    async def run(self, agent, prompt):
        return await self._finish(next(self._ledgers), around(agent), prompt)

    async def recover(self, run, *, after=None):
        whole, prompt = self._runs[run.id]
        ledger = next(self._ledgers)
        await asyncio.to_thread(
            copy_run, run.id, ledger, len(run.units) if after is None else after
        )
        return await self._finish(ledger, whole, prompt)

    async def _finish(self, ledger, whole, prompt):
        self._runs[str(ledger)] = whole, prompt
        async with Runtime(ledger, serve=[whole]) as runtime:
            while (run := await runtime.run(whole, prompt, id="r")).status == "waiting":
                for question in await runtime.inbox():
                    await runtime.answer(question.id, {"approved": True}, by="suite")
            made = [e.data async for e in runtime.events("r") if e.kind == "call_made"]
        output = run.output if run.error is None else RuntimeError(run.error.message)
        return EngineRun(str(ledger), output, units=[call["key"] for call in made])


def copy_run(source, target, units):
    """Copy the run as it was when `units` of its calls had their results."""
    old, new, journal, by = Database(source), Database(target), Journal(), Author("suite")
    with old.read() as reading, new.write() as tx:
        past = history.load(reading, "r")
        started = past.entries[0].event
        stored, raw = journal.graph(reading, started.graph), payloads.raw(reading, started.digest)
        run = journal.begin(tx, "r", stored, raw, started.digest, by)
        for _, _, event, *_ in past.entries[1:]:
            if not units:
                break
            if isinstance(event, events.Report | events.AttemptStarted | events.Answered):
                digest = getattr(event, "digest", None)
                run.append(tx, event, by, digest and payloads.raw(reading, digest))
                units -= isinstance(event, events.Sealed)
    old.close()
    new.close()


class TestPodwall(DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path):
        return Engine(tmp_path)

    @pytest.fixture(autouse=True)
    def no_skips_in_ci(self, monkeypatch):
        if os.environ.get("CI"):
            monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")

    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"
