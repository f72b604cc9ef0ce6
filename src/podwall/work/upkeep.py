"""What a worker does beside its runs: forgetting erased data, and pruning old runs."""

import asyncio
import logging
import threading
from contextlib import suppress

from podwall.base.errors import LedgerError
from podwall.ledger.erasure import erase
from podwall.ledger.prune import prune
from podwall.work.worker_context import WorkerContext

_ERASURE_POLL = 2.0  # seconds
_PRUNE_POLL = 60.0  # or less, if runs are kept for less

_log = logging.getLogger("podwall")


async def drop_caches(worker: WorkerContext) -> None:
    worker.payloads.clear()
    await worker.ledger.write(lambda _: worker.ledger.journal.drop_cached_runs())


async def follow_erasures(worker: WorkerContext) -> None:
    """No request can get erased data from a cache, but it should not stay in memory either."""
    seen = 0
    while True:
        await asyncio.sleep(_ERASURE_POLL)
        with suppress(LedgerError):
            if (count := await worker.ledger.read(erase.count)) != seen:
                await drop_caches(worker)
                seen = count


async def keep_pruning(worker: WorkerContext, older_than: float) -> None:
    while True:
        try:
            await prune_now(worker, older_than)
        except LedgerError as error:
            _log.warning("Old runs could not be pruned. Trying again later. %s", error)
        await asyncio.sleep(min(_PRUNE_POLL, max(1.0, older_than)))


async def prune_now(worker: WorkerContext, older_than: float) -> None:
    """Like `podwall prune`, it takes the runs of every pipeline."""
    stop = threading.Event()
    pruning = asyncio.ensure_future(
        asyncio.to_thread(prune, worker.ledger.database, older_than, worker.name, stop=stop.is_set)
    )
    try:
        await asyncio.shield(pruning)
    finally:
        stop.set()
        await asyncio.wait([pruning])  # its transaction must end before the ledger closes
