"""Appending what the tables lack, exactly once.

The tables are their own checkpoint, so nothing can get out of step with them at a kill. `events`
and `versions` always hold a prefix of each run. A run enters `runs` last, once it has ended and the
other two hold all of it. What is remembered here is only a cache of that, and is dropped whenever
a commit shows that somebody else has written.
"""

import random
import re
import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from podwall.base.errors import InputError
from podwall.core.graph import Graph
from podwall.core.values import ENDED
from podwall.integrations.delta.rows import COLUMNS, Row, RunRows, microseconds
from podwall.integrations.delta.tables import CommitConflictError, Tables
from podwall.ledger import exports, graphs, history, runs
from podwall.ledger.database import Database
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx

_RUNS_AT_ONCE = 500
_CHARACTERS_AT_ONCE = 32_000_000
_ROW_OVERHEAD = 500  # about what a row takes besides its JSON
_RECENT = 60.0  # seconds; a start that commits later than this only costs a longer search
_TRIES = 20


class Appended(NamedTuple):
    versions: int
    events: int
    runs: int
    missed: int  # runs found to have been pruned before all of them was exported


@dataclass(slots=True)
class _Progress:
    """The seq up to which each table holds a run."""

    events: int = -1
    versions: int = -1


class Exporter:
    def __init__(self, database: Database, folder: str, *, with_payloads: bool = True) -> None:
        if re.match(r"\w+://([^/@]*:[^@]*@|.*\?)", folder):  # messages and the catalog show it
            raise InputError(
                "The tables' URL cannot hold a password or a query. "
                "Give the store's credentials in its environment variables."
            )
        self._database, self._folder, self._with_payloads = database, folder, with_payloads
        self._graphs: dict[str, Graph] = {}
        self._missed: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._cache_is_valid = False

    def catch_up(self) -> Appended:
        """Afterwards the tables hold all that the ledger held before the call."""
        for tries_left in reversed(range(_TRIES)):
            try:
                self._export()
                break
            except CommitConflictError:
                if not tries_left:
                    raise
                time.sleep(random.random())
        counts, self._counts = self._counts, Counter()
        return Appended(*(counts[name] for name in Appended._fields))

    def _export(self) -> None:
        was_valid, self._cache_is_valid = self._cache_is_valid, False
        if not (was_valid and self._find_recent_starts()):
            self._compare_all_runs()
        ids = list(self._pending)
        for start in range(0, len(ids), _RUNS_AT_ONCE):
            with self._database.read() as tx:
                self._export_runs(tx, ids[start : start + _RUNS_AT_ONCE])
        self._commit()
        self._cache_is_valid = True

    def _compare_all_runs(self) -> None:
        # The tables first: they are then never ahead of the ledger, even with another exporter.
        self.tables = tables = Tables(self._folder)
        self._rows: dict[str, list[Row]] = {name: [] for name in COLUMNS}
        self._size = 0
        exported, finished = tables.starts(), tables.finished()
        events, versions = tables.last_seqs("events"), tables.last_seqs("versions")
        with self._database.read() as tx:
            starts, pruned = exports.starts(tx), exports.pruned(tx)
        for run_id, started in starts.items():
            if exported.get(run_id) not in (None, microseconds(started)):
                raise InputError(
                    f"{self._folder} holds another run '{run_id}' than the ledger "
                    f"{self._database.name} does. Give each ledger a folder of its own."
                )
        self._pending = {
            run_id: _Progress(events.get(run_id, -1), versions.get(run_id, -1))
            for run_id in starts
            if run_id not in finished
        }
        known = {runs.hashed(run_id): run_id for run_id in {*exported, *finished, *self._missed}}
        self._miss({known.get(stone, stone) for stone in pruned} - finished)
        self._started = len(starts) + len(pruned)
        self._remember_recent(starts)

    def _find_recent_starts(self) -> bool:
        """Queue the runs that started recently. False if the count of runs shows a missed one."""
        with self._database.read() as tx:
            started = exports.ever_started(tx)
            if started == self._started:
                return True
            starts = exports.starts(tx, self._since)
        new = [run_id for run_id in starts if run_id not in self._recent]
        if self._started + len(new) != started:
            return False
        self._pending |= {run_id: _Progress() for run_id in new}
        self._started = started
        self._remember_recent(starts, self._since)
        return True

    def _remember_recent(self, starts: dict[str, float], known_since: float = 0.0) -> None:
        self._since: float = max(known_since, max(starts.values(), default=0.0) - _RECENT)
        self._recent = {run_id for run_id, at in starts.items() if at >= self._since}

    def _export_runs(self, tx: Tx, ids: list[str]) -> None:
        last = runs.last_seqs(tx, ids)
        self._miss({run_id for run_id in ids if run_id not in last})
        for run in sorted(runs.among(tx, ids), key=lambda run: run.created):
            progress = self._pending[run.id]
            if run.status in ENDED or min(progress.events, progress.versions) < last[run.id]:
                self._export_run(tx, run, progress)
                progress.events = progress.versions = last[run.id]

    def _export_run(self, tx: Tx, run: RunSummary, progress: _Progress) -> None:
        if run.graph not in self._graphs:
            self._graphs[run.graph] = graphs.get(tx, run.graph).graph
        started, graph = exports.start_event(tx, run.id), self._graphs[run.graph]
        rows = RunRows(tx, run, started, graph, with_payloads=self._with_payloads)
        versions = {v.seq: v for v in exports.versions_after(tx, run.id, progress.versions)}
        for entry in history.entries(tx, run.id, min(progress.events, progress.versions)):
            if entry.seq > progress.events:
                self._add("events", rows.event(entry), "body")
            if entry.seq in versions:
                self._add("versions", rows.version(versions[entry.seq], entry), "data")
        if run.status in ENDED:
            self._add("runs", rows.ended(), "output")
            del self._pending[run.id]

    def _miss(self, ids: set[str]) -> None:
        self._counts["missed"] += len(ids - self._missed)
        self._missed |= ids
        for run_id in ids:
            self._pending.pop(run_id, None)

    def _add(self, table: str, row: Row, large: str) -> None:
        self._rows[table].append(row)
        self._size += _ROW_OVERHEAD + len(row[large] or "")
        if self._size >= _CHARACTERS_AT_ONCE:
            self._commit()

    def _commit(self) -> None:
        for name in ("events", "versions", "runs"):
            if rows := self._rows[name]:
                self.tables.append(name, rows)
                self._counts[name] += len(rows)
                rows.clear()
        self._size = 0
