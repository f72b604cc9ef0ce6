"""What an HTTP error says about trying again. Models, serving and the catalog share this rule."""

import math
import re
import time
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

from podwall.base.errors import RetryAfter

_TRANSIENT_STATUSES = (408, 409, 425, 429)
_SECONDS_IN = {"ms": 0.001, "millisecond": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60}
_SECONDS_IN |= {"minute": 60, "h": 3600, "hour": 3600}
_AMOUNT = rf"(\d+(?:\.\d+)?) ?({'|'.join(sorted(_SECONDS_IN, key=len, reverse=True))})s?(?![a-z])"
_IN_WORDS = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_AMOUNT} ?)+)")
# A gateway may quote its upstream's JSON inside a string of its own, with the quotes escaped.
_AS_FIELD = re.compile(
    r"""retry[_-]?(?:after|delay)(_?ms|_?seconds)?[\\'"]+\s*:[\s\\'"]*(\d+(?:\.\d+)?)"""
)


class Throttled(RetryAfter):
    """A `RetryAfter` that keeps the service's message for the ledger."""

    def __init__(self, seconds: float, message: str) -> None:
        super().__init__(seconds)
        self._message = message

    def __str__(self) -> str:
        return f"{self._message} (It {super().__str__()}.)"


def is_transient(status: int) -> bool:
    """Whether the service failed, and not the request that it was sent."""
    return status >= 500 or status in _TRANSIENT_STATUSES


def asked_delay(retry_after: str | float | None, body: object) -> float | None:
    """The longest delay, in seconds, that the header Retry-After or the body names."""
    text = str(body)[:10_000].lower()
    delays = [] if retry_after is None else [_seconds_of(retry_after)]
    for unit, amount in _AS_FIELD.findall(text):
        delays.append(float(amount) / (1000 if unit.endswith("ms") else 1))
    if words := _IN_WORDS.search(text):
        amounts = re.findall(_AMOUNT, words[1])
        delays.append(sum(float(amount) * _SECONDS_IN[unit] for amount, unit in amounts))
    return max((delay for delay in delays if 0 < delay < math.inf), default=None)


def _seconds_of(header: str | float) -> float:
    with suppress(ValueError):
        return float(header)
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(str(header)):
            return mktime_tz(date) - time.time()
    return 0.0
