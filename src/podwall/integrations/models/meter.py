"""Wraps an agent's model: each request reserves tokens, gets an output limit, and is sent once.

pydantic-ai's own `UsageLimits` are checked after the tokens are spent, so they enforce no cap.
"""

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from copy import copy
from dataclasses import dataclass, field
from typing import Any, cast

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, is_multi_modal_content
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from podwall.integrations.metering import (
    DEFAULT_OUTPUT,
    PER_FILE,
    breaker_of,
    call_of,
    piece_bound,
    prompt_bound,
    record_usage,
    through_breaker,
    token_budget,
)
from podwall.integrations.models.faults import BreakerOpen, cost_nothing, is_outage
from podwall.work.calls.faults import Fault

_LEAST_OUTPUT = 16  # providers refuse or ignore a smaller limit
_RAW_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")  # in `extra_body`
_CONTENT = ("content", "args", "tool_name", "tool_call_id", "signature")  # of a message's part
_COUNT_THE_TOTAL = "openai_chat_completion_tokens_omit_reasoning"


@dataclass
class Metering(AbstractCapability[Any]):
    """Adds the wrapper to one run of an agent. It relies on that run's requests being serial."""

    by_endpoint: bool = True
    own_limit: int | None = None  # the user's output limit, unless the budget lowered it
    # By each part's id: the part, its content and its bound. Every request has all earlier parts.
    bounds: dict[int, tuple[object, object, int]] = field(default_factory=dict)

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return _Metered(model, self)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: ModelRequestContext, response: ModelResponse
    ) -> ModelResponse:
        """A reply that was cut off is no result, unless it is text under the user's own limit."""
        is_text = request_context.model_request_parameters.output_mode == "text"
        limit = self.own_limit
        as_asked = limit is not None and not 0 < response.usage.output_tokens < limit
        if response.finish_reason == "length" and not (is_text and as_asked):
            raise ModelRetry("The reply was cut off at the token limit. Give a shorter one.")
        return response


@dataclass
class _Request:
    settings: ModelSettings
    response: ModelResponse | None = None


class _Metered(WrapperModel):
    def __init__(self, wrapped: Model, metering: Metering) -> None:
        super().__init__(wrapped)
        self._chain = _metered_chain(wrapped, metering)
        self._metering = metering
        if self._chain is None:
            # Some endpoints count reasoning only in `total_tokens`, which pydantic-ai drops.
            # This setting adds any such excess to the output tokens.
            cast(dict[str, Any], wrapped.profile)[_COUNT_THE_TOTAL] = True

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        parameters = model_request_parameters
        if self._chain is not None:
            return await self._chain.request(messages, model_settings, parameters)
        async with self._reserved(messages, model_settings, parameters) as request:
            request.response = await self.wrapped.request(messages, request.settings, parameters)
            return request.response

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        parameters = model_request_parameters
        if self._chain is not None:
            opening = self._chain.request_stream(messages, model_settings, parameters, run_context)
            async with opening as stream:
                yield stream
            return
        async with self._reserved(messages, model_settings, parameters) as request:
            settings = request.settings
            opening = self.wrapped.request_stream(messages, settings, parameters, run_context)
            async with opening as stream:
                yield stream
            request.response = stream.get()
            if request.response.state == "incomplete":  # the agent would take it for a whole one
                message = "The stream ended before the reply did."
                raise ModelConnectionError(
                    model_name=self.model_name, message=message, phase="read"
                )

    @asynccontextmanager
    async def _reserved(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> AsyncGenerator[_Request]:
        request, budget = _Request({**(settings or {}), "max_retries": 0}), token_budget()
        limit = self._metering.own_limit = _limit_of(self.wrapped, settings)
        if budget is None:
            yield request
            return
        prepared = self.wrapped.prepare_request(settings, parameters)[1]
        prompt = _history_bound(messages, self._metering) + _request_bound(messages, prepared)
        output = limit or DEFAULT_OUTPUT
        breaker = breaker_of(self.model_name, self.base_url) if self._metering.by_endpoint else None
        reservation = budget.reserve(prompt + output, at_least=prompt + _LEAST_OUTPUT)
        breaker_call = call_of(breaker, after=reservation)
        async with reservation:
            if budget.is_capped:
                room = reservation.tokens - prompt
                _clamp(self.wrapped, request.settings, room)
                self._metering.own_limit = limit if room == limit else None
            sent = False
            try:
                async with through_breaker(breaker_call, is_outage):
                    sent = True
                    yield request
            except BaseException as error:
                if not sent or cost_nothing(error):
                    reservation.used(0)
                if not sent and isinstance(error, Fault):
                    raise BreakerOpen(self.model_name, error.message) from None
                raise
            if request.response and (tokens := _tokens_of(request.response)) is not None:
                reservation.used(tokens)
                sent_in = request.response.usage.input_tokens
                record_usage(reservation, self.model_name, self.system, sent_in, tokens - sent_in)


def _history_bound(messages: list[ModelMessage], metering: Metering) -> int:
    """The most tokens that the provider can count for these messages."""
    earlier, bounds, total = metering.bounds, {}, 0
    for message in messages:
        for part in message.parts:
            known, content = earlier.get(id(part)), getattr(part, "content", None)
            if known is None or known[1] is not content:  # a history processor may replace it
                known = part, content, _part_bound(part)
            bounds[id(part)] = known
            total += known[2]
    metering.bounds = bounds
    return total


def _part_bound(part: object) -> int:
    values = [value for name in _CONTENT if (value := getattr(part, name, None)) is not None]
    items = [i for value in values for i in (value if isinstance(value, list) else [value])]
    texts = [item for item in items if not is_multi_modal_content(item)]
    return piece_bound(texts) + PER_FILE * (len(items) - len(texts))


def _request_bound(messages: list[ModelMessage], parameters: ModelRequestParameters) -> int:
    """The most tokens that the provider can count for the rest of the prompt."""
    pieces: list[object] = []
    if parameters.instruction_parts is not None:
        pieces += [part.content for part in parameters.instruction_parts]
    else:
        pieces += [m.instructions for m in messages[-1:] if isinstance(m, ModelRequest)]
    tools = [*parameters.function_tools, *parameters.output_tools]
    pieces += [(tool.name, tool.description, tool.parameters_json_schema) for tool in tools]
    if parameters.output_object is not None:
        pieces.append(parameters.output_object)
    return prompt_bound(pieces, tools=bool(tools))


def _limit_of(model: Model, settings: ModelSettings | None) -> int | None:
    body = _extra_body(model, settings)
    limits = [body.get(key) for key in _RAW_LIMITS]
    limits += [given.get("max_tokens") for given in (settings, model.settings) if given]
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def _clamp(model: Model, settings: ModelSettings, limit: int) -> None:
    settings["max_tokens"] = limit
    if body := _extra_body(model, settings):
        settings["extra_body"] = body | {key: limit for key in _RAW_LIMITS if key in body}


def _extra_body(model: Model, settings: ModelSettings | None) -> dict[str, Any]:
    """The raw fields that the client merges into its request, which may hold an output limit."""
    body = {**(model.settings or {}), **(settings or {})}.get("extra_body")
    return body if isinstance(body, dict) else {}


def _tokens_of(response: ModelResponse) -> int | None:
    """The tokens used, or None without a final count. A count of 0 is treated as missing."""
    if response.state not in ("complete", "suspended"):
        return None
    usage = response.usage
    least = 1 if response.parts else 0
    if usage.unmeasured_requests or usage.input_tokens <= 0 or usage.output_tokens < least:
        return None
    return usage.input_tokens + usage.output_tokens


def _metered_chain(model: Model, metering: Metering) -> Model | None:
    """A FallbackModel sends several requests as one, so its models are metered in its place."""
    if isinstance(model, FallbackModel):
        chain = copy(model)
        chain.models = [_Metered(link, metering) for link in model.models]
        return chain
    if isinstance(model, WrapperModel) and (inner := _metered_chain(model.wrapped, metering)):
        wrapper = copy(model)
        wrapper.wrapped = inner
        return wrapper
    return None
