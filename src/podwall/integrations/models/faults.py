"""What a provider's error means: for the budget, the breaker and the stage's retries."""

from pydantic_ai.exceptions import (
    FallbackExceptionGroup,
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelQuotaExceededError,
    ModelRequestRejectedError,
    ModelUnavailableError,
    UnexpectedModelBehavior,
    UsageLimitExceeded,
    UserError,
)

from podwall.base.errors import CutShort
from podwall.core.values import ErrorKind
from podwall.integrations import throttling
from podwall.integrations.metering import is_free
from podwall.work.calls.faults import Fault, fault_of


class BreakerOpen(ModelUnavailableError):
    """An open breaker as a pydantic-ai error, so that a FallbackModel tries its next model."""


def cost_nothing(error: BaseException) -> bool:
    """Whether the request is known never to have reached a model."""
    if isinstance(error, ModelHTTPError):
        return is_free(error.status_code) and not error.in_stream
    return isinstance(error, ModelConnectionError) and error.phase in ("pool", "connect")


def is_outage(error: BaseException) -> bool:
    """Whether it counts against a breaker. An endpoint that says when to come back is not down."""
    if isinstance(error, FallbackExceptionGroup):
        return all(map(is_outage, error.exceptions))
    throttled = isinstance(error, ModelHTTPError) and error.status_code == 429
    return _is_transient(error) and not (throttled and _asked_delay(error))


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, ModelQuotaExceededError):
        return _asked_delay(error) is not None
    if isinstance(error, ModelHTTPError):
        return throttling.is_transient(error.status_code)
    refused = UserError | ModelRequestRejectedError | BreakerOpen
    return isinstance(error, ModelAPIError) and not isinstance(error, refused)


def translate(error: Exception) -> Exception:
    """Turn a pydantic-ai error into one that says whether and when to retry."""
    if isinstance(error, FallbackExceptionGroup):
        return _of_all(error)
    if isinstance(error, BreakerOpen):
        return Fault(ErrorKind.BREAKER_OPEN, error.message, fatal=True)
    if isinstance(error, ModelAPIError):
        if not _is_transient(error):
            return CutShort(f"The provider refused the request: {error}")
        delay = _asked_delay(error)
        return error if delay is None else _throttled(delay, error)
    if isinstance(error, UnexpectedModelBehavior):
        cause = f" {error.__cause__}" if error.__cause__ else ""
        return Fault(ErrorKind.CONTRACT, f"The model gave no valid output: {error.message}.{cause}")
    return CutShort(str(error)) if isinstance(error, UserError | UsageLimitExceeded) else error


def _throttled(delay: float, error: Exception) -> Fault:
    message = f"The provider asked to wait {delay:g} s: {error}"
    return Fault(ErrorKind.EXCEPTION, message, retry_after=delay)


def _of_all(group: FallbackExceptionGroup) -> Fault:
    """The next attempt may ask each of the models again, so it waits for the slowest."""
    faults = [fault_of(translate(error)) for error in group.exceptions]
    kinds = {fault.kind for fault in faults}
    return Fault(
        kinds.pop() if len(kinds) == 1 else ErrorKind.EXCEPTION,
        f"Every model failed. {' | '.join(fault.message for fault in faults)}",
        fatal=all(fault.fatal for fault in faults),
        retry_after=max(filter(None, (fault.retry_after for fault in faults)), default=None),
    )


def _asked_delay(error: BaseException) -> float | None:
    if not isinstance(error, ModelAPIError):
        return None
    return throttling.asked_delay(error.retry_after, error.body)
