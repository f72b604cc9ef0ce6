"""Listening on an address, until the caller cancels."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from fastapi import FastAPI

from podwall.base.errors import InputError
from podwall.base.extras import needs_extra
from podwall.console.access import Access
from podwall.console.guard import is_loopback

with needs_extra("console", "The console"):
    import uvicorn


def check_guarded(host: str, access: Access) -> None:
    if not (is_loopback(host) or access.needs_token):
        raise InputError(
            f"Other machines could reach {host!r:.80}, so it needs a token. Set PODWALL_TOKEN, "
            "such as to: python -c 'import secrets; print(secrets.token_urlsafe())'\n"
            "Or give each person their own: podwall users add NAME --role operator"
        )


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on {host}:{port}: {cause}. Choose another --port or --host."
        ) from None
    # Connections inherit this. Otherwise each reply on a kept connection stalls for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def address_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def serve(app: FastAPI, listener: socket.socket) -> None:
    """When it is cancelled, requests that are under way get their answers first."""
    options = uvicorn.Config(
        app, lifespan="off", ws="none", log_config=None, timeout_graceful_shutdown=5
    )
    server = _Server(options)
    serving = asyncio.ensure_future(server.serve([listener]))
    try:
        await asyncio.shield(serving)
    finally:
        server.should_exit = app.state.site.is_closing = True
        await serving


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles signals, since it also has a worker to drain
