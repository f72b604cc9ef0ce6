"""Shared records: typed, append-only values by key, with no lost update and no stale read."""

import asyncio
import hashlib
import json
import secrets
from collections.abc import Callable, Coroutine
from typing import Any, Generic, TypeVar, cast
from weakref import WeakValueDictionary

from podwall.base.errors import ContractError, CutShort
from podwall.core.commands import Task
from podwall.core.events import RecordRead, RecordWritten
from podwall.define.context import context
from podwall.define.contracts import Contract
from podwall.define.policies import check_name
from podwall.ledger import records
from podwall.ledger.records import Stored
from podwall.ledger.sql import Tx
from podwall.work.calls.attempt import Attempt
from podwall.work.runs.starts import check_id
from podwall.work.worker_context import WorkerContext

T = TypeVar("T")
U = TypeVar("U")


class Records(Generic[T]):
    """Values by key that runs share through the ledger, with no lost update and no stale read.

    A sync stage uses `read` and `update`, and an async one `aread` and `aupdate`. Outside a run,
    use `Runtime.read_record` and `Runtime.update_record`. A pod's members cannot use them.

    Args:
        name: All `Records` on a ledger with this name share their values.
        type: The values' contract. `podwall check` does not notice a change to it.
    """

    def __init__(self, name: str, type: type[T]) -> None:
        self.name = check_name(name, "Records")
        self._contract = Contract.of(type)

    def read(self, key: str) -> T | None:
        """The last committed value of `key`, or None if it has none. For a sync stage."""
        return _blocking(lambda: self.aread(key), "aread")

    def update(self, key: str, fn: Callable[[T | None], T]) -> T:
        """Store `fn(current)` under `key`, and return it. For a sync stage.

        `fn` gets None if the key has no value. If another writer comes first, `fn` is called again,
        so keep it quick and free of effects. The update applies once, however often the stage is
        retried. A failed run does not roll it back: undo it in a compensation.
        """
        return _blocking(lambda: self.aupdate(key, fn), "aupdate")

    async def aread(self, key: str) -> T | None:
        """The last committed value of `key`, or None if it has none. For an async stage."""
        attempt = _attempt()
        if attempt.other_records:
            return cast("T | None", attempt.other_records.read(self, key))
        return await Record(self, key, attempt.worker, attempt).read()

    async def aupdate(self, key: str, fn: Callable[[T | None], T]) -> T:
        """Store `fn(current)` under `key`, and return it: `update`, for an async stage.

        `fn` is still a sync function. It may be called again, so keep it quick and free of effects.
        """
        attempt = _attempt()
        if attempt.other_records:
            return cast("T", attempt.other_records.update(self, key, fn))
        return await Record(self, key, attempt.worker, attempt).update(fn)


def checked_record(collection: Records[Any] | str, key: str) -> tuple[str, str]:
    name = collection.name if isinstance(collection, Records) else collection
    return check_id(name, "A record's name"), check_id(key, "A record's key")


def _attempt() -> Attempt:
    host = context()._host
    if not isinstance(host, Attempt):
        raise CutShort("Only a stage or its compensation can use records.")
    return host


def _blocking(work: Callable[[], Coroutine[Any, Any, U]], instead: str) -> U:
    ledger = _attempt().worker.ledger
    if ledger.is_on_loop():
        raise CutShort(f"In an async stage, records are used with `await records.{instead}(...)`.")
    return asyncio.run_coroutine_threadsafe(work(), ledger.loop).result()


# Updates of one key in one worker wait for each other. Otherwise all but one of them would lose
# the compare-and-swap, and have to start again.
_UPDATE_LOCKS: WeakValueDictionary[tuple[str, str, str], asyncio.Lock] = WeakValueDictionary()


class Record(Generic[T]):
    """Reads and updates one key, for an attempt or, without one, for a caller of the Runtime."""

    def __init__(
        self,
        collection: Records[T],
        key: str,
        worker: WorkerContext,
        attempt: Attempt | None = None,
    ) -> None:
        self._name, self._contract = collection.name, collection._contract
        self._key = check_id(key, "A record's key")
        self._worker, self._attempt = worker, attempt

    async def read(self) -> T | None:
        def read(tx: Tx) -> Stored | None:
            stored, version = records.latest_and_version(tx, self._name, self._key)
            self._append_event(tx, RecordRead, version)
            return stored

        stored = await self._write(read)
        return self._value(stored) if stored else None

    async def update(self, fn: Callable[[T | None], T]) -> T:
        call = self._update_id()
        lock = _UPDATE_LOCKS.setdefault((self._worker.name, self._name, self._key), asyncio.Lock())
        async with lock:
            while True:
                if stored := await self._try_update(fn, call):
                    return self._value(stored)

    async def _try_update(self, fn: Callable[[T | None], T], call: str) -> Stored | None:
        """One compare-and-swap. None if another writer came first."""
        name, key, attempt = self._name, self._key, self._attempt
        new, old, version = await self._worker.ledger.read(
            lambda tx: (records.written_by(tx, call), *records.latest_and_version(tx, name, key)),
            retry_forever=attempt is not None,
        )
        applied = new is not None
        if new is None:
            value = fn(self._value(old) if old else None)
            try:
                raw = self._contract.seal(value).raw
            except ContractError as error:
                raise type(error)(
                    f"Record '{name}' refused a value for '{key}': {error}."
                ) from None
            new = Stored(version + 1, raw, self._contract.versions)

        def swap(tx: Tx) -> Stored | None:
            run_id = attempt.run_id if attempt else None
            if applied or records.swap(tx, name, key, new, call, self._worker.name, run_id):
                self._append_event(tx, RecordWritten, new.version)
                return new
            return None

        return await self._write(swap)

    async def _write(self, write: Callable[[Tx], U]) -> U:
        ledger, attempt = self._worker.ledger, self._attempt

        def fenced(tx: Tx) -> U:
            if attempt is not None:
                attempt.check_token(ledger.journal.open(tx, attempt.run_id))
            return write(tx)

        return await ledger.write(fenced, retry_forever=attempt is not None)

    def _append_event(self, tx: Tx, kind: type[RecordRead], version: int) -> None:
        if attempt := self._attempt:
            event = kind(attempt.call.step, attempt.token, self._name, self._key, version)
            self._worker.ledger.journal.open(tx, attempt.run_id).append(tx, event, attempt.author)

    def _update_id(self) -> str:
        """An id that is the same for a step's nth update of this key, so a retry skips it."""
        if (attempt := self._attempt) is None:
            return secrets.token_hex(16)
        record = (self._name, self._key)
        attempt.record_updates[record] += 1
        undoing = attempt.call.task is Task.COMPENSATE
        parts = [attempt.run_id, attempt.call.step, undoing, record, attempt.record_updates[record]]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def _value(self, stored: Stored) -> T:
        try:
            value: T = self._contract.read(stored.raw, stored.versions)
        except ContractError as error:
            raise ContractError(
                f"Record '{self._name}' cannot read version {stored.version} of '{self._key}' "
                f"as {self._contract.label}: {error}."
            ) from None
        return value
