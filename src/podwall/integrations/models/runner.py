"""One run of an agent, inside an attempt or a turn."""

import asyncio
import inspect
import logging
from collections.abc import Sequence
from typing import Any

from pydantic_ai import DeferredToolRequests
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.output import NativeOutput, PromptedOutput, TextOutput, ToolOutput
from pydantic_ai.toolsets import FunctionToolset

from podwall.base.errors import CutShort
from podwall.define.annotations import NoneType, union
from podwall.define.functions import hints_of
from podwall.define.policies import Breaker
from podwall.integrations.metering import call_of, through_breaker, token_budget
from podwall.integrations.models.faults import is_outage, translate
from podwall.integrations.models.meter import Metering
from podwall.integrations.models.pieces import Pieces

_log = logging.getLogger("podwall")


class Runner:
    def __init__(
        self, agent: AbstractAgent[Any, Any], name: str, *, stream: bool, by_endpoint: bool
    ) -> None:
        self.name, self.output = name, annotation_of(agent.output_type)
        self.agent, self.stream, self.by_endpoint = agent, stream, by_endpoint

    def has_tools(self) -> bool:
        """Any toolset but a plain empty one counts, since it lists its tools only during a run."""
        return self.has_native_tools() or any(
            not isinstance(one, FunctionToolset) or one.tools for one in self.agent.toolsets
        )

    def has_native_tools(self) -> bool:
        """The provider runs those, inside a request."""
        native = self.agent.root_capability.get_native_tools()
        # Every agent has the tool that searches among its other tools.
        return any(getattr(one, "kind", None) != "tool_search" for one in native)

    def check_prompt(self, prompt: object) -> None:
        if not isinstance(prompt, Sequence) or isinstance(prompt, bytes):
            raise CutShort(f"The prompt of '{self.name}' is {prompt!r:.60}, not text or a list.")

    async def run(
        self, prompt: Any, deps: Any, breaker: Breaker | None = None, **options: Any
    ) -> Any:
        self.check_prompt(prompt)
        work, budget = self._run(prompt, deps, breaker, options), token_budget()
        if budget is None or budget.attempt.worker.ledger.is_on_loop():
            return await work
        loop = budget.attempt.worker.ledger.loop  # a sync stage or tool runs a loop of its own
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))

    async def _run(self, prompt: Any, deps: Any, breaker: Breaker | None, options: Any) -> Any:
        pieces = Pieces(self.name) if self.stream else None
        try:
            async with through_breaker(call_of(breaker), is_outage):
                result = await self.agent.run(
                    prompt,
                    deps=deps,
                    capabilities=[Metering(by_endpoint=self.by_endpoint, pieces=pieces)],
                    event_stream_handler=pieces.relay if pieces else None,
                    infer_name=False,
                    **options,
                )
        except Exception as error:
            if (ours := translate(error)) is error:
                raise
            raise ours from error
        if isinstance(result.output, DeferredToolRequests) and result.output.approvals:
            _log.warning(
                "The agent of '%s' wants a call of '%s' approved. Nobody was asked, and the call "
                "was not made. To have approvals go to the inbox, run the agent with agent_loop.",
                self.name,
                result.output.approvals[0].tool_name,
            )
        return result.output


def annotation_of(spec: Any) -> Any:
    """The type of what an agent with this `output_type` gives."""
    match spec:
        case NativeOutput(outputs=inner) | PromptedOutput(outputs=inner):
            return annotation_of(inner)
        case ToolOutput(output=inner) | TextOutput(output_function=inner):
            return annotation_of(inner)
        case list() | tuple():
            return union([annotation_of(one) for one in spec])
    if inspect.isroutine(spec):
        return hints_of(spec, f"The output function '{spec.__name__}'").get("return", Any)
    return NoneType if spec is None else spec
