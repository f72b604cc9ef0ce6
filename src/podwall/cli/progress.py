"""How far a batch is: a bar on a terminal, and now and then a line in a log."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from podwall.cli import output, reports
from podwall.core.values import Status

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def showing(total: int, counts: Counter[Status], *, bar: bool) -> Iterator[Callable[[], None]]:
    """Yields a function to call whenever `counts` has changed."""
    if not (bar and sys.stderr and sys.stderr.isatty()):
        yield _lines(total, counts)
        return
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True, soft_wrap=True),
        transient=True,
        redirect_stdout=bool(sys.stdout and sys.stdout.isatty()),
    ) as shown:
        task = shown.add_task("", total=total)
        yield lambda: shown.update(
            task, completed=counts.total(), description=reports.tally(counts)
        )


def _lines(total: int, counts: Counter[Status]) -> Callable[[], None]:
    last = time.monotonic()

    def log_progress() -> None:
        nonlocal last
        if time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            output.warn(f"{counts.total():,} of {total:,}: {reports.tally(counts)}.")

    return log_progress
