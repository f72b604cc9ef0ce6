"""What the attempts of one worker share."""

import asyncio
import itertools
import os
import re
import secrets
import socket
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from podwall.core.graph import QueueSpec
from podwall.core.state import RunState
from podwall.core.values import Failure
from podwall.define.context import Resource
from podwall.ledger.database import Database
from podwall.ledger.journal import Author
from podwall.ledger.store import Ledger
from podwall.work.clock import Clock
from podwall.work.limits.limiter import CallLimiter
from podwall.work.payload_cache import PayloadCache
from podwall.work.prices import Prices
from podwall.work.programs import Code, ProgramRegistry
from podwall.work.tracing import Tracing

_AGENT_GRACE = 5.0  # seconds for an agent to close its toolsets


class Divergence(NamedTuple):
    step: str
    failure: Failure
    seq: int  # of the event that led to the replay


def is_worker_name(actor: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9-]*-[0-9]+-[0-9a-f]{6}", actor) is not None


class WorkerContext:
    def __init__(
        self,
        ledger: Ledger,
        clock: Clock,
        programs: ProgramRegistry,
        resources: Mapping[Resource[Any], object],
        serves: frozenset[str],
        prices: Prices | None = None,
    ) -> None:
        self.ledger, self.clock, self.programs = ledger, clock, programs
        self.resources, self.prices = resources, prices or Prices()
        self.serves = serves  # the pipelines whose unfinished runs it takes up
        host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().partition(".")[0])[:24]
        self.name = f"{host}-{os.getpid()}-{secrets.token_hex(3)}"
        self.payloads = PayloadCache(ledger)
        self.limiter = CallLimiter(ledger, clock)
        self.tracing: Tracing | None = None
        # The context variables that a run's attempts get. Only a Sandbox has any to give.
        self.variables_of: Callable[[str], Mapping[ContextVar[Any], Any]] = lambda run_id: {}
        self.replays_orchestrators = False  # a Sandbox runs each once more when it ends
        # By run: an orchestrator that this worker's code does not replay.
        self.diverged: dict[str, Divergence] = {}
        self.agents: set[asyncio.Task[Any]] = set()  # the agents of agent loops that are alive
        # By throwaway run of a replay: the ledger and the run whose conversation it goes on with.
        self.originals: dict[str, tuple[Database, str]] = {}
        self.configured_queues: set[QueueSpec] = set()
        self._tokens = itertools.count(1)

    def author(self, code: Code | None = None) -> Author:
        return Author(self.name, code.program.revision if code else None)

    def divergence(self, state: RunState) -> Failure | None:
        """It stops counting once that orchestrator is not needed: the run can still be undone.

        An operator's retry has it replayed again, since an agent's toolset may only have been down.
        """
        found = self.diverged.get(state.run_id)
        if found is None or state.retried_at > found.seq:
            return None
        step = state.steps[found.step]
        return None if step.result or step.frame.saga.outermost_halted() else found.failure

    async def stop_agents(self) -> None:
        """An agent holds its toolsets open, and one of those may be a server's process."""
        if agents := list(self.agents):
            for agent in agents:
                if not agent.cancelling():
                    agent.cancel()
            await asyncio.wait(agents, timeout=_AGENT_GRACE)

    def new_token(self) -> str:
        return f"{self.name}:{next(self._tokens)}"

    def owns(self, token: str) -> bool:
        return worker_of(token) == self.name


def worker_of(token: str) -> str:
    return token.rpartition(":")[0]
