"""Which field of a chat request carries its output limit, over OpenAI's protocol.

Servers disagree. OpenAI's reasoning models refuse `max_tokens`, alone or beside the other field.
Ollama and DeepSeek ignore `max_completion_tokens`, and Databricks and Mistral may refuse it.
"""

import re
from urllib.parse import urlsplit

OLD, NEW = "max_tokens", "max_completion_tokens"
Fields = tuple[str, ...]

_OPENAIS_MODEL = re.compile(r"(gpt-\d|o\d|chatgpt-)")
_OPENAIS_HOST = re.compile(r"(^|\.)(openai\.com|openai\.azure\.com)$")
_ONLY_NEW = re.compile(rf"use \W*{NEW}|at the same time", re.IGNORECASE)
_TAKEN: dict[tuple[str, str], Fields] = {}  # by URL and model, once a first choice was refused


class LimitFields:
    """The choice for one request. `usual` is for a server of which nothing is known."""

    def __init__(self, url: str, model: str, usual: Fields) -> None:
        is_openai = _OPENAIS_MODEL.match(model) or _OPENAIS_HOST.search(
            urlsplit(url).hostname or ""
        )
        self._key, self._has_changed = (url, model), False
        self.fields = _TAKEN.get(self._key) or ((NEW,) if is_openai else usual)

    def change_after(self, status: int, body: object) -> bool:
        """Whether the server has refused the choice, so that the request is worth sending again."""
        text = str(body)
        if self._has_changed or status not in (400, 422) or NEW not in text:
            return False
        other = (NEW,) if _ONLY_NEW.search(text) else (OLD,)
        self._has_changed, self.fields = other != self.fields, other
        return self._has_changed

    def taken(self) -> None:
        if self._has_changed:
            _TAKEN[self._key] = self.fields
