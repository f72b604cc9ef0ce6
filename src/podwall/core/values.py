"""The small words that events, commands and callers share."""

import hashlib
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar

from podwall.core.graph import Path


class _PublicEnum(StrEnum):
    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> Any:
        """Leave the docstring out, since a contract's schema is stored with every graph."""
        schema = handler(core_schema)
        handler.resolve_ref_schema(schema).pop("description", None)
        return schema


class Status(_PublicEnum):
    """Where a run stands. Each member equals its text, so `run.status == "completed"` works.

    Attributes:
        QUEUED: It awaits its turn in a sequence, or a place in its queue.
        RUNNING: Work remains.
        COMPENSATING: It has failed or was cancelled, and its effects are being undone.
        WAITING: Only an answer, a signal or a timer is missing.
        STUCK: It has not ended, and needs a person's `retry` or `resolve`.
        COMPLETED: It has ended with an output.
        FAILED: It has ended with an error, and every compensation ran.
        CANCELLED: It has ended on request, and every compensation ran.
    """

    RUNNING = "running"
    COMPENSATING = "compensating"
    WAITING = "waiting"
    STUCK = "stuck"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    QUEUED = "queued"


ENDED = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED})
ACTIVE = frozenset({Status.RUNNING, Status.COMPENSATING})


class ErrorKind(_PublicEnum):
    """The cause of a `Failure`. Each member equals its text, such as "timeout".

    Attributes:
        EXCEPTION: The stage raised.
        TIMEOUT: The stage, or a question, ran out of time.
        CONTRACT: The stage gave a bad result, or refused an input.
        BREAKER_OPEN: The stage was not called, since its breaker is open.
        LIMIT: A size limit, a loop's bound or a budget was reached.
        CRASH: Its worker died five times in this stage.
        COMPENSATION: The run is stuck, since a compensation ran out of attempts.
        IN_DOUBT: The run is stuck, since an irreversible stage had its effect, or may have.
        INCOMPATIBLE: The run is stuck, since no live worker has code that fits it.
    """

    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    CONTRACT = "contract"
    BREAKER_OPEN = "breaker_open"
    LIMIT = "limit"
    CRASH = "crash"
    COMPENSATION = "compensation"
    IN_DOUBT = "in_doubt"
    INCOMPATIBLE = "incompatible"


# The class's docstring is part of its stored schema, so the details are on the fields.
@dataclass(frozen=True, slots=True)
class Failure:
    """What went wrong, and at which stage."""

    stage: str
    """The name of the stage that failed."""
    kind: ErrorKind
    """The cause, for code to test."""
    message: str
    """The cause in words, which may change between releases."""


@dataclass(frozen=True, slots=True)
class Value:
    """Where a value can be found: part of a stored payload, or a constant of the graph."""

    # The ledger and the JSON output know `contract_versions` as "versions".
    __pydantic_config__: ClassVar[Any] = {
        "alias_generator": lambda name: name.removeprefix("contract_"),
        "serialize_by_alias": True,
    }

    version: int | None = None  # in its run; None for a constant, or a value not yet checked
    digest: str | None = None
    stage: str | None = None  # who made it
    contract_versions: dict[str, int] = field(default_factory=dict)  # that wrote it
    path: Path = ()
    literal: str | None = None

    def at(self, path: Path) -> "Value":
        return replace(self, path=self.path + path) if path else self


def digest_of(raw: bytes) -> str:
    """The name under which the ledger keeps a payload or a graph."""
    return hashlib.sha256(raw).hexdigest()
