"""One ledger and one engine, with workers in this process and in others."""

import asyncio
import inspect
import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

from sqlalchemy import select

from podwall import PodwallError, Runtime
from podwall.ledger import history, schema, workers
from podwall.ledger.database import Database
from podwall.ledger.sql import Query
from tests.conformance.world import WORLD, SkippingClock, World

ROOT = Path(__file__).parents[2]
TIMEOUT = 90


async def until(condition):
    """Wait for a function, sync or async, to give something true, and give that."""
    deadline = time.monotonic() + TIMEOUT
    while True:
        found = condition()
        if found := await found if inspect.isawaitable(found) else found:
            return found
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.02)


class Site:
    """With `skips_leases`, a worker is taken for dead as soon as its process ends, to save time."""

    def __init__(self, folder, ledger, engine, *, skips_leases=False):
        self.skips_leases = skips_leases
        self.folder, self.ledger, self.engine = folder, str(ledger), engine
        self.world, self.clock = World(folder), SkippingClock(folder)
        self._processes = []

    def runtime(self, *serve, **options):
        own = {"engine": self.engine, "resources": {WORLD: self.world}, "clock": self.clock}
        return Runtime(self.ledger, serve=serve, **(own | {"drain": 2} | options))

    def spawn(self, *serve, start=None, prepare=None, drain=2):
        """A worker in a process of its own, for pipelines that are globals of a test module.

        It starts the first pipeline on `start`'s values, by their ids. It calls `prepare` first.
        """
        settings = {
            "site": [str(self.folder), self.ledger, self.engine],
            "serve": [_address_of(pipeline) for pipeline in serve],
            "start": start or {},
            "prepare": prepare and _address_of(prepare),
            "drain": drain,
        }
        command = [sys.executable, "-m", "tests.conformance.worker", json.dumps(settings)]
        self._processes.append(popen := subprocess.Popen(command, cwd=ROOT))
        if self.skips_leases:
            threading.Thread(target=self._end_lease_with, args=[popen], daemon=True).start()
        return Process(popen)

    def history(self, run_id):
        return self.read(lambda tx: history.load(tx, run_id))

    def events(self, run_id, kind):
        return [entry.event for entry in self.history(run_id).entries if entry.event.kind == kind]

    def tickets(self):
        """How many calls wait for a rate's tokens."""
        return len(self.read(lambda tx: tx.all(Query(select(schema.rate_tickets)))))

    def read(self, read):
        database = Database(self.ledger)
        try:
            with database.read() as tx:
                return read(tx)
        finally:
            database.close()

    async def noted(self, prefix, times=1):
        await until(lambda: len(self.world.notes(prefix)) >= times)

    def close(self):
        self.world.set("test-over")
        for process in self._processes:
            process.kill()
            process.wait()

    def _end_lease_with(self, popen):
        popen.wait()
        if self.world.has("test-over"):
            return
        with suppress(PodwallError), closing(Database(self.ledger)) as db, db.write() as tx:
            for worker in workers.registered(tx):
                if worker.split("-")[-2] == str(popen.pid):
                    workers.remove_and_wake(tx, worker)


class Process:
    def __init__(self, popen):
        self.popen = popen

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    async def ended(self):
        await until(lambda: self.popen.poll() is not None)
        return self.popen.returncode

    async def killed(self):
        assert await self.ended() == -signal.SIGKILL


def _address_of(thing):
    modules = [(name, module) for name, module in sys.modules.items() if name.startswith("tests.")]
    return next(
        f"{name}:{attribute}"
        for name, module in modules
        for attribute, value in vars(module).items()
        if value is thing
    )
