"""`podwall run`."""

import asyncio
import shlex
import time
from collections import Counter
from collections.abc import Callable
from typing import Annotated, Any

import typer

from podwall.base.errors import InputError, LedgerError, QueueFullError
from podwall.cli import output, progress, reports
from podwall.cli.app import load
from podwall.cli.batch import Batch, BatchRow, read_batch, refuse
from podwall.cli.options import AppName, Engine, Json, Labels, Ledger
from podwall.cli.stopping import Stop
from podwall.core import labels
from podwall.core.graph import Graph
from podwall.core.queueing import check_priority
from podwall.core.values import ENDED, Status
from podwall.define.pipeline import AnyPipeline, program_of
from podwall.investigate import views
from podwall.ledger import codec, history, inbox, runs
from podwall.ledger.sql import Tx
from podwall.runtime import Runtime
from podwall.work.results import Run
from podwall.work.runs.starts import Start, check_id, new_id

Outcome = tuple[views.View, list[inbox.Item]]


async def run(
    app: AppName,
    given: Annotated[
        str,
        typer.Argument(
            metavar="INPUT",
            help="JSON text, - for stdin, or a .json, .jsonl or .csv file.",
        ),
    ],
    run_id: Annotated[
        str | None,
        typer.Option("--id", metavar="ID", help="The run's id; a batch has ID-1, ID-2, ..."),
    ] = None,
    concurrency: Annotated[
        int, typer.Option("--concurrency", metavar="N", min=1, help="Rows in flight at once.")
    ] = 100,
    label: Labels = None,
    priority: Annotated[
        int, typer.Option("--priority", metavar="N", help="In a queue, a higher one goes first.")
    ] = 0,
    ledger: Ledger = None,
    engine: Engine = None,
    as_json: Json = False,
) -> int:
    """Run a pipeline on one input, or on each row of a file.

    A batch is checked whole before any run starts. With the same --id, the same command finishes
    what was interrupted and repeats nothing.

    Exit code: 0 completed; 1 failed, cancelled or stuck; 2 bad input; 3 waiting, or queued
    behind a run that waits or is stuck.
    """
    loaded = load(app)
    pipeline = loaded.pipeline()
    batch = read_batch(given, program_of(pipeline).inputs[0].contract)
    name = new_id() if run_id is None else check_id(run_id)
    added = labels.parse(label)
    _check_labels(program_of(pipeline).outline, batch, added)
    runner = _BatchRunner(pipeline, batch, name, added, check_priority(priority), as_json=as_json)
    again = f"To finish, repeat the command with --id {shlex.quote(name)}"
    with Stop() as stop:
        async with loaded.runtime(ledger=ledger, engine=engine, serve=[]) as runtime:
            if run_id is not None:
                await runner.check_ids(runtime)
            try:
                await stop.interrupts(runner.run_rows(runtime, concurrency))
            except LedgerError as error:
                raise LedgerError(f"{error}\nNothing that was sealed is lost. {again}") from None
            except QueueFullError as error:
                if not batch.numbered:
                    raise
                lower = "and a --concurrency that the queue has room for"
                raise QueueFullError(f"{error}\nSome rows may have run. {again} {lower}.") from None
    if runner.counts.total() < len(batch.rows):
        reached = f" after {runner.counts.total():,} of {len(batch.rows):,}" * batch.numbered
        output.warn(f"Stopped{reached}. {again}")
        return stop.exit_code
    if batch.numbered:
        runner.show_summary()
    reports.warn_of_fallbacks(runner.fallbacks)
    if runner.counts[Status.WAITING] or runner.counts[Status.QUEUED]:
        worker = output.command("worker", loaded.source)
        output.warn(f"Once its wait is over, a worker carries a run on: {worker}")
    return reports.exit_code(runner.counts)


def _check_labels(graph: Graph, batch: Batch, added: dict[str, str]) -> None:
    problems = []
    for row in batch.rows:
        try:
            labels.labels_of(graph, row.payload.raw, added)
        except InputError as error:
            problems.append(f"{row.place}: {error}")
    if problems:
        refuse("No run was started.", problems)


class _BatchRunner:
    """Rows run side by side, and are reported in their order."""

    def __init__(
        self,
        pipeline: AnyPipeline,
        batch: Batch,
        name: str,
        labels: dict[str, str],
        priority: int,
        *,
        as_json: bool,
    ) -> None:
        self._labels, self._priority = labels, priority
        self.counts: Counter[Status] = Counter()
        self.fallbacks: Counter[tuple[str, str]] = Counter()
        self._pipeline, self._batch, self._as_json = pipeline, batch, as_json
        numbers = range(1, len(batch.rows) + 1)
        self._ids = [f"{name}-{number}" for number in numbers] if batch.numbered else [name]
        check_id(self._ids[-1])
        self._summary = reports.BatchSummary(len(batch.rows))
        self._unreported: dict[int, Outcome] = {}
        self._reported = 0
        self._began = time.monotonic()

    async def check_ids(self, runtime: Runtime) -> None:
        code = runtime._programs.add(program_of(self._pipeline))

        def problems(tx: Tx) -> list[str]:
            found = []
            for run_id, row in zip(self._ids, self._batch.rows, strict=True):
                try:
                    Start(run_id, code, row.payload).check(tx)
                except InputError as error:
                    found.append(f"{row.place}: {error}")
            return found

        if found := await runtime._read(problems):
            refuse("No run was started.", found)

    async def run_rows(self, runtime: Runtime, concurrency: int) -> None:
        total, rows = len(self._ids), enumerate(self._batch.rows)
        if total > 1:
            output.warn(f"Running {total:,} inputs, as {self._ids[0]} to {self._ids[-1]}.")

        async def take_rows(advance: Callable[[], None]) -> None:
            for index, row in rows:
                await self._run_row(runtime, index, row)
                advance()

        # JSON lines on the same terminal would tear the bar, and show progress themselves.
        bar = total > 1 and not (self._as_json and output.is_terminal())
        with progress.showing(total, self.counts, bar=bar) as advance:
            tasks = [
                asyncio.create_task(take_rows(advance)) for _ in range(min(concurrency, total))
            ]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    async def _run_row(self, runtime: Runtime, index: int, row: BatchRow) -> None:
        settled = await runtime.run(
            self._pipeline,
            row.value,
            id=self._ids[index],
            labels=self._labels,
            priority=self._priority,
        )
        wants_items = not (self._as_json or (self._batch.numbered and settled.status in ENDED))
        self._unreported[index], versions = await runtime._read(
            lambda tx: (_outcome(tx, settled, wants_items), history.versions_of(tx, settled.id))
        )
        self.fallbacks.update((one.stage, one.fallback) for one in versions if one.fallback)
        self.counts[settled.status] += 1
        while outcome := self._unreported.pop(self._reported, None):
            self._reported += 1
            if self._as_json:
                output.emit(outcome[0])
            elif self._batch.numbered:
                self._summary.add(*outcome)
            else:
                reports.show_outcome(*outcome)

    def show_summary(self) -> None:
        self._summary.show()
        total = output.count(len(self._ids), "run")
        summary = (
            f"{total} in {time.monotonic() - self._began:.1f} s: {reports.tally(self.counts)}."
        )
        (output.warn if self._as_json else output.say)(summary)
        if self.counts.keys() - {Status.COMPLETED, Status.CANCELLED}:
            output.warn(f"Questions and pages: {output.command('inbox')}")
        if not self._as_json:
            first = self._summary.first_not_completed or self._ids[0]
            output.warn(f"One run's history: {output.command('show', first)}")


def _outcome(tx: Tx, settled: Run[Any], wants_items: bool) -> Outcome:
    view = views.outcome(tx, runs.get(tx, settled.id))
    if settled.status is not Status.COMPLETED:
        # Give the status at which it settled: another process may have moved it since.
        error = settled.error and codec.plain(settled.error)
        view |= {"status": settled.status.value, "output": None, "error": error}
    return view, inbox.open_items(tx, run_id=settled.id) if wants_items else []
