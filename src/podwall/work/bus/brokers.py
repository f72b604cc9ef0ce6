"""A broker's URL, the names that podwall uses there, and what it asks of a connection."""

import os
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Protocol
from urllib.parse import unquote

from podwall.base.errors import InputError, PodwallError
from podwall.core.values import digest_of
from podwall.work.bus.cloudevents import BrokerMessage

LOCAL = "local"  # in place of a URL: the ledger alone is the bus

_URL = re.compile(
    r"(?P<scheme>nats|kafka|kafka\+tls)://(?:(?P<login>[^/\s]+)@)?(?P<hosts>\[?[\w:][\w.:,\[\]-]*)"
    r"(?:/(?P<prefix>[\w-]{1,40})?)?(?:\?sasl=(?P<sasl>plain|scram-sha-256|scram-sha-512))?",
    re.ASCII,
)
_FORMS = (
    "A broker is nats://[user:password@]host:port[/prefix], "
    "kafka[+tls]://[user:password@]host:port[/prefix][?sasl=scram-sha-256|scram-sha-512] "
    "or 'local'. A prefix has up to 40 letters, digits, _ and -."
)

# Handles one received message, and returns once its deliveries are durable.
Handler = Callable[[BrokerMessage], Awaitable[None]]


class RefusedError(PodwallError):
    """The broker is there, but rejects this message."""


class BlockedError(PodwallError):
    """The broker is there, but a group cannot get past its next message."""


class Connection(Protocol):
    """A connection to a broker.

    Any exception but those two means that it is lost, and the relay replaces it.
    """

    async def open(self) -> None: ...

    async def send(self, subject: str, key: str, message: BrokerMessage) -> None:
        """Return once the broker has stored it."""

    async def join(self, subject: str, group: str) -> None:
        """Become one of a group's readers. A new group begins at the oldest message."""

    async def listen(self, group: str, handle: Handler) -> None:
        """Read until cancelled. A message is acknowledged only after `handle` has returned."""

    async def has_backlog(self, group: str) -> bool:
        """Whether the group has messages that nobody has acknowledged."""

    async def close(self) -> None: ...


@dataclass(frozen=True)
class Broker:
    kind: str
    hosts: tuple[str, ...]
    prefix: str
    user: str | None = field(repr=False)  # without a password, a token
    password: str | None = field(repr=False)
    tls: bool
    sasl: str

    def __str__(self) -> str:
        return f"{self.kind}://{','.join(self.hosts)}"

    def subject(self, contract: str) -> str:
        return f"{self.prefix}.{_safe_name(contract, r'[A-Za-z0-9_-]+([.][A-Za-z0-9_-]+)*')}"

    def group(self, choreography: str, contract: str) -> str:
        names = (_safe_name(name, "[A-Za-z0-9_]+") for name in (choreography, contract))
        return "-".join([self.prefix, *names])


def broker_of(setting: str | None) -> Broker | str | None:
    """A broker, `LOCAL`, or None if neither the setting nor PODWALL_BROKER is given."""
    setting = setting or os.environ.get("PODWALL_BROKER") or None
    if setting is None or setting == LOCAL:
        return setting
    found = _URL.fullmatch(setting)
    if found is None:
        raise InputError(_FORMS)  # the URL itself may hold a password, so it is not shown
    kind, _, tls = found["scheme"].partition("+")
    user, _, password = (unquote(part) or None for part in (found["login"] or "").partition(":"))
    lacks_password = kind == "kafka" and (user or found["sasl"]) and not password
    if lacks_password or (kind == "nats" and found["sasl"]):
        raise InputError(_FORMS)
    hosts = tuple(host for host in found["hosts"].split(",") if host)
    prefix, sasl = found["prefix"] or "podwall", found["sasl"] or "plain"
    return Broker(kind, hosts, prefix, user, password, bool(tls), sasl)


def _safe_name(name: str, allowed: str) -> str:
    """The name itself if a broker allows it, or else a cleaned one that a hash keeps unique."""
    if len(name) <= 80 and re.fullmatch(allowed, name):
        return name
    return f"{re.sub('[^A-Za-z0-9]+', '_', name)[:70]}_{digest_of(name.encode())[:8]}"
