"""Stages that call a Model Serving, Function Serving or AI Gateway endpoint."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypeVar, Unpack, get_args, overload

from podwall.base.errors import BudgetError, DefinitionError, Fatal
from podwall.base.extras import needs_extra
from podwall.define import decimals
from podwall.define.context import context
from podwall.define.policies import count
from podwall.define.stage import StageOptions
from podwall.integrations import replies
from podwall.integrations.limit_fields import OLD, LimitFields
from podwall.integrations.metering import Meter, OutputLimit, prompt_bound, token_budget, variant_of
from podwall.integrations.remote.schemas import ReplyFormat
from podwall.integrations.remote.stages import Contracts, Decorator, remote_stage
from podwall.work.calls.faults import ProviderError
from podwall.work.prices import Counts, ModelName

with needs_extra("serving", "Calling a serving endpoint"):
    from podwall.integrations.remote.credentials import credential_for, workspace
    from podwall.integrations.remote.http import Reply, UnreachableError, address, send

__all__ = ["chat_stage", "serving_stage"]

R = TypeVar("R")
Format = Literal["dataframe_records", "dataframe_split", "instances", "inputs"]
Params = Mapping[str, Any] | None

_SET_BY_US = {"messages", "max_tokens", "max_completion_tokens", "n", "stream"}
# Where a reply's usage has the tokens that are priced apart: OpenAI's, DeepSeek's, Databricks'.
_DETAILS = [
    ("cache_read_tokens", ("prompt_tokens_details", "cached_tokens")),
    ("cache_write_tokens", ("prompt_tokens_details", "cache_write_tokens")),
    ("input_audio_tokens", ("prompt_tokens_details", "audio_tokens")),
    ("output_reasoning_tokens", ("completion_tokens_details", "reasoning_tokens")),
    ("cache_read_tokens", (None, "prompt_cache_hit_tokens")),
    ("cache_read_tokens", (None, "cache_read_input_tokens")),
    ("cache_write_tokens", (None, "cache_creation_input_tokens")),
]


@overload
def serving_stage(
    endpoint: str,
    *,
    returns: type[R],
    format: Format = ...,
    params: Params = ...,
    token_env: str | None = ...,
    **options: Unpack[StageOptions],
) -> Decorator[R]: ...
@overload
def serving_stage(
    endpoint: str,
    *,
    returns: object,
    format: Format = ...,
    params: Params = ...,
    token_env: str | None = ...,
    **options: Unpack[StageOptions],
) -> Decorator[Any]: ...
def serving_stage(
    endpoint: str,
    *,
    returns: object,
    format: Format = "dataframe_records",
    params: Params = None,
    token_env: str | None = None,
    **options: Unpack[StageOptions],
) -> Decorator[Any]:
    """A decorator for a stage that sends its function's result to a served model or function.

    The function returns one row to get one prediction, or a list of rows to get a list.

    Args:
        endpoint: A name in the workspace at `DATABRICKS_HOST`, or a URL.
        returns: The type of the prediction, or of the list of them: the stage's contract.
        format: "dataframe_records", the default, "dataframe_split" or "instances". With "inputs",
            the request and the predictions pass as they are. A model that takes only "inputs", as
            a `PipelineModel` does, is sent its rows that way.
        params: Sent as the request's `params`. Default: none.
        token_env: The name of the environment variable that holds a bearer token, and not the
            token. By default only the Databricks and MLflow hosts get credentials, from their usual
            variables.
        options: Those of `stage`. Without `retry` there is one attempt. By default the stages of
            one endpoint share a breaker.
    """
    if format not in get_args(Format):
        known = ", ".join(get_args(Format))
        raise DefinitionError(f"format= takes one of {known}, not {format!r:.60}.")
    return remote_stage(_Scoring(endpoint, token_env, params, format), returns, options)


def chat_stage(
    endpoint: str,
    *,
    returns: type[R],
    max_tokens: int = 1024,
    params: Params = None,
    token_env: str | None = None,
    **options: Unpack[StageOptions],
) -> Decorator[R]:
    """A decorator for a stage that sends its function's result to a chat endpoint.

    The function returns a prompt, or a list of messages. The call draws on the run's budget. Its
    price is that of the `model` in `params`, or else of the endpoint's name.

    Args:
        endpoint: A name in the workspace at `DATABRICKS_HOST`, or a URL.
        returns: The stage's contract. Unless it is `str`, its schema is sent as `response_format`,
            in the plain form that OpenAI and Databricks take.
        max_tokens: The longest reply. Default: 1,024, or less if the budget has less left. A reply
            that is cut off fails the attempt.
        params: More fields for the request, such as `temperature`. They cannot set the messages, a
            token limit, `n` or `stream`.
        token_env: The name of the environment variable that holds a bearer token, and not the
            token. By default only the Databricks and MLflow hosts get credentials, from their usual
            variables.
        options: Those of `stage`. Without `retry` there is one attempt. By default the stages of
            one endpoint share a breaker.
    """
    if ours := _SET_BY_US & (params or {}).keys():
        raise DefinitionError(f"params= cannot set {min(ours)!r}: the token budget depends on it.")
    chat = _Chat(endpoint, token_env, params, count(max_tokens, "max_tokens="))
    return remote_stage(chat, returns, options)


class _Endpoint:
    def __init__(self, endpoint: str, token_env: str | None, params: Params) -> None:
        name = str(token_env)
        if token_env and not (re.fullmatch(r"[A-Z_][A-Z0-9_]*", name) or name in os.environ):
            raise DefinitionError(  # errors quote the name, so it must not be the token itself
                "token_env= takes the name of an environment variable, such as 'MODEL_TOKEN'."
            )
        self._token_env, self._params = token_env, dict(params or {})
        try:
            self._url = None if re.fullmatch(r"[\w-]+", endpoint) else address(endpoint, "")
        except (Fatal, TypeError):
            raise DefinitionError(
                "An endpoint is a name of letters, digits, '-' and '_', or an http:// or https:// "
                "URL without a user or a password."
            ) from None
        self._name = f"{self._url.netloc.decode()}{self._url.path}" if self._url else endpoint
        self.who, self.breaker = f"The endpoint '{self._name}'", f"serving:{self._name}"

    async def _post(self, body: dict[str, Any]) -> Reply:
        url = self._url or workspace(self.who).join(f"/serving-endpoints/{self._name}/invocations")
        credential = await credential_for(url, self._token_env)
        headers = {"Idempotency-Key": context().key}
        return await send(self.who, "POST", url, credential, headers=headers, json=body)


class _Scoring(_Endpoint):
    def __init__(self, endpoint: str, token_env: str | None, params: Params, form: Format) -> None:
        super().__init__(endpoint, token_env, params)
        self._format = form
        self._wants_inputs = False  # the model has said so

    async def __call__(self, request: Any, contracts: Contracts) -> str:
        if self._format == "inputs":
            reply = await self._send("inputs", request)
            return decimals.dumps(_predictions_in(reply, contracts)).decode()
        rows = request if isinstance(request, list) else [request]
        if not rows:
            return "[]"  # a frame without rows has no columns, which a model's signature refuses
        reply = await self._send_rows(rows)
        predictions = _predictions_in(reply, contracts)
        if not isinstance(predictions, list) or len(predictions) != len(rows):
            raise reply.unexpected(f"other than one prediction for each of {len(rows)} rows")
        return decimals.dumps(predictions if rows is request else predictions[0]).decode()

    def _framed(self, rows: list[Any]) -> Any:
        if self._format == "instances":
            return rows
        if not all(isinstance(row, dict) for row in rows):
            raise Fatal(f'A row of {self._format} is a model or a dict. Try format="instances".')
        if self._format == "dataframe_records":
            return rows
        columns = list(dict.fromkeys(name for row in rows for name in row))
        return {"columns": columns, "data": [[row.get(name) for name in columns] for row in rows]}

    async def _send_rows(self, rows: list[Any]) -> Reply:
        """MLflow refuses all but `inputs` for a model with type hints, and does not call it."""
        if not self._wants_inputs:
            reply = await self._send(self._format, self._framed(rows))
            if reply.status != 400 or "with 'inputs' key" not in reply.field("message"):
                return reply
            self._wants_inputs = True
        return await self._send("inputs", rows)

    async def _send(self, form: Format, data: Any) -> Reply:
        return await self._post({form: data} | ({"params": self._params} if self._params else {}))


def _predictions_in(reply: Reply, contracts: Contracts) -> Any:
    match reply.json(decimals.loads if contracts.result.has_decimals else json.loads):
        case {"predictions": predictions} | {"outputs": predictions}:  # a model; a function
            return predictions
    raise reply.unexpected("neither predictions nor outputs")


class _Chat(_Endpoint):
    def __init__(self, endpoint: str, token_env: str | None, params: Params, most: int) -> None:
        super().__init__(endpoint, token_env, params)
        self._limit = OutputLimit(most)
        name, variant = str(self._params.get("model") or self._name), variant_of(self._params)
        if self._url is None:
            self._model = ModelName(name, "databricks", variant=variant)
        else:
            self._model = ModelName(name, url=str(self._url), variant=variant)

    async def __call__(self, request: Any, contracts: Contracts) -> str:
        messages = [{"role": "user", "content": request}] if isinstance(request, str) else request
        body: dict[str, Any] = {"messages": messages}
        schema = contracts.result.spec.schema
        if schema == {"type": "string"}:
            return json.dumps(await self._text(body | self._params))
        wanted = ReplyFormat(schema)
        named = {"name": "result", "schema": wanted.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
        return wanted.value_in(await self._text(body | self._params))

    async def _text(self, body: dict[str, Any]) -> str:
        reply, meter = await self._post_within_budget(body)
        match reply.json():
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                reason = "refusal" if message.get("refusal") else choice.get("finish_reason")
            case _:
                raise reply.unexpected("no message")
        if verdict := replies.of_finish(reason):
            if verdict.is_final:
                raise verdict.error(f"{self.who} refused the request: {verdict.cause}.")
            cut = f"a reply cut off at {meter.room:,} tokens"
            if meter.has_cut_the_reply():
                raise BudgetError(f"{self.who} answered with {cut}, all that the budget had left.")
            raise verdict.error(str(reply.unexpected(cut)))
        match message.get("content"):
            case str(text):
                return text
            case [*parts]:  # with its reasoning
                return "".join(part["text"] for part in parts if part.get("type") == "text")
        raise reply.unexpected("no message")

    async def _post_within_budget(self, body: dict[str, Any]) -> tuple[Reply, Meter]:
        budget = token_budget()
        if budget is None:
            raise Fatal("A chat stage works only inside a Runtime or a Sandbox.")
        prompt = prompt_bound(body.values(), tools="tools" in body)
        meter = Meter(budget, self._model, prompt, self._limit)
        choice = LimitFields(self._model.url or "", self._model.name, (OLD,))
        async with meter.reservation:
            try:
                reply = await self._post(body | dict.fromkeys(choice.fields, meter.room))
                if choice.change_after(reply.status, reply.body):
                    reply = await self._post(body | dict.fromkeys(choice.fields, meter.room))
            except (ProviderError, Fatal) as error:
                is_unsent = isinstance(error, UnreachableError | Fatal)
                meter.failed(replies.UNREACHABLE if is_unsent else replies.BROKEN)
                raise
            if 200 <= reply.status < 300:
                choice.taken()
                _charge(meter, reply.json())
            else:
                meter.failed(reply.verdict)
        return reply, meter


def _charge(meter: Meter, reply: Any) -> None:
    usage = reply.get("usage") if isinstance(reply, dict) else None
    if not (isinstance(usage, dict) and isinstance(total := usage.get("total_tokens"), int)):
        return
    if not (isinstance(read := usage.get("prompt_tokens"), int) and read):
        meter.replied_in_all(total)
        return
    details = {}
    for name, (group, key) in _DETAILS:
        holder = usage.get(group) if group else usage
        if isinstance(holder, dict) and isinstance(holder.get(key), int) and holder[key]:
            details[name] = holder[key]
    model = reply["model"] if isinstance(reply.get("model"), str) else None
    meter.replied(Counts(read, total - read, details, variant_of(reply), model))
