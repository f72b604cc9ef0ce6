"""Amounts of money. In memory they are whole picodollars, and in the ledger decimal text.

A price per million tokens has at most six decimals, so every charge is a whole number of
picodollars. Whole numbers also keep a fold independent of the thread's decimal context.
"""

from decimal import Decimal
from fractions import Fraction
from math import ceil

DOLLAR = 10**12
MICRODOLLAR = 10**6


def amount(dollars: str | Decimal | Fraction) -> int:
    """Picodollars, rounded up."""
    return ceil(Fraction(dollars) * DOLLAR)


def text(picodollars: int) -> str:
    """Dollars with every digit, and never an exponent."""
    whole, part = divmod(picodollars, DOLLAR)
    return f"{whole}.{part:012d}".rstrip("0").removesuffix(".")


def shown(picodollars: int) -> str:
    """For people: cents, or three digits of an amount under a dollar."""
    places = max(2, min(12, 15 - len(str(picodollars)))) if picodollars else 2
    whole, part = divmod(round(Fraction(picodollars * 10**places, DOLLAR)), 10**places)
    return f"${whole:,}.{f'{part:0{places}d}'.rstrip('0'):0<2}"
