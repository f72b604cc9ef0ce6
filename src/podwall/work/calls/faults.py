"""Why an attempt ends without a result. Exceptions become data here."""

import logging
import os
import re
import traceback
from pathlib import Path

from podwall.base.errors import (
    BudgetError,
    ContractError,
    CutShort,
    Fatal,
    LimitError,
    PodwallError,
    RetryAfter,
)
from podwall.core.events import Trouble
from podwall.core.values import ErrorKind, Failure
from podwall.define.usercode import is_from_signal, shown
from podwall.work.calls.subtasks import SubtaskExit

_MESSAGE_LENGTH, _TRACEBACK_LENGTH = 2_000, 10_000
_INTERNAL_FOLDERS = tuple(str(Path(__file__).parents[2] / name) for name in ("work", "testing"))
_SECRET_NAME = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)(_|$)(?!(.*_)?(FILE|PATH|URL|URI)$)")
_SHORTEST_SECRET = 12  # a shorter value, such as "postgres", is also an everyday word
# What httpx says of a key that was read from a file together with its line feed.
_REFUSED_HEADER = re.compile(r"""(?<=Illegal header value )b(['"]).*\1""")

_log = logging.getLogger("podwall.attempts")


class Fault(Exception):
    """Raised by a task, or by our own code inside a user's function, to fail the attempt."""

    def __init__(
        self,
        kind: ErrorKind,
        message: str,
        *,
        fatal: bool = False,
        retry_after: float | None = None,
        trace: str | None = None,
        expected: bool = False,
        trouble: Trouble | None = None,
    ) -> None:
        super().__init__(message)
        self.kind, self.message = kind, storable(_masked(message), _MESSAGE_LENGTH)
        self.fatal, self.retry_after, self.trouble = fatal, retry_after, trouble
        self.trace = trace and storable(_masked(trace), _TRACEBACK_LENGTH)
        self.expected = expected  # raised on purpose, so its traceback shows no bug

    def failure_of(self, stage: str) -> Failure:
        return Failure(stage, self.kind, self.message)

    def log(self, who: str, run_id: str, stage: str, attempt: int) -> None:
        """Log the masked traceback as text, since `exc_info` would show secrets."""
        if self.trace:
            level = logging.INFO if self.expected else logging.WARNING
            trace = self.trace.rstrip()
            extra = {"run": run_id, "stage": stage, "attempt": attempt}
            text = "%s raised in attempt %d of run %r:\n%s"
            _log.log(level, text, who, attempt, run_id, trace, extra=extra)


class ProviderError(PodwallError):
    """A reply that is no result, as `integrations/replies.py` has classified it."""

    def __init__(self, message: str, trouble: Trouble = Trouble.DOWN, delay: float | None = None):
        super().__init__(message)
        self.trouble, self.delay = trouble, delay


class Stopped(Exception):
    """The attempt was interrupted."""


def fault_of(error: BaseException, *, irreversible: bool = False) -> Fault:
    """The `Fault` for an exception that a user's function raised."""
    error = _unwrapped(error)
    if isinstance(error, Fault):
        # We cut the function short, so an irreversible effect may still have happened.
        error.fatal &= not irreversible
        return error
    frames = traceback.extract_tb(error.__traceback__)
    frames[:] = [frame for frame in frames if not frame.filename.startswith(_INTERNAL_FOLDERS)]
    text, fatal = shown(error, str), isinstance(error, Fatal)
    headline = f"{type(error).__name__}: {text}".removesuffix(": ")
    trouble, delay = (
        None,
        getattr(error, "seconds", None) if isinstance(error, RetryAfter) else None,
    )
    if isinstance(error, ProviderError):
        trouble, delay = error.trouble, error.delay
    return Fault(
        ErrorKind.LIMIT if isinstance(error, BudgetError) else ErrorKind.EXCEPTION,
        text if (fatal or trouble) and text else headline,
        fatal=fatal and not (irreversible and isinstance(error, CutShort)),
        retry_after=delay,
        trace=_trace(error, frames, headline),
        # Without frames, a Sandbox injected it.
        expected=isinstance(error, Fatal | RetryAfter | ProviderError) or not frames,
        trouble=trouble,
    )


def _unwrapped(error: BaseException) -> BaseException:
    """The exception inside its wrappers, so that a TaskGroup does not hide a `Fatal`."""
    while True:
        if isinstance(error, SubtaskExit):
            error = error.error
        elif isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
        else:
            return error


def _trace(error: BaseException, frames: traceback.StackSummary, headline: str) -> str:
    try:
        report = traceback.TracebackException.from_exception(error)
        report.stack = frames
        return "".join(report.format())
    except BaseException as failure:  # a SyntaxError with odd fields, or a broken `__getattr__`
        if is_from_signal(failure):
            raise
        return "".join(["Traceback (most recent call last):\n", *frames.format(), headline, "\n"])


def breach(introduction: str, error: ContractError, *, fatal: bool = False) -> Fault:
    kind = ErrorKind.LIMIT if isinstance(error, LimitError) else ErrorKind.CONTRACT
    return Fault(kind, f"{introduction}: {error}.", fatal=fatal)


def _masked(text: str) -> str:
    """Hide credentials. Errors often quote them, and the ledger is append-only."""
    secrets = [os.environ.get(name, "").strip() for name in filter(_SECRET_NAME.search, os.environ)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return _REFUSED_HEADER.sub("***", text)


def storable(text: str, length: int) -> str:
    """Cut the middle out of a text past `length`, and escape lone surrogates."""
    if len(text) > length:
        text = f"{text[: length // 2]} [...] {text[-length // 2 :]}"
    return text.encode(errors="backslashreplace").decode()
