"""Wraps an agent's model: each request is reserved, gets an output limit, and is sent once.

pydantic-ai's own `UsageLimits` are checked after the tokens are spent, so they enforce no cap.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio
from pydantic_ai import ModelRetry, RetryModelRequest, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.exceptions import (
    ModelAPIError,
    ModelConnectionError,
    ModelHTTPError,
    ModelRequestRejectedError,
)
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import Model, ModelRequestContext, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from podwall.integrations import metering, replies
from podwall.integrations.limit_fields import NEW, OLD, LimitFields
from podwall.integrations.models import bounds, views
from podwall.integrations.models.faults import BreakerOpen, is_outage, verdict_of
from podwall.integrations.models.pieces import Pieces
from podwall.integrations.models.reserver import Reserver
from podwall.work.calls.breakers import BreakerCall
from podwall.work.calls.faults import Fault
from podwall.work.prices import Counts

T = TypeVar("T")
Send = Callable[[Model, ModelSettings], Awaitable[T]]

_TAKES_NEW = "openai_chat_supports_max_completion_tokens"
_CANCEL_SECONDS = 5.0


@dataclass
class Metering(AbstractCapability[Any]):
    """Adds the wrapper to one run of an agent. It relies on that run's requests being serial.

    An agent loop does not attach it, but calls its two hooks from a capability of its own.
    """

    by_endpoint: bool = True
    pieces: Pieces | None = None
    # Of the latest request. An agent loop seals both with a reply that was cut off.
    own_limit: int | None = None  # the user's output limit, unless the budget lowered it
    cut_at: int | None = None  # our output limit, if it cut the reply off
    highest_cut: int = 0  # so that later requests do not pay to find that out again
    reserver: Reserver = field(init=False)

    def __post_init__(self) -> None:
        self.reserver = Reserver(self.by_endpoint, lambda: (self.cut_at or 0, self.highest_cut))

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
        if response.finish_reason != "length" or (is_text and as_asked):
            if self.pieces:
                self.pieces.keep_reply()
            return response
        if self.pieces:
            self.pieces.withdraw_reply()
        if self.cut_at is None:
            raise ModelRetry("The reply was cut off at the token limit. Give a shorter one.")
        self.highest_cut = max(self.highest_cut, self.cut_at)
        raise RetryModelRequest


@dataclass
class _Request:
    model: Model
    settings: ModelSettings
    limit_fields: LimitFields | None = None  # where the server's taste is not known
    response: ModelResponse | None = None

    async def send(self, send: Send[T]) -> T:
        choice = self.limit_fields
        if choice is None:
            return await send(self.model, self.settings)
        while True:
            settings = self.settings.copy()
            if len(choice.fields) > 1:
                settings["extra_body"] = bounds.extra_body(settings) | {OLD: settings["max_tokens"]}
            model = views.with_profile(self.model, **{_TAKES_NEW: NEW in choice.fields})
            try:
                result = await send(model, settings)
            except ModelHTTPError as error:
                if not choice.change_after(error.status_code, error.body):
                    raise
            else:
                choice.taken()
                return result


class _Metered(WrapperModel):
    def __init__(self, wrapped: Model, run: Metering) -> None:
        super().__init__(wrapped)
        self._run = run
        # A FallbackModel sends several requests as one, so its models are metered in its place.
        self._chain = views.with_each_fallback(wrapped, lambda link: _Metered(link, run))

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        parameters = model_request_parameters
        if self._chain is not None:
            return await self._chain.request(messages, model_settings, parameters)

        async def send(model: Model, settings: ModelSettings) -> ModelResponse:
            response = await model.request(messages, settings, parameters)
            try:  # polled here, so that the job is one request under one reservation
                while _is_background_job(response):
                    await asyncio.sleep(model.continuation_delay(response) or 0)
                    response = await model.request([*messages, response], settings, parameters)
            except BaseException as error:
                with suppress(Exception), anyio.move_on_after(_CANCEL_SECONDS, shield=True):
                    await model.cancel_suspended_response(response)
                if isinstance(error, ModelAPIError):
                    error.in_stream = True  # the job has begun, and so is not free
                raise
            return response

        async with self._metered(messages, model_settings, parameters) as request:
            request.response = await request.send(send)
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

        def send(model: Model, settings: ModelSettings) -> Awaitable[StreamedResponse]:
            opening = model.request_stream(messages, settings, parameters, run_context)
            return stack.enter_async_context(opening)

        async with self._metered(messages, model_settings, parameters) as request:
            async with AsyncExitStack() as stack:
                yield (stream := await request.send(send))
            request.response = stream.get()
            if request.response.state == "incomplete":  # the agent would take it for a whole one
                message = "The stream ended before the reply did."
                raise ModelConnectionError(self.model_name, message, phase="read")

    @asynccontextmanager
    async def _metered(
        self,
        messages: list[ModelMessage],
        settings: ModelSettings | None,
        parameters: ModelRequestParameters,
    ) -> AsyncGenerator[_Request]:
        model, run, budget = self.wrapped, self._run, metering.token_budget()
        if _speaks_chat_completions(model):
            # Some endpoints count reasoning only in `total_tokens`, which pydantic-ai drops.
            model = views.with_profile(model, openai_chat_completion_tokens_omit_reasoning=True)
        request = _Request(model, {**(settings or {}), "max_retries": 0})
        terms = run.reserver.terms_of(budget, self.wrapped, settings, parameters)
        limit = terms.limit
        run.own_limit = limit.own
        # A stream that takes up a job again was charged in full when it broke off.
        if budget is None or any(map(_is_background_job, messages[-1:])):
            run.cut_at = None
            yield request
        else:
            _, meter, breaker_call = run.reserver.guards(budget, terms, messages)
            async with self._reserved(meter, breaker_call):
                if budget.is_capped:
                    self._limit(request, terms.settings, meter.room)
                    run.own_limit = limit.own if meter.room == limit.own else None
                yield request
                assert request.response is not None
                meter.replied(_counts_of(request.response))
            is_ours = request.response.finish_reason == "length" and meter.has_cut_the_reply()
            run.cut_at = meter.room if is_ours else None
        verdict = replies.of_finish(request.response and request.response.finish_reason)
        if verdict and verdict.is_final:  # pydantic-ai would take what came before for an answer
            raise ModelRequestRejectedError(self.model_name, f"{verdict.cause}.")

    @asynccontextmanager
    async def _reserved(
        self, meter: metering.Meter, breaker_call: BreakerCall | None
    ) -> AsyncGenerator[None]:
        sent = False
        async with meter.reservation:
            try:
                async with metering.through_breaker(breaker_call, is_outage):
                    sent = True
                    yield
            except BaseException as error:
                meter.failed(verdict_of(error) if sent else replies.UNREACHABLE)
                if not sent and isinstance(error, Fault):
                    raise BreakerOpen(self.model_name, error.message) from None
                if self._run.cut_at and isinstance(error, ModelRequestRejectedError):
                    error.add_note(meter.why_raised())
                raise

    def _limit(self, request: _Request, in_effect: Any, room: int) -> None:
        request.settings |= bounds.limited(in_effect, room)
        # The plain OpenAI provider is also how people reach any other server of that protocol.
        is_plain = self.system == "openai" and _TAKES_NEW not in self.profile
        if is_plain and _speaks_chat_completions(self) and not bounds.has_raw_limit(in_effect):
            request.limit_fields = LimitFields(self.base_url or "", self.model_name, (NEW, OLD))


def _speaks_chat_completions(model: Model) -> bool:
    """By name, since the module takes long to import and needs OpenAI's client."""
    return any(kind.__name__ == "OpenAIChatModel" for kind in type(views.innermost(model)).__mro__)


def _is_background_job(message: ModelMessage) -> bool:
    if not isinstance(message, ModelResponse) or message.state != "suspended":
        return False
    return bool((message.provider_details or {}).get("background"))


def _counts_of(response: ModelResponse) -> Counts | None:
    """None without a final count. A count of 0 is treated as missing."""
    usage, details = response.usage, response.provider_details or {}
    if response.state not in ("complete", "suspended") or _is_background_job(response):
        return None
    if usage.unmeasured_requests or (response.parts and usage.output_tokens < 1):
        return None
    parts = {name: n for name, n in vars(usage).items() if isinstance(n, int | float) and n}
    served = {name: value for name, value in details.items() if isinstance(value, str)}
    totals = usage.input_tokens, usage.output_tokens
    return Counts(*totals, parts, served, response.model_name, usage.cost)
