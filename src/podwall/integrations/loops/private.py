"""Every private name of pydantic-ai that agent loops use, so that an upgrade breaks one file.

pydantic-ai's own wrappers journal only some toolsets, and only those with an id. A loop wraps all
tools itself, and needs the helpers of those wrappers. It also needs no model ids, since a request
runs in the process that has its agent.
"""

from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from functools import cached_property, lru_cache
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext
from pydantic_ai._enqueue import unit_bodies_run_here
from pydantic_ai._event_registry import event_registry_version
from pydantic_ai._run_context import get_current_run_context, in_durable_unit
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.durable_exec import BaseDurabilityCapability, CallToolResult, durable_unit_scope
from pydantic_ai.durable_exec._toolset import record_tool_call_result
from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters
from pydantic_ai.settings import ModelSettings
from pydantic_ai.toolsets import ToolsetTool
from pydantic_ai.toolsets.external import TOOL_SCHEMA_VALIDATOR

__all__ = [
    "TOOL_SCHEMA_VALIDATOR",
    "InProcessDurability",
    "get_current_run_context",
    "in_durable_unit",
    "outcome_adapter",
    "request_in",
    "takes_any_arguments",
    "unit_bodies_run_here",
]

Request = tuple[Model, list[ModelMessage], ModelSettings | None, ModelRequestParameters]


def outcome_adapter() -> TypeAdapter[CallToolResult]:
    """For a tool's result with the events that it emitted.

    An adapter drops the fields of an event whose class was defined later, so it is built anew then.
    """
    return _outcome_adapter(event_registry_version())


@lru_cache(maxsize=1)
def _outcome_adapter(_version: int) -> TypeAdapter[CallToolResult]:
    return TypeAdapter(CallToolResult)


def request_in(cache_key: tuple[Any, ...], models: Mapping[str, Model]) -> Request | None:
    """Nothing else tells a backend what a model request holds.

    None if a capability's wrapper gets the request first, since that may change it or hold it back.
    """
    model_id, messages, settings, parameters, ctx = cache_key
    return None if _wraps_model(ctx) else (models[model_id], messages, settings, parameters)


def _wraps_model(ctx: RunContext[Any]) -> bool:
    return ctx.root_capability is not None and ctx.root_capability._can_wrap_model


def takes_any_arguments(tool: ToolsetTool[Any]) -> bool:
    """Whether only a JSON Schema describes them, as for an MCP tool. pydantic-ai tests none."""
    return getattr(tool.args_validator, "title", None) in ("any", "dict[str,any]")


class InProcessDurability(BaseDurabilityCapability[Any]):
    """A durability capability that registers neither toolsets nor models beforehand."""

    def models(self) -> dict[str, Model]:
        """Those that the present run has used, by ids that this class makes up."""
        raise NotImplementedError

    def serving(self, model: Model) -> Model:
        """What sends this model's requests, inside their steps."""
        raise NotImplementedError

    def request_stream_handler(self) -> EventStreamHandler[Any] | None:
        """What gets a request's events inside its step, and so not at a replay."""
        raise NotImplementedError

    async def run_tool(
        self, ctx: RunContext[Any], call: Callable[[RunContext[Any]], Awaitable[Any]]
    ) -> CallToolResult:
        """Call a tool, and give its result or its signal together with what it has emitted."""
        scope: AbstractContextManager[RunContext[Any]] = self._tool_run_context_scope(ctx)
        with durable_unit_scope(), scope as inner:
            return await record_tool_call_result(call(inner))

    async def tool_result(
        self, outcome: CallToolResult, ctx: RunContext[Any], ran: set[str]
    ) -> Any:
        """Return or raise what `run_tool` recorded. `ran` is from `unit_bodies_run_here`."""
        return await self._recorded_tool_result(outcome, ctx, run_here=ran)

    def _bind_to_agent(self, agent: AbstractAgent[Any, Any]) -> None:
        pass

    def _bind_models(self, agent: AbstractAgent[Any, Any]) -> None:
        pass

    @property
    def _registered_models(self) -> dict[str, Model]:
        return self.models()

    def _find_model_id(self, model: Model) -> str:
        self.models()[model_id := str(id(model))] = model
        return model_id

    async def _resolve_model_for_request(
        self, model_id: str | None, run_context: RunContext[Any]
    ) -> Model:
        """The agent's resolvers are not asked about our ids: one of them may take any id."""
        if model_id is None and isinstance(run_context.model, Model):  # it was given as an object
            return run_context.model
        known = self.models().get(model_id or "")
        return known or await super()._resolve_model_for_request(model_id, run_context)

    @asynccontextmanager
    async def _durable_model_scope(
        self, model_id: str | None, run_context: RunContext[Any], *, serving: bool = False
    ) -> AsyncGenerator[tuple[Model, RunContext[Any]]]:
        """Put what serves the model in its place, inside any wrappers of the agent's own."""
        models = self.models()
        if serving:
            model, model_id = models[model_id or ""], f"serving {model_id}"
            if model_id not in models:
                models[model_id] = self.serving(model)
            if not _wraps_model(run_context):  # the rest is for wrappers and other processes
                with self._durable_run_context_scope(run_context) as ctx:
                    ctx.model = model
                    yield models[model_id], ctx
                return
        async with super()._durable_model_scope(model_id, run_context, serving=serving) as both:
            yield both

    def _bind_model_operations(self, backend: Any, *, model_id: str | None, model_name: str) -> Any:
        """The base class would do this anew for each request, since no model is registered."""
        if (model_id, model_name) not in (bound := self._operations):
            operations = super()._bind_model_operations(
                backend, model_id=model_id, model_name=model_name
            )
            bound[model_id, model_name] = operations
        return bound[model_id, model_name]

    @cached_property
    def _operations(self) -> dict[tuple[str | None, str], Any]:
        return {}

    def _model_id_for_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> str:
        return self._find_model_id(request_context.model)

    def _model_stream_event_handler(self) -> EventStreamHandler[Any] | None:
        return self.request_stream_handler()
