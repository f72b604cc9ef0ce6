"""Sending the ledger's outbox to its owners, at least once to each target, through Apprise."""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from podwall.base.errors import InputError, LedgerError
from podwall.base.extras import needs_extra
from podwall.base.shell import on_ledger
from podwall.core.values import digest_of
from podwall.ledger import inbox
from podwall.ledger.inbox import Item
from podwall.ledger.sql import Tx
from podwall.ledger.store import Ledger
from podwall.work.calls.invocation import Invocation

Notify = Mapping[str, str | Sequence[str]]
Targets = dict[str, Any]  # an Apprise object for each of an owner's URLs, by name

ANY_OWNER = "*"
_POLL = 0.5
_BATCH_SIZE = 8
_MOST_IN_FLIGHT = 64  # to one target; past this it counts as down, and each page is tried later
_SEND_LEASE = 30.0  # seconds for which a page is one worker's to send
_LONGEST_PAUSE = 300.0

_log = logging.getLogger("podwall")


def targets_of(notify: Notify | None) -> dict[str, Targets]:
    """Each owner's, from `notify` or else from PODWALL_NOTIFY."""
    urls = _from_environment() if notify is None else notify
    if not urls:
        return {}
    with needs_extra("pages", "Sending pages"):
        from apprise import Apprise, AppriseAsset
    # Otherwise Apprise sends on a small pool of its own, which one target that hangs would fill.
    in_own_thread = AppriseAsset(async_mode=False, service_timeout=0)
    targets = {}
    for owner, given in urls.items():
        services = Apprise(asset=in_own_thread)
        if not services.add(given if isinstance(given, str) else list(given)):
            # The URL itself may hold a token, so it is not shown.
            raise InputError(f"Apprise cannot use the URL that is given for '{owner}'.")
        targets[owner] = {
            _name_of(service): Apprise(service, in_own_thread) for service in services
        }
    return targets


def _name_of(service: Any) -> str:
    """A target's name in the ledger: a hash of its URL, too short to reveal a token in it."""
    return digest_of(service.url().encode())[:8]


def _from_environment() -> Notify:
    urls: dict[str, list[str]] = {}
    for entry in os.environ.get("PODWALL_NOTIFY", "").split():
        owner, _, url = entry.partition("=")
        if "://" not in url or "://" in owner:
            raise InputError("PODWALL_NOTIFY takes OWNER=URL entries, with spaces between them.")
        urls.setdefault(owner, []).append(url)
    return urls


class Pager:
    """Each owner has a task of its own, so that a target which hangs delays no other owner."""

    def __init__(self, ledger: Ledger, targets: dict[str, Targets]) -> None:
        self._ledger, self._targets = ledger, targets
        self._closing = asyncio.Event()
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._unsettled: set[asyncio.Task[None]] = set()
        self._in_flight: Counter[str] = Counter()  # by target
        self._task = asyncio.create_task(self._serve())

    async def close(self, timeout: float) -> None:
        """Try what is due once more, so that a short-lived process still pages."""
        self._closing.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._task
                await asyncio.gather(*self._sending.values())
                await asyncio.gather(*self._unsettled)

    async def _serve(self) -> None:
        while True:
            last = self._closing.is_set()
            with suppress(LedgerError):  # the writer has logged it
                for owner in await self._ledger.read(self._owners_with_unsent):
                    if owner not in self._sending or self._sending[owner].done():
                        self._sending[owner] = asyncio.create_task(self._send_all(owner))
            if last:
                return
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _POLL)

    def _owners_with_unsent(self, tx: Tx) -> list[str]:
        if not inbox.unsent(tx, 1, of=None):
            return []
        return [owner for owner in self._targets if self._unsent(tx, owner, 1)]

    def _unsent(self, tx: Tx, owner: str, limit: int) -> list[Item]:
        others = self._targets.keys() - {ANY_OWNER}
        return inbox.unsent(tx, limit, of=None if owner == ANY_OWNER else owner, but=others)

    async def _send_all(self, owner: str) -> None:
        """The next items go as soon as one target has these, so the quickest sets the pace."""
        with suppress(LedgerError):
            while items := await self._ledger.write(partial(self._lease, owner=owner)):
                tries = {item.id: self._try_targets(item, self._targets[owner]) for item in items}
                for item in items:
                    self._unsettled.add(
                        task := asyncio.create_task(self._settle(item, tries[item.id]))
                    )
                    task.add_done_callback(self._unsettled.discard)
                for each in filter(None, tries.values()):
                    await asyncio.wait(each, return_when=asyncio.FIRST_COMPLETED)

    def _lease(self, tx: Tx, owner: str) -> list[Item]:
        tx.lock("outbox")
        items = self._unsent(tx, owner, _BATCH_SIZE)
        for item in items:
            inbox.send_again_at(tx, item, tx.now + _SEND_LEASE)
        return items

    def _try_targets(self, item: Item, targets: Targets) -> list[asyncio.Task[bool]]:
        left = targets.keys() - inbox.targets_reached(item)
        return [asyncio.create_task(self._send_to(item, name, targets[name])) for name in left]

    async def _settle(self, item: Item, tries: list[asyncio.Task[bool]]) -> None:
        with suppress(LedgerError):  # then its lease runs out, and it is tried again
            sent = all(await asyncio.gather(*tries))
            pause = min(2.0 ** min(item.sendings, 20), _LONGEST_PAUSE)
            if not sent:
                _log.warning("'%s' could not be reached. Trying again in %g s.", item.owner, pause)
            await self._ledger.write(
                lambda tx: inbox.send_again_at(tx, item, None if sent else tx.now + pause)
            )

    async def _send_to(self, item: Item, name: str, target: Any) -> bool:
        title = f"podwall {item.kind} for {item.owner}" + (f": run {item.run}" if item.run else "")
        body = item.text
        if item.kind == "question":
            body += f"\nTo answer: podwall answer {item.id} JSON"
        body = on_ledger(body, self._ledger.database.location)
        if self._in_flight[name] >= _MOST_IN_FLIGHT:
            return False
        self._in_flight[name] += 1
        sending = Invocation(partial(target.notify, body, title, body_format="text"), ())
        sent = await sending.wait(_SEND_LEASE) and bool(sending.result)
        self._in_flight[name] -= 1
        if sent:
            await self._ledger.write(lambda tx: inbox.add_target_reached(tx, item, name))
        return sent
