"""The capability that attaches a loop to an unchanged agent, and the function of the loop."""

from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any

from pydantic import ValidationError
from pydantic_ai import (
    CallToolsNode,
    DeferredToolRequests,
    DeferredToolResults,
    ModelRetry,
    RunContext,
    ToolFailed,
    UsageLimits,
)
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    CallableOperationBackend,
    DurabilityEngineSpec,
    DurableOperationId,
    JournalOperationNamer,
    ModelRequestId,
    RoleBasedOperationConfig,
)
from pydantic_ai.messages import AgentStreamEvent, ModelResponse, PartEndEvent, ToolCallPart
from pydantic_ai.models import Model, ModelRequestContext
from pydantic_ai.toolsets import AbstractToolset

from podwall.base.errors import CutShort
from podwall.define.orchestrator import CallError
from podwall.integrations.loops import memory, private
from podwall.integrations.loops.calls import ToolCall
from podwall.integrations.loops.run import AgentRun, RequestFailed
from podwall.integrations.loops.steps import Definition, Verdict
from podwall.integrations.loops.toolset import CALLS_PER_REPLY, LoopToolset
from podwall.integrations.models import call_optional
from podwall.integrations.models.faults import translate
from podwall.integrations.models.pieces import Pieces
from podwall.work.orchestrators.agent import EXECUTION

_RUN: ContextVar[AgentRun] = ContextVar("podwall_agent_run")


async def run_agent(loop: Definition, values: Sequence[Any]) -> Any:
    """The function of an agent loop."""
    run, agent = AgentRun(loop, EXECUTION.get(), values), loop.runner.agent
    _RUN.set(run)
    durability = [] if Durability.from_agent(agent) else [Durability(name=loop.runner.name)]
    earlier = await memory.recall(run.execution)
    try:
        result = await agent.run(
            await run.prompt(values),
            message_history=earlier or None,
            deps=await call_optional(loop.deps, values),
            capabilities=[*durability, *([ReinjectSystemPrompt()] if earlier else [])],
            usage_limits=UsageLimits(request_limit=None),
            event_stream_handler=_discard if loop.runner.stream else None,
            infer_name=False,
        )
    except Exception as error:
        if (ours := _failed_request(error) or translate(error)) is error:
            raise
        raise ours from error
    if isinstance(result.output, DeferredToolRequests):
        names = ", ".join(f"'{call.tool_name}'" for call in result.output.calls)
        raise CutShort(
            f"Its agent left a call of {names} to be made outside. Give agent_loop a stage or a "
            "pipeline for that in tools=, which may wait for a person or a signal."
        )
    if run.execution.node.remember:
        await memory.keep(run.execution, result.new_messages())
    return result.output


async def _discard(_: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
    """An agent streams only if it has a handler. This one also gets the events of a replay."""
    async for _event in events:
        pass


def _failed_request(error: BaseException) -> CallError | None:
    """The last request that failed, also where the agent has tried several models."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_failed_request, reversed(error.exceptions))), None)
    return error.error if isinstance(error, RequestFailed) else None


class _Backend(CallableOperationBackend[None]):
    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        **_: Any,
    ) -> object:
        if private.in_durable_unit():  # a step can make no steps of its own
            return await body()
        if isinstance(operation_id, ModelRequestId):
            run = _RUN.get()
            asked = private.request_in(cache_key, run.models)
            return await run.request(operation_id.model_name, body, asked)
        # The name ends in a model's id, which another process would not know.
        kind = name if hasattr(operation_id, "capability_id") else type(operation_id).__name__
        return await _RUN.get().operation(private.get_current_run_context(), kind.strip("_"), body)


_BACKEND = _Backend(
    namer=JournalOperationNamer(""),
    config=RoleBasedOperationConfig(model=None, event=None, capability=None, tool=None),
)


class Durability(private.InProcessDurability):
    """It keeps nothing itself, and finds the run that it serves in a context variable."""

    engine_spec = DurabilityEngineSpec(
        engine_name="podwall",
        durable_unit_noun="step",
        durable_container_noun="agent loop",
        codec=JSON_CODEC,
        wrapped_toolset_kinds=frozenset(),
    )

    @property
    def in_durable_context(self) -> bool:
        return _RUN.get(None) is not None

    def get_durable_operation_backend(self) -> _Backend:
        return _BACKEND

    def models(self) -> dict[str, Model]:
        return run.models if (run := _RUN.get(None)) else {}

    # Metering is no capability of its own here, since pydantic-ai calls every hook of each one.

    def serving(self, model: Model) -> Model:
        return _RUN.get().metering.get_wrapper_model(model)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        metering = _RUN.get().metering
        return await metering.after_model_request(
            ctx, request_context=request_context, response=response
        )

    def request_stream_handler(self) -> EventStreamHandler[Any] | None:
        runner = _RUN.get().loop.runner
        pieces = Pieces(runner.name)

        async def with_tools(events: AsyncIterable[Any]) -> AsyncIterable[AgentStreamEvent]:
            async for event in events:
                if isinstance(event, PartEndEvent) and isinstance(event.part, ToolCallPart):
                    pieces.send_tool(event.part.tool_name)
                yield event

        return (
            (lambda ctx, events: pieces.relay(ctx, with_tools(events))) if runner.stream else None
        )

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        return LoopToolset(toolset, _RUN.get(), self) if self.in_durable_context else None

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        run, offered = _RUN.get(), request_context.model_request_parameters
        added = (tool.name for tool in offered.function_tools if tool.name not in run.listing)
        run.other_tools = dict.fromkeys(added, "capability")
        run.other_tools |= {tool.name: "output" for tool in offered.output_tools}
        return await super().prepare_model_request(ctx, request_context)

    async def before_node_run(self, ctx: RunContext[Any], *, node: Any) -> Any:
        if isinstance(node, CallToolsNode):
            _RUN.get().begin_tool_calls(node.model_response)
        return node

    async def before_tool_validate(
        self, ctx: RunContext[Any], *, call: ToolCallPart, args: Any, **_: Any
    ) -> Any:
        if _RUN.get().indexes.get(call.tool_call_id, 0) >= CALLS_PER_REPLY:
            raise ToolFailed(f"The call was not made: a reply may have {CALLS_PER_REPLY} at most.")
        return args

    async def on_tool_validate_error(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        error: ValidationError | ModelRetry,
        **_: Any,
    ) -> Any:
        """Refuse the call, which unlike a `ModelRetry` uses none of the agent's retries."""
        run = _RUN.get()
        place = run.place_of(call.tool_call_id)
        try:
            await ToolCall(run, ctx, call.tool_name, run.peek(place, "call")).refuse(_reason(error))
        except ToolFailed:
            run.take(place, "call")
            raise
        return call.args_as_dict()

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, args: Any, handler: Any, **_: Any
    ) -> Any:
        with _RUN.get().execution.branch():
            return await handler(args)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """A hook wants these calls approved. Let them go on to the toolset, which then asks.

        Only there are the arguments final, since a later hook may still change them.
        """
        run = _RUN.get()
        ids = [call.tool_call_id for call in requests.approvals if call.tool_name in run.listing]
        run.needs_approval.update(map(run.place_of, ids))
        return DeferredToolResults(approvals=dict.fromkeys(ids, True)) if ids else None

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output: Any, handler: Any, **_: Any
    ) -> Any:
        """Seal a validator's refusal. At a replay it might accept, and end the agent too early."""
        run, reason = _RUN.get(), ""
        key = f"{run.take(run.place_of(None), 'output')}/output"
        if not run.has(key):
            try:
                return await handler(output)
            except ModelRetry as retry:
                if run.is_past:
                    raise
                reason = retry.message

        async def refusal(name: str, arguments: object, known: Verdict) -> Verdict:
            return known

        verdict = await run.call(key, run.loop.steps.check, ["", {}, Verdict(reason)], body=refusal)
        raise ModelRetry(verdict.refusal)


def _reason(error: ValidationError | ModelRetry) -> str:
    if isinstance(error, ModelRetry):
        return error.message
    problems = (
        f"{'.'.join(map(str, one['loc'])) or 'arguments'}: {one['msg']}" for one in error.errors()
    )
    return f"its arguments are not valid. {'; '.join(problems)}."
