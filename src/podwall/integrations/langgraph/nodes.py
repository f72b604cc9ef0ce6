"""A pipeline as a node of a graph."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from langchain_core.runnables import Runnable, RunnableConfig, RunnableLambda
from langchain_core.runnables.config import var_child_runnable_config
from langgraph.constants import CONFIG_KEY_CHECKPOINTER
from langgraph.types import interrupt

from podwall.base.errors import ConflictError, DefinitionError, PodwallError
from podwall.base.shell import command
from podwall.core.values import ENDED, Status
from podwall.define.pipeline import Pipeline, program_of
from podwall.integrations.langgraph.meter import metered
from podwall.runtime import Runtime
from podwall.work.results import Run

R = TypeVar("R")
T = TypeVar("T")


def pipeline_node(
    pipeline: Pipeline[R, T],
    runtime: Runtime,
    /,
    *,
    input: Callable[[Any], T],
    output: Callable[[R], object],
    id: Callable[[Any], str] | None = None,
) -> Runnable[Any, Any]:
    """Make a LangGraph node that runs a pipeline once, however often it is resumed or retried.

    A run that waits or is stuck interrupts the graph: deal with it in podwall, and then resume the
    graph. A run that fails or is cancelled raises `PodwallError`.

    Args:
        pipeline: A pipeline with exactly one input.
        runtime: It must be open while the graph runs.
        input: Makes the run's input from the graph's state.
        output: Makes the node's update from the run's output.
        id: Makes the run's id from the state. By default the id comes from the node's step in its
            thread, so `update_state` while the run waits would start a second run.
    """
    program_of(pipeline)
    if not isinstance(runtime, Runtime):
        raise DefinitionError(f"pipeline_node takes a Runtime, not {runtime!r:.60}.")
    for option, given in (("input", input), ("output", output), ("id", id or input)):
        if not callable(given):
            raise DefinitionError(f"pipeline_node: {option}= takes a function, not {given!r:.60}.")

    @contextmanager
    def joining(state: Any, config: RunnableConfig) -> Iterator[str]:
        try:
            with outside_any_graph():
                yield id(state) if id else f"{pipeline.name[:60]}-{_task_key(config)}"
        except ConflictError as error:
            if id:
                raise
            raise ConflictError(
                f"{error} This step of the graph's thread has started a run before: give the "
                "graph a new thread_id, or pipeline_node an id=."
            ) from None

    def run(state: Any, config: RunnableConfig) -> object:
        with joining(state, config) as run_id:
            found = runtime.run_sync(pipeline, input(state), id=run_id)
        return output(_output_of(found))

    async def arun(state: Any, config: RunnableConfig) -> object:
        with joining(state, config) as run_id:
            found = await runtime.run(pipeline, input(state), id=run_id)
        return output(_output_of(found))

    return RunnableLambda(run, arun, name=pipeline.name)


@contextmanager
def outside_any_graph() -> Iterator[None]:
    """Hide the calling graph, so that a stage neither gets its callbacks nor is its subgraph."""
    token = var_child_runnable_config.set(None)
    try:
        with metered(None):
            yield
    finally:
        var_child_runnable_config.reset(token)


def _task_key(config: RunnableConfig) -> str:
    """A stable hash for this task. LangGraph's task id changes if a kill loses a checkpoint."""
    settings, task = config.get("configurable", {}), config.get("metadata", {})
    if "langgraph_checkpoint_ns" not in task:
        raise PodwallError("A pipeline_node without id= runs only as a node of a graph.")
    place = task["langgraph_checkpoint_ns"]  # each enclosing task and then this one, with their ids
    if settings.get(CONFIG_KEY_CHECKPOINTER):
        around = place.rpartition("|")[0]
        place = [settings["thread_id"], around, task["langgraph_step"], task["langgraph_path"]]
    return hashlib.sha256(json.dumps(place, default=str).encode()).hexdigest()[:24]


def _output_of(run: Run[R]) -> R:
    while run.status not in ENDED:  # `interrupt` returns at once for each earlier resume
        interrupt({"run": run.id, "status": run.status.value})
    if run.status is not Status.COMPLETED:
        cause = f" at '{run.error.stage}': {run.error.message}" if run.error else ""
        see = command("why", run.id)
        raise PodwallError(f"Run '{run.id}' ended {run.status}{cause}\nSee: {see}")
    return cast(R, run.output)
