"""Query parameters that a route does not know.

They are not refused, because clients may have come to send them. But a filter that is silently
ignored looks like one that matched everything, so the reply names them.
"""

from urllib.parse import quote

from fastapi import Request
from fastapi.routing import APIRoute

_NAMED, _NAME_LENGTH = 10, 60


def warning_of_ignored(request: Request) -> str | None:
    """Names are percent-encoded, so the text is safe in a header."""
    route = request.scope.get("route")
    if not isinstance(route, APIRoute):
        return None
    known = [parameter.alias for parameter in route.dependant.query_params]
    ignored = [name for name in request.query_params if name not in known]
    if not ignored:
        return None
    names = ", ".join(f"'{quote(name[:_NAME_LENGTH], safe='')}'" for name in ignored[:_NAMED])
    more = f" and {len(ignored) - _NAMED} more" if ignored[_NAMED:] else ""
    return f"Ignored the unknown parameter {names}{more}. Known here: {', '.join(known) or 'none'}."
