"""The console and the HTTP API, as one ASGI app."""

from podwall.base.extras import needs_extra

with needs_extra("console", "The console"):
    from podwall.console.app import create_app

__all__ = ["create_app"]
