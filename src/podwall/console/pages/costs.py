"""What model calls have cost: by day, and by pipeline, stage, model or label."""

from datetime import date, timedelta
from functools import reduce
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Query, Request, Response

from podwall.console.rendering import page
from podwall.console.site import site_of, user_of
from podwall.core.budget import Cost
from podwall.investigate.costs import priced
from podwall.ledger import costs
from podwall.ledger.sql import Tx

router = APIRouter()

_WINDOWS = (7, 30, 90)
_ROWS = 50
_DAY = 86_400


class _Bar(NamedTuple):
    day: date
    cost: Cost
    share: float  # of the highest


@router.get("/costs")
def cost_report(
    request: Request,
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    by: Annotated[str, Query(max_length=200, pattern=r"^[^\x00-\x1f]+$")] = "pipeline",
) -> Response:
    def show(tx: Tx) -> Response:
        owners, first = user_of(request).owners, int(tx.now // _DAY) - days + 1
        by_day = costs.by_day(tx, since=first * _DAY, owners=owners)
        lines = costs.report(tx, by, since=first * _DAY, owners=owners)
        total = reduce(Cost.plus, by_day.values(), Cost())

        def size(cost: Cost) -> int:
            """Tokens are drawn only where nothing has a price."""
            return cost.picodollars if total.picodollars else cost.tokens

        spent = {day: by_day.get(day, Cost()) for day in range(first, first + days)}
        highest = max(spent.values(), key=size)
        bars = [
            _Bar(date(1970, 1, 1) + timedelta(day), cost, size(cost) / (size(highest) or 1))
            for day, cost in spent.items()
        ]
        return page(
            request,
            tx,
            "costs",
            days=days,
            by=by,
            windows=_WINDOWS,
            columns=costs.COLUMNS,
            total=total,
            highest=highest,
            bars=bars,
            lines=[(line, size(line.cost) / (size(total) or 1)) for line in lines[:_ROWS]],
            more=len(lines[_ROWS:]),
            priced=priced,
        )

    return site_of(request).read(show)
