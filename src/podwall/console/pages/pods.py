"""How each pod has fared over the latest runs of its pipeline."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from podwall.console.pages.runs import pipeline_names
from podwall.console.rendering import page
from podwall.console.site import site_of, user_of
from podwall.investigate.pods import ENOUGH, pods
from podwall.ledger import graphs, runs
from podwall.ledger.sql import Tx

router = APIRouter()

_WINDOWS = (100, 1000, 10_000)
_PIPELINES = 1000


@router.get("/pods")
def pod_health(
    request: Request, last: Annotated[int, Query(ge=1, le=_WINDOWS[-1])] = _WINDOWS[0]
) -> Response:
    def show(tx: Tx) -> Response:
        found, user = [], user_of(request)
        for name in pipeline_names(tx, user, _PIPELINES):
            latest = runs.search(tx, pipeline=name, owners=user.owners, limit=last)
            known = (graphs.get(tx, d).graph for d in {run.graph for run in latest})
            if any(node.pod for graph in known for node in graph.nodes.values()):
                found += pods(tx, since=latest[-1].created, pipeline=name, owners=user.owners)
        return page(request, tx, "pods", pods=found, last=last, windows=_WINDOWS, enough=ENOUGH)

    return site_of(request).read(show)
