"""pydantic-ai's errors, as the verdicts of `replies` and as failures of an attempt."""

from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRateLimitError,
    ModelRequestRejectedError,
    ModelUnavailableError,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UserError,
)

from podwall.base.errors import CutShort
from podwall.core import breaker
from podwall.core.events import Trouble
from podwall.core.values import ErrorKind
from podwall.integrations import replies
from podwall.integrations.replies import Verdict
from podwall.integrations.throttling import asked_delay
from podwall.work.calls.faults import Fault, fault_of


class BreakerOpen(ModelUnavailableError):
    """An open breaker as a pydantic-ai error, so that a FallbackModel tries its next model."""


def verdict_of(error: BaseException) -> Verdict | None:
    """None if the error is not the provider's."""
    if isinstance(error, BreakerOpen) or not isinstance(error, ModelAPIError):
        return None
    if isinstance(error, ModelHTTPError):
        verdict = replies.of_status(error.status_code, error.body, error.retry_after)
    elif isinstance(error, ModelConnectionError) and error.phase in ("pool", "connect"):
        verdict = replies.UNREACHABLE
    elif isinstance(error, UserError | ModelRequestRejectedError):
        verdict = replies.REFUSED
    else:  # such as an error of gRPC, which has no status
        verdict = replies.THROTTLED if isinstance(error, ModelRateLimitError) else replies.BROKEN
        verdict = verdict._replace(delay=asked_delay(error.retry_after, error.body))
    if isinstance(error, ModelQuotaExceededError):
        verdict = verdict._replace(trouble=Trouble.QUOTA_SPENT)
    return verdict._replace(is_free=False) if error.in_stream else verdict


def is_outage(error: BaseException) -> bool:
    if isinstance(error, FallbackExceptionGroup):
        return all(map(is_outage, error.exceptions))
    verdict = verdict_of(error)
    return verdict is not None and breaker.is_outage(verdict.trouble)


def translate(error: Exception) -> Exception:
    """Turn a pydantic-ai error into one that says whether and when to retry."""
    if isinstance(error, FallbackExceptionGroup):
        return _of_all(error)
    if isinstance(error, BreakerOpen):
        return Fault(ErrorKind.BREAKER_OPEN, error.message, fatal=True)
    if verdict := verdict_of(error):
        return verdict.describing(" ".join([str(error), *getattr(error, "__notes__", ())]))
    if isinstance(error, UnexpectedModelBehavior):
        cause = f" {error.__cause__}" if error.__cause__ else ""
        return Fault(ErrorKind.CONTRACT, f"The model gave no valid output: {error.message}.{cause}")
    return CutShort(str(error)) if isinstance(error, UserError | UsageLimitExceeded) else error


def _of_all(group: FallbackExceptionGroup) -> Fault:
    """The next attempt may ask each of the models again, so it waits for the slowest."""
    faults = [fault_of(translate(error)) for error in group.exceptions]
    kinds = {fault.kind for fault in faults}
    troubles = [fault.trouble for fault in faults if fault.trouble]
    return Fault(
        kinds.pop() if len(kinds) == 1 else ErrorKind.EXCEPTION,
        f"Every model failed. {' | '.join(fault.message for fault in faults)}",
        fatal=all(fault.fatal for fault in faults),
        retry_after=max(filter(None, (fault.retry_after for fault in faults)), default=None),
        trouble=Trouble.THROTTLED if Trouble.THROTTLED in troubles else next(iter(troubles), None),
    )
