"""The most tokens that a pydantic-ai request can use: its prompt, and its output limit."""

from collections.abc import Iterator, Mapping, Sequence
from operator import is_
from typing import Any

from pydantic_ai.messages import ModelMessage, ModelRequest, is_multi_modal_content
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.profiles.anthropic import ANTHROPIC_THINKING_BUDGET_MAP
from pydantic_ai.settings import ModelSettings

from podwall.integrations.metering import PER_FILE, OutputLimit, piece_bound, prompt_bound

_RAW_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")  # in `extra_body`
_THINKING_BUDGETS = ("budget_tokens", "thinking_budget")
_CONTENT = ("content", "args", "tool_name", "tool_call_id", "signature")  # of a message's part


class PromptBound:
    """For the requests of one run of an agent, each of which has all earlier parts."""

    def __init__(self) -> None:
        # Of the latest request. A history processor may replace a part, or only its content.
        self._messages: list[object] = []
        self._parts: list[object] = []
        self._contents: list[object] = []
        self._bounds: list[int] = []

    def of(self, messages: list[ModelMessage], parameters: ModelRequestParameters) -> int:
        parts: list[object] = [part for message in messages for part in message.parts]
        contents = list(map(_content_of, parts))
        if _begins_with(parts, self._parts) and _begins_with(contents, self._contents):
            bounds = [*self._bounds, *map(_part_bound, parts[len(self._parts) :])]
        else:
            earlier = zip(self._parts, self._contents, self._bounds, strict=True)
            known = {(id(part), id(content)): bound for part, content, bound in earlier}
            bounds = [
                known.get((id(part), id(content))) or _part_bound(part)
                for part, content in zip(parts, contents, strict=True)
            ]
        self._messages = list(messages)
        self._parts, self._contents, self._bounds = parts, contents, bounds
        return sum(bounds) + _rest_bound(messages, parameters)

    def roughly(self, messages: list[ModelMessage], parameters: ModelRequestParameters) -> int:
        """Quicker on a long history, since it misses a change inside a message that it has seen."""
        if not _begins_with(messages, self._messages):
            return self.of(messages, parameters)
        for message in messages[len(self._messages) :]:
            self._messages.append(message)
            self._parts += message.parts
            self._contents += map(_content_of, message.parts)
            self._bounds += map(_part_bound, message.parts)
        return sum(self._bounds) + _rest_bound(messages, parameters)


def _content_of(part: object) -> object:
    return getattr(part, "content", None)


def _begins_with(objects: Sequence[object], first: Sequence[object]) -> bool:
    return len(first) <= len(objects) and all(map(is_, objects, first))


def _part_bound(part: object) -> int:
    values = [value for name in _CONTENT if (value := getattr(part, name, None)) is not None]
    items = [i for value in values for i in (value if isinstance(value, list) else [value])]
    texts = [item for item in items if not is_multi_modal_content(item)]
    return piece_bound(texts) + PER_FILE * (len(items) - len(texts))


def _rest_bound(messages: list[ModelMessage], parameters: ModelRequestParameters) -> int:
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


def output_limit(
    model: Model, settings: Mapping[str, Any], parameters: ModelRequestParameters
) -> OutputLimit:
    """`settings` and `parameters` are as the model has prepared them."""
    profile: Mapping[str, Any] = model.profile
    limits = [*map(extra_body(settings).get, _RAW_LIMITS), settings.get("max_tokens")]
    own = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    known = None
    if model.system == "anthropic":  # a gateway to the same model may allow less
        # Older models refuse a limit that, with the prompt, passes their context window.
        is_strict = profile.get("anthropic_rejects_max_tokens_beyond_context_window")
        known = None if is_strict else profile.get("anthropic_max_output_tokens")
    needs = max(_thinking_budgets(settings), default=0)
    effort: Any = settings.get("openai_reasoning_effort") or parameters.thinking
    likely = needs or ANTHROPIC_THINKING_BUDGET_MAP.get(effort, 0)
    if model.system == "anthropic" and not profile.get("anthropic_supports_adaptive_thinking"):
        needs = likely  # pydantic-ai sends the effort as this budget, or else lowers it unasked
    return OutputLimit(own, known, needs, likely)


def _thinking_budgets(settings: Mapping[str, Any]) -> Iterator[int]:
    for key, value in settings.items():
        if key in _THINKING_BUDGETS and isinstance(value, int):
            yield max(value, 0)  # Gemini's -1 leaves it to the model
        elif isinstance(value, Mapping):
            yield from _thinking_budgets(value)


def limited(settings: Mapping[str, Any], limit: int) -> ModelSettings:
    """The settings that put this limit in the place of any other."""
    changes = ModelSettings(max_tokens=limit)
    if body := extra_body(settings):
        changes["extra_body"] = body | {key: limit for key in _RAW_LIMITS if key in body}
    return changes


def has_raw_limit(settings: Mapping[str, Any]) -> bool:
    return any(key in extra_body(settings) for key in _RAW_LIMITS)


def extra_body(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The raw fields that the client merges into its request."""
    body = settings.get("extra_body")
    return body if isinstance(body, dict) else {}
