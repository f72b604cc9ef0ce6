"""`agent_loop`: an orchestrator whose function is a pydantic-ai agent."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple

from podwall.base.errors import DefinitionError
from podwall.core.graph import Role
from podwall.core.limits import ALL_RUNS
from podwall.define.annotations import fits, union, union_members
from podwall.define.contracts import Contract
from podwall.define.functions import Function, Input, inputs_of, users_line
from podwall.define.orchestrator import Orchestrator
from podwall.define.policies import Breaker, Duration, Rate, Retry, count
from podwall.integrations.loops.steps import Definition, Steps
from podwall.integrations.loops.tools import Tool, tool
from podwall.integrations.models import check_functions, runner_of

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent

    from podwall.integrations.models import Prompt

R = TypeVar("R")
Ts = TypeVarTuple("Ts")


def agent_loop(
    agent: "AbstractAgent[Any, R]",
    /,
    *,
    prompt: "Callable[[*Ts], Prompt | Awaitable[Prompt]]",
    at_most: int,
    tools: Sequence[object] = (),
    name: str | None = None,
    deps: Callable[[*Ts], object] | None = None,
    remember: bool | int = False,
    stream: bool = False,
    retry: Retry | None = None,
    timeout: Duration | None = None,
    breaker: Breaker | None = None,
    rate: Rate | None = None,
) -> Orchestrator[R, *Ts]:
    """Run a pydantic-ai agent so that each model request and each tool call is a step of the run.

    It takes what `prompt` takes, gives the agent's output, and is wired like a stage. A crash
    repeats only the calls that were in flight. If the run fails or is cancelled, then or later, the
    model's tool calls are undone with the rest of it.

    After a crash or a long wait the agent runs again from its start, on the recorded replies and
    results. So its instructions, hooks and `deps` are worked out again, and whatever a tool had
    changed in `deps` is lost.

    Args:
        agent: Any agent, unchanged. Its `output_type` is the contract of the loop's result.
        prompt: A function, sync or async, that returns text or a list of content. Its annotated
            parameters are the loop's inputs, and its docstring describes the loop as a tool.
        at_most: How many model requests it may make. One more fails it with `limit`.
        tools: Stages, pipelines, pods, orchestrators and agent loops to offer beside the agent's
            own tools, and what `tool` makes. An own tool that nothing here describes acts as a
            plain stage: it runs at least once, and is never undone.
        name: Default: the agent's name. One of the two is required.
        deps: A function of the same inputs that returns the agent's `deps`. Default: none.
        remember: Begin with the messages that this loop had in the earlier runs of its sequence, or
            with a number, in the last so many. Its pipeline needs `one_at_a_time`. Default: False.
        stream: Report text and tool calls as progress in `Runtime.events`. Default: False.
        retry: The `Retry` of each model request. Default: one attempt.
        timeout: For each attempt at a request. Default: 300 seconds.
        breaker: Replaces the breaker that each endpoint has by default.
        rate: A `Rate`, which limits the requests or their tokens over all workers. Default: none.
    """
    runner = runner_of(agent, name, "Loop", stream, breaker)
    from pydantic_ai import DeferredToolRequests

    from podwall.integrations.loops.capability import run_agent

    who = f"Agent loop '{runner.name}'"
    check_functions(who, prompt, deps)
    bound = count(at_most, f"{who}: at_most=")
    turns = (
        ALL_RUNS * remember
        if isinstance(remember, bool)
        else min(count(remember, f"{who}: remember="), ALL_RUNS)
    )
    inputs = inputs_of(prompt, f"{who}: its prompt=")
    described = _tools_of(who, tools, inputs)
    stated = {"retry": retry, "timeout": timeout, "breaker": breaker, "rate": rate}
    per_request: Any = {option: value for option, value in stated.items() if value is not None}
    steps = Steps(runner.name, described, per_request)
    definition = Definition(runner, prompt, deps, inputs, described, steps)

    async def function(*values: Any) -> Any:
        return await run_agent(definition, values)

    function.__doc__ = prompt.__doc__
    # An agent needs this output only to hand its approvals out, and the loop asks for those itself.
    outputs = [one for one in union_members(runner.output) if one is not DeferredToolRequests]
    output = Contract.of(union(outputs))
    whole = Function(
        runner.name,
        function,
        inputs,
        output,
        has_tools=runner.has_native_tools,
        callees=steps.callees(),
        role=Role.AGENT,
        agent=agent,
    )
    return Orchestrator(whole, bound, turns)


def _tools_of(who: str, tools: Sequence[object], inputs: tuple[Input, ...]) -> tuple[Tool, ...]:
    who = f"{users_line()}: {who}"
    if not isinstance(tools, list | tuple):
        raise DefinitionError(f"{who}: tools= takes a list, not {tools!r:.60}.")
    by_name: dict[str, Tool] = {}
    for one in (given if isinstance(given, Tool) else tool(given) for given in tools):
        if one.name in by_name:
            raise DefinitionError(f"{who} has two tools named '{one.name}'. Describe each once.")
        by_name[one.name] = one
        for wanted in one.wireable._parameters() if one.wireable else ():
            if wanted.name in one.given:
                _check_given(f"{who} cannot give '{wanted.name}' to '{one.name}'", wanted, inputs)
    return tuple(by_name.values())


def _check_given(cannot: str, wanted: Input, inputs: tuple[Input, ...]) -> None:
    source = next((one for one in inputs if one.name == wanted.name), None)
    if source is None:
        names = ", ".join(one.name for one in inputs)
        raise DefinitionError(
            f"{cannot}: its inputs are the parameters of prompt=, which are ({names})."
        )
    if not fits(source.contract.annotation, wanted.contract.annotation):
        raise DefinitionError(
            f"{cannot}: it has {source.contract.name}, and the tool takes {wanted.contract.name}."
        )
