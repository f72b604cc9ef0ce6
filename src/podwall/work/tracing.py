"""What a worker needs of tracing. `podwall.telemetry` provides it, if the settings ask."""

import sys
from contextlib import AbstractContextManager
from typing import Protocol


class Tracing(Protocol):
    def inside(self, token: str) -> AbstractContextManager[object]:
        """Make an attempt's span the current one, for the spans of the user's own code."""

    async def close(self) -> None: ...


def current_trace() -> dict[str, str]:
    """The caller's W3C trace context, if it uses OpenTelemetry."""
    carrier: dict[str, str] = {}
    if "opentelemetry.trace" in sys.modules:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier
