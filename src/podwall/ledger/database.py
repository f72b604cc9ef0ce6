"""Opening the database behind a ledger, and beginning and ending its transactions."""

import os
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, PoolProxiedConnection, create_engine, event, exc

from podwall.base.errors import LedgerError, NotFoundError
from podwall.ledger import files, liveness, migrations, postgres
from podwall.ledger.location import DEFAULT_LOCATION, MEMORY, Location, parse, without_password
from podwall.ledger.sql import Epoch, Tx

# A long read keeps SQLite from reusing its write-ahead log, which then grows. The writes that
# follow cut it back to this size, which is twice what it reaches between checkpoints.
_WAL_BYTES = 8 * 1024 * 1024
_REWRITE_PATIENCE = 30.0  # seconds to wait for other processes


class UnavailableError(LedgerError):
    """The database is locked, full or out of reach. Trying again may succeed."""


@dataclass(slots=True)
class KeptConnection:
    """A SQLite connection that one thread keeps, so that it can tell when others have written."""

    connection: PoolProxiedConnection | None = None
    data_version: int | None = None
    epoch: Epoch = field(default_factory=Epoch)

    def release(self) -> None:
        if self.connection is not None:
            self.connection.close()  # back to the pool, which rolls back what is left
        self.connection = self.data_version = None


class Database:
    """`path` is None on PostgreSQL. `name` is for messages, and holds no password.

    With `create`, a ledger is made or migrated at once. Without it, the ledger must exist, and
    is left in its format until the first write.
    """

    def __init__(
        self,
        location: Location = None,
        *,
        create: bool = True,
        now: Callable[[], float] = time.time,
    ) -> None:
        given = os.fspath(location or os.environ.get("PODWALL_LEDGER") or DEFAULT_LOCATION)
        # A throwaway file and not SQLite's memory mode, so that tests take the same code paths.
        self._scratch = files.ScratchFolder() if given == MEMORY else None
        url, name = parse(f"{self._scratch.path}/ledger.db" if self._scratch else given)
        self.path = Path(url.database or "") if url.drivername == "sqlite" else None
        self.name = MEMORY if self._scratch else name
        # For `--ledger` in a command that is read elsewhere. None if that would add nothing.
        self.location = str(self.path) if self.path else without_password(given)
        if self._scratch or self.path == Path(DEFAULT_LOCATION).resolve():
            self.location = None
        self._create = create or self._scratch is not None
        if self.path and not (self._create or self.path.exists()):
            raise self._absent()
        if self.path:
            files.refuse_inherited(self.path)
        self.is_inherited = False  # by a forked child, which must leave it alone
        self._is_behind = False
        self._files: files.OpenFiles | None = None
        self._anchor: PoolProxiedConnection | None = None
        self._replaced: files.ReplacedError | None = None
        self._clock = None if self.path or now is not time.time else postgres.ServerClock()
        self.now: Callable[[], float] = self._clock or now  # the time that all workers agree on
        self._engine = self._sqlite(url) if self.path else postgres.engine(url)
        self._driver: Any = self._engine.dialect.loaded_dbapi
        try:
            with self._opening():
                self._open()
        except BaseException:
            self.close()
            raise
        _OPEN.add(self)

    @cached_property
    def locks(self) -> Path | None:
        """The folder of the lock files that go with a SQLite ledger."""
        return files.locks_of(self.path) if self.path else None

    def read(self) -> AbstractContextManager[Tx]:
        """A transaction in which every query sees the same moment."""
        return self._transaction("BEGIN" if self.path else postgres.BEGIN_READ)

    def write(self, held: KeptConnection | None = None) -> AbstractContextManager[Tx]:
        if self._is_behind:
            with self._opening():
                self._create_or_migrate()
        if self.path:
            return self._transaction("BEGIN IMMEDIATE", held)
        return self._transaction(postgres.BEGIN_WRITE)

    def rewrite(self) -> None:
        """Build a SQLite ledger's file anew and empty its log, so that no deleted byte is left.

        `PRAGMA secure_delete` is not enough. When SQLite rebalances pages, it leaves copies of rows
        in their unused space, and deleting a row later does not reach those.
        """
        deadline = time.monotonic() + _REWRITE_PATIENCE
        with closing(self._engine.raw_connection()) as connection:
            for statement in ("VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"):
                while cause := self._busy_with(connection, statement):
                    if time.monotonic() > deadline:
                        raise UnavailableError(
                            f"The data is erased, but {self.name} may still hold bytes of it, "
                            f"since it could not be rewritten: {cause}. Repeat the command."
                        )
                    time.sleep(0.05)
                deadline = time.monotonic() + _REWRITE_PATIENCE

    def _busy_with(self, connection: PoolProxiedConnection, statement: str) -> str | None:
        try:
            is_busy = any(row[0] for row in connection.cursor().execute(statement).fetchall())
        except self._driver.Error as error:
            return _cause(error)
        return "another process is in a long read" if is_busy else None

    def check_process(self) -> None:
        if self.is_inherited:
            raise LedgerError(
                "This Runtime was opened before this process was forked, and only the parent can "
                "use it. Fork first, and then open a Runtime in each process."
            )

    def close(self) -> None:
        if self.is_inherited:
            return
        _OPEN.discard(self)
        if self._anchor is not None:
            self._anchor.close()
        self._anchor = self._files = None
        self._engine.dispose()
        if self._scratch:
            self._scratch.remove()

    @contextmanager
    def _transaction(self, begin: str, kept: KeptConnection | None = None) -> Iterator[Tx]:
        self.check_process()
        self._check_files()
        held, tx, committed = kept or KeptConnection(), None, False
        try:
            cursor = self._begin(begin, held)
            tx = self._tx_on(cursor)
            if kept:
                [(data_version,)] = cursor.execute("PRAGMA data_version").fetchall()
                if data_version != kept.data_version:
                    kept.data_version, kept.epoch = data_version, Epoch()
                tx.epoch = kept.epoch
            yield tx
            tx.flush()
            cursor.execute("COMMIT")
            self._check_files()  # nobody may act on a commit that went to a deleted file
            committed = True
        except BaseException as error:
            for undo in tx.on_rollback if tx else ():
                undo()
            if not isinstance(error, self._driver.Error | UnicodeDecodeError):
                raise
            if (connection := held.connection) is not None:
                with suppress(self._driver.Error):
                    connection.rollback()  # SQLite keeps a closed one's lock while a cursor lives
                connection.invalidate()
            is_transient = _is_transient(error) if self.path else postgres.is_transient(error)
            kind = UnavailableError if is_transient else LedgerError
            raise kind(f"The ledger {self.name} failed: {_cause(error)}") from error
        else:
            for then in tx.on_commit:
                then()
        finally:
            if not (kept and committed):
                held.release()

    def _tx_on(self, cursor: Any) -> Tx:
        tx = Tx(cursor, self._engine.dialect, self.now, self.locks)
        tx.on_format_1 = self._is_behind
        return tx

    def _check_files(self) -> None:
        if self._replaced is None and self._files and (changed := self._files.changed()):
            self._replaced = files.ReplacedError(
                f"{changed[0]} was deleted, moved or replaced while this process had the ledger "
                "open, so nothing more is written. Stop every worker before you move or restore a "
                "ledger, and start them again afterwards."
            )
        if self._replaced is not None:
            raise files.ReplacedError(*self._replaced.args)

    def _begin(self, begin: str, held: KeptConnection, *, again: bool = True) -> Any:
        connection = held.connection = held.connection or self._engine.raw_connection()
        try:
            cursor = connection.cursor()
            cursor.execute(begin)
            if self._clock:
                self._clock.set_from(cursor)
        except self._driver.Error:
            connection.invalidate()
            held.release()
            if self.path or not again:
                raise
            self._engine.pool.dispose()  # after a server's restart, every pooled one is dead
            return self._begin(begin, held, again=False)
        return cursor

    def _absent(self) -> NotFoundError:
        return NotFoundError(f"There is no ledger at {self.name}. Name one with --ledger.")

    def _sqlite(self, url: URL) -> Engine:
        engine = create_engine(
            url,
            paramstyle="named",
            pool_use_lifo=True,
            max_overflow=-1,
            connect_args={"isolation_level": None, "timeout": 2, "check_same_thread": False},
        )

        @event.listens_for(engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.execute(f"PRAGMA synchronous={'OFF' if self._scratch else 'FULL'}")
            connection.execute("PRAGMA fullfsync=ON")  # macOS does not flush without it
            connection.execute(f"PRAGMA journal_size_limit={_WAL_BYTES}")

        return engine

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, exc.DBAPIError, self._driver.Error, UnicodeDecodeError) as error:
            cause = _cause(getattr(error, "orig", error))
            advice = "" if self.path else " Check the URL, and that PostgreSQL is running."
            raise LedgerError(
                f"The ledger {self.name} cannot be opened: {cause}.{advice}"
            ) from None

    def _open(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self._scratch:
                self.path.write_bytes(_blank_ledger())
            files.refuse_foreign_log(self.path)
        with self._engine.connect() as connection:
            revision = migrations.revision_of(connection)
        if revision is None and not self._create:
            raise self._absent()
        self._is_behind = revision is None or migrations.is_behind(revision, self.name)
        if self._is_behind and self._create:
            self._create_or_migrate()
        if self.path:
            # SQLite deletes its log with the last connection, so one stays open until `close`.
            self._anchor = self._engine.raw_connection()
            self._anchor.cursor().execute("PRAGMA schema_version").fetchall()
            self._files = files.OpenFiles(self.path)
            self._files.record_owner_of_log()

    def _create_or_migrate(self) -> None:
        """In one transaction, so that a kill leaves the ledger in one format or the other."""
        # SQLite's switch to WAL does not wait for other connections, so a file lock serialises
        # this.
        setup_lock = FileLock(self.locks / "setup") if self.locks else nullcontext()
        with setup_lock, self._engine.connect() as connection:
            run = connection.exec_driver_sql
            run("BEGIN IMMEDIATE" if self.path else "BEGIN; SELECT pg_advisory_xact_lock(0)")
            if not self.path:
                postgres.check_encoding(connection, self.name)
            revision = migrations.revision_of(connection)  # another process may have come first
            if revision is None:
                migrations.create(connection, self.name)
            elif migrations.is_behind(revision, self.name):
                self._refuse_older_workers(connection)
                migrations.upgrade(connection)
            run("COMMIT")
            if self.path:
                run("PRAGMA journal_mode=WAL")
        self._is_behind = False

    def _refuse_older_workers(self, connection: Connection) -> None:
        if living := sorted(liveness.living(self._tx_on(connection.connection.cursor()))):
            raise LedgerError(
                f"The ledger {self.name} must be migrated before this podwall can write to it, but "
                f"workers of an older podwall still use it: {', '.join(living)}. Stop them first. "
                "Commands that only read work meanwhile."
            )

    def _disown(self) -> None:
        """In a forked child. Closing its copy of a connection could delete the parent's log."""
        import ctypes

        self.is_inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # not even the exit may free it
        if self._files is not None:
            self._files.mark_inherited()


_OPEN: weakref.WeakSet[Database] = weakref.WeakSet()


def _disown_all() -> None:
    for database in list(_OPEN):
        database._disown()
    _OPEN.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)


@cache
def _blank_ledger() -> bytes:
    """An empty ledger's bytes. Copying them is far quicker than making the tables."""
    with tempfile.TemporaryDirectory(prefix="podwall-") as folder:
        Database(path := Path(folder, "ledger.db")).close()
        return path.read_bytes()


def _is_transient(error: BaseException) -> bool:
    name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    return name.startswith(("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "PROTOCOL", "NOMEM"))


def _cause(error: object) -> str:
    """The first line: PostgreSQL's later ones quote the statement and its values."""
    if isinstance(error, UnicodeDecodeError):  # sqlite3 could not decode SQLite's own complaint
        return "its schema is damaged"
    return str(error).strip().partition("\n")[0].rstrip(".")
