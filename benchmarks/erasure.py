"""Whether erasing ten runs, and pruning one, cost the same in a large ledger."""

import itertools
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks.figures import at_most, interleaved
from benchmarks.investigate import fill, timed
from podwall.ledger.database import Database
from podwall.ledger.erasure.erase import erase
from podwall.ledger.prune import prune

SMALL, BIG = 1_000, 100_000


def erase_ten(database: Database, numbers: "itertools.count[int]", *, rewrite: bool) -> float:
    labels = {"customer": str(next(numbers))}
    erased = []
    took = timed(lambda: erased.append(erase(database, "me", labels=labels, rewrite=rewrite)))
    assert erased[0].runs == 10
    return took


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = {size: Path(folder, f"{size}.db") for size in (SMALL, BIG)}
        for size, path in paths.items():
            fill(path, range(size), customers=size // 10)
        with closing(Database(paths[SMALL])) as small, closing(Database(paths[BIG])) as big:
            ledgers, numbers = {SMALL: small, BIG: big}, itertools.count(1)
            for rewrite, what in ((False, "without the rewrite"), (True, "with the rewrite")):
                took = interleaved(
                    {
                        n: partial(erase_ten, one, numbers, rewrite=rewrite)
                        for n, one in ledgers.items()
                    }
                )
                figures = f"{took[BIG] * 1000:.0f} ms, {paths[BIG].stat().st_size / 1e6:.0f} MB"
                title = f"erasing ten of {BIG:,} runs against {SMALL:,}, {what} ({figures})"
                at_most(title, took[BIG] / took[SMALL], 2)
            took = {n: timed(partial(prune, one, 0, "me")) / n for n, one in ledgers.items()}
            title = f"pruning a run of {BIG:,} against {SMALL:,} ({took[BIG] * 1000:.2f} ms)"
            at_most(title, took[BIG] / took[SMALL], 2)


if __name__ == "__main__":
    main()
