"""What runs have cost, as JSON data and in words."""

from collections.abc import Mapping
from typing import Any

from podwall.base.text import count
from podwall.core import money
from podwall.core.budget import Cost, Usage
from podwall.ledger.costs import Line


def usage(used: Usage) -> dict[str, Any]:
    """Dollars are text, since a float would not add up to the bill."""
    return {"tokens": used.tokens, "dollars": None if used.dollars is None else f"{used.dollars:f}"}


def line(one: Line) -> dict[str, Any]:
    return {"key": one.key, "runs": one.runs} | usage(one.cost.usage)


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
