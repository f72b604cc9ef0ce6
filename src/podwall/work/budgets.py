"""`context().budget`: tokens are reserved in the ledger before a call, and settled after it."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

from podwall.base.errors import BudgetError, ConflictError, CutShort
from podwall.core import budget
from podwall.core.admission import refusal
from podwall.core.commands import Call
from podwall.core.graph import Role
from podwall.ledger.journal import Author
from podwall.ledger.sql import Tx
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext

T = TypeVar("T")

_LONGEST_PAUSE = 0.1  # another worker may free tokens, so a waiting call polls
_MOST_TOKENS = 2**53

# Calls that wait for tokens queue on these locks, so that only the first polls the ledger.
_QUEUES: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
_ENCLOSING: ContextVar[tuple["Reservation", ...]] = ContextVar("podwall_reservations", default=())


class AttemptInfo(Protocol):
    """The part of an `Attempt` that budgets and breakers need to append events for it."""

    worker: WorkerContext
    code: Code
    run_id: str
    call: Call
    token: str
    author: Author
    interrupted: bool


class TokenBudget:
    """What one attempt, or one member's turn in it, may spend."""

    def __init__(self, attempt: AttemptInfo, member: str | None = None, round: int = 0) -> None:
        self.attempt, self.member, self.round = attempt, member, round

    @property
    def is_capped(self) -> bool:
        node = self.attempt.call.node
        return bool(node.pod or node.caps or self.attempt.code.graph.tokens)

    @property
    def ends_with_reply(self) -> bool:
        """Whether the attempt is one model request, whose ending's commit can settle it too."""
        return self.attempt.call.node.role is Role.REQUEST

    def reserve(self, tokens: int, *, at_least: int | None = None) -> "Reservation":
        most = _amount(tokens, "reserve")
        least = most if at_least is None else min(_amount(at_least, "at_least="), most)
        return Reservation(self, least, most)


class _Grant(NamedTuple):
    seq: int
    tokens: int


_Answer = _Grant | BudgetError | None  # None: other calls hold the tokens, so wait


def _granted(answer: _Answer) -> _Grant | None:
    if isinstance(answer, BudgetError):
        raise answer
    return answer


class Reservation:
    """Tokens held for one model call, as a sync or async context manager.

    On exit the budget is charged what `used` reported, or else all that was held.
    """

    def __init__(self, token_budget: TokenBudget, least: int, most: int) -> None:
        self.tokens = 0
        self._token_budget, self._least, self._most = token_budget, least, most
        self._attempt, self._ledger = token_budget.attempt, token_budget.attempt.worker.ledger
        self._grant: _Grant | None = None
        self._used: int | None = None
        self.with_grant: Callable[[Tx], None] | None = None  # runs in the commit that grants it
        self.usage: budget.Usage | None = None  # for traces: only `used` is charged

    def used(self, tokens: int) -> None:
        self._used = (self._used or 0) + _amount(tokens, "used")

    async def __aenter__(self) -> Self:
        return self._enter(await self._on_worker_loop(self._acquire(self._held_by_enclosing())))

    async def __aexit__(self, *raised: object) -> None:
        if not any(raised) and self._token_budget.ends_with_reply:
            self._ledger.writer.defer(self._release())
        else:
            await self._on_worker_loop(self._write(self._release()))

    def __enter__(self) -> Self:
        own, ledger = self._held_by_enclosing(), self._ledger
        if not ledger.is_on_loop():
            acquiring = asyncio.run_coroutine_threadsafe(self._acquire(own), ledger.loop)
            return self._enter(acquiring.result())
        grant = _granted(ledger.write_blocking(partial(self._reserve, own=own)))
        if grant is None:
            raise BudgetError(
                "Other calls hold the tokens that are left, and a plain `with` cannot wait for "
                "them in an async function. Write `async with context().budget.reserve(...)`."
            )
        return self._enter(grant)

    def __exit__(self, *_: object) -> None:
        self._ledger.write_blocking(self._release(), retry_forever=not self._ledger.is_on_loop())

    def _held_by_enclosing(self) -> int:
        """The tokens that the `with` blocks around this one hold. Waiting cannot free those."""
        if self._grant is not None:
            raise CutShort("This reservation is in use. Call reserve() once for each call.")
        return sum(r.tokens for r in _ENCLOSING.get() if r._grant and r._attempt is self._attempt)

    def _enter(self, grant: _Grant) -> Self:
        self._grant, self.tokens, self._used, self.usage = grant, grant.tokens, None, None
        _ENCLOSING.set((*(other for other in _ENCLOSING.get() if other._grant), self))
        return self

    def _release(self) -> Callable[[Tx], None]:
        grant, self._grant = self._grant, None
        assert grant is not None
        cost = grant.tokens if self._used is None else self._used
        return partial(self._settle, seq=grant.seq, tokens=cost, usage=self.usage)

    async def _acquire(self, own: int) -> _Grant:
        if grant := await self._try_to_reserve(own):
            return grant
        attempt, node = self._attempt, self._attempt.call.node
        scope = "nested" if own else attempt.call.step if node.pod or node.caps else ""
        queue = _QUEUES.setdefault((attempt.worker.name, attempt.run_id, scope), asyncio.Lock())
        if own and queue.locked():
            raise BudgetError(
                "Two reservations, each inside another, would wait for each other's tokens. "
                "End one reservation before making the next."
            )
        async with queue:
            pause = 0.005
            while not (grant := await self._try_to_reserve(own)):
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            return grant

    async def _try_to_reserve(self, own: int) -> _Grant | None:
        asked = self._ledger.write(partial(self._reserve, own=own), retry_forever=True)
        try:
            return _granted(await asyncio.shield(asked))
        except asyncio.CancelledError:
            asked.add_done_callback(self._give_back)
            raise

    def _give_back(self, asked: asyncio.Future[_Answer]) -> None:
        if asked.exception() is None and isinstance(grant := asked.result(), _Grant):
            self._ledger.write(partial(self._settle, seq=grant.seq, tokens=0)).cancel()

    def _reserve(self, tx: Tx, own: int) -> _Answer:
        attempt, token_budget, step = self._attempt, self._token_budget, self._attempt.call.step
        run = self._ledger.journal.open(tx, attempt.run_id)
        reserved = partial(
            budget.Reserved,
            step,
            attempt.token,
            member=token_budget.member,
            round=token_budget.round,
        )
        if reason := refusal(run.state, reserved(0)):
            raise ConflictError(f"Run '{run.id}' {reason}.")
        accounts = run.state.spending.around(run.state.graph, step)
        try:
            tokens = budget.grant(accounts, self._least, self._most, own)
        except BudgetError as error:
            return error  # raising it here would roll back a commit that other writes share
        if tokens is None:
            return None
        seq = run.state.seq + 1
        run.append(tx, reserved(tokens), attempt.author)
        if self.with_grant is not None:
            self.with_grant(tx)
        return _Grant(seq, tokens)

    def _settle(self, tx: Tx, seq: int, tokens: int, usage: budget.Usage | None = None) -> None:
        attempt = self._attempt
        settled = budget.Settled(attempt.call.step, attempt.token, seq, tokens, usage)
        # The attempt or turn has ended, and was charged the whole reservation.
        with suppress(ConflictError):
            self._ledger.journal.open(tx, attempt.run_id).append(tx, settled, attempt.author)

    async def _write(self, write: Callable[[Tx], None]) -> None:
        await self._ledger.write(write, retry_forever=True)

    async def _on_worker_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on the worker's event loop, since a sync stage may run another loop."""
        if self._ledger.is_on_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._ledger.loop))


def _amount(tokens: int, argument: str) -> int:
    if not isinstance(tokens, int) or not 0 <= tokens < _MOST_TOKENS:
        raise CutShort(f"{argument} takes a whole number of tokens, 0 or more, not {tokens!r:.60}.")
    return int(tokens)
