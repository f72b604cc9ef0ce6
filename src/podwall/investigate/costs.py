"""What runs have cost, as JSON data and in words."""

from collections.abc import Mapping
from typing import Any

from podwall.base.text import count
from podwall.core import money
from podwall.core.budget import Cost, Usage
from podwall.ledger import token_rates
from podwall.ledger.costs import Line
from podwall.ledger.sql import Tx


def usage(used: Usage) -> dict[str, Any]:
    """Dollars are text, since a float would not add up to the bill."""
    return {"tokens": used.tokens, "dollars": None if used.dollars is None else f"{used.dollars:f}"}


def line(one: Line) -> dict[str, Any]:
    return {"key": one.key, "runs": one.runs} | usage(one.cost.usage)


def rate_wait(tx: Tx, run_id: str) -> dict[str, Any] | None:
    """What a model call of the run waits for, if that is a rate's tokens."""
    if (awaited := token_rates.awaited_by(tx, run_id)) is None:
        return None
    rate, ahead = awaited
    behind = f", behind {count(ahead, 'other call')}" if ahead else ""
    return {"rate": rate, "ahead": ahead, "text": f"tokens of the rate '{rate}'{behind}"}


def in_words(used: Mapping[str, Any]) -> str:
    """Of anything with `tokens` and `dollars`."""
    tokens = count(used["tokens"], "token")
    return (
        tokens
        if used["dollars"] is None or not used["tokens"]
        else f"{tokens}, {dollars(used['dollars'])}"
    )


def dollars(text: str) -> str:
    return money.shown(money.amount(text))


def priced(cost: Cost) -> str:
    """The dollars of a sum, as far as they are known."""
    if not cost.unpriced:
        return money.shown(cost.picodollars)
    return f"over {money.shown(cost.picodollars)}" if cost.picodollars else "no price"
