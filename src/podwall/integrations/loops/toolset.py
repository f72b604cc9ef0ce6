"""The toolset around all of an agent's tools. It adds the loop's, and makes each call a step.

It is the innermost wrapper, so it sees the arguments as every hook has left them.
"""

import asyncio
import inspect
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import pydantic_ai
from pydantic import ValidationError
from pydantic_ai import ApprovalRequired, ModelRetry, RunContext, ToolDefinition, ToolFailed
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

from podwall.base.errors import ContractError, CutShort, Fatal
from podwall.core.subcalls import NEEDS_APPROVAL, TOOL_OUTCOME
from podwall.core.values import ErrorKind
from podwall.integrations.loops import private
from podwall.integrations.loops.arguments import Arguments, as_json, as_recorded, misfit
from podwall.integrations.loops.calls import ToolCall
from podwall.integrations.loops.run import AgentRun
from podwall.integrations.loops.tools import Tool
from podwall.work.calls.faults import Fault

CALLS_PER_REPLY = 100

Tools = dict[str, ToolsetTool[Any]]


@dataclass
class LoopToolset(WrapperToolset[Any]):
    run: AgentRun
    durability: private.InProcessDurability

    async def get_tools(self, ctx: RunContext[Any]) -> Tools:
        run, own = self.run, await self.wrapped.get_tools(ctx)
        if not run.requests and not run.is_past:
            await self._check_names(own)
        stages = (one for one in run.loop.tools if one.wireable is not None)
        live = own | {one.name: self._tool_of(*_offer(one)) for one in stages}
        listing = {name: _listed(tool.tool_def) for name, tool in live.items()}
        key = f"{run.take(str(run.requests), 'listing')}/listing"
        if run.has(key) or (not run.is_past and listing != self.run.listing):

            async def body() -> Any:
                return listing

            self.run.listing = await run.call(key, run.loop.steps.listing, body=body)
        sealed = self.run.listing
        names = [*(name for name in live if name in sealed), *sorted(sealed.keys() - live.keys())]
        return {name: self._as_sealed(name, live.get(name), listing.get(name)) for name in names}

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        run, described = self.run, self.run.loop.tool_named(name)
        if private.in_durable_unit():  # a tool calls another, and can make no step
            if described or name in self.run.needs_approval:
                raise CutShort(f"Only the model can call '{name}', since its calls are steps.")
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        place = run.place_of(ctx.tool_call_id)
        call = ToolCall(run, ctx, name, run.take(place, "call"))
        asks = bool({name, place} & self.run.needs_approval)
        is_stage = described is not None and described.wireable is not None
        arguments: Arguments = {}
        try:
            if not call.is_recorded:
                arguments = call.seal_arguments(tool_args) if is_stage else as_json(tool_args)
        except ContractError as error:
            await call.refuse(f"{error}.")
        if is_stage:
            return await call.make(arguments, None, needs_approval=asks)
        own = partial(self._run_own, name, tool_args, ctx, tool)
        with private.unit_bodies_run_here() as ran:
            result = await call.make(arguments, own, needs_approval=asks)
        if isinstance(result, str):  # it has no file to rebuild, and came with no events
            return result
        return await self.durability.tool_result(
            private.outcome_adapter().validate_python(_outcome(result)), ctx, ran
        )

    async def _check_names(self, own: Tools) -> None:
        names = set(own)

        def add_hidden(toolset: AbstractToolset[Any]) -> None:  # by `prepare`, perhaps not for long
            names.update(toolset.tools if isinstance(toolset, FunctionToolset) else ())

        self.wrapped.apply(add_hidden)
        for tool in self.run.loop.tools:
            if tool.wireable is not None and tool.name in own:
                message = (
                    f"Its agent has a tool named '{tool.name}' already. Rename one of the two."
                )
            elif tool.wireable is None and not any(map(tool.matches, names)):
                has = ", ".join(sorted(names)) or "none"
                message = f"tool('{tool.name}') matches none of its agent's tools. It has {has}."
            else:
                continue
            await self.run.execution.stop(Fault(ErrorKind.EXCEPTION, message, fatal=True))

    def _tool_of(self, definition: ToolDefinition, validator: Any) -> ToolsetTool[Any]:
        return ToolsetTool(
            toolset=self, tool_def=definition, max_retries=1, args_validator=validator
        )

    def _as_sealed(self, name: str, tool: ToolsetTool[Any] | None, now: Any) -> ToolsetTool[Any]:
        """The tool as the model was offered it, with its approvals left to the loop."""
        sealed = self.run.listing[name]
        if tool is None:
            return self._tool_of(ToolDefinition(name=name, **sealed), private.TOOL_SCHEMA_VALIDATOR)
        if now != sealed:
            tool = replace(tool, tool_def=replace(tool.tool_def, **sealed))
        if tool.tool_def.kind == "unapproved":
            self.run.needs_approval.add(name)
            tool = replace(tool, tool_def=replace(tool.tool_def, kind="function"))
        # An MCP server may take "true" for True, which a check would not.
        is_described = name in self.run.needs_approval or self.run.loop.tool_named(name)
        is_unchecked = is_described and private.takes_any_arguments(tool)
        schema = sealed["parameters_json_schema"] if is_unchecked else None
        if tool.args_validator_func is not None or schema is not None:
            validate = partial(self._validate, tool.args_validator_func, schema)
            tool = replace(tool, args_validator_func=validate)
        return tool

    async def _validate(
        self, validator: Any, schema: Any, ctx: RunContext[Any], /, **arguments: Any
    ) -> None:
        """A tool's `args_validator` may look at the world, which a recorded call has changed."""
        place = self.run.place_of(ctx.tool_call_id)
        if not ToolCall(
            self.run, ctx, ctx.tool_name or "", self.run.peek(place, "call")
        ).is_recorded:
            if schema is not None and (reason := misfit(schema, arguments)):
                raise ModelRetry(reason)
            try:
                if validator and inspect.isawaitable(result := validator(ctx, **arguments)):
                    await result
            except ApprovalRequired:
                self.run.needs_approval.add(place)

    async def _run_own(
        self,
        name: str,
        values: dict[str, Any],
        ctx: RunContext[Any],
        tool: ToolsetTool[Any],
        recorded: Arguments,
        is_approved: bool,
    ) -> Any:
        """The body of the step of one of the agent's own tools."""
        if isinstance(tool.toolset, LoopToolset):
            raise Fatal(f"The agent no longer has the tool '{name}'.")
        values = as_recorded(values, recorded, tool.args_validator)
        described = self.run.loop.tool_named(name)
        options = described.options if described else {}

        async def call(inner: RunContext[Any]) -> Any:
            try:
                calling = self.wrapped.call_tool(name, values, inner, tool)
                return await (_to_its_end(calling) if _is_sync(tool) else calling)
            except ApprovalRequired:
                raise Fatal(NEEDS_APPROVAL) from None
            except (ModelRetry, ToolFailed, ValidationError) as error:
                # These are how an MCP tool fails. As a result, they would count as a success.
                if options.keys() & {"compensate", "retry", "irreversible"}:
                    raise Fault(ErrorKind.EXCEPTION, str(error)) from None
                raise

        ctx = replace(ctx, tool_call_approved=True) if is_approved else ctx
        outcome = await self.durability.run_tool(ctx, call)
        # With aliases, as the agent alone would show the result to its model.
        return _stored(private.outcome_adapter().dump_python(outcome, mode="json", by_alias=True))


@cache
def _offer(tool: Tool) -> tuple[ToolDefinition, Any]:
    """A stage's definition and its validator, as those of a function of the same shape."""
    assert tool.wireable is not None
    inputs = [one for one in tool.wireable._parameters() if one.name not in tool.given]

    def function() -> None: ...

    function.__doc__ = vars(tool.wireable).get("__doc__")  # and not that of its class
    function.__annotations__ = {one.name: one.contract.annotation for one in inputs}
    function.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
        [
            inspect.Parameter(
                one.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=one.default,
                annotation=one.contract.annotation,
            )
            for one in inputs
        ]
    )
    made = pydantic_ai.Tool(function, name=tool.name, takes_ctx=False)
    return made.tool_def, made.function_schema.validator


def _listed(tool: ToolDefinition) -> dict[str, Any]:
    return {"description": tool.description, "parameters_json_schema": tool.parameters_json_schema}


def _stored(outcome: dict[str, Any]) -> Any:
    """A plain result as it is, so that people and compensations can read it."""
    value = outcome.get("result")
    extras = [more for key, more in outcome.items() if key not in ("kind", "result")]
    is_special = isinstance(value, dict) and (
        TOOL_OUTCOME in value or value.get("kind") == "tool-return"
    )
    if outcome["kind"] == "tool_return" and not is_special and not any(extras):
        return value
    if isinstance(value, dict) and outcome["kind"] != "tool_content_result":
        value = value.get("return_value", value)  # of a `ToolReturn`
    return {TOOL_OUTCOME: outcome, "value": value}


def _outcome(stored: Any) -> Any:
    """The reverse of `_stored`. With no digests, data that looks like a file's URL stays data."""
    if isinstance(stored, dict) and TOOL_OUTCOME in stored:
        return stored[TOOL_OUTCOME]
    return {"kind": "tool_return", "result": stored, "content_file_digests": []}


def _is_sync(tool: Any) -> bool:
    while hasattr(tool, "source_tool"):
        tool = tool.source_tool
    return not getattr(tool, "is_async", True)


async def _to_its_end(calling: Awaitable[Any]) -> Any:
    """A thread cannot be stopped. So its step lasts as long, or a compensation could overlap it."""
    task = asyncio.ensure_future(calling)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        return await task
