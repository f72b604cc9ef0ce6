"""What a ledger's location means: a SQLite file, or a database on a PostgreSQL server."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from podwall.base.errors import InputError, PodwallError
from podwall.base.extras import needs_extra

if TYPE_CHECKING:
    from sqlalchemy import URL

DEFAULT_LOCATION = ".podwall/ledger.db"
MEMORY = ":memory:"

Location = str | os.PathLike[str] | None

# What `psql` takes besides URLs: `host=db dbname=app`. `user=7/ledger` and `user=7.db` are paths.
_SETTINGS = re.compile(
    r"(?!\w+=[^/\s]+/\S*$|\S*\.(db|sqlite3?)$)\s*(\w+\s*=.*\s)?"
    r"(host|hostaddr|port|dbname|user|password|passfile|service|sslmode)\s*=",
    re.DOTALL,
)
_POSTGRES = re.compile(r"\s*postgres(ql)?(\+\w+)?:")
# Only PostgreSQL's own parser reads a list of hosts, or a socket's folder in percent signs.
_LIBPQ_HOSTS = re.compile(r"[^/]+//(?:[^/]*@)?[^/@?]*[,%][^@]*$")
_SHOWN_SETTINGS = ("service", "host", "hostaddr", "port", "dbname", "user")


def is_connection_string(location: str) -> bool:
    """Whether it is a URL or PostgreSQL's settings, and so may hold a password. Else a path."""
    return bool("://" in location or _SETTINGS.match(location) or _POSTGRES.match(location))


def parse(location: str) -> tuple["URL", str]:
    """The URL to connect to, and a name for messages that holds no password."""
    from sqlalchemy import exc, make_url  # slow to import, and `--help` needs none of it

    if not is_connection_string(location):
        return _file(location), location
    if _SETTINGS.match(location) or (_POSTGRES.match(location) and _LIBPQ_HOSTS.match(location)):
        return _libpq(re.sub(r"^\s*postgres(ql)?(\+\w+)?:", "postgresql:", location))
    try:
        url = make_url(location)
    except (exc.ArgumentError, ValueError):
        raise _unparsed() from None
    if "@" in (url.host or ""):  # it is the rest of a password, whose own @ must be written %40
        raise _unparsed()
    name = url.set(query={}).render_as_string()
    if url.get_backend_name() in ("postgresql", "postgres"):
        return url.set(drivername="postgresql+psycopg"), name
    if url.get_backend_name() != "sqlite" or url.database in (None, "", MEMORY):
        raise InputError(
            f"A ledger is a path, {MEMORY}, sqlite:///PATH or postgresql://..., "
            f"not this {url.drivername} URL."
        )
    return _file(url.database or ""), name


def without_password(location: str) -> str | None:
    """The same ledger, for a command that is shown. Its password comes from PGPASSWORD then."""
    if not is_connection_string(location):
        return location
    try:
        url, _ = parse(location)
    except PodwallError:
        return None
    if url.drivername == "sqlite":
        return url.database
    secrets = [key for key in url.query if re.search("password|secret|_key", key, re.IGNORECASE)]
    shown = url._replace(drivername="postgresql", password=None)  # `set` cannot remove a part
    return shown.difference_update_query(secrets).render_as_string()


def _file(path: str) -> "URL":
    from sqlalchemy import URL

    # Resolved, so that workers which spell the path differently find the same lock files.
    return URL.create("sqlite", database=str(Path(path).expanduser().resolve()))


def _libpq(location: str) -> tuple["URL", str]:
    from sqlalchemy import URL

    with needs_extra("postgres", "A PostgreSQL ledger"):
        from psycopg import ProgrammingError, conninfo
    try:
        settings = {key: str(value) for key, value in conninfo.conninfo_to_dict(location).items()}
    except ProgrammingError:  # its message quotes the text, which may be part of a password
        raise _unparsed() from None
    if ports := settings.get("port"):
        # As in psql, one port serves every host. SQLAlchemy wants one for each.
        hosts = settings.get("host", "").split(",")
        settings["port"] = ports if "," in ports else ",".join([ports] * len(hosts))
        if not re.fullmatch(r"\d*(,\d*)" + f"{{{len(hosts) - 1}}}", settings["port"]):
            raise _unparsed()
    name = " ".join(f"{key}={settings[key]}" for key in _SHOWN_SETTINGS if key in settings)
    return URL.create("postgresql+psycopg", query=settings), f"'{name}'"


def _unparsed() -> InputError:
    return InputError(
        "The ledger's location cannot be parsed. PostgreSQL's is postgresql://USER@HOST:PORT/NAME "
        "or 'host=HOST dbname=NAME', as psql takes them. Begin a file's name with ./"
    )
