"""A loopback provider with OpenAI's, Anthropic's and Google's protocols, and a bill of its own.

It refuses and obeys what those providers and their imitators document. It counts four bytes of a
request as a token, and knows nothing of podwall's prices.
"""

import json
import re
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.models.provider import Raw

# Dollars per million tokens: input, cached input, output.
PRICES = {
    "gpt-4o": ("2.50", "1.25", "10"),
    "gpt-5.4": ("2.50", "0.25", "15"),
    "claude-sonnet-4-5": ("3", "0.30", "15"),
    "gemini-2.5-flash": ("0.30", "0.03", "2.50"),
}
_CACHE_WRITE = Decimal("1.25")  # times the price of input, at Anthropic
_SSE = {"Content-Type": "text/event-stream"}
_FINISH = {
    "chat": {"stop": "stop", "tool": "tool_calls", "cut": "length", "refusal": "content_filter"},
    "anthropic": {
        "stop": "end_turn",
        "tool": "tool_use",
        "cut": "max_tokens",
        "refusal": "refusal",
    },
    "google": {"stop": "STOP", "tool": "STOP", "cut": "MAX_TOKENS", "refusal": "SAFETY"},
    "responses": {"cut": "max_output_tokens", "refusal": "content_filter"},
}


@dataclass(frozen=True)
class Answer:
    text: str = "Owls hunt."
    tokens: int = 5  # of the text
    reasoning: int = 0  # before it
    cached: int = 0  # of the prompt
    written: int = 0  # of the prompt, to Anthropic's cache
    prompt: int | None = None  # in place of the request's own length
    tool: str | None = None
    finish: str = "stop"
    tier: str | None = None
    polls: int = 0  # that a background job stays unfinished
    stalls: bool = False  # after the first words of a stream
    seconds: float = 0.0


@dataclass(frozen=True)
class Error:
    kind: str  # "throttled", "overloaded" or "quota"
    message: str = "Slow down."
    headers: dict = field(default_factory=dict)

    def reply(self, protocol):
        if protocol == "google":
            status, name = (503, "UNAVAILABLE") if self.kind == "overloaded" else (429, "")
            period = "PerDay" if self.kind == "quota" else "PerMinute"
            violation = {"quotaId": f"GenerateRequests{period}PerProjectPerModel-FreeTier"}
            rpc = "type.googleapis.com/google.rpc"
            details = [{"@type": f"{rpc}.QuotaFailure", "violations": [violation]}] * (
                status == 429
            )
            details += [{"@type": f"{rpc}.RetryInfo", "retryDelay": "1s"}] * (self.kind == "quota")
            error = {"code": status, "status": name or "RESOURCE_EXHAUSTED", "details": details}
            return Raw(status, {"error": error | {"message": self.message}}, self.headers)
        if protocol == "anthropic":
            status, name, message = {
                "throttled": (429, "rate_limit_error", self.message),
                "overloaded": (529, "overloaded_error", "Overloaded"),
                "quota": (400, "invalid_request_error", "Your credit balance is too low."),
            }[self.kind]
            body = {"type": "error", "error": {"type": name, "message": message}}
            return Raw(status, body, self.headers)
        status, code = {
            "throttled": (429, "rate_limit_exceeded"),
            "overloaded": (503, "server_is_overloaded"),
            "quota": (429, "insufficient_quota"),
        }[self.kind]
        error = {"message": self.message, "type": code, "param": None, "code": code}
        return Raw(status, {"error": error}, self.headers)


@dataclass
class Request:
    protocol: str
    body: dict
    model: str
    began: float
    ended: float = 0.0
    tokens: int = 0
    dollars: Decimal = Decimal(0)

    @property
    def text(self):
        return json.dumps(self.body)

    @property
    def limit(self):
        body = self.body | self.body.get("generationConfig", {})
        keys = ("max_tokens", "max_completion_tokens", "max_output_tokens", "maxOutputTokens")
        return next(filter(None, map(body.get, keys)), None)


class Cloud(ThreadingHTTPServer):
    """It gives the answers in turn, and then stays with the last. One may be a function.

    `like` is whose rules hold for chat completions: "openai", "ollama" or "databricks".
    """

    request_queue_size = 128

    def __init__(self, *answers, like="openai", now=time.time):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answers, self.like, self.now = list(answers or [Answer()]), like, now
        self.requests, self.refused, self.jobs, self.polls, self.cancelled = [], [], {}, 0, []
        self.closing, self.lock = threading.Event(), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def bill(self):
        return sum(r.tokens for r in self.requests), sum(r.dollars for r in self.requests)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def objection(self, request):
        body = request.body
        if request.protocol == "anthropic":
            if body["max_tokens"] <= body.get("thinking", {}).get("budget_tokens", 0):
                return "`max_tokens` must be greater than `thinking.budget_tokens`."
            return "max_tokens: > 64000" if body["max_tokens"] > 64_000 else None
        if request.protocol != "chat":
            return None
        schema = body.get("response_format", {}).get("json_schema", {}).get("schema")
        if self.like == "databricks":
            if "max_completion_tokens" in body:
                return 'Bad request: json: unknown field "max_completion_tokens"'
            words = r'(?<!\\)"(\$ref|anyOf|oneOf|allOf|prefixItems|pattern(?=": "))":'
            if found := re.search(words, json.dumps(schema)):
                return f"Invalid JSON schema: {found[1]} is not supported."
        if self.like != "openai":
            return None
        if {"max_tokens", "max_completion_tokens"} <= body.keys():
            both = "'max_tokens' and 'max_completion_tokens'"
            return f"Setting {both} at the same time is not supported."
        if "max_tokens" in body and request.model != "gpt-4o":
            return (
                "Unsupported parameter: 'max_tokens' is not supported with this model. "
                "Use 'max_completion_tokens' instead."
            )
        if schema and schema.get("type") != "object":
            return "Invalid schema for response_format: schema must be of type 'object'."
        return None

    def charge(self, request, answer):
        """The answer as far as the request's limit lets it go, with its prompt's tokens."""
        is_deaf = request.protocol == "chat" and self.like == "ollama"
        limit = request.body.get("max_tokens") if is_deaf else request.limit
        if limit and answer.reasoning + answer.tokens > limit:
            reasoning = min(answer.reasoning, limit)
            text = answer.text[:4] if limit > reasoning else ""
            cut = {"reasoning": reasoning, "tokens": limit - reasoning, "finish": "cut"}
            answer = replace(answer, text=text, tool=None, **cut)
        prompt = answer.prompt or len(request.text) // 4 + answer.cached + answer.written
        answer = replace(answer, prompt=prompt, finish="tool" if answer.tool else answer.finish)
        fresh, cached, output = map(Decimal, PRICES.get(request.model, (0, 0, 0)))
        if prompt > 200_000 and request.protocol == "anthropic":
            fresh, cached, output = 2 * fresh, 2 * cached, output * Decimal("1.5")
        dollars = (prompt - answer.cached - answer.written) * fresh + answer.cached * cached
        dollars += (
            answer.written * fresh * _CACHE_WRITE + (answer.reasoning + answer.tokens) * output
        )
        request.tokens = prompt + answer.reasoning + answer.tokens
        request.dollars = dollars * (2 if answer.tier == "priority" else 1) / 10**6
        return answer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        cloud, job = self.server, self.path.partition("?")[0].rpartition("/")[2]
        request, answer = cloud.jobs[job]
        cloud.polls += 1
        cloud.jobs[job] = request, replace(answer, polls=answer.polls - 1)
        Raw(200, _responses(*cloud.jobs[job], job)[0]).send(self, None)

    def do_POST(self):
        cloud, path = self.server, self.path.partition("?")[0]
        raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if path.endswith("/cancel"):
            cloud.cancelled.append(job := path.split("/")[-2])
            return Raw(200, _responses(*cloud.jobs[job], job)[0]).send(self, None)
        try:
            body = json.loads(raw)
        except ValueError:  # its sender was killed
            return None
        protocol = {"messages": "anthropic", "responses": "responses"}.get(path.rpartition("/")[2])
        gemini = re.search(r"models/(.*):", path)
        model = gemini[1] if gemini else body.get("model", "")
        request = Request("google" if gemini else protocol or "chat", body, model, cloud.now())
        with suppress(ConnectionError):
            self._answer(request, bool(body.get("stream")) or "streamGenerate" in path)
        request.ended = request.ended or cloud.now()
        return None

    def _answer(self, request, streams):
        cloud = self.server
        if message := cloud.objection(request):
            cloud.refused.append(request)
            error = {"type": "invalid_request_error", "message": message}
            return Raw(400, {"error": error}).send(self, None)
        with cloud.lock:
            answer = cloud.answers.pop(0) if len(cloud.answers) > 1 else cloud.answers[0]
            answer = answer(request) if callable(answer) else answer
            if isinstance(answer, Answer):
                answer = cloud.charge(request, answer)
            cloud.requests.append(request)
            name = f"id_{len(cloud.requests)}"
        if not isinstance(answer, Answer):
            return (answer if isinstance(answer, Raw) else answer.reply(request.protocol)).send(
                self, None
            )
        cloud.jobs[name] = request, answer
        cloud.closing.wait(answer.seconds)
        request.ended = cloud.now()
        whole, events = _WRITERS[request.protocol](request, answer, name)
        if not streams:
            return Raw(200, whole).send(self, None)
        names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        lines = [f"{name}data: {json.dumps(e)}\n\n" for name, e in zip(names, events, strict=True)]
        if not answer.stalls:
            return Raw(200, "".join(lines), _SSE).send(self, None)
        opening = next(n for n, line in enumerate(lines) if answer.text[:4] in line)
        Raw(200, "".join(lines[: opening + 1]), _SSE | {"Content-Length": 10**6}).send(self, None)
        return cloud.closing.wait()

    def log_message(self, *_):
        pass


def _halves(answer):
    return filter(None, (answer.text[:4], answer.text[4:]))


def _chat(request, answer, name):
    output = answer.reasoning + answer.tokens
    usage = {
        "prompt_tokens": answer.prompt,
        "completion_tokens": output,
        "total_tokens": answer.prompt + output,
        "prompt_tokens_details": {"cached_tokens": answer.cached},
        "completion_tokens_details": {"reasoning_tokens": answer.reasoning},
    }
    head = {"id": name, "created": 1, "model": request.model, "service_tier": answer.tier}
    message = {"role": "assistant"}
    if answer.tool:
        function = {"name": answer.tool, "arguments": "{}"}
        message["tool_calls"] = [{"index": 0, "id": name, "type": "function", "function": function}]
    end = {"index": 0, "finish_reason": _FINISH["chat"][answer.finish]}
    choices = [
        {"index": 0, "delta": d} for d in [message, *({"content": t} for t in _halves(answer))]
    ]
    chunks = [{"choices": [choice]} for choice in [*choices, end | {"delta": {}}]]
    chunks.append({"choices": [], "usage": usage})
    whole = {"choices": [end | {"message": message | {"content": answer.text}}], "usage": usage}
    events = [head | {"object": "chat.completion.chunk"} | chunk for chunk in chunks]
    return head | {"object": "chat.completion"} | whole, events


def _responses(request, answer, name):
    output = answer.reasoning + answer.tokens
    usage = {
        "input_tokens": answer.prompt,
        "input_tokens_details": {"cached_tokens": answer.cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": answer.reasoning},
        "total_tokens": answer.prompt + output,
    }
    head = {"id": name, "object": "response", "created_at": 1, "model": request.model, "tools": []}
    head |= {"background": bool(request.body.get("background")), "service_tier": answer.tier}
    begun = head | {"status": "in_progress", "output": [], "usage": None}
    if answer.polls > 0:
        return begun, []
    part = {"type": "output_text", "text": answer.text, "annotations": []}
    item = {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [part]}
    if answer.tool:
        item = {"type": "function_call", "call_id": name, "name": answer.tool, "arguments": "{}"}
    items = [{"type": "reasoning", "id": f"rs_{name}", "summary": []}] * bool(answer.reasoning)
    items += [item | {"status": "completed"}] * bool(answer.text or answer.tool)
    whole = head | {"status": "completed", "output": items, "usage": usage}
    if reason := _FINISH["responses"].get(answer.finish):
        whole |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    place = {"item_id": f"msg_{name}", "output_index": 0, "content_index": 0, "logprobs": []}
    events = [
        {"type": "response.created", "response": begun},
        *({"type": "response.output_text.delta", "delta": t} | place for t in _halves(answer)),
        {"type": f"response.{whole['status']}", "response": whole},
    ]
    return whole, [event | {"sequence_number": n} for n, event in enumerate(events)]


def _anthropic(request, answer, name):
    usage = {
        "input_tokens": answer.prompt - answer.cached - answer.written,
        "cache_read_input_tokens": answer.cached,
        "cache_creation_input_tokens": answer.written,
        "output_tokens": answer.reasoning + answer.tokens,
    }
    head = {"id": name, "type": "message", "role": "assistant", "model": request.model}
    end = {"stop_reason": _FINISH["anthropic"][answer.finish], "stop_sequence": None}
    block = opening = {"type": "tool_use", "id": name, "name": answer.tool, "input": {}}
    deltas = [{"type": "input_json_delta", "partial_json": "{}"}]
    if not answer.tool:
        block, opening = {"type": "text", "text": answer.text}, {"type": "text", "text": ""}
        deltas = [{"type": "text_delta", "text": text} for text in _halves(answer)]
    begun = head | {"content": [], "usage": usage | {"output_tokens": 1}}
    events = [
        {"type": "message_start", "message": begun},
        {"type": "content_block_start", "index": 0, "content_block": opening},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": end, "usage": usage},
        {"type": "message_stop"},
    ]
    return head | end | {"content": [block], "usage": usage}, events


def _google(request, answer, name):
    usage = {
        "promptTokenCount": answer.prompt,
        "cachedContentTokenCount": answer.cached,
        "candidatesTokenCount": answer.tokens,
        "thoughtsTokenCount": answer.reasoning,
        "totalTokenCount": answer.prompt + answer.reasoning + answer.tokens,
    }

    def reply(part, **end):
        candidate = {"content": {"role": "model", "parts": [part]}, "index": 0} | end
        head = {"candidates": [candidate], "modelVersion": request.model, "responseId": name}
        return head | ({"usageMetadata": usage} if end else {})

    end = {"finishReason": _FINISH["google"][answer.finish]}
    if answer.tool:
        whole = reply({"functionCall": {"name": answer.tool, "args": {}}}, **end)
        return whole, [whole]
    events = [reply({"text": answer.text[:4]}), reply({"text": answer.text[4:]}, **end)]
    return reply({"text": answer.text}, **end), events


_WRITERS = {"chat": _chat, "responses": _responses, "anthropic": _anthropic, "google": _google}
