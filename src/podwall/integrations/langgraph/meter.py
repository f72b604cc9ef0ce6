"""Callbacks that reserve each LangChain model call before it is sent, and settle it after.

A callback can refuse a request but not change it, so a model must bring its own output limit.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelError
from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from podwall.base.errors import CutShort
from podwall.integrations import throttling
from podwall.integrations.metering import DEFAULT_OUTPUT, is_free, prompt_bound, record_usage
from podwall.work.budgets import Reservation, TokenBudget

_LIMITS = ("ls_max_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens")
_FILES = ("image", "audio", "video", "file")

# A call's own callbacks replace those of its graph, but not those of a hook.
_HOOKS = [
    ContextVar[BaseCallbackHandler | None](f"podwall_{way}_meter", default=None)
    for way in ("async", "sync")
]
for _hook in _HOOKS:
    register_configure_hook(_hook, inheritable=True)


@contextmanager
def metered(token_budget: TokenBudget | None) -> Iterator[list[BaseCallbackHandler]]:
    """Yield a graph's two callbacks. Both get every model call, and the first to get it acts.

    For an async call LangChain runs the inline handler first, and for a sync call it runs the
    coroutine last. So an async call awaits its tokens, which keeps the event loop free, and a sync
    call blocks for them. That matters, since LangChain swallows a coroutine's error in a sync call.
    """
    handlers: list[BaseCallbackHandler] = []
    if token_budget:
        calls = _Calls(token_budget)
        handlers = [_AsyncHandler(calls), _SyncHandler(calls)]
    with ExitStack() as stack:
        for hook, handler in zip_longest(_HOOKS, handlers):
            stack.callback(hook.reset, hook.set(handler))
        yield handlers


def translate(error: Exception) -> Exception:
    """Turn a LangChain error into one that says whether and when to retry."""
    if not isinstance(error, ModelError):
        return error
    if not error.is_retryable:
        return CutShort(f"The provider refused the request: {error}")
    headers = getattr(getattr(error, "response", None), "headers", {})
    delay = throttling.asked_delay(headers.get("retry-after"), getattr(error, "body", error))
    return error if delay is None else throttling.Throttled(delay, str(error))


class _Calls:
    """The model calls of one run of a graph, by LangChain's run id. Both handlers share it."""

    def __init__(self, token_budget: TokenBudget) -> None:
        self._token_budget = token_budget
        self._started: dict[UUID, tuple[str, str | None]] = {}  # each call's model and provider
        self.reservations: dict[UUID, Reservation] = {}
        self.refused: dict[UUID, Exception] = {}

    def begin(
        self, messages: list[BaseMessage], run_id: UUID, **details: Any
    ) -> Reservation | None:
        if run_id in self._started:
            return None
        settings = {**(details.get("metadata") or {}), **(details.get("invocation_params") or {})}
        self._started[run_id] = (
            str(settings.get("ls_model_name", "model")),
            settings.get("ls_provider"),
        )
        limits = [n for name in _LIMITS if isinstance(n := settings.get(name), int) and n > 0]
        if not limits and self._token_budget.is_capped:
            raise CutShort(
                f"The model '{settings.get('ls_model_name', 'of this graph')}' has no output "
                "limit, so its call could pass the budget. Give it max_tokens=."
            )
        output = max(limits, default=DEFAULT_OUTPUT) * (settings.get("n") or 1)
        return self._token_budget.reserve(
            _bound(messages, settings, details.get("options") or {}) + output
        )

    def end(self, run_id: UUID, tokens: tuple[int, int] | None) -> Reservation | None:
        reservation = self.reservations.pop(run_id, None)
        if reservation and tokens is not None:
            reservation.used(sum(tokens))
            if any(tokens):
                record_usage(reservation, *self._started[run_id], *tokens)
        return reservation


class _Handler(BaseCallbackHandler):
    raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, calls: _Calls) -> None:
        self._calls = calls


class _SyncHandler(_Handler):
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **details: Any
    ) -> None:
        if refusal := self._calls.refused.pop(run_id, None):
            raise refusal
        if reservation := self._calls.begin(messages[0], run_id, **details):
            self._calls.reservations[run_id] = reservation.__enter__()

    def on_llm_start(self, serialized: Any, prompts: list[str], **details: Any) -> None:
        self.on_chat_model_start(serialized, [[HumanMessage(prompts[0])]], **details)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if reservation := self._calls.end(run_id, _tokens_of(response)):
            reservation.__exit__()

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if reservation := self._calls.end(run_id, _cost_of(error)):
            reservation.__exit__()


class _AsyncHandler(_Handler):
    run_inline = True

    async def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **details: Any
    ) -> None:
        try:
            await self._reserve(messages[0], run_id, **details)
        except Exception as refusal:
            # The other handler raises it, since LangChain has made that one's coroutine already.
            self._calls.refused[run_id] = refusal

    async def on_llm_start(self, serialized: Any, prompts: list[str], **details: Any) -> None:
        # Here LangChain calls only inline handlers, so this one must raise the refusal itself.
        await self._reserve([HumanMessage(prompts[0])], **details)

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if reservation := self._calls.end(run_id, _tokens_of(response)):
            await reservation.__aexit__()

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if reservation := self._calls.end(run_id, _cost_of(error)):
            await reservation.__aexit__()

    async def _reserve(self, messages: list[BaseMessage], run_id: UUID, **details: Any) -> None:
        if reservation := self._calls.begin(messages, run_id, **details):
            self._calls.reservations[run_id] = await reservation.__aenter__()


def _bound(
    messages: list[BaseMessage], settings: Mapping[str, Any], options: Mapping[str, Any]
) -> int:
    pieces: list[object] = []
    files = 0
    for message in messages:
        blocks = message.content_blocks
        texts = [block for block in blocks if block["type"] not in _FILES]
        files += len(blocks) - len(texts)
        pieces.append([texts, message.name, getattr(message, "tool_call_id", None)])
    tools = settings.get("tools") or []
    schemas = [settings.get("response_format"), options.get("ls_structured_output_format")]
    return prompt_bound([*pieces, *tools, *filter(None, schemas)], tools=bool(tools), files=files)


def _tokens_of(response: LLMResult) -> tuple[int, int] | None:
    """Input and output tokens, if reported. Every choice carries the whole call's count."""
    first = next((choice for choices in response.generations for choice in choices), None)
    usage = getattr(getattr(first, "message", None), "usage_metadata", None)
    if not usage or usage["input_tokens"] <= 0 or usage["output_tokens"] <= 0:
        return None
    read = int(usage["input_tokens"])  # Some providers count their reasoning only in the total.
    return read, int(max(usage["output_tokens"], usage["total_tokens"] - read))


def _cost_of(error: BaseException) -> tuple[int, int] | None:
    status = getattr(error, "status_code", None)
    return (0, 0) if isinstance(status, int) and is_free(status) else None
