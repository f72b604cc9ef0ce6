"""A pipeline as an MLflow model, to log and to serve."""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict
from pydantic_core import to_json

from podwall.base.errors import ContractError, InputError
from podwall.base.extras import needs_extra
from podwall.define import decimals
from podwall.define.pipeline import AnyPipeline, program_of
from podwall.define.policies import Duration, seconds
from podwall.investigate import views
from podwall.ledger import runs
from podwall.ledger.sql import Tx
from podwall.runtime import OPTION_OVERRIDES, Runtime
from podwall.work.runs.starts import Start

with needs_extra("mlflow", "Serving a pipeline as an MLflow model"):
    from mlflow.exceptions import MlflowException
    from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE
    from mlflow.pyfunc.model import PythonModel, ResponsesAgent
    from mlflow.types.responses import (
        RESPONSES_AGENT_INPUT_EXAMPLE,
        ResponsesAgentRequest,
        ResponsesAgentResponse,
        ResponsesAgentStreamEvent,
    )

__all__ = ["PipelineAgent", "PipelineModel"]

T = TypeVar("T")
MakeRuntime = Callable[[], Any]  # gives a Runtime as a context manager, sync or async


class _Row(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a mistyped id would let a resent request run twice

    input: Any
    id: str | None = None


class PipelineModel(PythonModel):
    """A pipeline as an MLflow model. Pass it to `mlflow.models.set_model`, and log that file.

    It cannot be pickled. Its ledger must outlive the server, so set `PODWALL_LEDGER` there.

    Args:
        pipeline: A pipeline with exactly one input.
        runtime: A function that returns a `Runtime` as a context manager, sync or async. It is
            called at the first request. Default: `Runtime`, which has no resources.
        wait: How long a request waits for its runs, in seconds or a `timedelta`. Default: 50
            seconds. A run that takes longer is reported as "running", and goes on.
    """

    def __init__(
        self, pipeline: AnyPipeline, *, runtime: MakeRuntime = Runtime, wait: Duration = 50.0
    ) -> None:
        self._shared = _SharedRuntime(pipeline, runtime, wait)

    def predict(self, model_input: list[_Row], params: Any = None) -> list[dict[str, Any]]:  # type: ignore[override]
        """Run each row, and return its `id`, `status`, `output` and `error`.

        Args:
            model_input: Rows of `input` and an optional `id`. A row that is sent again joins its
                run only if it has an id. If any row is invalid, none runs.
            params: Ignored.
        """
        return self._shared.run(model_input)


class PipelineAgent(ResponsesAgent):
    """A pipeline as an MLflow `ResponsesAgent`, which Databricks' agent framework deploys.

    Pass it to `mlflow.models.set_model`, and log that file, since it cannot be pickled.

    Args:
        pipeline: A pipeline with exactly one input.
        runtime: A function that returns a `Runtime` as a context manager, sync or async. It is
            called at the first request. Default: `Runtime`, which has no resources.
        wait: How long a request waits for its run, in seconds or a `timedelta`. Default: 50
            seconds. A run that takes longer is reported as "running", and goes on.
    """

    def __init__(
        self, pipeline: AnyPipeline, *, runtime: MakeRuntime = Runtime, wait: Duration = 50.0
    ) -> None:
        self._shared = _SharedRuntime(pipeline, runtime, wait)

    def predict(self, request: ResponsesAgentRequest) -> ResponsesAgentResponse:  # type: ignore[override]
        """Run the pipeline for `request`. The reply's `custom_outputs` has the whole outcome.

        The input is `custom_inputs["input"]`, or else the user's last message, which is read as
        JSON unless the pipeline takes text. `custom_inputs["id"]` names the run. "Hello!" alone
        starts no run, since MLflow sends that to every agent that it logs.
        """
        item, outcome = self._respond(request)
        return ResponsesAgentResponse(output=[item], custom_outputs=outcome)

    def predict_stream(self, request: ResponsesAgentRequest) -> Iterator[ResponsesAgentStreamEvent]:  # type: ignore[override]
        """Yield what `predict` gives for `request`, as one event. No partial output is streamed."""
        item, outcome = self._respond(request)
        event = {"type": "response.output_item.done", "item": item, "custom_outputs": outcome}
        yield ResponsesAgentStreamEvent.model_validate(event)

    def _respond(self, request: ResponsesAgentRequest) -> tuple[Any, dict[str, Any] | None]:
        custom, items = request.custom_inputs or {}, request.model_dump()["input"]
        texts = [_text_of(item["content"]) for item in items if item.get("role") == "user"]
        # MLflow sends this greeting whenever an agent is logged. It must not start a run.
        if not custom and texts == [RESPONSES_AGENT_INPUT_EXAMPLE["input"][0]["content"]]:
            return self.create_text_output_item(self._shared.greeting, "greeting"), None
        if "input" not in custom and not texts:
            raise _bad_request('The request has no user message and no custom_inputs["input"].')
        value = custom["input"] if "input" in custom else self._shared.input_in(texts[-1])
        [outcome] = self._shared.run([_Row.model_construct(input=value, id=custom.get("id"))])
        return self.create_text_output_item(_reply_text(outcome), outcome["id"]), outcome


def _text_of(content: str | list[dict[str, Any]]) -> str:
    return content if isinstance(content, str) else "".join(p.get("text") or "" for p in content)


def _reply_text(outcome: dict[str, Any]) -> str:
    output, error = outcome["output"], outcome["error"]
    if outcome["status"] == "completed":
        return output if isinstance(output, str) else json.dumps(output, ensure_ascii=False)
    cause = f" Stage '{error['stage']}': {error['message']}" if error else ""
    return f"Run '{outcome['id']}' has the status {outcome['status']}.{cause}"


def _bad_request(message: str) -> MlflowException:
    return MlflowException(message, error_code=INVALID_PARAMETER_VALUE)


class _SharedRuntime:
    """One Runtime for the server's threads. It opens at the first request, never at logging."""

    def __init__(self, pipeline: AnyPipeline, make: MakeRuntime, wait: Duration) -> None:
        self._pipeline, self._make, self._wait = pipeline, make, seconds(wait, "wait=")
        self._contract = program_of(pipeline).inputs[0].contract
        self.greeting = f"This is the pipeline '{pipeline.name}'. It takes {self._contract.name}."
        self._lock, self._stack = threading.Lock(), AsyncExitStack()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._runtime: Runtime | None = None

    def __reduce__(self) -> Any:
        raise InputError(
            "A pipeline is not pickled. Log the file that calls mlflow.models.set_model, "
            'as in log_model(python_model="model.py").'
        )

    def input_in(self, text: str) -> Any:
        """A message is the input itself where the pipeline takes text, and otherwise its JSON."""
        if self._contract.spec.schema.get("type") != "string":
            with suppress(ValueError):
                return decimals.loads(text)
        return text

    def run(self, rows: list[_Row]) -> list[dict[str, Any]]:
        try:
            values = [self._parse(row, number) for number, row in enumerate(rows, 1)]
            return self._await(self._run(self._opened(), values, [row.id for row in rows]))
        except InputError as error:
            raise _bad_request(str(error)) from None

    def _parse(self, row: _Row, number: int) -> Any:
        try:
            return self._contract.parse(decimals.dumps(row.input, to_json))
        except ContractError as error:
            raise InputError(
                f"Input {number} is no valid {self._contract.name}: {error}."
            ) from None

    async def _run(
        self, runtime: Runtime, values: list[Any], ids: list[str | None]
    ) -> list[dict[str, Any]]:
        starts = [
            runtime._start_of(self._pipeline, *pair) for pair in zip(values, ids, strict=True)
        ]
        await runtime._read(partial(_check, starts))
        start = partial(runtime.start, self._pipeline)
        await asyncio.gather(*(start(v, id=s.run_id) for v, s in zip(values, starts, strict=True)))
        with suppress(TimeoutError):
            async with asyncio.timeout(self._wait):
                for each in starts:
                    await runtime.wait(each.run_id)
        outcomes = await runtime._read(
            lambda tx: [views.outcome(tx, runs.get(tx, each.run_id)) for each in starts]
        )
        # A logged model's signature has these columns, so they cannot grow.
        return [{key: one[key] for key in ("id", "status", "output", "error")} for one in outcomes]

    def _opened(self) -> Runtime:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                threading.Thread(target=self._loop.run_forever, name="podwall", daemon=True).start()
                # Closing needs thread pools, which have shut down by the time that `atexit` runs.
                threading._register_atexit(lambda: self._await(self._stack.aclose()))  # type: ignore[attr-defined]
            if self._runtime is None:
                self._runtime = self._await(self._open())
            return self._runtime

    async def _open(self) -> Runtime:
        token = OPTION_OVERRIDES.set([{"serve": [self._pipeline]}])  # resumes unfinished runs
        try:
            made = self._make()
            if hasattr(made, "__aenter__"):
                runtime: Runtime = await self._stack.enter_async_context(made)
                return runtime
            return self._stack.enter_context(made)  # type: ignore[no-any-return]
        finally:
            OPTION_OVERRIDES.reset(token)

    def _await(self, work: Coroutine[Any, Any, T]) -> T:
        assert self._loop is not None
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _check(starts: list[Start], tx: Tx) -> None:
    """Check every row first, so that a bad request is refused before any of its rows has run."""
    first: dict[str, Start] = {}
    for start in starts:
        start.check(tx)
        if first.setdefault(start.run_id, start).payload != start.payload:
            raise InputError(f"Two rows have the id '{start.run_id}' and different inputs.")
