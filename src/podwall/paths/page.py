"""The report as one web page that loads nothing and runs no script."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from jinja2 import Environment, PackageLoader, StrictUndefined

from podwall.base.text import count, safe
from podwall.paths import picture, wording
from podwall.paths.picture import Point
from podwall.paths.report import LogReport


@dataclass(frozen=True)
class Chart:
    """The share of runs that the commonest routes cover, with the routes on a log scale."""

    most: int
    width: int = 400
    height: int = 200

    def x(self, routes: int) -> float:
        return self.width * math.log(routes, self.most)

    def y(self, share: float) -> float:
        return self.height * (1 - share)

    @property
    def ticks(self) -> list[int]:
        steps = (1, 2, 5) if self.most <= 1000 else (1,)
        ticks = (step * 10**power for power in range(len(str(self.most))) for step in steps)
        return [tick for tick in ticks if tick <= self.most]

    def curve(self, runs: Iterable[int]) -> list[Point]:
        covered = list(accumulate(sorted(runs, reverse=True)))
        points = {
            round(self.x(routes)): self.y(so_far / covered[-1])
            for routes, so_far in enumerate(covered, 1)
        }
        return [*points.items(), (self.width, self.y(1))]


def render(report: LogReport) -> str:
    templates = Environment(
        loader=PackageLoader("podwall.paths"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        finalize=_shown,
    )
    templates.filters["points"] = lambda line: " ".join(f"{x:.1f},{y:.1f}" for x, y in line)
    return templates.get_template("page.html").render(
        report=report,
        found=report.structure,
        say=wording,
        count=count,
        picture=picture.draw(report),
        rare_share=picture.RARE,
        # Without the mark, two Arabic or Hebrew names would swap places around the arrow.
        to=" \N{LEFT-TO-RIGHT MARK}\N{RIGHTWARDS ARROW} ",
        node_height=picture.NODE_HEIGHT,
        chart=Chart(max(report.distinct, 10)),
    )


def _shown(value: object) -> object:
    if isinstance(value, float):
        return round(value, 1)
    # Escaping leaves the characters that reorder a line. A macro's markup has been through here.
    return safe(value) if type(value) is str else value
