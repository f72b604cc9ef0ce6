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
from contextlib import suppress
from pathlib import Path

from podwall.base.errors import LedgerError

_inherited: set[tuple[int, int]] = set()  # the ledgers that were open when this process was forked


class ReplacedError(LedgerError):
    """The files that this process opened are no longer the ledger. Retrying cannot help."""


class OpenFiles:
    """The database, its write-ahead log and its shared memory, as they were when opened."""

    def __init__(self, path: Path) -> None:
        paths = [f"{path}{ending}" for ending in ("", "-wal", "-shm")]
        self._database, self._log, _ = paths
        self._identities = {each: found for each in paths if (found := _identity(each))}

    def changed(self) -> list[str]:
        """The paths that now lead to another file, or to none."""
        return [path for path, known in self._identities.items() if _identity(path) != known]

    def record_owner_of_log(self) -> None:
        """Note which database the log belongs to, for `refuse_foreign_log`."""
        if log := self._identities.get(self._log):
            marker = _marker(Path(self._database), log, self._identities[self._database])
            with suppress(OSError):  # a reader may lack the right to write there
                marker.parent.mkdir(exist_ok=True)
                marker.touch()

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


def locks_of(path: Path) -> Path:
    return Path(f"{path}-locks")


def refuse_foreign_log(path: Path) -> None:
    """SQLite would apply the log of a replaced database to the new one, and so damage that."""
    database, log = _identity(str(path)), _identity(f"{path}-wal")
    for marker in locks_of(path).glob("log.*"):
        if database is None or log is None or not marker.name.startswith(f"log.{log[1]}."):
            with suppress(OSError):
                marker.unlink()  # its log is gone, and a new one may get the same inode
        elif marker != _marker(path, log, database):
            raise LedgerError(
                f"{path} has been replaced, but {path}-wal belongs to the file that was there "
                "before. Stop every worker. Then move the -wal and -shm files to where that file "
                "is now, or delete them to give up its last commits."
            )


def _marker(path: Path, log: tuple[int, int], database: tuple[int, int]) -> Path:
    return locks_of(path) / f"log.{log[1]}.{database[1]}"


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
