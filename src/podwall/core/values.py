"""The small words that events, commands and callers share."""

import hashlib
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, ClassVar

from podwall.core.graph import Path


class Status(StrEnum):
    RUNNING = "running"
    COMPENSATING = "compensating"
    WAITING = "waiting"
    STUCK = "stuck"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


ENDED = frozenset({Status.COMPLETED, Status.FAILED, Status.CANCELLED})
ACTIVE = frozenset({Status.RUNNING, Status.COMPENSATING})


class ErrorKind(StrEnum):
    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    CONTRACT = "contract"
    BREAKER_OPEN = "breaker_open"
    LIMIT = "limit"
    CRASH = "crash"
    COMPENSATION = "compensation"
    IN_DOUBT = "in_doubt"
    INCOMPATIBLE = "incompatible"


@dataclass(frozen=True, slots=True)
class Failure:
    """What went wrong, and at which stage."""

    stage: str
    kind: ErrorKind
    message: str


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
