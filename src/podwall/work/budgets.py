"""`context().budget`: a call is reserved in the ledger before it is made, and settled after it.

One commit grants a call its tokens and dollars under every cap around it, and its share of the
stage's tokens-per-minute limit. So a call that waits for one of them holds none of the others.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol, Self, TypeVar
from weakref import WeakValueDictionary

from podwall.base.errors import BudgetError, ConflictError, CutShort
from podwall.base.shell import command
from podwall.base.text import safe
from podwall.core import budget, money
from podwall.core.admission import refusal
from podwall.core.budget import Account, Cost, Quote
from podwall.core.commands import Call, Task
from podwall.core.graph import DEFAULT_TIMEOUT, Role
from podwall.core.limits import NAME_LENGTH
from podwall.define.policies import Rate
from podwall.ledger import inbox, token_rates
from podwall.ledger.journal import Author
from podwall.ledger.sql import Tx
from podwall.ledger.token_rates import Caller, Ticket
from podwall.work import prices
from podwall.work.limits.rates import Stopwatch
from podwall.work.prices import Counts, ModelName
from podwall.work.programs import Code
from podwall.work.worker_context import WorkerContext

T = TypeVar("T")

MOST_TOKENS = 2**53
_LONGEST_PAUSE = 0.1  # another worker may free tokens, so a waiting call polls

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
    rate_wait: Stopwatch
    early: "Early | None"


class TokenBudget:
    """What one attempt, or one member's turn in it, may spend."""

    def __init__(
        self,
        attempt: AttemptInfo,
        member: str | None = None,
        round: int = 0,
        rate: Rate | None = None,
    ) -> None:
        self.attempt, self.member, self.round = attempt, member, round
        if member is None and attempt.call.task is Task.STAGE:
            rate = attempt.code.function(attempt.call.node).rate
        self.rate = rate if rate and rate.tokens_per_minute else None

    @property
    def is_capped(self) -> bool:
        """Whether a request must keep within its reservation."""
        node, graph = self.attempt.call.node, self.attempt.code.graph
        return bool(node.pod or node.caps or graph.tokens or graph.dollars or self.rate)

    @property
    def ends_with_reply(self) -> bool:
        """Whether the attempt is one model request, whose ending's commit can settle it too."""
        return self.attempt.call.node.role is Role.REQUEST

    def reserve(
        self, tokens: int, *, at_least: int | None = None, model: str | None = None
    ) -> "Reservation":
        most = _amount(tokens, "reserve")
        least = most if at_least is None else min(_amount(at_least, "at_least="), most)
        if model is not None and not (isinstance(model, str) and model):
            raise CutShort(f"model= takes a name, such as 'openai:MODEL', not {model!r:.60}.")
        named = self.attempt.worker.prices.named(model) if model else None
        return Reservation(self, least, most, named)


class _Grant(NamedTuple):
    seq: int
    cost: Cost


class Early(NamedTuple):
    """A reservation that was granted with its attempt's start, and has not been entered yet."""

    reservation: "Reservation"
    grant: _Grant

    def give_back(self, tx: Tx) -> None:
        self.reservation._settle(tx, self.grant, Cost())


_Answer = _Grant | Ticket | BudgetError | None  # None: other calls hold the tokens, so wait


class Reservation:
    """Tokens and dollars held for one model call, as a sync or async context manager.

    On exit the budget is charged what was reported as used, or else all that was held. `prompt`
    is how many of the tokens are for the input, where that is known.
    """

    def __init__(
        self,
        token_budget: TokenBudget,
        least: int,
        most: int,
        model: ModelName | None = None,
        prompt: int | None = None,
    ) -> None:
        self.tokens, self.model, self.prompt = 0, model, prompt or 0
        self.token_budget, self._least, self._most = token_budget, least, most
        self._attempt, worker = token_budget.attempt, token_budget.attempt.worker
        self._ledger = worker.ledger
        self._caller = Caller(worker.new_token(), worker.name, self._attempt.run_id)
        self._priced_at = worker.clock.now()
        self._price = worker.prices.of(model, self._priced_at) if model else None
        self._quote: Quote | None = self._price and prices.quote(self._price, prompt, most)
        self._grant: _Grant | None = None
        self._written: tuple[_Grant, float] | None = None  # the latest grant, and its commit's time
        self._used: Cost | None = None
        self.usage: budget.CallUsage | None = None  # for traces: only `_used` is charged
        self.with_grant: Callable[[Tx], None] | None = None  # runs in the commit that grants it
        self.fault: str | None = None  # why it is charged in full, for a later call's refusal
        self.advice = ""  # for a refusal

    def used(self, tokens: int, *, output: int | None = None, cached: int = 0) -> None:
        tokens, cached = _amount(tokens, "used"), _amount(cached, "cached=")
        if _amount(output or 0, "output=") + cached > tokens:
            raise CutShort("output= and cached= are parts of the tokens that were used, not more.")
        if output is not None:
            self.report(Counts(tokens - output, output, {"cache_read_tokens": cached}))
        elif self._price is not None and tokens:  # any of them may be of the dearer kind
            self._add(tokens, prices.quote(self._price, None, tokens).of(tokens))
        else:
            self._add(tokens, None if tokens else 0)

    def report(self, counts: Counts) -> None:
        price, model = self._price, self.model
        if price is None and counts.model:  # a gateway's or a deployment's name has no price
            price = self._attempt.worker.prices.of(ModelName(counts.model), self._priced_at)
        self._add(counts.input + counts.output, price and price.of(counts))
        if model is not None:
            self.usage = budget.CallUsage(_name(model), model.provider, counts.input, counts.output)

    def _add(self, tokens: int, picodollars: int | None) -> None:
        cost = Cost(tokens, 0, tokens) if picodollars is None else Cost(tokens, picodollars)
        self._used = cost.plus(self._used or Cost())

    def ask_early(self, tx: Tx) -> None:
        """Ask in the commit that starts the attempt, so that entering needs none of its own.

        The attempt gives it back if it ends, or enters another reservation, first.
        """
        if self.token_budget.rate is None:  # a rate's line is for calls that wait in it
            answer = self._reserve(tx, Cost())
            self._attempt.early = Early(self, answer) if isinstance(answer, _Grant) else None

    async def __aenter__(self) -> Self:
        return self._enter(await self._on_worker_loop(self._acquire(self._held_by_enclosing())))

    async def __aexit__(self, *raised: object) -> None:
        if not any(raised) and self.token_budget.ends_with_reply:
            self._ledger.writer.defer(self._release())
        else:
            await self._on_worker_loop(self._write(self._release()))

    def __enter__(self) -> Self:
        own, ledger = self._held_by_enclosing(), self._ledger
        if not ledger.is_on_loop():
            acquiring = asyncio.run_coroutine_threadsafe(self._acquire(own), ledger.loop)
            return self._enter(acquiring.result())
        answer = ledger.write_blocking(partial(self._reserve, own=own))
        if isinstance(answer, _Grant):
            return self._enter(answer)
        self._leave_line()
        raise answer if isinstance(answer, BudgetError) else BudgetError(_CANNOT_WAIT)

    def __exit__(self, *_: object) -> None:
        self._ledger.write_blocking(self._release(), retry_forever=not self._ledger.is_on_loop())

    def _held_by_enclosing(self) -> Cost:
        """What the `with` blocks around this one hold. Waiting cannot free that."""
        if self._grant is not None:
            raise CutShort("This reservation is in use. Call reserve() once for each call.")
        grants = (r._grant for r in _ENCLOSING.get() if r._attempt is self._attempt)
        return reduce(Cost.plus, (grant.cost for grant in grants if grant), Cost())

    def _enter(self, grant: _Grant) -> Self:
        self._grant, self.tokens, self._used, self.usage = grant, grant.cost.tokens, None, None
        _ENCLOSING.set((*(other for other in _ENCLOSING.get() if other._grant), self))
        return self

    def _release(self) -> Callable[[Tx], None]:
        grant, self._grant = self._grant, None
        assert grant is not None
        if self._used is None:
            return partial(self._settle, grant=grant, cost=grant.cost, fault=self.fault)
        return partial(self._settle, grant=grant, cost=self._used, usage=self.usage)

    def _take_early(self) -> _Grant | None:
        early, self._attempt.early = self._attempt.early, None
        if early is not None and early.reservation is not self:
            self._ledger.writer.defer(early.give_back)
            return None
        return early and early.grant

    async def _acquire(self, own: Cost) -> _Grant:
        if grant := self._take_early():
            return grant
        try:
            answer = await self._try_to_reserve(own)
            while not isinstance(answer, _Grant):
                waiting = self._wait_for_rate(answer, own) if answer else self._wait_for_caps(own)
                answer = await waiting
        except BaseException:
            self._leave_line()
            raise
        return answer

    async def _wait_for_caps(self, own: Cost) -> _Grant | Ticket:
        attempt, node = self._attempt, self._attempt.call.node
        scope = "nested" if own.tokens else attempt.call.step if node.pod or node.caps else ""
        queue = _QUEUES.setdefault((attempt.worker.name, attempt.run_id, scope), asyncio.Lock())
        if own.tokens and queue.locked():
            raise BudgetError(
                "Two reservations, each inside another, would wait for each other's tokens. "
                "End one reservation before making the next."
            )
        async with queue:
            pause = 0.005
            while (answer := await self._try_to_reserve(own)) is None:
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))
            return answer

    async def _wait_for_rate(self, ticket: Ticket, own: Cost) -> _Grant | Ticket | None:
        rate, pause = self.token_budget.rate, 0.005
        assert rate is not None
        line = self._attempt.worker.limiter.rates.lines[rate.name]
        with self._attempt.rate_wait.running(), line.joined(ticket.number) as is_first:
            while True:
                await is_first.wait()
                answer = await self._try_to_reserve(own)
                if answer != ticket:
                    return answer
                await asyncio.sleep(pause := min(pause * 2, _LONGEST_PAUSE))

    async def _try_to_reserve(self, own: Cost) -> _Grant | Ticket | None:
        asked = self._ledger.write(partial(self._reserve, own=own), retry_forever=True)
        try:
            answer = await asyncio.shield(asked)
        except asyncio.CancelledError:
            asked.add_done_callback(self._give_back)
            raise
        if isinstance(answer, BudgetError):
            raise answer
        return answer

    def _give_back(self, asked: asyncio.Future[_Answer]) -> None:
        if asked.exception() is None and isinstance(grant := asked.result(), _Grant):
            self._ledger.write(partial(self._settle, grant=grant, cost=Cost())).cancel()

    def _leave_line(self) -> None:
        if self.token_budget.rate is not None:
            leave = partial(token_rates.leave, caller=self._caller)
            self._ledger.write(leave, retry_forever=True).cancel()

    def _reserve(self, tx: Tx, own: Cost) -> _Answer:
        attempt, token_budget, step = self._attempt, self.token_budget, self._attempt.call.step
        run, rate = self._ledger.journal.open(tx, attempt.run_id), token_budget.rate
        reserved = partial(
            budget.Reserved,
            step,
            attempt.token,
            member=token_budget.member,
            round=token_budget.round,
            model=_name(self.model) if self.model else None,
            rate=rate.name if rate else None,
        )
        if reason := refusal(run.state, reserved(0)):
            raise ConflictError(f"Run '{run.id}' {reason}.")
        if self._written is not None:  # a commit may succeed unanswered, and is then run again
            grant, at = self._written
            if (hold := run.state.spending.holds.get(step, {}).get(grant.seq)) and hold.at == at:
                return grant
        try:
            tokens = self._within(run.state.spending.around(run.state.graph, step), own)
        except BudgetError as error:
            # Raising it here would roll back a commit that other writes share.
            return BudgetError(f"{error} {self.advice}".rstrip())
        seq = run.state.seq + 1
        if tokens is None:
            if rate is not None:  # it must not hold up other runs' calls while it waits for its own
                token_rates.leave(tx, self._caller)
            return None
        if rate is not None:
            limit, node = rate.tokens_per_minute or 0, attempt.call.node
            if ticket := token_rates.admit(tx, rate.name, limit, tokens, self._caller):
                return BudgetError(_NESTED.format(rate=rate.name)) if own.tokens else ticket
            longest = node.pod.seconds if node.pod else node.timeout or DEFAULT_TIMEOUT
            token_rates.hold(tx, rate.name, run.id, seq, tokens, longest)
        dollars = self._quote and money.text(self._quote.of(tokens))
        run.append(tx, reserved(tokens, dollars=dollars), attempt.author)
        self._written = _Grant(seq, Cost.of(tokens, dollars)), run.state.now
        if self.with_grant is not None:
            self.with_grant(tx)
        return self._written[0]

    def _within(self, accounts: list[Account], own: Cost) -> int | None:
        most, rate = self._most, self.token_budget.rate
        in_dollars = next((account for account in accounts if account.dollars), None)
        if in_dollars is not None and self._quote is None:
            raise BudgetError(_no_price(self.model, in_dollars))
        if rate is not None and rate.tokens_per_minute is not None:
            if rate.tokens_per_minute < self._least:
                raise BudgetError(
                    f"The call needs {self._least:,} tokens, and the rate '{rate.name}' allows "
                    f"{rate.tokens_per_minute:,} in a whole minute."
                )
            most = min(most, rate.tokens_per_minute)
        return budget.grant(accounts, self._least, most, self._quote, own)

    def _settle(
        self,
        tx: Tx,
        grant: _Grant,
        cost: Cost,
        usage: budget.CallUsage | None = None,
        fault: str | None = None,
    ) -> None:
        attempt, held = self._attempt, grant.cost
        step, token = attempt.call.step, attempt.token
        settled = budget.Settled(step, token, grant.seq, cost.tokens, usage, cost.dollars, fault)
        # The attempt or turn has ended, and was charged the whole reservation.
        with suppress(ConflictError):
            self._ledger.journal.open(tx, attempt.run_id).append(tx, settled, attempt.author)
        if not self.token_budget.is_capped:
            return
        if cost.tokens > held.tokens:
            self._page(tx, f"{cost.tokens:,} tokens", f"{held.tokens:,}")
        elif cost.picodollars > held.picodollars and not held.unpriced:
            self._page(tx, money.shown(cost.picodollars), money.shown(held.picodollars))

    def _page(self, tx: Tx, used: str, held: str) -> None:
        attempt, node = self._attempt, self._attempt.call.node
        owner, model = attempt.code.graph.owner, f" to '{_name(self.model)}'" if self.model else ""
        text = (
            f"Run '{attempt.run_id}': a call of '{node.stage}'{model} used {used}, and had "
            f"reserved {held}, so its budget or rate may have been passed. The server may ignore "
            "the output limit, or add to the prompt or the bill.\n"
            f"Owner: {owner}. See: {command('show', attempt.run_id)}"
        )
        inbox.page(tx, attempt.run_id, owner, f"overspent:{node.stage}", text)

    async def _write(self, write: Callable[[Tx], None]) -> None:
        await self._ledger.write(write, retry_forever=True)

    async def _on_worker_loop(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on the worker's event loop, since a sync stage may run another loop."""
        if self._ledger.is_on_loop():
            return await work
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._ledger.loop))


_CANNOT_WAIT = (
    "Other calls hold the tokens that are left, and a plain `with` cannot wait for them in an "
    "async function. Write `async with context().budget.reserve(...)`."
)
_NESTED = (
    "A reservation inside another cannot wait for the rate '{rate}', since the calls before it may "
    "wait for the outer one. End one reservation before making the next."
)


def _no_price(model: ModelName | None, account: Account) -> str:
    capped = f"{account.name} has a cap in dollars"
    if model is None:
        return f"The call names no model, and {capped}. Write reserve(..., model='MODEL')."
    return (
        f"The model '{_name(model)}' has no known price, and {capped}. Give its dollars per "
        f"million tokens: Runtime(prices={{'{_name(model)}': (INPUT, OUTPUT)}})."
    )


def _name(model: ModelName) -> str:
    return safe(model.name)[:NAME_LENGTH]


def _amount(tokens: int, argument: str) -> int:
    if not isinstance(tokens, int) or not 0 <= tokens < MOST_TOKENS:
        raise CutShort(f"{argument} takes a whole number of tokens, 0 or more, not {tokens!r:.60}.")
    return int(tokens)
