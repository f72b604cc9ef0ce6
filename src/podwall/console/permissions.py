"""What a user may see and do. Every route passes `authorize`, which goes by the table `RULES`.

A rule names the least role that a route needs, and what the route is about. What belongs to another
owner is refused in the very words that say it does not exist, so that nobody can probe for ids. A
route that lists or counts is about `_own`, and must pass `user.owners` to its queries.

A new route gets a line here, and one in tests/console/test_roles.py, which fails until it has both.
"""

import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import unquote

from fastapi import HTTPException, Request

from podwall.base.errors import NotFoundError
from podwall.console.site import site_of, user_of
from podwall.define.pipeline import AnyPipeline, program_of
from podwall.investigate.queues import awaited
from podwall.investigate.views import View
from podwall.ledger import inbox, runs
from podwall.ledger.runs import RunSummary
from podwall.ledger.sql import Tx
from podwall.ledger.users import ROLES, Role, User

_SIGNAL = re.compile(rb"/api/runs/([^/]+)/signals/([^/]+)$")
_UNSEEN_TURN = {"ahead": None, "text": "its turn"}


def has_role(user: User, role: Role) -> bool:
    return ROLES.index(user.role) >= ROLES.index(role)


def sees(user: User, owner: str | None) -> bool:
    """None stands for what has no owner."""
    return user.owners is None or owner in user.owners


def visible_run(tx: Tx, user: User, run_id: str) -> RunSummary:
    if user.owners is None:
        return runs.get(tx, run_id)
    if (run := runs.find(tx, run_id)) is None or not sees(user, run.owner):
        raise NotFoundError(f"There is no run {run_id!r:.200} among your owners' runs.")
    return run


def sees_run(tx: Tx, user: User, run_id: str) -> bool:
    return user.owners is None or bool((run := runs.find(tx, run_id)) and sees(user, run.owner))


def visible_entry(tx: Tx, user: User, item_id: str) -> inbox.Item:
    """It goes by whom the entry is for, who need not be the owner of its run."""
    try:
        if sees(user, (item := inbox.get(tx, item_id)).owner):
            return item
    except NotFoundError:
        if user.owners is None:
            raise
    raise NotFoundError(f"Your owners' inbox has no entry {item_id!r:.80}.")


def visible_pipelines(request: Request) -> dict[str, AnyPipeline]:
    served, user = site_of(request).pipelines.items(), user_of(request)
    return {name: one for name, one in served if sees(user, program_of(one).graph.owner)}


def visible_wait(tx: Tx, user: User, run: RunSummary) -> View | None:
    """What a queued run waits for. Owners share a queue, so its counts are not for one of them."""
    if (found := awaited(tx, run)) is None or user.owners is None:
        return found
    found["runs"] = [one for one in found["runs"] if sees_run(tx, user, one)]
    if found["ahead"] is None:
        return found | {"text": f"a place in the queue '{found['queue']}'"}
    return found if sees_run(tx, user, found["ahead"]) else found | _UNSEEN_TURN


def visible_event(tx: Tx, user: User, event: View) -> View:
    """A cached fallback names the run that it took its value from, which may be another owner's."""
    origin = event.get("origin")
    return event | {"origin": None} if origin and not sees_run(tx, user, origin[0]) else event


def check_signed_in(tx: Tx, request: Request) -> None:
    if not site_of(request).access.still_admits(tx, request):
        raise HTTPException(401, "You have been signed out.")


def run_of(request: Request) -> str:
    """The id of the run that a request was authorized for. Routes use this, and not their path."""
    run_id: str = request.scope["podwall.run"]
    return run_id


def signal_named_cancel(request: Request) -> tuple[str, str] | None:
    """The run's id and the signal's name, if a path that ends in /cancel is that of a signal."""
    found = _SIGNAL.search(request.scope.get("raw_path", b""))
    return (unquote(found[1]), unquote(found[2])) if found else None


def ends_in_events(request: Request) -> bool:
    """Whether /events is the end of the run's id, as it is when its slash is quoted."""
    return not request.scope.get("raw_path", b"/events").endswith(b"/events")


# What a route can be about. Each of these raises unless the user may see it.


def _own(request: Request) -> None:
    pass


def _ownerless(request: Request) -> None:
    if not sees(user_of(request), None):
        status = 404 if request.method == "GET" else 403
        raise HTTPException(status, "This has no owner, so it is for a user of every owner.")


def _pipeline(request: Request) -> None:
    if (name := request.path_params["name"]) not in (known := visible_pipelines(request)):
        names = ", ".join(known) or "none"
        raise NotFoundError(f"There is no pipeline {name!r:.80} here. There are: {names}.")


def _entry(request: Request) -> None:
    item_id = request.path_params["item"].strip()  # as it may have been pasted
    site_of(request).read(lambda tx: visible_entry(tx, user_of(request), item_id))


def _run(request: Request, run_id: str | None = None) -> None:
    run_id = run_id or request.path_params["run"]
    run = site_of(request).read(lambda tx: visible_run(tx, user_of(request), run_id))
    request.scope["podwall.run"] = run.id


def _run_as_typed(request: Request) -> None:
    """A pasted id may have picked up spaces, though an id may also have them."""
    typed = request.path_params["run"] or request.query_params.get("id", "")
    try:
        _run(request, typed)
    except NotFoundError:
        _run(request, typed.strip())


def _streamed_run(request: Request) -> None:
    _run(request, request.path_params["run"] + "/events" * ends_in_events(request))


def _cancelled_run(request: Request) -> None:
    signal = signal_named_cancel(request)
    _run(request, signal[0] if signal else None)


class Rule(NamedTuple):
    role: Role
    about: Callable[[Request], None]


PUBLIC = None
RULES: dict[str, Rule | None] = {
    "GET /health": PUBLIC,
    "HEAD /health": PUBLIC,
    "GET /sign-in": PUBLIC,
    "POST /sign-in": PUBLIC,
    "POST /sign-out": Rule("viewer", _own),
    "GET /": Rule("viewer", _own),
    "GET /runs/{run:path}": Rule("viewer", _run_as_typed),
    "POST /runs/{run:path}": Rule("operator", _run_as_typed),
    "GET /conversations/{run:path}": Rule("viewer", _run_as_typed),
    "GET /inbox": Rule("viewer", _own),
    "GET /inbox/{item}": Rule("viewer", _entry),
    "POST /inbox/{item}": Rule("approver", _entry),
    "GET /pods": Rule("viewer", _own),
    "GET /queues": Rule("viewer", _ownerless),
    "POST /queues": Rule("operator", _ownerless),
    "GET /costs": Rule("viewer", _own),
    "GET /breakers": Rule("viewer", _ownerless),
    "POST /breakers": Rule("operator", _ownerless),
    "GET /traces": Rule("viewer", _ownerless),
    "GET /traces/{name:path}": Rule("viewer", _ownerless),
    "GET /dead-letters": Rule("viewer", _ownerless),
    "POST /dead-letters": Rule("operator", _ownerless),
    "GET /openapi.json": Rule("viewer", _own),
    "POST /api/pipelines/{name:path}/runs": Rule("operator", _pipeline),
    "GET /api/runs": Rule("viewer", _own),
    "GET /api/runs/{run:path}": Rule("viewer", _run),
    "GET /api/runs/{run:path}/events": Rule("viewer", _streamed_run),
    "POST /api/runs/{run:path}/cancel": Rule("operator", _cancelled_run),
    "POST /api/runs/{run:path}/signals/{name:path}": Rule("operator", _run),
    "GET /api/inbox": Rule("viewer", _own),
    "GET /api/inbox/{item}": Rule("viewer", _entry),
    "POST /api/inbox/{item}/answer": Rule("approver", _entry),
    "POST /api/events/{name:path}": Rule("operator", _ownerless),
    "GET /api/queues": Rule("viewer", _ownerless),
    "GET /api/schedules": Rule("viewer", _ownerless),
    "POST /api/schedules/{name:path}/pause": Rule("operator", _ownerless),
    "POST /api/schedules/{name:path}/resume": Rule("operator", _ownerless),
    "POST /api/schedules/{name:path}/run-now": Rule("operator", _ownerless),
}
# For a route that an application has added to the app, of which nothing is known here.
_STRICTEST = Rule("operator", _ownerless)


def authorize(request: Request) -> None:
    rule = RULES.get(f"{request.method} {request.scope['route'].path}", _STRICTEST)
    if rule is PUBLIC:
        return
    rule.about(request)  # first, since a 403 would tell that the thing exists
    if not has_role(user := user_of(request), rule.role):
        raise HTTPException(403, f"This needs the role {rule.role}, and yours is {user.role}.")


def may_open(user: User, section: str) -> bool:
    """Whether the navigation should offer a page."""
    return sees(user, None) or RULES[f"GET /{section}"] == Rule("viewer", _own)
