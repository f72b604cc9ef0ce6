"""What a provider's reply means: for the retries, the breaker and the bill.

Every integration asks here, whichever library sent the request. The rules follow the clients of
OpenAI, Anthropic and Google, and pydantic-ai's readings of their errors.
"""

import re
from typing import NamedTuple

from podwall.base.errors import CutShort
from podwall.core.events import Trouble
from podwall.integrations.throttling import asked_delay
from podwall.work.calls.faults import ProviderError

_TRANSIENT = (408, 409, 425)
_TURNED_AWAY = (503, 529)  # unavailable or overloaded. Any other 5xx may follow a model's work
_QUOTA = re.compile(
    "|".join(
        [
            r"(spend|usage|billing_hard)_limit_(exceeded|reached)\b",  # OpenAI
            r"\b(insufficient_quota|credit_balance_exhausted)\b",
            r"\bbilling_error\b|credit balance is too low",  # Anthropic
            r"reached your specified [\w ]*API usage limits",
            r"""quotaId[\\'"\s:]+[\w-]*PerDay""",  # Gemini, which names a delay all the same
        ]
    )
)
_REFUSALS = {"content_filter", "refusal", "content_filtered", "guardrail_intervened"}
_REFUSALS |= {"safety", "recitation", "blocklist", "prohibited_content", "spii", "image_safety"}
_AT_LIMIT = {"length", "max_tokens", "max_output_tokens"}
_WORDS = {
    Trouble.THROTTLED: "The provider is throttling requests",
    Trouble.DOWN: "The provider failed",
    Trouble.REFUSED: "The provider refused the request",
    Trouble.CUT_OFF: "The reply was cut off",
    Trouble.QUOTA_SPENT: "The provider's quota is spent",
}


class Verdict(NamedTuple):
    trouble: Trouble
    cause: str  # in a few words
    is_free: bool = False  # the request is known never to have reached a model
    delay: float | None = None  # that the provider asked for

    @property
    def is_final(self) -> bool:
        return self.trouble in (Trouble.REFUSED, Trouble.QUOTA_SPENT)

    def error(self, message: str) -> ProviderError:
        """The exception that fails the attempt, and says whether and when to retry."""
        if self.is_final:
            return RefusedError(message, self.trouble)
        wait = "" if self.delay is None else f" (It asked to wait {self.delay:g} s.)"
        return ProviderError(message + wait, self.trouble, self.delay)

    def describing(self, detail: object) -> ProviderError:
        return self.error(f"{_WORDS[self.trouble]}: {detail}")


class RefusedError(ProviderError, CutShort):
    """Another attempt would get the same answer."""


UNREACHABLE = Verdict(Trouble.DOWN, "no connection", is_free=True)
BROKEN = Verdict(Trouble.DOWN, "a reply that broke off or could not be read")
THROTTLED = Verdict(Trouble.THROTTLED, "throttling", is_free=True)
REFUSED = Verdict(Trouble.REFUSED, "a refusal")


def of_status(status: int, body: object, retry_after: str | float | None = None) -> Verdict:
    """The verdict on an HTTP error."""
    if status == 402 or (status < 500 and _QUOTA.search(str(body)[:10_000])):
        trouble = Trouble.QUOTA_SPENT
    elif status == 429:
        trouble = Trouble.THROTTLED
    else:
        trouble = Trouble.DOWN if status >= 500 or status in _TRANSIENT else Trouble.REFUSED
    is_free = (300 <= status < 500 and status != 408) or status in _TURNED_AWAY
    return Verdict(
        trouble, f"the provider's HTTP {status}", is_free, asked_delay(retry_after, body)
    )


def of_finish(reason: object) -> Verdict | None:
    """The verdict on a reply that came, by why the model stopped. None if it is whole."""
    word = str(reason).lower()
    if word in _REFUSALS:
        return Verdict(Trouble.REFUSED, f"the reply ended in '{word}'")
    return Verdict(Trouble.CUT_OFF, "an output limit") if word in _AT_LIMIT else None
