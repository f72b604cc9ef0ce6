"""A compiled graph as a stage, or as a pod's member."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar, TypeVarTuple, Unpack

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from langgraph.types import GraphOutput
from pydantic_core import to_json

from podwall.base.errors import CutShort, DefinitionError
from podwall.define.context import CURRENT
from podwall.define.contracts import Contract
from podwall.define.functions import Function, hints_of, inputs_of, is_async, positional_count
from podwall.define.pod_code import Member, member_of
from podwall.define.policies import Rate, Retry, check_name
from podwall.define.positions import Position, Transcript
from podwall.define.stage import Stage, StageOptions, stage_of
from podwall.integrations.langgraph.meter import metered, translate
from podwall.integrations.langgraph.nodes import outside_any_graph
from podwall.integrations.metering import refuse_irreversible, token_budget
from podwall.work.runs.starts import new_id

R = TypeVar("R")
Ts = TypeVarTuple("Ts")
Graph = Pregel[Any, Any, Any, Any]

_ASK_INSTEAD = "Nobody could resume it there. Wait for a person in the pipeline, with ask()."


def graph_stage(
    graph: Graph,
    /,
    *,
    input: Callable[[*Ts], object],
    output: Callable[[Any], R],
    sync: bool = False,
    **options: Unpack[StageOptions],
) -> Stage[R, *Ts]:
    """Make a stage of a LangGraph graph. Its LangChain model calls draw on the run's budget.

    Under a cap, a model needs `max_tokens` unless LangChain knows its own limit. After a crash, a
    graph with a checkpointer resumes, and any other starts again. A retry always starts again.

    Args:
        graph: A compiled graph. `interrupt()` in it fails the stage: use `ask` in the pipeline.
        input: A sync function that makes the graph's input. Its annotated parameters are the
            stage's inputs.
        output: A sync function that makes the result from the graph's last state. Its return
            annotation is the contract.
        sync: Run the graph with `invoke` in a thread, as a sync checkpointer needs. Default: False,
            for `ainvoke`, under which a sync node can outlive a timeout.
        options: Those of `stage`, except `irreversible`. `name` is required unless the graph was
            compiled with one.
    """
    runner = _Runner(graph, options.get("name"), "Stage", input, output)
    who = f"Stage '{runner.name}'"
    refuse_irreversible(who, options)
    if runner.result_type is None:
        raise DefinitionError(f"{who}: output= needs a return annotation: it is the contract.")
    inputs = inputs_of(input, f"{who}: its input=")
    call = runner.invoke if sync else runner.ainvoke
    function = Function(
        runner.name, call, inputs, Contract.of(runner.result_type), has_tools=runner.has_tools
    )
    return stage_of(function, options)


def graph_member(
    graph: Graph,
    /,
    *,
    input: Callable[[Any, Transcript[Any]], object],
    output: Callable[[Any], Position[Any]],
    name: str | None = None,
    sync: bool = False,
    retry: Retry | None = None,
    rate: Rate | None = None,
) -> Member:
    """Make a pod's member of a LangGraph graph. Its model calls draw on the pod's budget.

    Args:
        graph: A compiled graph, whose models need limits as in `graph_stage`. Its prompts must
            state the pod's rules on evidence and dissent, since nothing is added to them.
        input: A sync function that makes the graph's input from `(case, talk)`.
        output: A sync function that makes a `Position` from the graph's last state.
        name: Default: the name that the graph was compiled with. One of the two is required.
        sync: Run the graph with `invoke` in a thread, as a sync checkpointer needs. Default: False.
        retry: The `Retry` of each turn. Default: one attempt, whose failure rejects the debate.
        rate: A `Rate` for its turns, or its requests' tokens. Waiting uses the pod's seconds.
    """
    runner = _Runner(graph, name, "Member", input, output)
    least, most = positional_count(input)
    if not least <= 2 <= most:
        raise DefinitionError(f"Member '{runner.name}': input= must take (case, talk).")
    take_turn = runner.invoke if sync else runner.ainvoke
    return member_of(
        runner.name, take_turn, input, runner.result_type or Any, retry, runner.has_tools, rate
    )


class _Runner:
    def __init__(
        self,
        graph: Graph,
        name: str | None,
        role: str,
        input: Callable[..., object],
        output: Callable[[Any], object],
    ) -> None:
        factory = f"graph_{role.lower()}"
        if not isinstance(graph, Pregel):
            raise DefinitionError(f"{factory} takes what .compile() gives, not {graph!r:.60}.")
        if name is None and graph.name == "LangGraph":
            raise DefinitionError(f"{factory} needs name=, as its graph has no name of its own.")
        self.name = check_name(graph.name if name is None else name, role)
        who = f"{role} '{self.name}'"
        for option, given in (("input", input), ("output", output)):
            if not callable(given) or is_async(given):
                raise DefinitionError(f"{who}: {option}= takes a sync function, not {given!r:.60}.")
        for part in (graph, *(sub for _, sub in graph.get_subgraphs(recurse=True))):
            if any(getattr(part, f"interrupt_{when}_nodes", ()) for when in ("before", "after")):
                raise DefinitionError(f"{who}: its graph is compiled to stop. {_ASK_INSTEAD}")
        self.result_type = hints_of(output, f"{who}: its output=").get("return")
        self._graph, self._input, self._output = graph, input, output
        self._durable = isinstance(graph.checkpointer, BaseCheckpointSaver)

    def has_tools(self) -> bool:
        parts = (self._graph, *(sub for _, sub in self._graph.get_subgraphs(recurse=True)))
        nodes = (node for part in parts for node in getattr(part, "nodes", {}).values())
        return any(isinstance(node.bound, ToolNode) for node in nodes)

    def invoke(self, *inputs: object) -> object:
        with self._attempt(inputs) as config:
            begun = self._durable and self._graph.get_state(config).created_at
            run = partial(self._graph.invoke, version="v2", **self._invoke_options())
            return self._result(run(None if begun else self._input(*inputs), config))

    async def ainvoke(self, *inputs: object) -> object:
        with self._attempt(inputs) as config:
            begun = self._durable and (await self._graph.aget_state(config)).created_at
            run = partial(self._graph.ainvoke, version="v2", **self._invoke_options())
            return self._result(await run(None if begun else self._input(*inputs), config))

    def _invoke_options(self) -> dict[str, Any]:
        return {"durability": "sync"} if self._durable else {}

    @contextmanager
    def _attempt(self, inputs: object) -> Iterator[RunnableConfig]:
        config = RunnableConfig()
        if self._durable:
            config["configurable"] = {"thread_id": _thread_id(inputs)}
        try:
            with outside_any_graph(), metered(token_budget()) as callbacks:
                config["callbacks"] = callbacks
                yield config
        except Exception as error:
            if (ours := translate(error)) is error:
                raise
            raise ours from error

    def _result(self, ended: GraphOutput[Any]) -> object:
        if ended.interrupts:
            asked = f"{ended.interrupts[0].value!r:.200}"
            raise CutShort(f"The graph of '{self.name}' called interrupt({asked}). {_ASK_INSTEAD}")
        return self._output(ended.value)


def _thread_id(inputs: object) -> str:
    """The checkpointer's thread: the same after a crash, so the graph resumes; new on a retry.

    It includes the inputs, since a checkpointer can outlive the ledger that gave out the run's id.
    """
    current = CURRENT.get(None)
    if current is None:
        return new_id()
    digest = hashlib.sha256(to_json(inputs, bytes_mode="base64", fallback=str)).hexdigest()
    return f"{current.key}-{current.attempt}-{digest[:12]}"
