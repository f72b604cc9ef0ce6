"""What a process must know about the files of a SQLite ledger, since SQLite does not check it.

SQLite keeps writing to the files that it opened, even when they have been deleted or replaced, and
reports each such commit as durable. It also keeps its locks per process, in memory that a fork
copies without the locks themselves. A forked child that opens the same file again therefore
believes that it holds locks which it lacks, and another process may then delete its commits.
"""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from podwall.base.errors import LedgerError

_inherited: set[tuple[int, int]] = set()  # the ledgers that were open when this process was forked


class ReplacedError(LedgerError):
    """The files that this process opened are no longer the ledger. It never passes."""


class OpenFiles:
    """The database, its write-ahead log and its shared memory, as they were when opened."""

    def __init__(self, path: Path) -> None:
        paths = [f"{path}{ending}" for ending in ("", "-wal", "-shm")]
        self._database = paths[0]
        self._identities = {each: found for each in paths if (found := _identity(each))}

    def changed(self) -> list[str]:
        """The paths that now lead to another file, or to none."""
        return [path for path, known in self._identities.items() if _identity(path) != known]

    def mark_inherited(self) -> None:
        _inherited.add(self._identities[self._database])


class ScratchFolder:
    """A temporary folder that a forked child leaves in place when it exits."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="podwall-")
        self.remove = weakref.finalize(self, _remove_own, self.path, os.getpid())


def _remove_own(path: str, maker: int) -> None:
    if os.getpid() == maker:
        shutil.rmtree(path, ignore_errors=True)


def refuse_inherited(path: Path) -> None:
    if _inherited and _identity(str(path)) in _inherited:
        raise LedgerError(
            f"The ledger {path} was open when this process was forked, and SQLite would lose what "
            "this process writes. Fork before opening a Runtime, or start the process with "
            "multiprocessing.get_context('spawn')."
        )


def _identity(path: str) -> tuple[int, int] | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino
