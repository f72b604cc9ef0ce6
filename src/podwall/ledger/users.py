"""The people who may use the console, and their tokens.

A token is `podwall_ID_SECRET`. The id finds its row, and the row has only a hash of the whole. A
browser's session is a token too, but one that expires, so that nothing in the ledger or in a backup
of it is enough to sign in.
"""

import hashlib
import hmac
import json
import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, get_args

from sqlalchemy import bindparam, select

from podwall.base.errors import ConflictError, InputError, NotFoundError
from podwall.ledger.schema import tokens, users
from podwall.ledger.sql import Query, Row, Tx, upsert

Role = Literal["viewer", "approver", "operator"]
ROLES: tuple[Role, ...] = get_args(Role)  # each may do all that the one before it may

_TOKEN = re.compile(r"podwall_([0-9a-f]{16})_[0-9a-f]{48}")


@dataclass(frozen=True)
class User:
    """A person who uses the console or the API, as `identify` may return one.

    Args:
        name: What the ledger records for all that they do.
        role: A "viewer" may read. An "approver" may also answer questions and dismiss pages. An
            "operator" may also start, signal, cancel, retry, resolve, publish, redeliver and reset.
        owners: The owners to whose runs and inbox entries the role is limited. An empty list lets
            them see nothing. Default: every owner's, and also what has none, such as a breaker.
    """

    name: str
    role: Role
    owners: Collection[str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise InputError(f"A user's name is text, not {self.name!r:.40}.")
        if self.role not in ROLES:
            raise InputError(f"A role is one of {', '.join(ROLES)}, not {self.role!r:.40}.")
        if self.owners is None:
            return
        owners = (*self.owners,)
        if isinstance(self.owners, str) or not all(isinstance(one, str) for one in owners):
            raise InputError(f"A user's owners are a list of names, not {self.owners!r:.40}.")
        object.__setattr__(self, "owners", tuple(sorted(set(owners))))


_USERS = select(*users.c["name", "role", "owners"]).where(users.c.removed.is_(None))
_ALL = Query(_USERS.order_by(users.c.name))
_GET = Query(_USERS.where(users.c.name == bindparam("name")))
_ANY = Query(select(users.c.name).limit(1))
_PUT = upsert(users)
_REMOVE = Query(
    users.update().where(users.c.name == bindparam("user")).values(removed=bindparam("at"))
)
_HOLDER = Query(
    _USERS.add_columns(tokens.c.digest, tokens.c.until)
    .join(tokens, tokens.c.name == users.c.name)
    .where(tokens.c.id == bindparam("id"))
)
_ADD_TOKEN = Query(tokens.insert())
_DROP_TOKENS = Query(tokens.delete().where(tokens.c.name == bindparam("user")))
_DROP_EXPIRED = Query(tokens.delete().where(tokens.c.until <= bindparam("now")))
_DROP_SESSION = Query(
    tokens.delete().where(tokens.c.digest == bindparam("digest"), tokens.c.until.is_not(None))
)


def add(tx: Tx, user: User) -> str:
    """Returns the personal token, which cannot be had again."""
    tx.lock("users")
    if tx.one(_GET, name=user.name):
        raise ConflictError(
            f"There is a user '{user.name}' already. For another role or token, remove them first."
        )
    owners = None if user.owners is None else json.dumps(user.owners)
    tx.run(_PUT, name=user.name, role=user.role, owners=owners, removed=None)
    return _new_token(tx, user.name, None)


def remove(tx: Tx, name: str) -> None:
    """The row stays, so that removing the last user does not open the console to everyone."""
    tx.lock("users")
    if all(user.name != name for user in listed(tx)):
        raise NotFoundError(f"There is no user {name!r:.200}. See: podwall users")
    tx.run(_REMOVE, user=name, at=tx.now)
    tx.run(_DROP_TOKENS, user=name)


def listed(tx: Tx) -> list[User]:
    return [_user_of(row) for row in tx.all(_ALL)]


def were_added(tx: Tx) -> bool:
    return tx.one(_ANY) is not None


def holder_of(tx: Tx, token: str, *, is_session: bool = False) -> User | None:
    """A session never passes for a personal token, or it could be renewed for ever."""
    parts = _TOKEN.fullmatch(token)
    if (row := parts and tx.one(_HOLDER, id=parts[1])) is None:
        return None
    digest, until = row[-2:]
    is_valid = (until is not None and until > tx.now) if is_session else until is None
    return _user_of(row) if hmac.compare_digest(digest, _digest(token)) and is_valid else None


def begin_session(tx: Tx, token: str, seconds: float) -> str | None:
    tx.lock("users")  # or a session could outlive a removal, and serve the next user of that name
    if (user := holder_of(tx, token)) is None:
        return None
    tx.run(_DROP_EXPIRED, now=tx.now)
    return _new_token(tx, user.name, tx.now + seconds)


def end_session(tx: Tx, session: str) -> None:
    tx.run(_DROP_SESSION, digest=_digest(session))


def _new_token(tx: Tx, name: str, until: float | None) -> str:
    token_id = secrets.token_hex(8)
    token = f"podwall_{token_id}_{secrets.token_hex(24)}"
    tx.run(_ADD_TOKEN, id=token_id, name=name, digest=_digest(token), until=until)
    return token


def _digest(token: str) -> str:
    """A quick hash is enough, since nobody can guess 192 random bits."""
    return hashlib.sha256(token.encode()).hexdigest()


def _user_of(row: Row) -> User:
    name, role, owners, *_ = row
    return User(name, role, owners and json.loads(owners))
