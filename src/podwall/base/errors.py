"""Every exception that podwall raises, and the two that a stage raises to steer its retries."""

import math
from datetime import timedelta


class PodwallError(Exception):
    """The base class of all of podwall's exceptions. A failed run raises none: see `Run.error`."""


class DefinitionError(PodwallError):
    """A stage or pipeline is declared or wired in a way that cannot run."""


class InputError(PodwallError):
    """What the caller gave cannot be used. Nothing was changed."""


class NotFoundError(InputError):
    """The ledger has no such run, question or stage."""


class ConflictError(InputError):
    """Another caller came first, or the run is in no state to take this request."""


class QueueFullError(ConflictError):
    """A queue is at its `max_depth`. The same start may succeed later."""


class ContractError(InputError):
    """A value breaks its contract. The message names the field."""


class LimitError(ContractError):
    """A value is past one of the stated limits. The message names the limit."""


class LedgerError(PodwallError):
    """The ledger cannot be opened, read or written."""


class Fatal(PodwallError):
    """Raise it in a stage to fail without a retry. Fallbacks and compensations still run.

    It does not count against a breaker. From an irreversible stage it means "not done", so raise it
    there only if the effect certainly did not happen.
    """


class CutShort(Fatal):
    """Podwall stopped the stage midway. An irreversible stage is then in doubt, not "not done"."""


class BudgetError(CutShort):
    """A call was not made, because the tokens or dollars that are left do not cover it.

    It is not retried.
    """


class RetryAfter(PodwallError):
    """Raise it in a stage to wait `seconds`, a number or a `timedelta`, before the next attempt.

    It uses an attempt like any other exception, so a stage without `retry=` simply fails.
    """

    def __init__(self, seconds: float | timedelta) -> None:
        self.seconds = seconds.total_seconds() if isinstance(seconds, timedelta) else float(seconds)
        if not math.isfinite(self.seconds):
            raise ValueError(f"RetryAfter needs a finite delay, not {seconds!r}.")
        super().__init__(seconds)

    def __str__(self) -> str:
        return f"asked to wait {self.seconds:g} s"
