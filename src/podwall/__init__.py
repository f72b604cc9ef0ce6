"""A durable, typed runtime for systems of several AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING

from podwall.base.errors import (
    BudgetError,
    ConflictError,
    ContractError,
    DefinitionError,
    Fatal,
    InputError,
    LedgerError,
    NotFoundError,
    PodwallError,
    RetryAfter,
)
from podwall.core.budget import Usage
from podwall.core.values import ErrorKind, Failure, Status
from podwall.define.choreography import Choreography
from podwall.define.context import Resource, context
from podwall.define.contracts import Require
from podwall.define.flow import branch, each, recover, repeat, switch
from podwall.define.naming import contract
from podwall.define.orchestrator import CallError, orchestrator
from podwall.define.pipeline import Pipeline, pipeline
from podwall.define.pod import Budget, Pod
from podwall.define.policies import Breaker, Rate, Retry
from podwall.define.positions import Artifact, Claim, Outcome, Position, Proposal, Transcript
from podwall.define.queues import Queue
from podwall.define.refs import Ref, pick
from podwall.define.schedule import Schedule
from podwall.define.stage import Stage, stage
from podwall.define.waits import ask, wait_for

if TYPE_CHECKING:
    from podwall.integrations.loops import agent_loop, tool
    from podwall.integrations.models import agent_member, agent_stage
    from podwall.ledger.erasure.erase import Erased
    from podwall.runtime import Runtime
    from podwall.work.clock import Clock
    from podwall.work.records import Records
    from podwall.work.results import InboxItem, Run, RunEvent

# These load a database or a model library, so they are imported when they are first used.
_LAZY = {
    "Clock": "podwall.work.clock",
    "Erased": "podwall.ledger.erasure.erase",
    "InboxItem": "podwall.work.results",
    "Records": "podwall.work.records",
    "Run": "podwall.work.results",
    "RunEvent": "podwall.work.results",
    "Runtime": "podwall.runtime",
    "agent_loop": "podwall.integrations.loops",
    "agent_member": "podwall.integrations.models",
    "agent_stage": "podwall.integrations.models",
    "tool": "podwall.integrations.loops",
}

__all__ = [
    "Artifact",
    "Breaker",
    "Budget",
    "BudgetError",
    "CallError",
    "Choreography",
    "Claim",
    "Clock",
    "ConflictError",
    "ContractError",
    "DefinitionError",
    "Erased",
    "ErrorKind",
    "Failure",
    "Fatal",
    "InboxItem",
    "InputError",
    "LedgerError",
    "NotFoundError",
    "Outcome",
    "Pipeline",
    "Pod",
    "PodwallError",
    "Position",
    "Proposal",
    "Queue",
    "Rate",
    "Records",
    "Ref",
    "Require",
    "Resource",
    "Retry",
    "RetryAfter",
    "Run",
    "RunEvent",
    "Runtime",
    "Schedule",
    "Stage",
    "Status",
    "Transcript",
    "Usage",
    "agent_loop",
    "agent_member",
    "agent_stage",
    "ask",
    "branch",
    "context",
    "contract",
    "each",
    "orchestrator",
    "pick",
    "pipeline",
    "recover",
    "repeat",
    "stage",
    "switch",
    "tool",
    "wait_for",
]

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'podwall' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)
