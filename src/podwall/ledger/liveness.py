"""Which workers live. One that was killed stays registered until another worker notices."""

from pathlib import Path

from filelock import FileLock, Timeout

from podwall.ledger import workers
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx


def holds_its_lock(folder: Path, worker: str) -> bool | None:
    """None if its lock file is missing."""
    path = folder / Path(worker).name
    if not path.exists():
        return None
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True


def living(tx: Tx) -> dict[str, list[str]]:
    """Each one's id, and the pipelines that it serves."""
    everyone = workers.registered(tx)
    if tx.locks is not None:
        try:
            return {name: own for name, own in everyone.items() if holds_its_lock(tx.locks, name)}
        except OSError:  # a reader may lack the right to try the locks
            return everyone
    from podwall.ledger import pulses  # it loads PostgreSQL's dialect

    silent = set(pulses.silent(tx))
    return {name: own for name, own in everyone.items() if name not in silent}


def served(tx: Tx) -> set[str]:
    return {pipeline for serves in living(tx).values() for pipeline in serves}


def is_attended(tx: Tx, run: RunSummary) -> bool:
    """Whether a living worker holds a run, has started it, or serves its pipeline."""
    own = (run.worker, run.starter)
    return any(name in own or run.pipeline in serves for name, serves in living(tx).items())
