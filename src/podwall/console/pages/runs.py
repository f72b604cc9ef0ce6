"""The front page: what needs a person, and below it the list of runs."""

from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response

from podwall.base.errors import InputError
from podwall.console.permissions import sees, visible_run, visible_wait
from podwall.console.rendering import MAX_COUNTED, page
from podwall.console.site import site_of, user_of
from podwall.core import labels
from podwall.core.limits import LABELS
from podwall.core.values import ENDED, Status
from podwall.investigate.views import View, timestamp
from podwall.ledger import inbox, runs
from podwall.ledger.queues import places
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.users import User

router = APIRouter()
Name = Annotated[str, Query(pattern=r"^[^\x00]*$", max_length=500)]
Labels = Annotated[
    tuple[str, ...], Query(max_length=LABELS + 1, description="NAME=VALUE. It may be repeated.")
]

_ROWS, _NAMES = 25, 200
_URGENT, _URGENT_COUNTED = 3, 100  # of each kind
_FAILURES, _STAGES = 100, 5
_AGES = {"1h": 3600, "24h": 86_400, "7d": 7 * 86_400, "30d": 30 * 86_400}


@router.get("/")
def list_runs(
    request: Request,
    status: Name = "",
    pipeline: Name = "",
    owner: Name = "",
    since: Name = "",
    until: Name = "",
    label: Labels = (),
    past: Name = "",
) -> Response:
    chosen: dict[str, Any] = {"status": status, "pipeline": pipeline, "owner": owner}
    chosen |= {"since": since, "until": until, "label": [one for one in label if one]}

    def show(tx: Tx) -> Response:
        user = user_of(request)
        found = search(tx, user, **chosen, past=past, limit=_ROWS + 1)
        lately = chosen | {"status": "failed", "since": since or "24h"}
        failed = search(tx, user, **lately, past="", limit=_FAILURES)
        is_narrowed = any((status, pipeline, since, until, past, *label))
        options = {
            "status": list(Status),
            "pipeline": pipeline_names(tx, user, _NAMES),
            "owner": runs.names(tx, "owner", _NAMES) if user.owners is None else [*user.owners],
            "since": list(_AGES),
        }
        return page(
            request,
            tx,
            "runs",
            runs=found[:_ROWS],
            older=found[-2].id if found[_ROWS:] else None,
            place_of=partial(places.find, tx),
            wait_of=partial(visible_wait, tx, user),
            past=past,
            chosen=chosen,
            options=options,
            until=timestamp(_moment(tx, until, "until")) or "",
            ENDED=ENDED,
            tallies={Status.FAILED: _up_to(len(failed), _FAILURES)} | _tallies(tx, user, chosen),
            failures=_by_stage(failed) if status in ("", "failed") and not past else [],
            urgent=None if is_narrowed else _urgent(tx, user, owner or None),
        )

    return site_of(request).read(show)


def search(
    tx: Tx,
    user: User,
    *,
    status: str,
    pipeline: str,
    owner: str,
    since: str,
    until: str,
    label: Sequence[str],
    past: str,
    limit: int,
) -> list[RunSummary]:
    """An empty text is no filter."""
    if status and status not in set(Status):
        raise InputError(f"'status' is one of {', '.join(Status)}, not {status!r:.40}.")
    return runs.search(
        tx,
        statuses=[Status(status)] if status else (),
        pipeline=pipeline or None,
        owner=owner or None,
        owners=user.owners,
        labels=labels.parse(list(label)),
        since=_moment(tx, since, "since"),
        before=_moment(tx, until, "until"),
        past=visible_run(tx, user, past) if past else None,
        limit=limit,
    )


def _tallies(tx: Tx, user: User, chosen: dict[str, Any]) -> dict[Status, str]:
    """Of the open runs that the filters let through. No index could count them under some."""
    if chosen["pipeline"] or chosen["label"]:
        return {}

    def count(status: Status) -> str:
        if not any(value for name, value in chosen.items() if name != "status"):
            return _up_to(runs.count_up_to(tx, status, MAX_COUNTED, user.owners), MAX_COUNTED)
        found = search(tx, user, **chosen | {"status": status}, past="", limit=_URGENT_COUNTED)
        return _up_to(len(found), _URGENT_COUNTED)

    shown = (Status.STUCK, Status.WAITING, Status.COMPENSATING, Status.RUNNING, Status.QUEUED)
    counts = {status: count(status) for status in shown}
    return {status: n for status, n in counts.items() if n != "0" or status is not Status.QUEUED}


def _up_to(number: int, most: int) -> str:
    return f"{most - 1}+" if number >= most else str(number)


def _by_stage(failed: list[RunSummary]) -> list[tuple[RunSummary, int]]:
    """The latest run to fail at each stage, and how many did."""
    groups: dict[tuple[str, str], list[RunSummary]] = {}
    for run in sorted(failed, key=lambda run: -run.updated):
        if run.error:
            groups.setdefault((run.pipeline, run.error.stage), []).append(run)
    return [(group[0], len(group)) for group in groups.values()][:_STAGES]


def pipeline_names(tx: Tx, user: User, most: int) -> list[str]:
    """Those whose latest run the user may see."""
    names = runs.names(tx, "pipeline", most)
    if user.owners is None:
        return names
    return [name for name in names if sees(user, runs.search(tx, pipeline=name, limit=1)[0].owner)]


def _moment(tx: Tx, given: str, name: str) -> float | None:
    if not given or given in _AGES:
        return tx.now - _AGES[given] if given else None
    try:
        moment = datetime.fromisoformat(given)
        return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"'{name}' is {', '.join(_AGES)} or a time such as 2030-01-31T09:30Z, "
            f"not {given!r:.40}."
        ) from None


def _urgent(tx: Tx, user: User, owner: str | None) -> View:
    """A few each of stuck runs, pages and questions. A stuck run's page is not listed again.

    Of what went wrong the latest comes first, and of questions the one that has waited longest.
    """
    most = _URGENT_COUNTED
    stuck = runs.search(tx, statuses=[Status.STUCK], owner=owner, owners=user.owners, limit=most)
    stuck.sort(key=lambda run: -run.updated)
    questions = inbox.open_items(tx, owner=owner, owners=user.owners, kind="question", limit=most)
    pages = inbox.open_items(
        tx, owner=owner, owners=user.owners, kind="page", newest_first=True, limit=most
    )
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
        for item in (*pages[:_URGENT], *questions[:_URGENT])
    ]
    more = len(stuck) + len(questions) + len(pages) - len(rows)
    return {"rows": rows, "more": more, "is_capped": is_capped}
