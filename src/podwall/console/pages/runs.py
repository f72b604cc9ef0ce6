"""The front page: what needs a person, and below it the list of runs."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import InputError
from podwall.console.rendering import MAX_COUNTED, page
from podwall.console.site import site_of
from podwall.core.values import ENDED, Status
from podwall.investigate.views import View
from podwall.ledger import inbox, runs
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx

router = APIRouter()
Name = Annotated[str, Query(pattern=r"^[^\x00]*$", max_length=500)]

_ROWS, _NAMES = 25, 200
_URGENT, _URGENT_COUNTED = 3, 100  # of each kind
_AGES = {"1h": 3600, "24h": 86_400, "7d": 7 * 86_400, "30d": 30 * 86_400}


@router.get("/")
def list_runs(
    request: Request,
    status: Name = "",
    pipeline: Name = "",
    owner: Name = "",
    since: Name = "",
    until: Name = "",
    past: Name = "",
) -> Response:
    chosen = {"status": status, "pipeline": pipeline, "owner": owner}
    chosen |= {"since": since, "until": until}

    def show(tx: Tx) -> Response:
        found = search(tx, **chosen, past=past, limit=_ROWS + 1)
        is_narrowed = any((status, pipeline, since, until, past))
        options = {
            "status": list(Status),
            "pipeline": runs.names(tx, "pipeline", _NAMES),
            "owner": runs.names(tx, "owner", _NAMES),
            "since": list(_AGES),
        }
        return page(
            request,
            tx,
            "runs",
            runs=found[:_ROWS],
            older=found[-2].id if found[_ROWS:] else None,
            past=past,
            chosen=chosen,
            options=options,
            counts={s: runs.count_up_to(tx, s, MAX_COUNTED) for s in Status if s not in ENDED},
            urgent=None if is_narrowed else _urgent(tx, owner or None),
        )

    return site_of(request).read(show)


def search(
    tx: Tx, *, status: str, pipeline: str, owner: str, since: str, until: str, past: str, limit: int
) -> list[RunSummary]:
    """An empty text is no filter."""
    if status and status not in set(Status):
        raise InputError(f"'status' is one of {', '.join(Status)}, not {status!r:.40}.")
    return runs.search(
        tx,
        statuses=[Status(status)] if status else (),
        pipeline=pipeline or None,
        owner=owner or None,
        since=_moment(tx, since, "since"),
        before=_moment(tx, until, "until"),
        past=runs.get(tx, past) if past else None,
        limit=limit,
    )


def _moment(tx: Tx, given: str, name: str) -> float | None:
    if not given or given in _AGES:
        return tx.now - _AGES[given] if given else None
    try:
        moment = datetime.fromisoformat(given)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"'{name}' is {', '.join(_AGES)} or a time such as 2030-01-31T09:30Z, "
            f"not {given!r:.40}."
        ) from None


def _urgent(tx: Tx, owner: str | None) -> View:
    """A few each of stuck runs, questions and pages. A stuck run's page is not listed again."""
    most = _URGENT_COUNTED
    stuck = runs.search(tx, statuses=[Status.STUCK], limit=MAX_COUNTED if owner else most)
    stuck = [run for run in stuck if owner in (None, run.owner)]
    questions = inbox.open_items(tx, owner=owner, kind="question", limit=most)
    pages = inbox.open_items(tx, owner=owner, kind="page", limit=most)
    is_capped = max(len(stuck), len(questions), len(pages)) >= most
    stuck_ids = {run.id for run in stuck}
    pages = [item for item in pages if item.run not in stuck_ids]
    rows: list[View] = [
        {"kind": "stuck", "item": None, "run": run.id, "owner": run.owner, "since": run.updated}
        | {"text": run.error and f"{run.error.stage}: {run.error.message}"}
        for run in stuck[:_URGENT]
    ]
    rows += [
        {"kind": item.kind, "item": item.id, "run": item.run, "owner": item.owner}
        | {"since": item.opened, "text": item.text}
        for item in (*questions[:_URGENT], *pages[:_URGENT])
    ]
    more = len(stuck) + len(questions) + len(pages) - len(rows)
    return {"rows": rows, "more": more, "is_capped": is_capped}
