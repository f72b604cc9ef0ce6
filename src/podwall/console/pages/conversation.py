"""A sequence from its first run to its last: a conversation, if its runs have agent loops."""

from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import NotFoundError
from podwall.console.permissions import run_of, sees_run
from podwall.console.rendering import page
from podwall.console.site import site_of, user_of
from podwall.console.transcripts import TranscriptsPage, transcripts_page
from podwall.investigate import views
from podwall.ledger import graphs, history, payloads, runs
from podwall.ledger.queues import places
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx

router = APIRouter()

TURNS = 20


@dataclass(frozen=True)
class Turn:
    number: int
    run: RunSummary
    is_fork: bool
    transcripts: TranscriptsPage
    input: Any
    output: Any


@router.get("/conversations/{run:path}")
def read_conversation(
    request: Request,
    id: str = "",  # in place of the path: `run_of` has read both
    page_number: Annotated[int | None, Query(alias="page", ge=1, le=10**9)] = None,
) -> Response:
    """Any of its runs names it, and by default the page is the one with that run."""

    def show(tx: Tx) -> Response:
        run, user = runs.get(tx, run_of(request)), user_of(request)
        if (place := places.find(tx, run.id)) is None or place.sequence is None:
            raise NotFoundError(f"Run '{run.id}' is in no conversation: it has no one_at_a_time=.")
        # A pipeline can change its owner in the middle of a conversation.
        whole = [one for one in places.turns(tx, place.sequence) if sees_run(tx, user, one.run)]
        pages = (len(whole) - 1) // TURNS + 1
        current = min(page_number or whole.index(place) // TURNS + 1, pages)
        shown = list(enumerate(whole, 1))[(current - 1) * TURNS : current * TURNS]
        names = graphs.get(tx, run.graph).graph.sequence
        return page(
            request,
            tx,
            "conversation",
            named=run,
            labels={name: run.labels[name] for name in names},
            turns=[_turn(tx, number, one) for number, one in shown],
            total=len(whole),
            current=current,
            pages=pages,
        )

    return site_of(request).read(show)


def _turn(tx: Tx, number: int, place: places.Place) -> Turn:
    stored = history.load(tx, place.run)
    run, loops = stored.summary, transcripts_page(views.loops(tx, stored), None, None)
    has_prompt = any(one.loop["prompt"] is not None for one in loops.top)
    given = None if has_prompt else payloads.data(tx, stored.versions[0].digest)
    output = payloads.data(tx, run.output) if run.output else None
    return Turn(number, run, place.forked_at is not None, loops, given, output)
