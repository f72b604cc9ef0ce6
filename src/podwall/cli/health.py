"""A worker's health and readiness over HTTP, for the probes of whatever supervises it."""

import asyncio
import json
import socket
import threading
import time
from collections.abc import Callable, Coroutine
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Self

from podwall.base.errors import InputError

_LONGEST_BLOCK = 60.0  # seconds for which stages may block the event loop of a healthy worker
_CHECK_TIMEOUT = 3.0

# By the name of each thing that the worker needs: whether it can be used.
Checks = Callable[[float], Coroutine[Any, Any, dict[str, bool]]]


class Health:
    """It answers on threads of its own, and so also when the event loop does not.

    With no `address` it does nothing. The worker is ready only while `checks` is set.
    """

    def __init__(self, address: str | None) -> None:
        self.checks: Checks | None = None
        self._loop = asyncio.get_running_loop()
        self._server = None if address is None else _Server(address, self._answer)

    def __enter__(self) -> Self:
        if self._server is not None:
            self._tick()
            serve = self._server.serve_forever
            threading.Thread(target=serve, args=[0.1], name="podwall-health", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._server is not None:
            self._timer.cancel()
            self._server.shutdown()
            self._server.server_close()

    def _tick(self) -> None:
        self._ticked = time.monotonic()
        self._timer = self._loop.call_later(1, self._tick)

    def _answer(self, path: str) -> dict[str, bool] | None:
        if path == "/healthz":
            return {"event_loop": time.monotonic() - self._ticked < _LONGEST_BLOCK}
        if path != "/readyz":
            return None
        if (checks := self.checks) is None:
            return {"serving": False}
        asked = asyncio.run_coroutine_threadsafe(checks(_CHECK_TIMEOUT), self._loop)
        try:
            return {"serving": True} | asked.result(_CHECK_TIMEOUT + 1)
        except TimeoutError:
            asked.cancel()
            return {"event_loop": False}


class _Server(ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True

    def __init__(self, address: str, answer: Callable[[str], dict[str, bool] | None]) -> None:
        host, _, port = address.rpartition(":")
        if not (port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
            raise InputError(f"--health takes PORT or HOST:PORT, not {address!r:.80}.")
        self.answer = answer
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host.strip("[]") or "127.0.0.1", int(port)), _Handler)
        except (OSError, TypeError) as error:  # the second for a name that cannot be encoded
            raise InputError(f"--health cannot listen on {address!r:.80}: {error}.") from None

    def handle_error(self, request: object, client_address: object) -> None:
        pass  # a probe that gave up has closed its connection


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 5

    def do_GET(self) -> None:
        if (checks := self.server.answer(self.path.partition("?")[0])) is None:
            self.send_error(404, explain="Ask for /healthz or /readyz")
            return
        ok = all(checks.values())
        body = json.dumps({"ok": ok, "checks": checks}).encode()
        self.send_response(200 if ok else 503)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass
