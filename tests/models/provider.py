"""A loopback server that speaks the OpenAI protocol, and misbehaves as a test scripts it."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


def model_at(url, name="small", **options):
    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=url, api_key="key"), **options)


@dataclass
class Says:
    text: str | None = None
    tool: tuple[str, dict] | None = None
    usage: tuple[int, ...] | None = (30, 12)  # a third number is counted only in the total
    finish: str = "stop"
    breaks_off: bool = False

    def send(self, handler, request):
        message = {"role": "assistant", "content": self.text}
        if self.tool:
            function = {"name": self.tool[0], "arguments": json.dumps(self.tool[1])}
            call = {"index": 0, "id": "c1", "type": "function", "function": function}
            message["tool_calls"] = [call]
        usage = self.usage and {
            "prompt_tokens": self.usage[0],
            "completion_tokens": self.usage[1],
            "total_tokens": sum(self.usage),
        }
        head = {"id": "r", "created": 1, "model": request["model"]}
        if not request.get("stream"):
            choice = {"index": 0, "message": message, "finish_reason": self.finish}
            body = head | {"object": "chat.completion", "choices": [choice], "usage": usage}
            return Raw(200, body).send(handler, request)
        deltas = [message | {"content": None}, *({"content": c} for c in self.text or "")]
        chunks = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
        chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": self.finish}]})
        if usage and request.get("stream_options", {}).get("include_usage"):
            chunks.append({"choices": [], "usage": usage})
        head["object"] = "chat.completion.chunk"
        lines = [f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks]
        body = "".join(lines[:2] if self.breaks_off else [*lines, "data: [DONE]\n\n"])
        length = len(body) + 100 * self.breaks_off
        headers = {"Content-Type": "text/event-stream", "Content-Length": length}
        return Raw(200, body, headers).send(handler, request)


@dataclass
class Raw:
    status: int
    body: dict | str = field(default_factory=lambda: {"error": {"message": "no luck"}})
    headers: dict = field(default_factory=dict)

    def send(self, handler, request):
        body = (self.body if isinstance(self.body, str) else json.dumps(self.body)).encode()
        handler.send_response(self.status)
        usual = {"Content-Type": "application/json", "Content-Length": len(body)}
        for name, value in (usual | self.headers).items():
            handler.send_header(name, str(value))
        handler.end_headers()
        handler.wfile.write(body)


class Hangs:
    def send(self, handler, request):
        handler.server.closing.wait()


class Provider(ThreadingHTTPServer):
    """It gives the replies in turn, and then stays with the last. One may be a function."""

    request_queue_size = 64

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies, self.requests, self.times = list(replies), [], []
        self.closing, self.lock = threading.Event(), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def model(self, **options):
        return model_at(self.url, **options)

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.requests.append(request)
            server.times.append(time.time())
            reply = server.replies.pop(0) if len(server.replies) > 1 else server.replies[0]
        (reply(request) if callable(reply) else reply).send(self, request)

    def log_message(self, *_):
        pass
