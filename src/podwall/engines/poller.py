"""Polling the ledger for runs that are due, and for workers that have died."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from podwall.base.errors import ConflictError, LedgerError
from podwall.ledger import workers
from podwall.ledger.files import ReplacedError
from podwall.ledger.liveness import Lease
from podwall.ledger.sql import Tx
from podwall.ledger.store import complete_future
from podwall.work.runs.starts import configure_queue
from podwall.work.runs.watcher import may_be_admitted
from podwall.work.worker_context import WorkerContext

_POLL = 0.125  # seconds; a shorter one wakes runs sooner, and makes an idle worker cost more

# Runs of one pipeline that a worker keeps in memory. Past this, it takes up no more of them than
# its own callers start. Each pipeline has its own bound, so that no backlog shuts the others out.
MOST_HELD = 1000
_QUEUED_SAMPLE = 50  # runs that `idle` looks at, to tell whether any queue still moves

_log = logging.getLogger("podwall")


class Poller:
    def __init__(
        self,
        worker: WorkerContext,
        engine: str,
        lease: Lease,
        resume: Callable[[str], Awaitable[None]],
        held: Callable[[str], int],
        batch_size: int,
        remove_dead: Callable[[Tx, str], None] = workers.remove,
    ) -> None:
        """`held` counts a pipeline's runs in memory. A poll resumes about `batch_size` runs."""
        self._worker, self._ledger, self._me = worker, worker.ledger, worker.name
        self._engine, self._lease, self._resume = engine, lease, resume
        self._held, self._at_once, self._remove_dead = held, batch_size, remove_dead
        self._available = workers.AvailableRuns(worker.name, worker.serves)
        self._ignored: set[str] = set()
        self._is_working = False  # the ledger lists this worker as one that runs stages
        self._wakeup: asyncio.Future[None] = self._ledger.loop.create_future()
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> None:
        try:
            await self._ledger.write(self._register)
        except ConflictError as refusal:
            _log.warning("%s", refusal)
        self._task = asyncio.create_task(self._keep_polling())

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    @property
    def is_shut_out(self) -> bool:
        """Whether it should run stages, but workers of another engine do."""
        return bool(self._worker.serves) and not self._is_working

    def poll_now(self) -> None:
        complete_future(self._wakeup, None, None)

    def ignore(self, run_id: str) -> None:
        self._ignored.add(run_id)

    def begin_working(self, tx: Tx) -> None:
        """Call it before taking a run. It raises while workers of another engine are alive."""
        if self._is_working:
            return
        self._refuse_other_engines(tx)
        workers.register(tx, self._me, self._worker.serves)
        workers.set_engine(tx, self._me, self._engine)
        for name in self._worker.serves:
            if code := self._worker.programs.named(name):
                workers.wake_after_deploy(tx, name, code.stored.digest)
                if code.graph.queue:
                    configure_queue(tx, self._worker, code.graph.queue)
        self._is_working = True
        tx.on_rollback.append(self._stop_working)

    async def idle(self) -> None:
        def has_work(tx: Tx) -> bool:
            if self._worker.serves and not self._is_working:
                self._refuse_other_engines(tx)
            runs = self._available.unsettled(tx, len(self._ignored) + 1)
            runs += workers.held_and_due(tx, self._me)
            may_inherit = bool(self._lease.dead_peers(tx)) or self._lease.is_unsure()
            if may_inherit or not self._ignored.issuperset(runs):
                return True
            queued = self._available.queued(tx, _QUEUED_SAMPLE)
            return any(may_be_admitted(tx, run_id, self._ignored) for run_id in queued)

        stalls: list[LedgerError] = []
        self._ledger.writer.on_stall.append(stalls.append)
        try:
            while await self._ledger.read(has_work):
                if stalls:
                    raise stalls[0]
                await asyncio.sleep(_POLL / 2)
        finally:
            self._ledger.writer.on_stall.remove(stalls.append)

    def _register(self, tx: Tx) -> None:
        for peer in self._lease.dead_peers(tx):
            self._remove(tx, peer)
        workers.register(tx, self._me, ())
        was_working, self._is_working = self._is_working, False
        if was_working or self._worker.serves:
            self.begin_working(tx)

    def _stop_working(self) -> None:
        self._is_working = False

    def _refuse_other_engines(self, tx: Tx) -> None:
        """Each engine would take the other's attempts for crashed, and run them again."""
        others = {w: e for w, e in workers.engines(tx).items() if e != self._engine}
        for peer in sorted(others.keys() - self._lease.dead_peers(tx)) if others else ():
            raise ConflictError(
                f"This worker runs no stage while {peer} works on the same ledger with the "
                f"{others[peer]} engine. It can read and make requests. Give both the same "
                "engine, or stop the other."
            )

    def _remove(self, tx: Tx, peer: str) -> None:
        self._remove_dead(tx, peer)
        tx.on_commit.append(partial(self._lease.forget, peer))

    async def _keep_polling(self) -> None:
        loop = self._ledger.loop
        while True:
            self._wakeup = loop.create_future()
            found = False
            try:
                found = await self._poll()
            except ReplacedError as error:
                _log.error("%s", error)
                self._ledger.give_up(error)
                return
            except (LedgerError, OSError):  # may be transient, and the writer logs it
                pass
            if not found:
                timer = loop.call_later(_POLL, self.poll_now)
                await self._wakeup
                timer.cancel()

    async def _poll(self) -> bool:
        """Remove dead workers and resume due runs. Returns whether there were any."""
        names = self._worker.programs.names()
        room = {name: max(0, MOST_HELD - self._held(name)) for name in names}

        def read(tx: Tx) -> tuple[list[str], list[str], bool]:
            due = workers.held_and_due(tx, self._me)
            due += self._available.due_fairly(tx, room, self._at_once, self._ignored)
            return self._lease.dead_peers(tx), due, workers.is_registered(tx, self._me)

        dead, due, is_registered = await self._ledger.read(read)
        for peer in dead:
            await self._ledger.write(partial(self._remove, peer=peer), retry_forever=True)
        due = [run_id for run_id in due if run_id not in self._ignored]
        with suppress(ConflictError):  # another engine is at work
            if not is_registered:  # the others took it for dead
                await self._ledger.write(self._register, retry_forever=True)
            if not self._is_working and (due or self._worker.serves):
                await self._ledger.write(self.begin_working, retry_forever=True)
            if due:
                await asyncio.gather(*map(self._resume, due))
                return True
        return bool(dead)
