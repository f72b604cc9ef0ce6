"""Questions and pages: what waits for a person, and the outbox by which they are told."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from sqlalchemy import bindparam, select, tuple_

from podwall.base.errors import ConflictError, InputError, NotFoundError
from podwall.core import events
from podwall.core.values import Value
from podwall.ledger import codec
from podwall.ledger.schema import inbox
from podwall.ledger.sql import Query, Row, Tx, count_of, upsert

Kind = Literal["question", "page"]
_VALUES = tuple[Value, ...]


@dataclass(frozen=True, slots=True)
class Item:
    id: str
    run: str | None  # None for a page about the bus
    owner: str
    kind: Kind
    subject: str  # a question's step, a page's cause
    opened: float | None
    until: float | None
    sendings: int
    sent_to: str | None  # see `targets_reached`
    closed_by: str | None  # who dismissed the page
    text: str
    about: tuple[Value, ...]


_ITEMS = select(*(inbox.c[name] for name in Item.__slots__))
_THIS = inbox.c.id == bindparam("item")
_GET = Query(_ITEMS.where(_THIS))
_SOME = select(inbox.c.opened).where(inbox.c.opened.is_not(None)).limit(bindparam("most"))
_COUNT = count_of(_SOME)
_PUT = upsert(inbox)
_CLOSE = Query(inbox.update().where(_THIS).values(opened=None, send_at=None))
_DISMISS = Query(
    inbox.update().where(_THIS).values(opened=None, send_at=None, closed_by=bindparam("by"))
)
_REWORD = Query(
    inbox.update().where(_THIS, inbox.c.opened.is_not(None)).values(text=bindparam("text"))
)
_SEND_AT = Query(
    inbox.update()
    .where(_THIS, inbox.c.opened == bindparam("since"))
    .values(send_at=bindparam("send_at"), sendings=bindparam("sendings"))
)


_SENT_TO = Query(
    inbox.update()
    .where(_THIS, inbox.c.opened == bindparam("since"))
    .values(sent_to=bindparam("sent_to"))
)


def id_of(run_id: str | None, kind: Kind, subject: str) -> str:
    return f"{kind[0]}-{hashlib.sha256(f'{run_id} {subject}'.encode()).hexdigest()[:12]}"


def follow(tx: Tx, run_id: str, event: events.Event) -> None:
    match event:
        case events.Asked(step, owner, question, about, until):
            _open(tx, run_id, owner, "question", step, question, about, until)
        case events.QuestionClosed(step):
            tx.run(_CLOSE, item=id_of(run_id, "question", step))
        case events.Paged(owner, cause, text):
            page(tx, run_id, owner, cause, text)
        case events.PageCleared(cause):
            clear(tx, run_id, cause)


def clear(tx: Tx, run_id: str | None, cause: str) -> None:
    tx.run(_CLOSE, item=id_of(run_id, "page", cause))


def page(tx: Tx, run_id: str | None, owner: str, cause: str, text: str) -> None:
    """Open a page. If one is open for this run and cause, update its text and do not resend it."""
    if not tx.run(_REWORD, item=id_of(run_id, "page", cause), text=codec.encode(text)):
        _open(tx, run_id, owner, "page", cause, text, (), None)


def get(tx: Tx, item_id: str) -> Item:
    row = tx.one(_GET, item=item_id) if item_id.isprintable() else None
    if row is None:
        raise NotFoundError(f"The inbox has no entry {item_id!r:.80}. See: podwall inbox")
    return _item_of(row)


def open_items(
    tx: Tx,
    *,
    owner: str | None = None,
    owners: Collection[str] | None = None,
    run_id: str | None = None,
    kind: Kind | None = None,
    past: Item | None = None,
    newest_first: bool = False,
    limit: int | None = None,
) -> list[Item]:
    """Open items, the oldest first. To paginate, pass the last one seen as `past`."""
    order = (inbox.c.opened, inbox.c.id)
    query = _ITEMS.where(inbox.c.opened.is_not(None))
    query = query.order_by(*(column.desc() if newest_first else column for column in order))
    if owner is not None:
        query = query.where(inbox.c.owner == owner)
    if owners is not None:
        query = query.where(inbox.c.owner.in_(owners))
    if run_id is not None:
        query = query.where(inbox.c.run == run_id)
    if kind is not None:
        query = query.where(inbox.c.kind == kind)
    if past is not None and past.opened is not None:
        place, last = tuple_(*order), (past.opened, past.id)
        query = query.where(place < last if newest_first else place > last)
    return [_item_of(row) for row in tx.all(Query(query.limit(limit)))]


def about_no_run(tx: Tx) -> list[Item]:
    """The pages about events and schedules, open or not."""
    return [_item_of(row) for row in tx.all(Query(_ITEMS.where(inbox.c.run.is_(None))))]


def delete(tx: Tx, item_id: str) -> None:
    tx.run(Query(inbox.delete().where(_THIS)), item=item_id)


def count_up_to(tx: Tx, most: int, owners: Collection[str] | None = None) -> int:
    """The number of open items, counted no further than `most`."""
    query = _COUNT if owners is None else count_of(_SOME.where(inbox.c.owner.in_(owners)))
    number: int = tx.all(query, most=most)[0][0]
    return number


def dismiss(tx: Tx, item_id: str, by: str) -> Item:
    tx.lock(f"inbox:{get(tx, item_id).id}")
    item = get(tx, item_id)
    if item.kind != "page":
        raise InputError(f"{item_id} is a question. Answer it, or cancel run '{item.run}'.")
    if item.opened is None:
        who = f": {item.closed_by} dismissed it" if item.closed_by else ""
        raise ConflictError(f"The page {item_id} is closed already{who}.")
    tx.run(_DISMISS, item=item_id, by=by)
    return replace(item, closed_by=by)


def unsent(tx: Tx, limit: int, *, of: str | None, but: Collection[str] = ()) -> list[Item]:
    """Items that are due to be sent to the owner `of`, or if None, to all owners `but` some."""
    query = _ITEMS.where(inbox.c.send_at <= tx.now).order_by(inbox.c.send_at).limit(limit)
    query = query.where(inbox.c.owner.not_in(list(but)) if of is None else inbox.c.owner == of)
    return [_item_of(row) for row in tx.all(Query(query))]


def targets_reached(item: Item) -> list[str]:
    reached: list[str] = json.loads(item.sent_to or "[]")
    return reached


def add_target_reached(tx: Tx, item: Item, target: str) -> None:
    tx.lock("outbox")
    if row := tx.one(_GET, item=item.id):
        reached = json.dumps([*targets_reached(_item_of(row)), target])
        tx.run(_SENT_TO, item=item.id, since=item.opened, sent_to=reached)


def send_again_at(tx: Tx, item: Item, at: float | None) -> None:
    """Count one try at sending, and set the time of the next. None means that it arrived."""
    tx.run(_SEND_AT, item=item.id, since=item.opened, send_at=at, sendings=item.sendings + 1)


def _open(
    tx: Tx,
    run_id: str | None,
    owner: str,
    kind: Kind,
    subject: str,
    text: str,
    about: tuple[Value, ...],
    until: float | None,
) -> None:
    tx.run(
        _PUT,
        id=id_of(run_id, kind, subject),
        run=run_id,
        owner=owner,
        kind=kind,
        subject=subject,
        text=codec.encode(text),
        about=codec.encode(about, _VALUES),
        opened=tx.now,
        until=until,
        send_at=tx.now,
        sendings=0,
        closed_by=None,
    )


def _item_of(row: Row) -> Item:
    fields = dict(zip(Item.__slots__, row, strict=True))
    fields["text"] = codec.decode(str, fields["text"])
    fields["about"] = codec.decode(_VALUES, fields["about"])
    return Item(**fields)
