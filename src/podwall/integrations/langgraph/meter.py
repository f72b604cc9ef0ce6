"""Callbacks that reserve each LangChain model call before it is sent, and settle it after.

A callback can refuse a request but not change it, so under a cap the whole of a model's output
limit is reserved: the user's, or else the one that LangChain knows.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module
from itertools import zip_longest
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ModelError, ModelRateLimitError
from langchain_core.messages import BaseMessage, HumanMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from podwall.base.errors import CutShort
from podwall.integrations import replies
from podwall.integrations.metering import Meter, OutputLimit, prompt_bound, variant_of
from podwall.integrations.replies import Verdict
from podwall.integrations.throttling import asked_delay, retry_after_in
from podwall.work.budgets import TokenBudget
from podwall.work.prices import Counts, ModelName

_LIMITS = ("ls_max_tokens", "max_tokens", "max_completion_tokens", "max_output_tokens")
_FILES = ("image", "audio", "video", "file")
_URLS = ("openai_api_base", "anthropic_api_url", "base_url")
_VERDICT = "podwall_verdict"  # on an exception that a model has raised
# By how the name ends, since OpenAI's integration puts the service tier in front.
_INPUT_DETAILS = {
    "cache_read": ["cache_read_tokens"],
    "cache_creation": ["cache_write_tokens"],
    "ephemeral_5m_input_tokens": ["cache_write_tokens"],
    "ephemeral_1h_input_tokens": ["cache_write_tokens", "cache_write_1h_tokens"],
    "audio": ["input_audio_tokens"],
}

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
    """Turn a model's error into one that says whether and when to retry."""
    verdict = _verdict_of(error) if isinstance(error, ModelError) else vars(error).get(_VERDICT)
    return verdict.describing(error) if verdict else error


def _verdict_of(error: BaseException) -> Verdict | None:
    """The client's own exception has the status. LangChain's is a subclass of it, or follows it."""
    causes = [error]
    while (cause := causes[-1].__cause__) is not None and cause not in causes:
        causes.append(cause)
    for one in causes:
        status = getattr(one, "status_code", None) or getattr(one, "code", None)
        if isinstance(status, int) and 300 <= status < 600:
            headers = getattr(getattr(one, "response", None), "headers", None) or {}
            body = getattr(one, "body", None) or getattr(one, "details", one)
            return replies.of_status(status, body, retry_after_in(headers))
        # By name, since each client brings its own copy of httpx.
        if type(one).__name__ in ("ConnectError", "ConnectTimeout", "PoolTimeout"):
            return replies.UNREACHABLE
    if isinstance(error, ModelRateLimitError):  # without a status, it came inside a stream
        return replies.THROTTLED._replace(is_free=False, delay=asked_delay(None, error))
    if isinstance(error, ModelError):
        return replies.BROKEN if error.is_retryable else replies.REFUSED
    return None


class _Calls:
    """The model calls of one run of a graph, by LangChain's run id. Both handlers share it."""

    def __init__(self, token_budget: TokenBudget) -> None:
        self._token_budget = token_budget
        self._started: set[UUID] = set()
        self.meters: dict[UUID, Meter] = {}
        self.refused: dict[UUID, Exception] = {}

    def begin(
        self, serialized: Any, messages: list[BaseMessage], run_id: UUID, **details: Any
    ) -> Meter | None:
        if run_id in self._started:
            return None
        self._started.add(run_id)
        settings = {**(details.get("metadata") or {}), **(details.get("invocation_params") or {})}
        name, provider = str(settings.get("ls_model_name", "model")), settings.get("ls_provider")
        given = (settings, settings.get("extra_body") or {})
        limits = [n for one in given for n in map(one.get, _LIMITS) if isinstance(n, int) and n > 0]
        own, replies_wanted = max(limits, default=0), settings.get("n") or 1
        known = 0 if own else _known_limit(provider, name)
        if not (own or known) and self._token_budget.is_capped:
            raise CutShort(
                f"The model '{settings.get('ls_model_name', 'of this graph')}' has no output "
                "limit, so its call could pass the budget. Give it max_tokens=."
            )
        made_with = (serialized or {}).get("kwargs") or {}
        url = next((url for url in map(made_with.get, _URLS) if isinstance(url, str)), None)
        model = ModelName(name, provider, url, variant_of(settings))
        limit = OutputLimit(
            own * replies_wanted or None, known * replies_wanted or None, is_fixed=True
        )
        prompt = _bound(messages, settings, details.get("options") or {})
        return Meter(self._token_budget, model, prompt, limit)

    def replied(self, run_id: UUID, response: LLMResult) -> Meter | None:
        if meter := self.meters.pop(run_id, None):
            meter.replied(_counts_of(response))
            # A reply that ended at its limit stands, since that limit is never one of ours.
            for verdict in filter(None, map(replies.of_finish, _finish_reasons(response))):
                if verdict.is_final:
                    self.refused[run_id] = verdict.describing(f"{verdict.cause}.")
        return meter

    def failed(self, run_id: UUID, error: BaseException) -> Meter | None:
        if meter := self.meters.pop(run_id, None):
            vars(error)[_VERDICT] = verdict = _verdict_of(error)
            meter.failed(verdict)
        return meter


def _known_limit(provider: object, model: str) -> int:
    """From the table that is behind each model's `profile`. A callback is not given the model."""
    with suppress(ImportError, AttributeError, KeyError):
        table = import_module(f"langchain_{provider}.data._profiles")._PROFILES
        return int(table[model]["max_output_tokens"])
    return 0


class _Handler(BaseCallbackHandler):
    raise_error = True
    ignore_chain = ignore_agent = ignore_retriever = ignore_custom_event = True

    def __init__(self, calls: _Calls) -> None:
        self._calls = calls


class _SyncHandler(_Handler):
    def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **details: Any
    ) -> None:
        self._raise_refusal(run_id)
        if meter := self._calls.begin(serialized, messages[0], run_id, **details):
            meter.reservation.__enter__()
            self._calls.meters[run_id] = meter

    def on_llm_start(self, serialized: Any, prompts: list[str], **details: Any) -> None:
        self.on_chat_model_start(serialized, [[HumanMessage(prompts[0])]], **details)

    def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if meter := self._calls.replied(run_id, response):
            meter.reservation.__exit__()
        self._raise_refusal(run_id)

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if meter := self._calls.failed(run_id, error):
            meter.reservation.__exit__()

    def _raise_refusal(self, run_id: UUID) -> None:
        if refusal := self._calls.refused.pop(run_id, None):
            raise refusal


class _AsyncHandler(_Handler):
    """It leaves its refusals to the other handler, whose coroutine LangChain has made already."""

    run_inline = True

    async def on_chat_model_start(
        self, serialized: Any, messages: list[list[BaseMessage]], *, run_id: UUID, **details: Any
    ) -> None:
        try:
            await self._reserve(serialized, messages[0], run_id, **details)
        except Exception as refusal:
            self._calls.refused[run_id] = refusal

    async def on_llm_start(self, serialized: Any, prompts: list[str], **details: Any) -> None:
        # Here LangChain calls only inline handlers, so this one must raise the refusal itself.
        await self._reserve(serialized, [HumanMessage(prompts[0])], **details)

    async def on_llm_end(self, response: LLMResult, *, run_id: UUID, **_: Any) -> None:
        if meter := self._calls.replied(run_id, response):
            await meter.reservation.__aexit__()

    async def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if meter := self._calls.failed(run_id, error):
            await meter.reservation.__aexit__()

    async def _reserve(
        self, serialized: Any, messages: list[BaseMessage], run_id: UUID, **details: Any
    ) -> None:
        if meter := self._calls.begin(serialized, messages, run_id, **details):
            await meter.reservation.__aenter__()
            self._calls.meters[run_id] = meter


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


def _counts_of(response: LLMResult) -> Counts | None:
    """Every choice carries the whole call's count."""
    first = next((choice for choices in response.generations for choice in choices), None)
    message: Any = getattr(first, "message", None)
    usage = getattr(message, "usage_metadata", None)
    if not usage or usage["output_tokens"] <= 0:
        return None
    details: Counter[str] = Counter()
    for key, tokens in (usage.get("input_token_details") or {}).items():
        for ending, names in _INPUT_DETAILS.items():
            if key.endswith(ending) and tokens:
                details.update(dict.fromkeys(names, tokens))
    for key, tokens in (usage.get("output_token_details") or {}).items():
        if key.endswith(("reasoning", "audio")) and tokens:
            details[f"output_{key.rpartition('_')[2]}_tokens"] = tokens
    read = int(usage["input_tokens"])  # some providers count their reasoning only in the total
    written = int(max(usage["output_tokens"], usage["total_tokens"] - read))
    said = message.response_metadata
    return Counts(read, written, details, variant_of(said), said.get("model_name"))


def _finish_reasons(response: LLMResult) -> Iterator[object]:
    for choice in (choice for choices in response.generations for choice in choices):
        message = getattr(choice, "message", None)
        said = {**(choice.generation_info or {}), **getattr(message, "response_metadata", {})}
        yield from map(said.get, ("finish_reason", "stop_reason", "stopReason"))
        yield (said.get("incomplete_details") or {}).get("reason")
        blocks = getattr(message, "content_blocks", ())
        yield from (block["type"] for block in blocks if block["type"] == "refusal")
        if getattr(message, "additional_kwargs", {}).get("refusal"):
            yield "refusal"
