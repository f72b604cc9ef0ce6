"""Whether answers stay quick on a big ledger, and the static drill on a long graph."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.figures import at_most, interleaved
from podwall import ErrorKind, Failure, Ref, Status, branch, pipeline, stage
from podwall.core import events
from podwall.define.contracts import Payload
from podwall.define.pipeline import program_of
from podwall.investigate.drill import drill
from podwall.investigate.why import why
from podwall.ledger import history, runs
from podwall.ledger.database import Database
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Author, Journal
from podwall.ledger.sql import Tx

RUNS, FAILED, A_COMMIT = 100_000, 50, 2_000
BY = Author("benchmark")


def same(text: str) -> str:
    return text


def is_long(text: str) -> bool:
    return len(text) > 10


score, hold = stage(same, name="score"), stage(same, name="hold", compensate=same)


@pipeline
def scoring(text: Ref[str]) -> Ref[str]:
    return score(text)


@pipeline
def hundred(text: Ref[str]) -> Ref[str]:
    """Half of its stages are compensable, and every tenth is in an arm."""
    for number in range(100):
        if number % 10:
            text = (score if number % 2 else hold)(text)
        else:
            text = branch(is_long, text, then=partial(hold, text), otherwise=lambda t=text: t)
    return text


def fill(path: Path, numbers: range, customers: int = 0) -> None:
    """Through the journal, with no worker. The same few runs fail in every ledger."""
    journal, graph = Journal(), StoredGraph(program_of(scoring).graph)
    failure = Failure("score", ErrorKind.EXCEPTION, "ConnectionError: the bureau is down")
    with closing(Database(path)) as database:
        for start in range(0, len(numbers), A_COMMIT):
            with database.write() as tx:
                for number in numbers[start : start + A_COMMIT]:
                    given = Payload.of(b'"application %d"' % number)
                    labels = {"customer": str(number % customers)} if customers else None
                    run = journal.begin(tx, f"run-{number}", graph, *given, BY, labels=labels)
                    assert run is not None
                    run.append(tx, events.AttemptStarted("score", "token"), BY)
                    if number % (RUNS // FAILED):
                        run.append(tx, events.Sealed("score", "token", given.digest, "str"), BY)
                    else:
                        run.append(tx, events.AttemptFailed("score", "token", failure), BY)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command(words: list[str], path: Path) -> float:
    line = [sys.executable, "-m", "podwall", *words, "--ledger", str(path)]
    return timed(partial(subprocess.run, line, check=True, capture_output=True))


def in_process(read: Callable[[Tx], Any], path: Path) -> float:
    """Without the start of Python, which would hide a slow query."""
    with closing(Database(path)) as database, database.read() as tx:
        return min(timed(partial(read, tx)) for _ in range(20))


def main() -> None:
    run_id = f"run-{RUNS // 2}"
    measures = {
        "podwall why": partial(command, ["why", run_id]),
        "podwall runs --status": partial(command, ["runs", "--status", "failed"]),
        "why, in process": partial(in_process, lambda tx: why(tx, history.load(tx, run_id))),
        "runs by status, in process": partial(
            in_process, partial(runs.search, statuses=[Status.FAILED], limit=FAILED + 1)
        ),
    }
    with tempfile.TemporaryDirectory() as folder:
        small, big = Path(folder, "small.db"), Path(folder, "big.db")
        fill(small, range(0, RUNS, RUNS // FAILED))
        fill(big, range(RUNS))
        for name, measure in measures.items():
            took = interleaved({path: partial(measure, path) for path in (small, big)}, rounds=3)
            what = f"{name}, {RUNS:,} runs against only the {FAILED} that failed"
            at_most(f"{what} ({took[big] * 1000:.1f} ms)", took[big] / took[small], 2)
    seconds = timed(partial(drill, program_of(hundred).outline))
    at_most("Seconds for the static drill of 100 stages with 10 branches", seconds, 10)


if __name__ == "__main__":
    main()
