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
from podwall.ledger.journal import Author
from podwall.ledger.sql import Tx
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext

T = TypeVar("T")

_LONGEST_PAUSE = 0.1  # room can come from another worker, so a call that waits must look again
_MOST = 2**53

# Calls that wait for room stand in line, so that only the first of them asks the ledger.
_LINES: WeakValueDictionary[tuple[str, ...], asyncio.Lock] = WeakValueDictionary()
_ENCLOSING: ContextVar[tuple["Reservation", ...]] = ContextVar("podwall_reservations", default=())


class AttemptInfo(Protocol):
    """Who an attempt is: enough to write in its name, as budgets and breakers do."""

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

    def reserve(self, tokens: int, *, at_least: int | None = None) -> "Reservation":
        most = _amount(tokens, "reserve")
        least = most if at_least is None else min(_amount(at_least, "at_least="), most)
        return Reservation(self, least, most)


class _Grant(NamedTuple):
    seq: int
    tokens: int


_Answer = _Grant | BudgetError | None  # None: it must wait


def _granted(answer: _Answer) -> _Grant | None:
    if isinstance(answer, BudgetError):
        raise answer
    return answer


class Reservation:
    def __init__(self, token_budget: TokenBudget, least: int, most: int) -> None:
        self.tokens = 0
        self._token_budget, self._least, self._most = token_budget, least, most
        self._attempt, self._ledger = token_budget.attempt, token_budget.attempt.worker.ledger
        self._grant: _Grant | None = None
        self._used: int | None = None
        self.usage: budget.Usage | None = None  # for traces: only `used` is charged

    def used(self, tokens: int) -> None:
        self._used = (self._used or 0) + _amount(tokens, "used")

    async def __aenter__(self) -> Self:
        return self._hold(await self._on_own_loop(self._take_turn(self._own())))

    async def __aexit__(self, *_: object) -> None:
        await self._on_own_loop(self._write(self._release()))

    def __enter__(self) -> Self:
        own, ledger = self._own(), self._ledger
        if not ledger.is_on_loop():
            turn = asyncio.run_coroutine_threadsafe(self._take_turn(own), ledger.loop)
            return self._hold(turn.result())
        grant = _granted(ledger.write_blocking(partial(self._try, own=own)))
        if grant is None:
            raise BudgetError(
                "Other calls hold the tokens that are left, and a plain `with` cannot wait for "
                "them in an async function. Write `async with context().budget.reserve(...)`."
            )
        return self._hold(grant)

    def __exit__(self, *_: object) -> None:
        self._ledger.write_blocking(self._release(), retry_forever=not self._ledger.is_on_loop())

    def _own(self) -> int:
        """What the blocks around this one hold."""
        if self._grant is not None:
            raise CutShort("This reservation is in use. Call reserve() once for each call.")
        return sum(r.tokens for r in _ENCLOSING.get() if r._grant and r._attempt is self._attempt)

    def _hold(self, grant: _Grant) -> Self:
        self._grant, self.tokens, self._used, self.usage = grant, grant.tokens, None, None
        _ENCLOSING.set((*(other for other in _ENCLOSING.get() if other._grant), self))
        return self

    def _release(self) -> Callable[[Tx], None]:
        grant, self._grant = self._grant, None
        assert grant is not None
        cost = grant.tokens if self._used is None else self._used
        return partial(self._settle, seq=grant.seq, tokens=cost, usage=self.usage)

    async def _take_turn(self, own: int) -> _Grant:
        if grant := await self._ask(own):
            return grant
        attempt, node = self._attempt, self._attempt.call.node
        place = "nested" if own else attempt.call.step if node.pod or node.caps else ""
        line = _LINES.setdefault((attempt.worker.name, attempt.run_id, place), asyncio.Lock())
        if own and line.locked():
            raise BudgetError(
                "Two reservations, each inside another, would wait for each other's tokens. "
                "End one reservation before making the next."
            )
        async with line:
            pause = 0.005
            while not (grant := await self._ask(own)):
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            return grant

    async def _ask(self, own: int) -> _Grant | None:
        asked = self._ledger.write(partial(self._try, own=own), retry_forever=True)
        try:
            return _granted(await asyncio.shield(asked))
        except asyncio.CancelledError:
            asked.add_done_callback(self._give_back)
            raise

    def _give_back(self, asked: asyncio.Future[_Answer]) -> None:
        if asked.exception() is None and isinstance(grant := asked.result(), _Grant):
            self._ledger.write(partial(self._settle, seq=grant.seq, tokens=0)).cancel()

    def _try(self, tx: Tx, own: int) -> _Answer:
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
            return error  # raised here, it would roll back the commit that others share
        if tokens is None:
            return None
        seq = run.state.seq + 1
        run.append(tx, reserved(tokens), attempt.author)
        return _Grant(seq, tokens)

    def _settle(self, tx: Tx, seq: int, tokens: int, usage: budget.Usage | None = None) -> None:
        attempt = self._attempt
        settled = budget.Settled(attempt.call.step, attempt.token, seq, tokens, usage)
        with suppress(ConflictError):  # its attempt or turn ended first, and paid in full
            self._ledger.journal.open(tx, attempt.run_id).append(tx, settled, attempt.author)

    async def _write(self, write: Callable[[Tx], None]) -> None:
        await self._ledger.write(write, retry_forever=True)

    async def _on_own_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """A sync stage may run a loop of its own."""
        if self._ledger.is_on_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._ledger.loop))


def _amount(tokens: int, taker: str) -> int:
    if not isinstance(tokens, int) or not 0 <= tokens < _MOST:
        raise CutShort(f"{taker} takes a whole number of tokens, 0 or more, not {tokens!r:.60}.")
    return int(tokens)
