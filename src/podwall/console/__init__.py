"""The console and the HTTP API, as one ASGI app."""

from podwall.base.extras import needs_extra

with needs_extra("console", "The console"):
    from podwall.console.app import create_app
    from podwall.ledger.users import User

__all__ = ["User", "create_app"]
