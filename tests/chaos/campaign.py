"""Three workers on one ledger, of which one after another gets `kill -9` and is replaced.

The seed fixes the graphs, the failures and the order of the kills. Where each kill lands is up to
the operating system. Workers are forks of a warm parent that has no ledger open, so a new one is
cheap. Some fork again with their Runtime open, some erase a run, and now and then the folder of
lock files is removed.
"""

import asyncio
import gc
import logging
import multiprocessing
import os
import shutil
import signal
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from random import Random

from tests.chaos import roles
from tests.chaos.audit import audit

WORKERS = 3
TO_FINISH = 300  # seconds after the last kill, past which an open run counts as lost
HOUR = 3600
FORKS = multiprocessing.get_context("fork")


def campaign(setup, seed, kills, plant):
    rng, last_round = Random(seed), FORKS.Event()
    with closing(setup.outside()) as outside:
        outside.create()
    logging.getLogger("podwall.attempts").disabled = True  # stages fail here all the time
    asyncio.run(roles.warm_up(setup))
    gc.freeze()
    names = [f"{seed}-{number}" for number in range(kills + WORKERS)]
    ids = iter(names)
    operator = _fork(roles.operate, setup, last_round)
    workers = [_fork(roles.work, setup, next(ids), plant) for _ in range(WORKERS)]
    try:
        for kill in range(kills):
            if kill % 5:  # the other kills may hit a worker as it starts
                _wait_for_start(setup, names[kill + WORKERS - 1])
            _let_them_work(setup, rng)
            if kill % 10 == 3:
                _remove_locks(setup)
            _end(workers.pop(rng.randrange(WORKERS)))
            workers.append(_fork(roles.work, setup, next(ids), plant))
            if kill % 20 == 10:
                _set_clock_ahead(setup, rng.randrange(2 * HOUR))  # so it jumps both ways
        _set_clock_ahead(setup, 2 * HOUR)
        _wait_for_start(setup, names[-1])
        (setup.folder / "last-round").touch()
        last_round.set()
        operator.join(TO_FINISH)
        assert not operator.exitcode, "the operator failed"
    finally:
        for process in [operator, *workers]:
            process.kill()
            process.join()
    faults, seen = audit(setup)
    seen.update(note.name.partition(" ")[0] for note in setup.folder.glob("* *"))
    return faults, seen


def _fork(role, *arguments):
    process = FORKS.Process(target=lambda: asyncio.run(role(*arguments)), daemon=True)
    process.start()
    return process


def _end(worker):
    worker.kill()
    worker.join()
    assert worker.exitcode == -signal.SIGKILL, "a worker ended by itself"


def _remove_locks(setup):
    if (locks := Path(f"{setup.ledger}-locks")).is_dir():  # PostgreSQL has none
        shutil.rmtree(locks, ignore_errors=True)  # a worker may be putting its own back
        (setup.folder / f"unlocked {time.monotonic()}").touch()


def _let_them_work(setup, rng):
    """Kills follow the work done, not the time, so that a slow machine runs the same campaign."""
    with closing(setup.outside()) as outside:  # a fork must inherit no SQLite connection
        calls = partial(outside.sql, "SELECT coalesce(max(id), 0) FROM calls")
        target = calls()[0][0] + rng.randint(1, 6)
        _within(0.3, lambda: calls()[0][0] >= target)
    time.sleep(rng.random() * 0.02)


def _wait_for_start(setup, run_id):
    _within(30, (setup.folder / f"ready {run_id}").exists)


def _within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _set_clock_ahead(setup, seconds):
    os.truncate(setup.folder / "skipped", seconds)
