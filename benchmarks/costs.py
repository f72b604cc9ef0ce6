"""Whether `podwall costs` stays quick on a big ledger."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.figures import at_most, interleaved
from podwall import Ref, pipeline, stage
from podwall.core import budget, events
from podwall.define.contracts import Payload
from podwall.define.pipeline import program_of
from podwall.ledger.database import Database
from podwall.ledger.graphs import StoredGraph
from podwall.ledger.journal import Author, Journal

LISTED, RUNS, A_COMMIT = 10_000, 100_000, 2_000
CALLS = {"plan": ["large"], "write": ["small", "small"]}  # each stage's models
KEYS = ("pipeline", "stage", "model", "customer")
BY = Author("benchmark")


def same(text: str) -> str:
    return text


plan, write = stage(same, name="plan"), stage(same, name="write")


@pipeline
def article(text: Ref[str]) -> Ref[str]:
    return write(plan(text))


def fill(path: Path, numbers: range) -> None:
    """Through the journal, with no worker."""
    journal, graph = Journal(), StoredGraph(program_of(article).graph)
    with closing(Database(path)) as database:
        for start in range(0, len(numbers), A_COMMIT):
            with database.write() as tx:
                for number in numbers[start : start + A_COMMIT]:
                    given, labels = (
                        Payload.of(b'"topic %d"' % number),
                        {"customer": f"c{number % 1000}"},
                    )
                    run = journal.begin(tx, f"run-{number}", graph, *given, BY, labels=labels)
                    assert run is not None
                    for step, models in CALLS.items():
                        run.append(tx, events.AttemptStarted(step, "token"), BY)
                        for model in models:
                            held = budget.Reserved(step, "token", 5000, dollars="0.05", model=model)
                            run.append(tx, held, BY)
                            used = budget.Settled(
                                step, "token", run.state.seq, 700, dollars="0.0031"
                            )
                            run.append(tx, used, BY)
                        run.append(tx, events.Sealed(step, "token", given.digest, "str"), BY)


def timed(ledger: Path, expected: int, *arguments: str) -> float:
    command = [sys.executable, "-m", "podwall", *arguments, "--json", "--ledger", str(ledger)]
    began = time.perf_counter()
    printed = subprocess.run(command, capture_output=True, check=True).stdout
    seconds = time.perf_counter() - began
    tokens = sum(line.get("usage", line)["tokens"] for line in json.loads(printed))
    assert tokens == expected * 3 * 700
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "small.db"), Path(folder, "large.db")
        fill(small, range(LISTED))
        shutil.copy(small, large)
        fill(large, range(LISTED, RUNS))
        rivals = {key: partial(timed, large, RUNS, "costs", "--by", key) for key in KEYS}
        seconds = interleaved({"runs": partial(timed, small, LISTED, "runs"), **rivals})
    print(f"runs --json over {LISTED:,} runs: {seconds['runs']:.2f} s")
    for key in KEYS:
        at_most(f"costs --by {key} over {RUNS:,}, against that", seconds[key] / seconds["runs"], 2)


if __name__ == "__main__":
    main()
