"""Finding, opening and connecting to the database behind a ledger."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock
from sqlalchemy import URL, Engine, PoolProxiedConnection, create_engine, event, exc, make_url

from podwall.core.errors import InputError, LedgerError, NotFoundError
from podwall.ledger import migrations, postgres
from podwall.ledger.sql import Tx

DEFAULT_LOCATION = ".podwall/ledger.db"
MEMORY = ":memory:"
Location = str | os.PathLike[str] | None


class UnavailableError(LedgerError):
    """The database is locked, full or out of reach, which may pass."""


@dataclass(slots=True)
class Line:
    """A SQLite connection that one thread keeps, so that it can tell when others have written."""

    connection: PoolProxiedConnection | None = None
    data_version: int | None = None
    spell: object | None = None

    def hang_up(self) -> None:
        if self.connection is not None:
            self.connection.close()  # back to the pool, which rolls back what is left
        self.connection = self.data_version = None


class Database:
    """`path` is None on PostgreSQL. `name` is for messages, and holds no password."""

    def __init__(
        self,
        location: Location = None,
        *,
        create: bool = True,
        now: Callable[[], float] = time.time,
    ) -> None:
        given = os.fspath(location or os.environ.get("PODWALL_LEDGER") or DEFAULT_LOCATION)
        # A throwaway file and not SQLite's memory mode, so that tests take the same code paths.
        self._scratch = tempfile.TemporaryDirectory(prefix="podwall-") if given == MEMORY else None
        url = _url_of(f"{self._scratch.name}/ledger.db" if self._scratch else given)
        self.path = Path(url.database or "") if url.drivername == "sqlite" else None
        self.name = url.set(query={}).render_as_string() if "://" in given else given
        self._create = create or self._scratch is not None
        if self.path and not (self._create or self.path.exists()):
            raise self._absent()
        self._clock = None if self.path or now is not time.time else postgres.ServerClock()
        self.now: Callable[[], float] = self._clock or now  # the time that all workers agree on
        self._engine = self._sqlite(url) if self.path else postgres.engine(url)
        self._driver: Any = self._engine.dialect.loaded_dbapi
        try:
            if self._scratch and self.path:
                self.path.write_bytes(_blank_ledger())
            self._prepare()
        except (OSError, exc.DBAPIError, UnicodeDecodeError) as error:
            self.close()
            cause = _cause(getattr(error, "orig", error))
            advice = "" if self.path else " Check the URL, and that PostgreSQL is running."
            raise LedgerError(
                f"The ledger {self.name} cannot be opened: {cause}.{advice}"
            ) from None
        except BaseException:
            self.close()
            raise

    @cached_property
    def locks(self) -> Path:
        """The folder of the lock files that go with a SQLite ledger."""
        return Path(f"{self.path}-locks")

    def read(self) -> AbstractContextManager[Tx]:
        """A transaction in which every query sees the same moment."""
        return self._transaction("BEGIN" if self.path else postgres.BEGIN_READ)

    def write(self, line: Line | None = None) -> AbstractContextManager[Tx]:
        if self.path:
            return self._transaction("BEGIN IMMEDIATE", line)
        return self._transaction(postgres.BEGIN_WRITE)

    def close(self) -> None:
        self._engine.dispose()
        if self._scratch:
            self._scratch.cleanup()

    @contextmanager
    def _transaction(self, begin: str, kept: Line | None = None) -> Iterator[Tx]:
        line, tx, committed = kept or Line(), None, False
        try:
            cursor = self._begin(begin, line)
            tx = Tx(cursor, self._engine.dialect, self.now, self.locks if self.path else None)
            if kept:
                [(data_version,)] = cursor.execute("PRAGMA data_version").fetchall()
                if data_version != kept.data_version:
                    kept.data_version, kept.spell = data_version, object()
                tx.spell = kept.spell
            yield tx
            tx.flush()
            cursor.execute("COMMIT")
            committed = True
        except BaseException as error:
            for undo in tx.on_rollback if tx else ():
                undo()
            if not isinstance(error, self._driver.Error | UnicodeDecodeError):
                raise
            if (connection := line.connection) is not None:
                with suppress(self._driver.Error):
                    connection.rollback()  # SQLite keeps a closed one's lock while a cursor lives
                connection.invalidate()
            passing = _may_pass(error) if self.path else postgres.may_pass(error)
            kind = UnavailableError if passing else LedgerError
            raise kind(f"The ledger {self.name} failed: {_cause(error)}") from error
        else:
            for then in tx.on_commit:
                then()
        finally:
            if not (kept and committed):
                line.hang_up()

    def _begin(self, begin: str, line: Line, *, again: bool = True) -> Any:
        connection = line.connection = line.connection or self._engine.raw_connection()
        try:
            cursor = connection.cursor()
            cursor.execute(begin)
            if self._clock:
                self._clock.set_from(cursor)
        except self._driver.Error:
            connection.invalidate()
            line.hang_up()
            if self.path or not again:
                raise
            self._engine.pool.dispose()  # after a server's restart, every pooled one is dead
            return self._begin(begin, line, again=False)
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

        return engine

    def _prepare(self) -> None:
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._engine.connect() as connection:
            revision = migrations.revision_of(connection)
        if revision == migrations.REVISIONS[-1]:
            return
        if revision is None and not self._create:
            raise self._absent()
        # SQLite's switch to WAL does not wait for a rival, so creators take turns on a file.
        turn = FileLock(self.locks / "setup") if self.path else nullcontext()
        with turn, self._engine.connect() as connection:
            run = connection.exec_driver_sql
            run("BEGIN IMMEDIATE" if self.path else "BEGIN; SELECT pg_advisory_xact_lock(0)")
            if not self.path:
                postgres.check_encoding(connection, self.name)
            migrations.bring_up_to_date(connection, self.name)
            run("COMMIT")
            if self.path:
                run("PRAGMA journal_mode=WAL")


@cache
def _blank_ledger() -> bytes:
    """Making the tables is most of the time of a short test, and a copy takes next to none."""
    with tempfile.TemporaryDirectory(prefix="podwall-") as folder:
        Database(path := Path(folder, "ledger.db")).close()
        return path.read_bytes()


def _url_of(location: str) -> URL:
    if "://" in location:
        try:
            url = make_url(location)
        except (exc.ArgumentError, ValueError):
            raise InputError("The ledger's URL cannot be parsed.") from None
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "sqlite" or url.database in (None, "", MEMORY):
            raise InputError(
                f"A ledger is a path, {MEMORY}, sqlite:///PATH or postgresql://..., "
                f"not this {url.drivername} URL."
            )
        location = url.database or ""
    # Resolved, so that workers which spell the path differently find the same lock files.
    return URL.create("sqlite", database=str(Path(location).expanduser().resolve()))


def _may_pass(error: BaseException) -> bool:
    name = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
    return name.startswith(("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "PROTOCOL", "NOMEM"))


def _cause(error: object) -> str:
    """The first line: PostgreSQL's later ones quote the statement and its values."""
    if isinstance(error, UnicodeDecodeError):  # sqlite3 could not decode SQLite's own complaint
        return "its schema is damaged"
    return str(error).strip().partition("\n")[0].rstrip(".")
