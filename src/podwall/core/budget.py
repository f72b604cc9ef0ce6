"""The sums of tokens. A call reserves its most before it is made, and settles after.

An account is a cap and what stands against it: the run's, a pod's, or that of a pipeline inside
another. A reservation stands against every account around its step. One that is never settled,
because its attempt or its turn ended first, costs all that it held.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from podwall.base.errors import BudgetError
from podwall.core.events import Report, event
from podwall.core.graph import Graph


@event("tokens_reserved")
class Reserved(Report):
    tokens: int
    member: str | None = None  # in a pod, whose turn pays
    round: int = 0


@dataclass(frozen=True, slots=True)
class Usage:
    """A call to a model, as its provider reported it."""

    model: str
    provider: str | None
    input: int
    output: int


@event("tokens_settled")
class Settled(Report):
    reservation: int  # the seq of its event
    tokens: int
    usage: Usage | None = None


@dataclass(slots=True)
class Account:
    name: str  # for messages
    cap: int | None
    spent: int = 0
    held: int = 0


class Hold(NamedTuple):
    reserved: Reserved
    accounts: list[Account]


@dataclass(slots=True)
class Spending:
    accounts: dict[str, Account] = field(default_factory=dict)
    holds: dict[str, dict[int, Hold]] = field(default_factory=dict)  # by step, then by seq
    turns: Counter[tuple[str, str | None, int]] = field(default_factory=Counter)

    def around(self, graph: Graph, step: str) -> list[Account]:
        """The accounts that a step draws on, the innermost first."""
        node = graph.node_of(step)
        caps: list[tuple[str, str, int | None]] = []
        if node.pod is not None:
            caps.append((step, f"pod '{node.stage}'", node.pod.tokens))
        for cap in node.caps:
            indexes = step.split("[")[1:]
            use = "[".join([cap.use, *indexes[: len(indexes) - cap.depth]])
            caps.append((use, f"pipeline '{cap.pipeline}'", cap.tokens))
        caps.append(("", f"pipeline '{graph.name}'", graph.tokens))
        return [self.accounts.setdefault(key, Account(name, cap)) for key, name, cap in caps]

    def reserve(self, graph: Graph, seq: int, reserved: Reserved) -> None:
        accounts = self.around(graph, reserved.step)
        for account in accounts:
            account.held += reserved.tokens
        self.holds.setdefault(reserved.step, {})[seq] = Hold(reserved, accounts)

    def settle(self, step: str, seq: int, tokens: int) -> None:
        reserved, accounts = self.holds[step].pop(seq)
        for account in accounts:
            account.held -= reserved.tokens
            account.spent += tokens
        self.turns[step, reserved.member, reserved.round] += tokens

    def forfeit(self, step: str, member: str | None = None) -> None:
        """Charge in full what a step, or one member of its pod, still holds."""
        for seq, (reserved, _) in list(self.holds.get(step, {}).items()):
            if member in (None, reserved.member):
                self.settle(step, seq, reserved.tokens)

    def cost(self, step: str, member: str, round: int) -> int:
        """What a turn costs if it ends now."""
        holds = (hold.reserved for hold in self.holds.get(step, {}).values())
        held = sum(r.tokens for r in holds if (r.member, r.round) == (member, round))
        return self.turns[step, member, round] + held


def grant(accounts: list[Account], least: int, most: int, own: int = 0) -> int | None:
    """How many tokens a call may reserve, or None if it must wait for others to settle.

    A call is cut down only by what is spent, never by what others hold, so it gets the same
    room beside others as alone. `own` is what the caller holds itself, and so cannot wait for.
    """
    capped = [(account, account.cap) for account in accounts if account.cap is not None]
    for account, cap in capped:
        left = cap - account.spent - own
        if left < least:
            raise BudgetError(
                f"The call needs {least:,} tokens, and {account.name} has {max(left, 0):,} "
                f"of its {cap:,} left."
            )
        most = min(most, left)
    return most if fits(accounts, most) else None


def fits(accounts: list[Account], tokens: int) -> bool:
    return all(a.cap is None or a.spent + a.held + tokens <= a.cap for a in accounts)


def overdrawn(accounts: list[Account]) -> Account | None:
    """A call can report more than it reserved. The sums keep the truth, and this finds it."""
    return next((a for a in accounts if a.cap is not None and a.spent > a.cap), None)
