"""pydantic-ai agents as stages and as members of pods."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, TypeVarTuple, Unpack

from podwall.base.errors import DefinitionError
from podwall.base.extras import needs_extra
from podwall.define.contracts import Contract
from podwall.define.functions import Function, inputs_of, positional_count
from podwall.define.pod_code import Member, member_of
from podwall.define.policies import Breaker, Rate, Retry, check_name
from podwall.define.positions import Position, Transcript
from podwall.define.stage import Stage, StageOptions, stage_of
from podwall.integrations.metering import refuse_irreversible

if TYPE_CHECKING:
    from pydantic_ai.agent import AbstractAgent
    from pydantic_ai.messages import UserContent

    from podwall.integrations.models.runner import Runner

    Prompt = str | Sequence[UserContent]

R = TypeVar("R")
Ts = TypeVarTuple("Ts")

_RULES = (
    "Give your verdict, your claims and your dissent. Each claim cites the exact id of at least "
    "one piece of the evidence. A quote is optional, and is copied exactly from what it cites. "
    "Dissent is the best specific reason to doubt your verdict, and is never empty or 'none'."
)
_EARLIER = "The positions of earlier rounds, one a line. Change yours only for evidence."


def agent_stage(
    agent: "AbstractAgent[Any, R]",
    /,
    *,
    prompt: "Callable[[*Ts], Prompt | Awaitable[Prompt]]",
    deps: Callable[[*Ts], object] | None = None,
    stream: bool = False,
    **options: Unpack[StageOptions],
) -> Stage[R, *Ts]:
    """Make a stage of a pydantic-ai agent. It takes what `prompt` takes, and gives the output.

    Each request first reserves its worst case from the run's budget. A retry or a crash runs the
    agent again from its prompt, tools included. So this is for an agent that only reads and
    answers. For one that acts, use `agent_loop`.

    Args:
        agent: Its `output_type` is the contract of the stage's result.
        prompt: A function, sync or async, that returns text or a list of content. Its annotated
            parameters are the stage's inputs.
        deps: A function of the same inputs that returns the agent's `deps`. Default: none.
        stream: Report text and tool calls as progress in `Runtime.events`. Default: False.
        options: Those of `stage`, except `irreversible`. `name` is required unless the agent has
            one. The client's own retries are turned off, so without `retry` there is one attempt.
            `breaker` replaces the one that each endpoint has by default.
    """
    runner = runner_of(agent, options.get("name"), "Stage", stream, options.get("breaker"))
    who = f"Stage '{runner.name}'"
    check_functions(who, prompt, deps)
    refuse_irreversible(who, options)

    async def call(*inputs: *Ts) -> Any:
        return await runner.run(
            await call_optional(prompt, inputs), await call_optional(deps, inputs)
        )

    call.__doc__ = prompt.__doc__
    inputs = inputs_of(prompt, f"{who}: its prompt=")
    function = Function(
        runner.name, call, inputs, Contract.of(runner.output), has_tools=runner.has_tools
    )
    return stage_of(function, options)


def agent_member(
    agent: "AbstractAgent[Any, Any]",
    /,
    *,
    prompt: "Callable[..., Prompt | Awaitable[Prompt]]",
    name: str | None = None,
    deps: Callable[[Any], object] | None = None,
    stream: bool = False,
    retry: Retry | None = None,
    breaker: Breaker | None = None,
    rate: Rate | None = None,
) -> Member:
    """Make a pod's member of a pydantic-ai agent. Its requests draw on the pod's budget.

    Args:
        agent: Its `output_type` is a `Position`, or is left unset. The pod's rules on evidence and
            dissent are added to its instructions.
        prompt: A function of `(case)`, to whose text the earlier rounds are appended, or of `(case,
            talk)`, which words those itself. It must show the artifacts' ids, or the model has
            nothing to cite.
        name: Default: the agent's name. One of the two is required.
        deps: A function of the case that returns the agent's `deps`. Default: none.
        stream: Report text and tool calls as progress in `Runtime.events`. Default: False.
        retry: The `Retry` of each turn. Default: one attempt, whose failure rejects the debate.
        rate: A `Rate` for its turns, or its requests' tokens. Waiting uses the pod's seconds.
        breaker: Replaces the breaker that each endpoint has by default.
    """
    runner = runner_of(agent, name, "Member", stream, breaker)
    who = f"Member '{runner.name}'"
    check_functions(who, prompt, deps)
    least, most = positional_count(prompt)
    if least > 2 or most < 1:
        raise DefinitionError(f"{who}: prompt= must take (case) or (case, talk).")
    unset = agent.output_type is str

    async def take_turn(case: Any, talk: Transcript[Any]) -> Any:
        asked = await call_optional(prompt, (case, talk)[:most])
        if most == 1 and talk.turns:
            earlier = "\n".join([_EARLIER, *(turn.model_dump_json() for turn in talk.turns)])
            asked = f"{asked}\n\n{earlier}" if isinstance(asked, str) else [*asked, earlier]
        verdict = talk.__pydantic_generic_metadata__["args"]
        output = Position.__class_getitem__(verdict) if unset else None
        agent_deps = await call_optional(deps, (case,))
        return await runner.run(asked, agent_deps, breaker, instructions=_RULES, output_type=output)

    return member_of(
        runner.name,
        take_turn,
        prompt,
        Any if unset else runner.output,
        retry,
        runner.has_tools,
        rate,
    )


def runner_of(
    agent: Any, name: str | None, role: str, stream: bool, breaker: Breaker | None
) -> "Runner":
    """`role` is "Stage", "Member" or "Loop"."""
    with needs_extra("models", f"agent_{role.lower()}"):
        from pydantic_ai.agent import AbstractAgent

        from podwall.integrations.models.runner import Runner
    if not isinstance(agent, AbstractAgent):
        raise DefinitionError(f"agent_{role.lower()} takes a pydantic-ai Agent, not {agent!r:.60}.")
    if name is None and agent.name is None:
        raise DefinitionError(f"agent_{role.lower()} needs name=, as its agent has no name.")
    name = check_name(agent.name if name is None else name, role)
    if not isinstance(breaker, Breaker | None):
        raise DefinitionError(f"{role} '{name}': breaker= takes a Breaker, not {breaker!r:.60}.")
    return Runner(agent, name, stream=stream, by_endpoint=breaker is None)


def check_functions(who: str, prompt: object, deps: object) -> None:
    for option, given in (("prompt", prompt), ("deps", deps)):
        if not callable(given) and (option == "prompt" or given is not None):
            raise DefinitionError(
                f"{who}: {option}= takes a function of its inputs, not {given!r:.60}."
            )


async def call_optional(fn: Callable[..., Any] | None, inputs: Sequence[object]) -> Any:
    result = fn and fn(*inputs)
    return await result if inspect.isawaitable(result) else result
