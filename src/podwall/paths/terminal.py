"""The report as lines of plain text. Whoever prints them makes them safe for a terminal."""

from collections.abc import Iterator

from podwall.base.text import count
from podwall.paths import wording
from podwall.paths.report import LogReport
from podwall.paths.wording import percent

_STEPS = 10
_ROUTES = 3


def lines(report: LogReport) -> Iterator[str]:
    found = report.structure
    yield wording.totals(report)
    if report.log.skipped:
        yield f"Skipped: {count(report.log.skipped, 'broken line')}."
    yield ""
    yield f"Shape: {found.shape}. {wording.headline(report)}"
    if caution := wording.caution(report):
        yield f"  {caution}"
    yield from (f"  {figure}" for figure in wording.figures(report))

    yield from ("", "Spine")
    yield from (f"  {line}" for line in wording.spine(report))

    yield from ("", f"Exact signatures: {report.distinct:,}")
    width = max(len("RUNS"), len(f"{report.top[0].runs:,}"))
    yield f"  {'RUNS':>{width}}   SHARE  CUMULATIVE  SIGNATURE"
    for one in report.top:
        shares = f"{percent(one.share):>6}  {percent(one.cumulative_share):>10}"
        yield f"  {one.runs:>{width},}  {shares}  {wording.route(report, one.route, _STEPS)}"

    for number, region in enumerate(found.regions, 1):
        yield from ("", f"Region {number}: {wording.names(region.agents)}")
        yield f"  {wording.place(report, region)}"
        for route, runs in region.routes.most_common(_ROUTES):
            share = percent(runs / region.routes.total())
            yield f"  {share:>6}  {wording.route(report, route, _STEPS)}"
        yield "  A pod must pass three questions:"
        for index, (question, hint) in enumerate(wording.questions(region), 1):
            yield f"  {index}. {question} {hint}"

    yield from ("", "What next", f"  {wording.advice(report)}")
    yield "  --emit FILE writes a skeleton to start from, and --html FILE draws the flow."
    yield from ("", "Thresholds")
    yield from (f"  {line}" for line in wording.THRESHOLDS)
