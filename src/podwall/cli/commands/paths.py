"""`podwall paths`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from podwall.base.errors import InputError
from podwall.cli import output
from podwall.cli.options import Json
from podwall.paths import terminal
from podwall.paths.readers.rows import Fields
from podwall.paths.readers.sources import STDIN, read_log
from podwall.paths.report import report_on

_WORTH_A_BAR = 4 << 20  # bytes


def _field(flag: str, what: str) -> Any:
    return typer.Option(flag, metavar="FIELD", help=f"The field or column that holds {what}.")


def paths(
    files: Annotated[
        list[str] | None,
        typer.Argument(metavar="FILE...", help="Logs, traces or ledgers. - is standard input."),
    ] = None,
    run_id: Annotated[str, _field("--run-id", "the run's id")] = "run_id",
    ts: Annotated[str, _field("--ts", "the time")] = "ts",
    sender: Annotated[str, _field("--from", "the sender")] = "from",
    recipient: Annotated[str, _field("--to", "the recipient")] = "to",
    skip_bad: Annotated[
        bool, typer.Option("--skip-bad", help="Skip and count broken lines.")
    ] = False,
    pipeline: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of a ledger, read only this pipeline.")
    ] = None,
    emit: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a pipeline skeleton in Python.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a page that draws the flow.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Tell from agents' message logs whether they already form a pipeline, and where they vary.

    It reads JSON Lines, CSV, OpenTelemetry traces, AutoGen dumps and podwall ledgers.
    """
    if not files and (sys.stdin is None or sys.stdin.isatty()):
        raise InputError("Name a log, or pipe one in: podwall paths FILE")
    sources = files or [STDIN]
    for target in filter(None, (emit, html)):
        if target.exists() and any(os.path.exists(s) and target.samefile(s) for s in sources):
            raise InputError(f"{target} is one of the logs. Write to another file.")
    if emit and html and emit.resolve() == html.resolve():
        raise InputError("--emit and --html need a file each.")

    with _progress(sources) as advance:
        fields = Fields(run_id, ts, sender, recipient)
        log = read_log(sources, fields, skip_bad=skip_bad, pipeline=pipeline, advance=advance)
        report = report_on(log)
    for remark in log.remarks:
        output.warn(output.line(remark))
    if emit:
        from podwall.paths import skeleton

        if emit.is_file() and not skeleton.is_untouched(emit):
            raise InputError(f"{emit} exists, and may hold your work. Remove it, or name another.")
        _write(emit, skeleton.render(report))
    if html:
        from podwall.paths import page

        _write(html, page.render(report))
    if as_json:
        output.emit(report.as_json())
    else:
        output.say("\n".join(map(output.line, terminal.lines(report))))


def _write(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"{target} cannot be written: {error.strerror}.") from None
    output.warn(f"Wrote {output.line(target)}.")


@contextmanager
def _progress(sources: list[str]) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal and the reading may take a while."""
    total = sum(map(os.path.getsize, sources)) if all(map(os.path.isfile, sources)) else None
    if not (sys.stderr and sys.stderr.isatty()) or (total is not None and total < _WORTH_A_BAR):
        yield lambda size: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress

    columns = ("Reading", BarColumn(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda size: progress.advance(task, size)
