"""The options of a stage, and the checks on the names and durations that users give."""

import math
import re
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from decimal import Decimal, InvalidOperation

from podwall.base.errors import DefinitionError
from podwall.core import money
from podwall.core.graph import Backoff
from podwall.core.limits import NAME_LENGTH

Duration = float | timedelta
Dollars = float | Decimal | str

# Brackets, '#' and '$' are left out, because the ids of steps are built with them.
_NAME = re.compile(r"\w[\w .:/@+-]*")


def check_name(name: object, of: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name) or len(name) > NAME_LENGTH:
        raise DefinitionError(
            f"{of} cannot be named {name!r:.80}. A name has up to {NAME_LENGTH} letters, digits, "
            "spaces and _.:/@+-, and starts with a letter, digit or underscore."
        )
    return name


def seconds(duration: Duration, option: str, *, zero: bool = False) -> float:
    amount = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not isinstance(amount, int | float) or not 0 <= amount < math.inf or not (amount or zero):
        least = "0 or more" if zero else "more than 0"
        raise DefinitionError(f"{option} takes {least} seconds or a timedelta, not {duration!r}.")
    return float(amount)


def dollars(amount: Dollars, option: str, *, zero: bool = False) -> str:
    """As the ledger stores it. A float means its digits, so 0.1 is ten cents exactly."""
    with suppress(InvalidOperation):
        number = Decimal(str(amount))
        if (zero and number == 0) or Decimal("1e-12") <= number < 10**12:
            return money.text(money.amount(number))
    least = "0 or more" if zero else "more than 0"
    raise DefinitionError(f"{option} takes {least} dollars, such as 2.50, not {amount!r:.60}.")


def count(amount: int, option: str) -> int:
    if not isinstance(amount, int) or amount < 1:
        raise DefinitionError(f"{option} takes a whole number of 1 or more, not {amount!r}.")
    return amount


@dataclass(frozen=True)
class Retry:
    """How often a stage is tried, and how long it waits in between. A crash uses no attempt.

    Each wait gets up to 25% of jitter added. Durations are seconds or a `timedelta`.

    Args:
        attempts: How many in all, the first included. Default: 3.
        delay: The wait after the first failure. Default: 0.2 seconds.
        factor: What each wait is multiplied by for the next. Default: 2.
        max_delay: The longest wait, before jitter. Default: 60 seconds. It never shortens `delay`,
            or a wait that `RetryAfter` or a provider asks for.
    """

    attempts: int = 3
    _: KW_ONLY
    delay: Duration = 0.2
    factor: float = 2.0
    max_delay: Duration = 60.0

    def __post_init__(self) -> None:
        if not isinstance(self.factor, int | float) or not 1 <= self.factor < math.inf:
            raise DefinitionError(f"Retry(factor=) takes 1 or more, not {self.factor!r}.")
        backoff_of(self)


def backoff_of(retry: Retry) -> Backoff:
    delay = seconds(retry.delay, "Retry(delay=)", zero=True)
    longest = max(delay, seconds(retry.max_delay, "Retry(max_delay=)", zero=True))
    return Backoff(count(retry.attempts, "Retry(attempts=)"), delay, float(retry.factor), longest)


@dataclass(frozen=True)
class Breaker:
    """A circuit breaker. While it is open, its stages fail at once and go to their fallbacks.

    Args:
        name: All stages and workers on a ledger that use this name share one breaker.
        failures: How many failed attempts in a row open it. Default: 5. `Fatal`, refused inputs
            and a provider's throttling do not count.
        cooldown: How long it stays open, in seconds or a `timedelta`. Default: 60 seconds. Then one
            call is let through, and its success closes the breaker.
    """

    name: str
    _: KW_ONLY
    failures: int = 5
    cooldown: Duration = 60.0

    def __post_init__(self) -> None:
        check_name(self.name, "A breaker")
        count(self.failures, "Breaker(failures=)")
        seconds(self.cooldown, "Breaker(cooldown=)")


@dataclass(frozen=True)
class Rate:
    """A rate limit. A call waits its turn, and that wait is not part of its timeout.

    Args:
        name: All stages and workers on a ledger that use this name share one limit.
        per_second: How many calls may start each second, such as 50 or 0.5. They are spaced evenly,
            so a quiet time allows no burst afterwards. Default: no limit.
        tokens_per_minute: How many tokens the stages' model requests may use in any minute. Each
            request reserves its worst case, as under a budget, and is settled to what it used.
            Default: no limit. One of the two limits is required.
    """

    name: str
    _: KW_ONLY
    per_second: float | None = None
    tokens_per_minute: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "A rate")
        calls = self.per_second
        if self.tokens_per_minute is not None:
            count(self.tokens_per_minute, "Rate(tokens_per_minute=)")
        elif calls is None:
            raise DefinitionError(
                f"The rate '{self.name}' needs per_second= or tokens_per_minute=."
            )
        if calls is not None and not (isinstance(calls, int | float) and 0 < calls < math.inf):
            raise DefinitionError(f"Rate(per_second=) takes more than 0, not {calls!r}.")
