"""The sums of tokens and dollars. A call reserves its most before it is made, and settles after.

An account is a cap and what stands against it: the run's, a pod's, or that of a pipeline inside
another. A reservation stands against every account around its step. One that is never settled,
because its attempt or its turn ended first, costs all that it held.

Events carry their own dollars, so a later change of prices changes no run.
"""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from podwall.base.errors import BudgetError
from podwall.core import money
from podwall.core.events import Report, event
from podwall.core.graph import Graph

BROKE_OFF = "a timeout, a cancellation or a crash"


@dataclass(frozen=True, slots=True)
class Usage:
    """What a run's model calls have been charged. A call that is under way is not in it yet.

    Attributes:
        tokens: Input and output together. A call whose count is unknown, as after a crash, is
            charged all that it had reserved.
        dollars: At each call's prices of its day, or None if some model had no price.
    """

    tokens: int = 0
    dollars: Decimal | None = Decimal(0)


UNUSED = Usage()


@event("tokens_reserved")
class Reserved(Report):
    tokens: int
    member: str | None = None  # in a pod, whose turn pays
    round: int = 0
    dollars: str | None = None  # None if the model has no price
    model: str | None = None
    rate: str | None = None  # the name of the tokens-per-minute limit that it draws on


@dataclass(frozen=True, slots=True)
class CallUsage:
    """A call to a model, as its provider reported it."""

    model: str
    provider: str | None
    input: int
    output: int


@event("tokens_settled")
class Settled(Report):
    reservation: int  # the seq of its event
    tokens: int
    usage: CallUsage | None = None
    dollars: str | None = None
    fault: str | None = None  # why a failed request is charged all that it held


class Cost(NamedTuple):
    tokens: int = 0
    picodollars: int = 0  # of the tokens that have a price
    unpriced: int = 0  # tokens that have none

    @staticmethod
    def of(tokens: int, dollars: str | None) -> "Cost":
        return Cost(tokens, 0, tokens) if dollars is None else Cost(tokens, money.amount(dollars))

    @staticmethod
    def of_columns(tokens: int, microdollars: int, picodollars: int, unpriced: int) -> "Cost":
        """From the sums that the ledger keeps, in which money takes two columns."""
        return Cost(tokens, microdollars * money.MICRODOLLAR + picodollars, unpriced)

    def plus(self, other: "Cost", times: int = 1) -> "Cost":
        return Cost(
            self.tokens + times * other.tokens,
            self.picodollars + times * other.picodollars,
            self.unpriced + times * other.unpriced,
        )

    @property
    def dollars(self) -> str | None:
        return None if self.unpriced else money.text(self.picodollars)

    @property
    def usage(self) -> Usage:
        return Usage(self.tokens, None if (dollars := self.dollars) is None else Decimal(dollars))


class Quote(NamedTuple):
    """The most that a call can cost, by how many tokens it reserves. In picodollars."""

    prompt: int  # the first so many tokens
    for_prompt: int
    per_token: int  # for each further one

    def of(self, tokens: int) -> int:
        return self.for_prompt + self.per_token * max(tokens - self.prompt, 0)


@dataclass(slots=True)
class Account:
    name: str  # for messages
    tokens: int | None  # its caps
    dollars: str | None
    spent: Cost = field(default_factory=Cost)
    held: Cost = field(default_factory=Cost)
    lost: Cost = field(default_factory=Cost)  # of `spent`, by requests that gave no reply
    last_fault: str = ""

    def excess(self, cost: Cost) -> str | None:
        """If `cost` is past a cap, both in words."""
        if self.tokens is not None and cost.tokens > self.tokens:
            return f"{cost.tokens:,} of its {self.tokens:,} tokens"
        if self.dollars is not None and cost.picodollars > (cap := money.amount(self.dollars)):
            return f"{money.shown(cost.picodollars)} of its {money.shown(cap)}"
        return None


class Hold(NamedTuple):
    reserved: Reserved
    at: float
    accounts: list[Account]

    @property
    def cost(self) -> Cost:
        return Cost.of(self.reserved.tokens, self.reserved.dollars)


class Charge(NamedTuple):
    """A reservation that has ended."""

    seq: int
    at: float  # when it was made
    reserved: Reserved
    cost: Cost


@dataclass(slots=True)
class Spending:
    accounts: dict[str, Account] = field(default_factory=dict)
    holds: dict[str, dict[int, Hold]] = field(default_factory=dict)  # by step, then by seq
    turns: Counter[tuple[str, str | None, int]] = field(default_factory=Counter)
    charges: list[Charge] = field(default_factory=list)

    @property
    def total(self) -> Cost:
        return self.accounts[""].spent if self.accounts else Cost()

    @property
    def usage(self) -> Usage:
        return self.total.usage if self.charges else UNUSED

    def around(self, graph: Graph, step: str) -> list[Account]:
        """The accounts that a step draws on, the innermost first."""
        node = graph.node_of(step)
        if self.accounts and not (node.pod or node.caps):
            return [self.accounts[""]]
        caps: dict[str, Account] = {}
        if node.pod is not None:
            caps[step] = Account(f"pod '{node.stage}'", node.pod.tokens, node.pod.dollars)
        for cap in node.caps:
            indexes = step.split("[")[1:]
            use = "[".join([cap.use, *indexes[: len(indexes) - cap.depth]])
            caps[use] = Account(f"pipeline '{cap.pipeline}'", cap.tokens, cap.dollars)
        caps[""] = Account(f"pipeline '{graph.name}'", graph.tokens, graph.dollars)
        return [self.accounts.setdefault(key, account) for key, account in caps.items()]

    def reserve(self, graph: Graph, seq: int, at: float, reserved: Reserved) -> None:
        hold = Hold(reserved, at, self.around(graph, reserved.step))
        cost = hold.cost
        for account in hold.accounts:
            account.held = account.held.plus(cost)
        self.holds.setdefault(reserved.step, {})[seq] = hold

    def settle(self, step: str, seq: int, cost: Cost, fault: str | None = None) -> None:
        hold = self.holds[step].pop(seq)
        reserved, held = hold.reserved, hold.cost
        for account in hold.accounts:
            account.held = account.held.plus(held, -1)
            account.spent = account.spent.plus(cost)
            if fault is not None:
                account.lost, account.last_fault = account.lost.plus(cost), fault
        self.turns[step, reserved.member, reserved.round] += cost.tokens
        self.charges.append(Charge(seq, hold.at, reserved, cost))

    def forfeit(self, step: str, member: str | None = None) -> None:
        """Charge in full what a step, or one member of its pod, still holds."""
        for seq, hold in list(self.holds.get(step, {}).items()):
            if member in (None, hold.reserved.member):
                self.settle(step, seq, hold.cost, BROKE_OFF)

    def cost(self, step: str, member: str, round: int) -> int:
        """How many tokens a turn costs if it ends now."""
        holds = (hold.reserved for hold in self.holds.get(step, {}).values())
        held = sum(r.tokens for r in holds if (r.member, r.round) == (member, round))
        return self.turns[step, member, round] + held


def grant(
    accounts: list[Account], least: int, most: int, quote: Quote | None, own: Cost
) -> int | None:
    """How many tokens a call may reserve, or None if it must wait for others to settle.

    A call is cut down only by what is spent, never by what others hold, so it gets the same
    room beside others as alone. `own` is what the caller holds itself, and so cannot wait for.
    A call without a `quote` must have been refused already by any account with a cap in dollars.
    """
    for account in accounts:
        used = account.spent.plus(own)
        if account.tokens is not None:
            left = account.tokens - used.tokens
            if left < least:
                amounts = (f"{least:,} tokens", f"{max(left, 0):,}", f"{account.tokens:,}")
                raise _shortage(account, *amounts, f"{account.lost.tokens:,}")
            most = min(most, left)
        if account.dollars is not None and quote is not None:
            cap = money.amount(account.dollars)
            left = cap - used.picodollars
            if left < quote.of(least):
                sums = (quote.of(least), max(left, 0), cap, account.lost.picodollars)
                raise _shortage(account, *map(money.shown, sums))
            if quote.per_token:
                most = min(most, quote.prompt + (left - quote.for_prompt) // quote.per_token)
    return most if fits(accounts, Cost(most, quote.of(most) if quote else 0)) else None


def _shortage(account: Account, needed: str, left: str, cap: str, lost: str) -> BudgetError:
    message = f"The call needs {needed}, and {account.name} has {left} of its {cap} left."
    if account.lost.tokens:
        message += (
            f" {lost} went to requests that gave no reply, which are charged in full. "
            f"The last ended in {account.last_fault}."
        )
    return BudgetError(message)


def fits(accounts: list[Account], cost: Cost) -> bool:
    return not any(a.excess(a.spent.plus(a.held).plus(cost)) for a in accounts)


def overdraft(accounts: list[Account]) -> str | None:
    """A call can report more than it reserved. The sums keep the truth, and this words it."""
    found = (f"{a.name} has spent {words}" for a in accounts if (words := a.excess(a.spent)))
    return next(found, None)
