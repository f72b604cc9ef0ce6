"""How long a provider asks us to wait, in a header or in its error's body."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz

_SECONDS_IN = {"ms": 0.001, "millisecond": 0.001, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60}
_SECONDS_IN |= {"minute": 60, "h": 3600, "hour": 3600}
_AMOUNT = rf"(\d+(?:\.\d+)?) ?({'|'.join(sorted(_SECONDS_IN, key=len, reverse=True))})s?(?![a-z])"
_IN_WORDS = re.compile(rf"(?:try again|retry) (?:in|after) ((?:{_AMOUNT} ?)+)")
# A gateway may quote its upstream's JSON inside a string of its own, with the quotes escaped.
_AS_FIELD = re.compile(
    r"""retry[_-]?(?:after|delay)(_?ms|_?seconds)?[\\'"]+\s*:[\s\\'"]*(\d+(?:\.\d+)?)"""
)


def retry_after_in(headers: Mapping[str, str]) -> str | float | None:
    """OpenAI and Anthropic send the exact delay in a header of their own."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    return headers.get("retry-after")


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
